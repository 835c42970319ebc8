"""The code that a source of transitions and an evaluation each contribute to a kernel.

Each is a frozen dataclass whose `repr` says all that its code depends on, since that names the compiled kernel.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from fastgtd.codegen.packing import Pack
from fastgtd.ir.assembler import Index, Memory, Value
from fastgtd.ir.leaves import Side

if TYPE_CHECKING:
    from fastgtd.codegen.block import Block

Tables = Mapping[str, Memory]
# The tables that every source has, besides its own.
FEATURE_TABLES = {
    "rows_per_task": "i8",
    "dense": "f8",  # [feature row, feature]
    "columns": "f8",  # [feature, feature row], where a transition has a number in each lane
    "entries": "f8",  # sparse feature rows: the values, and then their positions in 32 bits
    "target": "f8",  # [feature row, policy]: the target's probability of the row's action
    "available": "f8",  # [feature row]: 1 if the row's action is, else 0
}
# The statistic that holds the step at which a run diverged, or NEVER.
DIVERGED_AT, NEVER = "diverged_at", -1.0


@dataclass(frozen=True)
class SourceShape:
    sparse_length: int  # the length of a sparse feature row, or 0 where the kernel reads dense ones
    is_sparse: bool  # whether sums over features run through the active ones in order, however they are stored
    policies: int = 1
    per_seed: bool = False  # each seed has a task of its own
    rests: bool = False  # some transitions are not to be learned from
    idles: bool = False  # enough transitions have ρ = 0 to be worth telling apart
    lane_rows: int = 0  # where a transition has a number in each lane: how many rows of features there are room for


class Sampler(Hashable, Protocol):
    """A transition is known by one integer, whose meaning is the source's own. It must carry its state."""

    @property
    def shape(self) -> SourceShape: ...
    @property
    def pack(self) -> Pack: ...

    def following(self, tables: Tables, previous: Value, bits: Value, action: Value | None) -> Value:
        """Drawn with 64 random `bits`. `action` is given where the learner chooses it."""

    def alternative(self, tables: Tables, transition: Value, bits: Value, action: Value | None) -> Value:
        """Another draw from the state that `transition` leaves."""

    def row(self, tables: Tables, transition: Value, side: Side) -> Value:
        """Its row of features, or that of its first action, within its own task."""

    def field(self, tables: Tables, transitions: Sequence[Value], name: str, policy: Index) -> Value:
        """One lane for each of `transitions`."""


class Monitor(Hashable, Protocol):
    @property
    def pack(self) -> Pack: ...
    @property
    def errors(self) -> tuple[str, ...]: ...
    @property
    def statistics(self) -> Mapping[str, int]:
        """How many numbers each run keeps under each name."""

    @property
    def policy_statistics(self) -> Mapping[str, int]:
        """The same, for each of several policies."""

    def check(self, block: "Block", t: Value) -> Value:
        """Set `DIVERGED_AT` for each run that has just diverged, and give whether any has."""

    def measure(self, block: "Block", weight: Value, checkpoint: Value) -> None:
        """Take every run's errors, which count `weight` times in their means, and may go on a curve."""
