"""Inside the kernel: reading transitions from their source's tables."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from fastgtd.codegen.plan import KernelPlan
from fastgtd.codegen.protocols import Tables
from fastgtd.ir.assembler import INT32, Index, Memory, Value
from fastgtd.ir.leaves import Available, Features, Field, Lag, NextTarget, Side
from fastgtd.ir.lookups import lookup
from fastgtd.ir.nodes import Node

MOST_UNROLLED_ENTRIES = 16


def entry_words(sparse_length: int) -> int:
    return sparse_length + (sparse_length + 1) // 2


class Drawn(NamedTuple):
    """One stream's transition."""

    transition: Value
    chance: Value | None = None  # of its action, where the learner chose it


class Transitions:
    """For the streams of one chunk: one stream for all its lanes, or one each."""

    def __init__(
        self, plan: KernelPlan, tables: Tables, tasks: Sequence[Index], drawn: Mapping[Lag, list[Drawn]], policy: Index
    ) -> None:
        self.plan, self.tables, self.drawn, self.policy = plan, tables, drawn, policy
        self.code, self.source = tables["dense"].code, plan.sampler.shape
        self._first_rows = [task * tables["rows_per_task"][0] if self.source.per_seed else 0 for task in tasks]
        # The feature rows at the lag "probe", and dense copies of sparse rows.
        self.probes: Sequence[Value] = ()
        self.views: dict[Node, Memory] = {}

    def rows(self, side: Side, lag: Lag, action: int) -> list[Value]:
        local = self.probes
        if lag != "probe":
            local = [self.plan.sampler.row(self.tables, each.transition, side) for each in self.drawn[lag]]
        return [row + first + action for row, first in zip(local, self._first_rows)]

    def field(self, field: Field) -> Value:
        drawn = self.drawn[field.lag]
        if field.name in ("b", "rho") and (chances := [each.chance for each in drawn if each.chance is not None]):
            b = self.code.packed(chances)
            return b if field.name == "b" else (b > 0).where(self.field(Field("pi", field.lag)) / b, 0)
        return self.plan.sampler.field(self.tables, [each.transition for each in drawn], field.name, self.policy)

    def _of_rows(self, table: Memory, rows: Sequence[Value], stride: int = 1) -> Value:
        if rows[0].width > 1:
            return lookup(table, rows[0], self.source.lane_rows)
        return self.code.packed([table[row * stride] for row in rows])

    def next_target(self, leaf: NextTarget) -> Value:
        rows = self.rows("next", leaf.lag, leaf.action)
        return self._of_rows(self.tables["target"].at(self.policy), rows, self.source.policies)

    def available(self, leaf: Available) -> Value:
        return self._of_rows(self.tables["available"], self.rows(leaf.side, leaf.lag, leaf.action))

    def row_starts(self, features: Features) -> list[Value]:
        """In the dense table; or where there is a row in each lane, in each of its columns."""
        rows = self.rows(features.side, features.lag, features.action)
        return rows if rows[0].width > 1 else [row * self.plan.feature_stride for row in rows]

    def elements(self, starts: Sequence[Value], position: Index, width: int) -> Value:
        """Of the dense rows with those `row_starts`."""
        if starts[0].width > 1:
            return self._of_rows(self.tables["columns"].at(position * self.source.lane_rows), starts)
        dense = self.tables["dense"]
        return dense.at(starts[0]).load(position, width) if len(starts) == 1 else dense.gather(starts, position)

    def active_features(self, node: Node, unroll: int = MOST_UNROLLED_ENTRIES) -> Iterator[tuple[Value, Value]]:
        """The position and value of each entry of a sparse row."""
        features, length = node.value, self.source.sparse_length
        assert isinstance(features, Features)
        (row,) = self.rows(features.side, features.lag, features.action)
        value = self.tables["entries"].at(row * entry_words(length))
        index = value.at(length).cast(INT32)
        for entry in self.code.loop(length, unroll=unroll):
            yield index[entry], value[entry]
