"""A finite task so small that a register of seeds can sample it together, with no load for each seed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fastgtd.codegen.packing import Pack, padded
from fastgtd.codegen.protocols import Tables
from fastgtd.experience.records import LINK, LINK_WORDS, FiniteSampler
from fastgtd.ir.assembler import Index, Value
from fastgtd.ir.lookups import lookup, table_size

MOST_ROWS, MOST_OUTCOMES, MOST_KINDS = 16, 128, 16
# Where each link lies in an outcome's 32 bits, and its length. Outcomes of one kind have the same fields.
BITS = {"x": (0, 4), "next": (4, 4), "here": (8, 4), "kind": (12, 4), "first": (16, 8), "count": (24, 8)}


@dataclass(frozen=True)
class PermutingSampler(FiniteSampler):
    """Its transitions are those of `FiniteSampler`, whose records it holds again column by column."""

    n_outcomes: int = 0
    n_kinds: int = 0  # or 0 if there are too many, and each outcome has its own fields
    pack = Pack(**FiniteSampler.pack.dtypes, links="u4", threshold="u4", alias="u4", fields="f8")

    def _number(self, outcome: Value) -> Value:
        """Divides by the length of a record."""
        return (outcome & 0xFFFF) * -(-(1 << 24) // self.record_words) >> 24

    def _link(self, tables: Tables, outcome: Value, name: str) -> Value:
        if name not in BITS:
            return lookup(tables[name], self._number(outcome), self.n_outcomes)
        start, length = BITS[name]
        link = lookup(tables["links"], self._number(outcome), self.n_outcomes) >> start & (1 << length) - 1
        return link * self.record_words if name == "first" else link

    def field(self, tables: Tables, transitions: Sequence[Value], name: str, policy: Index) -> Value:
        (outcome,), size = transitions, self.n_kinds or self.n_outcomes
        index = self._link(tables, outcome, "kind") if self.n_kinds else self._number(outcome)
        return lookup(tables["fields"].at(self.fields.index(name) * size), index, size)


def permuting(sampler: FiniteSampler, words: np.ndarray, rows: np.ndarray) -> tuple[PermutingSampler, np.ndarray]:
    """From a sampler and its tables, and the task's dense rows of features."""
    tables = {name: sampler.pack.section(words, name) for name in sampler.pack.dtypes}
    records = tables["outcomes"].reshape(-1, sampler.record_words)
    n_outcomes, n_rows = max(table_size(len(records)), 16), table_size(len(rows))
    links: dict[str, np.ndarray] = {name: records.view(np.uint32)[:, index] for name, index in LINK.items()}
    fields = records[:, LINK_WORDS:]
    kinds: dict[bytes, int] = {}
    kind = np.array([kinds.setdefault(row.tobytes(), len(kinds)) for row in fields])
    n_kinds = table_size(len(kinds)) if len(kinds) <= MOST_KINDS else 0
    links |= {"first": links["first"] // sampler.record_words, "kind": kind * bool(n_kinds)}
    links["links"] = np.sum([links[name].astype(np.int64) << start for name, (start, _) in BITS.items()], axis=0)
    tables |= {name: padded(links[name], n_outcomes) for name in ("links", "threshold", "alias")}
    tables |= {name: padded(tables[name], n_rows + MOST_ROWS) for name in ("target", "available")}
    tables["fields"] = padded(
        fields[np.unique(kind, return_index=True)[1]] if n_kinds else fields, n_kinds or n_outcomes
    ).T
    tables["columns"] = padded(rows, n_rows).T
    made = PermutingSampler(
        replace(sampler.shape, lane_rows=n_rows), sampler.fields, sampler.has_aliases, n_outcomes, n_kinds
    )
    return made, made.pack.write(tables)
