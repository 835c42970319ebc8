"""A block of runs in a kernel's scratch memory: lanes side by side, and the streams that feed them."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Generic, NamedTuple, TypeVar

from fastgtd.codegen.emit import Chunk
from fastgtd.codegen.expressions import Workspace
from fastgtd.codegen.layout import Place
from fastgtd.codegen.packing import Pack
from fastgtd.codegen.plan import KernelPlan
from fastgtd.codegen.support import SupportList
from fastgtd.codegen.transitions import Drawn, Transitions
from fastgtd.ir.assembler import FLOAT, INT, Cells, Index, Memory, Value
from fastgtd.ir.leaves import Lag, SeedKey, Time
from fastgtd.ir.nodes import Node, Type, leaf

T = TypeVar("T")
TIME, SEED_KEY = leaf(Time()), leaf(SeedKey(), type=Type.INTEGER)


class Arrays(NamedTuple, Generic[T]):
    """A kernel's arguments."""

    source: T  # the source's tables
    evaluation: T  # the evaluation's tables
    job: T  # see JOB
    state: T  # a row for each run: its slots, and then its stream
    diverged_at: T
    curves: T  # [run, checkpoint, error]
    scratch: T


class Launch(NamedTuple, Generic[T]):
    start: T
    stop: T
    steps: T
    check_stride: T
    checkpoints: T
    capacity: T  # the most runs in a block


# One launch. Events are the steps at which errors are measured; the last lies past `stop`.
JOB = Pack(
    launch="i8",
    order="i8",  # the live runs
    bounds="i8",  # where each block starts in `order`
    event_step="i8",
    event_weight="f8",  # in the mean error
    event_checkpoint="i8",  # its place on the curves, or −1
)


class Stream:
    """One seed's trajectory, or with `Cells` one in each lane. `KernelPlan.word` lists what it holds."""

    def __init__(self, plan: KernelPlan, words: Memory | Cells) -> None:
        self._plan, self.words = plan, words

    def __getitem__(self, name: str) -> Value:
        return self.words[self._plan.word[name]]

    def __setitem__(self, name: str, value: Value) -> None:
        self.words[self._plan.word[name]] = value

    def _ring(self, name: str, step: Value) -> Memory | Cells:
        return self.words.at(self._plan.word[name]).at(step & (self._plan.ring - 1) if self._plan.ring > 1 else 0)

    def recall(self, step: Value) -> Drawn:
        chance = self._ring("chances", step)[0].reinterpreted() if "chances" in self._plan.word else None
        return Drawn(self._ring("history", step)[0], chance)

    def remember(self, step: Value, drawn: Drawn) -> None:
        self._ring("history", step)[0] = drawn.transition
        if "chances" in self._plan.word and drawn.chance is not None:
            self._ring("chances", step)[0] = drawn.chance.reinterpreted()

    def learned_from(self, t: Value) -> Value:
        """The step whose transition the update at `t` uses."""
        return t - self["age"] if self._plan.program.buffer else t

    @property
    def second(self) -> Drawn:
        return Drawn(
            self["second"], self["second_chance"].reinterpreted() if "second_chance" in self._plan.word else None
        )

    def measured(self, policy: Index) -> Memory | Cells:
        return self.words.at(self._plan.word["measured"]).at(policy)


