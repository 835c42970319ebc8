"""Inside the kernel: drawing each stream's transitions from any source, and replaying them from its history."""

from collections.abc import Sequence

from fastgtd.codegen.block import Block, Stream
from fastgtd.codegen.transitions import Drawn
from fastgtd.ir import operations as ops
from fastgtd.ir.assembler import Index, Value
from fastgtd.ir.leaves import ActionDraw, Side
from fastgtd.ir.nodes import leaf
from fastgtd.learning.draws import Use

WY_STEP, WY_MASK = 0xA0761D6478BD642F, 0xE7037ED1A0B428DB


def random_bits(stream: Stream, use: Use, t: Value) -> Value:
    """wyrand (Wang Yi), which needs no state but the step."""
    state = (stream["key"] ^ use.mask) + t * WY_STEP
    high, low = state.full_product(state ^ WY_MASK)
    return high ^ low


def begin_launch(block: Block, t: Value) -> None:
    """Sets what a stream holds only for speed, so that one layout can go on from where another stopped."""
    plan = block.plan
    for chunk in block.samplers():
        for stream in block.streams(chunk):
            if plan.draws_ahead:
                stream["ahead"] = _following(block, stream, stream.recall(t - 1).transition, t)
            for policy in block.code.loop(plan.sampler.shape.policies) if plan.keeps_errors else ():
                stream.measured(policy)[0] = 0


def draw_step(block: Block, chunk: Index, t: Value) -> None:
    """Make the draws of step `t` for the streams of a chunk."""
    plan, streams = block.plan, block.streams(chunk)
    if plan.draws_ahead:
        for stream in streams:
            transition = stream["ahead"]
            stream["ahead"] = _following(block, stream, transition, t + 1)
            stream.remember(t, Drawn(transition))
    else:
        latest = [stream.recall(t - 1).transition for stream in streams]
        for stream, previous, (action, chance) in zip(
            streams, latest, _choices(block, chunk, latest, "next", Use.ACTION, t)
        ):
            stream.remember(t, Drawn(_following(block, stream, previous, t, action), chance))
    for stream in streams if plan.program.buffer else ():
        stream["age"], _ = random_bits(stream, Use.BUFFER, t).full_product(block.code.least(t + 1, plan.program.buffer))
    if "second" in plan.program.lags:
        firsts = [stream.recall(stream.learned_from(t)).transition for stream in streams]
        for stream, first, (action, chance) in zip(
            streams, firsts, _choices(block, chunk, firsts, "here", Use.SECOND_ACTION, t)
        ):
            stream["second"] = plan.sampler.alternative(block.tables, first, random_bits(stream, Use.SECOND, t), action)
            if chance is not None and "second_chance" in plan.word:
                stream["second_chance"] = chance.reinterpreted()


def _following(block: Block, stream: Stream, previous: Value, t: Value, action: Value | None = None) -> Value:
    return block.plan.sampler.following(block.tables, previous, random_bits(stream, Use.TRANSITION, t), action)


def _choices(
    block: Block, chunk: Index, transitions: Sequence[Value], side: Side, use: Use, t: Value
) -> Sequence[tuple[Value | None, Value | None]]:
    """Where the learner chooses: each stream's action at that side of its transition, and the action's probability."""
    behavior = block.plan.program.behavior
    if behavior is None:
        return [(None, None)] * len(transitions)
    states = block.transitions(chunk)
    states.probes = [block.plan.sampler.row(block.tables, each, side) for each in transitions]
    draws = block.code.packed([ops.UNIFORM.lowered(random_bits(stream, use, t)) for stream in block.streams(chunk)])
    action, chance = block.chunk(chunk, states, inputs={leaf(ActionDraw()): draws}).scalars(behavior)
    return [(action.lane(lane).as_integer(), chance.lane(lane)) for lane in range(len(transitions))]
