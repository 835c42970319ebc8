"""The fused loop: sample, learn, check and measure, for any program, source and layout."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from fastgtd.codegen.block import Arrays, Block
from fastgtd.codegen.history import begin_launch, draw_step
from fastgtd.codegen.protocols import DIVERGED_AT
from fastgtd.codegen.transitions import Transitions
from fastgtd.ir.assembler import FLOAT, INT, Cells, Index, Value, Variable
from fastgtd.ir.leaves import Field

ELEMENTS = Arrays(INT, INT, INT, FLOAT, FLOAT, FLOAT, FLOAT)


def advance(block: Block) -> None:
    """Take a block from the launch's start to its stop, or until all its runs have diverged."""
    code, job, monitor = block.code, block.job, block.plan.monitor
    start, stop, steps, stride, *_ = block.launch

    def check_after(t: Value) -> Value:
        return code.least((t | (stride - 1)) + 1, steps)

    block.gather()
    begin_launch(block, start)
    for index in block.chunks() if block.plan.support_words else ():
        for policy in code.loop(block.plan.sampler.shape.policies):
            if support := block.support(index, policy):
                support.fill()
    now, event, alive = Variable(code, start), Variable(code, 0), Variable(code, block.size)
    next_check = Variable(code, (start > 0).where(check_after(start), 0))
    with code.repeat() as go_on_if:
        next_event = job["event_step"][event.get()]
        pause = code.least(code.least(next_check.get(), next_event), stop)
        for t in code.loop(pause, start=now.get()):
            take_step(block, code.value(t))
        now.set(pause)

        with code.when(pause.equals(next_event)):
            monitor.measure(block, job["event_weight"][event.get()], job["event_checkpoint"][event.get()])
            event.set(event.get() + 1)
        leaving = Variable(code, pause.equals(stop))
        with code.when(pause.equals(next_check.get())):
            leaving.set(monitor.check(block, pause) | leaving.get())
            next_check.set(check_after(pause))

        # A run goes back the moment that it diverges, so what its lane computes afterwards is never seen.
        with code.when(leaving.get()):
            for position in code.loop(block.size):
                diverged_at = block.statistic(position, DIVERGED_AT)
                with code.when(diverged_at.as_integer().equals(pause) | ((diverged_at < 0) & pause.equals(stop))):
                    block.put_back(position)
                    block.arrays.diverged_at[block.runs[position]] = diverged_at
                    alive.set(alive.get() - 1)
        go_on_if(alive.get() > 0)


def take_step(block: Block, t: Value) -> None:
    if block.plan.defers:
        _step_deferring(block, t)
        return
    # Vector draws fill the gaps between the multiply-adds, whereas scalar ones overlap best with each other.
    is_fused = bool(block.plan.sampler.shape.lane_rows)
    for chunk in () if is_fused else block.samplers():
        draw_step(block, chunk, t)
    for chunk in block.samplers():
        if is_fused:
            draw_step(block, chunk, t)
        for policy in block.code.loop(block.plan.sampler.shape.policies):
            _learn_from(block, chunk, policy, t)


def _step_deferring(block: Block, t: Value) -> None:
    """With no branch: every chunk takes the idle update, but writes it to a spare chunk if it has ρ ≠ 0."""
    code, program = block.code, block.plan.program
    assert program.idle_update
    waiting = Variable(code, 0)
    for index in block.chunks():
        draw_step(block, index, t)
        transitions = block.transitions(index, 0, t)
        learns = transitions.field(Field("rho", 0)).reinterpreted().differs(0)
        into = Cells(block.slots(index).memory.unless(learns, block.spare), block.layout.lanes)
        block.chunk(index, transitions, t).assign(program.idle_update, into)
        block.deferred[waiting.get()] = index
        waiting.set(waiting.get() + learns.where(1, 0))
    for position in code.loop(waiting.get()):
        index = block.deferred[position]
        block.chunk(index, block.transitions(index, 0, t), t).assign(program.update)


def _learn_from(block: Block, sampler: Index, policy: Index, t: Value) -> None:
    """Update the chunks that the streams of the chunk `sampler` feed."""
    code, plan, program = block.code, block.plan, block.plan.program
    transitions = block.transitions(sampler, policy, t)
    is_active = transitions.field(Field("active", 0)).differs(0) if plan.skips_inactive else None
    only_where = is_active if is_active is not None and is_active.width > 1 else None
    # Where all lanes see one transition, a branch on it is cheap.
    has_shortcut = plan.sampler.shape.idles and block.layout.streams_per_chunk == 1 and not block.layout.per_thread
    with nullcontext() if is_active is None else code.when(is_active.any()), _dense_views(block, transitions):
        for learns in code.either(transitions.field(Field("rho", 0)).differs(0)) if has_shortcut else [True]:
            update = program.update if learns else program.idle_update
            assert update
            if plan.keeps_errors and plan.moves_reported(update):
                block.stream(sampler).measured(policy)[0] = 0
            for index in block.fed_by(sampler) if update.assignments else ():
                block.chunk(index, transitions, t).assign(
                    update, only_where=only_where, support=block.support(index, policy)
                )


@contextmanager
def _dense_views(block: Block, transitions: Transitions) -> Iterator[None]:
    """Spread out the sparse rows that are read element by element, and clear them afterwards."""
    plan = block.plan
    views = {row: block.views.at(index * plan.feature_stride) for index, row in enumerate(plan.viewed)}
    for row, view in views.items():
        for position, value in transitions.active_features(row):
            view[position] = view[position] + value
    transitions.views = views
    yield
    for row, view in views.items():
        for position, _ in transitions.active_features(row):
            view[position] = 0.0