class Block:
    def __init__(self, plan: KernelPlan, arrays: Arrays[Memory], number: Value) -> None:
        self.plan, self.layout, self.arrays = plan, plan.layout, arrays
        self.code = code = number.code
        # A GPU may copy the source's tables to shared memory in the same kernel.
        self.tables = plan.sampler.pack.read(replace(arrays.source, is_constant=not self.layout.per_thread))
        self.evaluation = plan.monitor.pack.read(replace(arrays.evaluation, is_constant=True))
        self.job = JOB.read(replace(arrays.job, is_constant=True))
        self.launch = Launch(*(self.job["launch"][index] for index in range(len(Launch._fields))))

        lanes, scratch = self.layout.lanes, arrays.scratch.at(plan.constants[1])
        self.size: Index = 1
        self.n_chunks: Index = 1
        if self.layout.per_thread:
            self.runs, capacity = self.job["order"].at(number), code.value(1)
            scratch = scratch.at(number * plan.block_words(1))
        else:
            first, capacity = self.job["bounds"][number], self.launch.capacity
            self.runs, self.size = self.job["order"].at(first), self.job["bounds"][number + 1] - first
            self.n_chunks = (self.size + (lanes - 1)) // lanes
        first_run = arrays.state.at(self.runs[0] * plan.run_words)
        shared = (plan.parameters[name] for name in self.layout.shared)
        self._shared = {each: first_run[plan.slot[each]] for each in shared}
        self.views, self._temporaries = scratch, Cells(scratch.at(plan.view_words), lanes)
        if plan.in_registers:
            self._slots, self._stream = code.local(FLOAT, plan.n_slots), code.local(INT, plan.stream_words)
        else:
            self._slots = scratch.at(plan.first_chunk)
            # What follows the chunks; see `block_words`.
            self.spare = self._slots.at(capacity // lanes * plan.chunk_words)
            self._stream, self.deferred = self.spare.cast(INT), self.spare.at(plan.chunk_words).cast(INT)

    def chunks(self) -> Iterator[Index]:
        return self.code.loop(self.n_chunks)

    def samplers(self) -> Iterator[Index]:
        """The chunks that have streams of their own."""
        return self.code.loop(1 if self.layout.seed is Place.BLOCK else self.n_chunks)

    def fed_by(self, sampler: Index) -> Iterator[Index]:
        return self.chunks() if self.layout.seed is Place.BLOCK else iter([sampler])

    def _stream_words(self, chunk: Index, lane: Index) -> tuple[Memory, int]:
        """Where a lane's stream starts, and how far apart its words are."""
        plan, lanes = self.plan, self.layout.lanes
        if self.layout.seed is Place.BLOCK or plan.in_registers:
            return self._stream, 1
        first = self._slots.at(chunk * plan.chunk_words).at(plan.n_slots * lanes).cast(INT)
        if plan.sampler.shape.lane_rows:
            return first.at(lane), lanes
        return first.at(lane * plan.stream_words) if self.layout.seed is Place.LANE else first, 1

    def stream(self, chunk: Index, lane: int = 0) -> Stream:
        words, lanes = self._stream_words(chunk, lane)
        return Stream(self.plan, Cells(words, lanes) if lanes > 1 else words)

    def streams(self, chunk: Index) -> list[Stream]:
        count = 1 if self.plan.sampler.shape.lane_rows else self.layout.streams_per_chunk
        return [self.stream(chunk, lane) for lane in range(count)]

    def tasks(self, chunk: Index) -> list[Index]:
        """Which of the tasks that seeds draw each stream of `chunk` is on; just [0] if there is only one."""
        return [stream["task"] for stream in self.streams(chunk)] if self.plan.sampler.shape.per_seed else [0]

    def transitions(self, chunk: Index, policy: Index = 0, t: Value | None = None) -> Transitions:
        """The source as the lanes of `chunk` see it; with `t`, the transitions that they learn from then."""
        streams, program, tasks = self.streams(chunk), self.plan.program, self.tasks(chunk)
        drawn: dict[Lag, list[Drawn]] = {}
        if t is not None:
            steps = [stream.learned_from(t) for stream in streams]
            for lag in sorted({0, *(each for each in program.lags if isinstance(each, int))}):
                drawn[lag] = [stream.recall(step - lag) for stream, step in zip(streams, steps)]
            if "second" in program.lags:
                drawn["second"] = [stream.second for stream in streams]
        return Transitions(self.plan, self.tables, tasks * (len(streams) // len(tasks)), drawn, policy)

    def slots(self, chunk: Index) -> Cells:
        return Cells(self._slots.at(chunk * self.plan.chunk_words), self.layout.lanes)

    def support(self, chunk: Index, policy: Index) -> SupportList | None:
        plan = self.plan
        if not plan.support_words:
            return None
        first = plan.chunk_words - plan.sampler.shape.policies * plan.support_words
        return SupportList(
            self.slots(chunk).memory.at(first).at(policy * plan.support_words).cast(INT), plan.program.size
        )

    def chunk(
        self, index: Index, transitions: Transitions, t: Value | None = None, inputs: Mapping[Node, Value] | None = None
    ) -> Chunk:
        given = self._shared | dict(inputs or {})
        if t is not None:
            given[TIME] = t.as_float()
        if t is not None and SEED_KEY in self.plan.program.nodes:
            given[SEED_KEY] = self.code.packed([stream["key"] for stream in self.streams(index)])
        constants = replace(self.arrays.scratch, is_constant=True)
        return Chunk(Workspace(self.slots(index), self._temporaries, constants), transitions, given)

    def plain_chunk(self, index: Index, policy: Index = 0) -> Chunk:
        """For work that reads no transition."""
        return self.chunk(index, self.transitions(index, policy))

    def _lane(self, position: Index) -> Memory:
        """The first slot of the run at `position`. Its others follow, a chunk's width apart."""
        lanes = self.layout.lanes
        return self._slots.at(position // lanes * self.plan.chunk_words + (position % lanes if lanes > 1 else 0))

    def statistic(self, position: Index, name: str, element: int = 0) -> Value:
        return self._lane(position)[(self.plan.slot[name] + element) * self.layout.lanes]

    def gather(self) -> None:
        """Bring the runs in from the state array. Spare lanes repeat the last run."""
        for position in self.code.loop(self.n_chunks * self.layout.lanes):
            self._copy(position, self.runs[self.code.least(position, self.size - 1)], inward=True)

    def put_back(self, position: Index) -> None:
        self._copy(position, self.runs[position], inward=False)

    def _copy(self, position: Index, run: Value, inward: bool) -> None:
        plan, lanes = self.plan, self.layout.lanes
        stored = self.arrays.state.at(run * plan.run_words)
        for outer, count, inner, stride in (
            (stored, plan.n_slots, self._lane(position), lanes),
            (
                stored.at(plan.n_slots).cast(INT),
                plan.stream_words,
                *self._stream_words(position // lanes, position % lanes),
            ),
        ):
            for index in self.code.loop(count, unroll=512 * plan.in_registers):
                if inward:
                    inner[index * stride] = outer[index]
                else:
                    outer[index] = inner[index * stride]
