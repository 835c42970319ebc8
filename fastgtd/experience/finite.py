"""A finite task as a source: a record for each outcome, linked to those that can follow it."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise
from threading import Lock
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
from scipy import sparse

from fastgtd.algorithms.registry import Learns
from fastgtd.codegen.layout import Layout, Place
from fastgtd.codegen.packing import Pack, padded, rounded_up
from fastgtd.codegen.plan import is_wide
from fastgtd.codegen.protocols import FEATURE_TABLES, SourceShape, Tables
from fastgtd.errors import InputError
from fastgtd.experience.alias import UNIT, alias_table
from fastgtd.experience.source import Profile, SourceTables, feature_tables, fields_read, sparse_length
from fastgtd.ir.assembler import INT32, Index, Value
from fastgtd.ir.leaves import Side
from fastgtd.learning.draws import Use, uniform
from fastgtd.learning.program import Program
from fastgtd.tasks import Task
from fastgtd.tasks.registry import KEPT_BYTES
from fastgtd.tasks.stream import Chain, chain_of
from fastgtd.tasks.validation import Rows, most_active
from fastgtd.theory.geometry import seen_by

# An outcome's record starts with these 32-bit numbers, and goes on with each policy's fields. It is known by the word
# at which it starts. A group is the outcomes that compete: those of a state, or of a state and a chosen action.
LINKS = (
    "threshold",
    "alias",
    "first",  # the first outcome of the group that follows; where the learner chooses, the group of its first action
    "count",  # how many outcomes that group has
    "x",  # rows of features
    "next",
    "here",
    "group",  # its own, or that of its state's first action
)
LINK, LINK_WORDS = {name: index for index, name in enumerate(LINKS)}, len(LINKS) // 2
SIDES, SLAB = ("x", "next", "here"), 500_000
T = TypeVar("T")


@dataclass(frozen=True)
class FiniteSampler:
    shape: SourceShape
    fields: tuple[str, ...]
    has_aliases: bool  # some group's outcomes are not equally likely
    pack = Pack(**FEATURE_TABLES, outcomes="f8", groups="u4")

    @property
    def field_stride(self) -> int:
        return rounded_up(len(self.fields), 2)

    @property
    def record_words(self) -> int:
        return LINK_WORDS + self.shape.policies * self.field_stride

    def _link(self, tables: Tables, outcome: Value, name: str) -> Value:
        return tables["outcomes"].at(outcome).cast(INT32)[LINK[name]]

    def following(self, tables: Tables, previous: Value, bits: Value, action: Value | None) -> Value:
        first = self._link(tables, previous, "first")
        if action is not None:
            return self._from_group(tables, first + action, bits)
        return self._picked(tables, first, self._link(tables, previous, "count"), bits)

    def alternative(self, tables: Tables, transition: Value, bits: Value, action: Value | None) -> Value:
        return self._from_group(
            tables, self._link(tables, transition, "group") + (0 if action is None else action), bits
        )

    def _from_group(self, tables: Tables, group: Value, bits: Value) -> Value:
        first_and_count = tables["groups"].at(group * 2)
        return self._picked(tables, first_and_count[0], first_and_count[1], bits)

    def _picked(self, tables: Tables, first: Value, count: Value, bits: Value) -> Value:
        spread = (bits >> 32) * count
        picked = first + (spread >> 32) * self.record_words
        if not self.has_aliases:
            return picked
        is_kept = (spread & (UNIT - 1)) < self._link(tables, picked, "threshold")
        return is_kept.where(picked, self._link(tables, picked, "alias"))

    def row(self, tables: Tables, transition: Value, side: Side) -> Value:
        return self._link(tables, transition, side)

    def field(self, tables: Tables, transitions: Sequence[Value], name: str, policy: Index) -> Value:
        fields = tables["outcomes"].at(LINK_WORDS + policy * self.field_stride)
        return fields.gather(transitions, self.fields.index(name))

    def write(self, chain: Chain, records: np.ndarray, first_outcome: int, first_group: int) -> np.ndarray:
        """Fills `records` with the outcomes of `chain` and then its blank ones, and gives its groups."""
        stride, counts, ends = self.record_words, chain.counts, np.cumsum(chain.counts)
        first = (first_outcome + ends - counts) * stride

        def lead_to(links: np.ndarray, groups: np.ndarray) -> None:
            links[:, LINK["first"]] = first_group + groups if chain.is_chosen else first[groups]
            links[:, LINK["count"]] = counts[groups]

        # In slabs of whole groups, so that a large task needs little memory besides its records.
        cuts = [0, *np.searchsorted(ends, range(SLAB, ends[-1], SLAB)).tolist(), len(counts)]
        for low, high in pairwise(sorted(set(cuts))):
            start, stop = ends[low] - counts[low], ends[high - 1]
            slab, links = chain.slab(start, stop), records[start:stop].view(np.uint32)
            links[:, LINK["threshold"]], alias = alias_table(slab.probability, counts[low:high])
            links[:, LINK["alias"]] = (first_outcome + start + alias) * stride
            links[:, LINK["group"]] = first_group + slab.group
            lead_to(links, slab.successor)
            for side in SIDES:
                links[:, LINK[side]] = slab.rows(side)
            for column, name in enumerate(self.fields):
                records[start:stop, LINK_WORDS + column :: self.field_stride] = slab.field(name).T
        blanks = records[ends[-1] :].view(np.uint32)
        lead_to(blanks, chain.start_group)
        blanks[:, [LINK[side] for side in SIDES]] = chain.start_row[:, None]
        return np.column_stack([first, counts])


def _linked(sampler: FiniteSampler, chains: list[Chain], tables: dict[str, np.ndarray]) -> tuple[np.ndarray, list[int]]:
    """All the tables with each chain's outcomes and groups among them, and where each one's blank outcomes start."""
    outcomes = np.cumsum([0, *(len(each.probability) + len(each.start_row) for each in chains)]).tolist()
    groups = np.cumsum([0, *(len(each.counts) for each in chains)]).tolist()
    if outcomes[-1] * sampler.record_words >= UNIT:
        raise InputError("This task has too many outcomes for its number of policies. Use fewer of either.")
    words = sampler.pack.write(tables, {"outcomes": outcomes[-1] * sampler.record_words, "groups": 2 * groups[-1]})
    records = sampler.pack.section(words, "outcomes").reshape(outcomes[-1], -1)
    pairs = sampler.pack.section(words, "groups").reshape(-1, 2)
    for chain, (first, stop), (low, high) in zip(chains, pairwise(outcomes), pairwise(groups)):
        pairs[low:high] = sampler.write(chain, records[first:stop], first, low)
    return words, [first + len(chain.probability) for first, chain in zip(outcomes, chains)]


def _blanks(starts: list[tuple[int, np.ndarray]], stride: int, keys: np.ndarray) -> np.ndarray:
    """`starts` has each task's first blank outcome, and the running sum of their probabilities."""
    draws = np.split(uniform(keys, Use.START, np.zeros(1)), len(starts))
    return stride * np.concatenate([first + np.searchsorted(sums[:-1], u) for (first, sums), u in zip(starts, draws)])


_remembered: WeakKeyDictionary[Task, dict[str, dict[Hashable, Any]]] = WeakKeyDictionary()
_profiles: WeakKeyDictionary[Task, Profile] = WeakKeyDictionary()
_lock = Lock()


class FiniteSource:
    """One task, or one for each seed.

    Choices that affect rounding follow `prototype`, so that they do not depend on which seeds are run together.
    """

    def __init__(self, tasks: Sequence[Task], learns: Learns, prototype: Task | None = None) -> None:
        self.tasks, self.learns = tasks, learns
        self.prototype = seen_by(prototype or tasks[0], learns)

    @property
    def profile(self) -> Profile:
        task, dynamics = self.prototype, self.prototype.dynamics
        if task not in _profiles:
            idle_share = dynamics.distribution @ (dynamics.behavior * (dynamics.targets == 0)).sum(axis=2).mean(axis=0)
            learning, active = float(dynamics.active.sum(axis=0).mean()), most_active(task.feature_rows)
            _profiles[task] = Profile(
                task.n_states, task.is_sparse, active, task.n_policies, learning, float(idle_share)
            )
        return _profiles[task]

    @cached_property
    def n_rows(self) -> int:
        """Of features, for each task."""
        return max(seen_by(task, self.learns).feature_rows.shape[0] for task in self.tasks)

    def remembered(self, kind: str, key: Hashable, build: Callable[[], T]) -> T:
        """Tables of one task serve many units of work."""
        with _lock:
            if len(self.tasks) > 1:
                return build()
            recent = _remembered.setdefault(self.tasks[0], {}).setdefault(kind, {})
            if key not in recent:
                # Those of two programs, since the first unit of one runs beside the rest of the one before.
                for old in list(recent)[:-1]:
                    del recent[old]
                if any(each.words.nbytes > KEPT_BYTES for each in recent.values()):
                    recent.clear()
                recent[key] = build()
            return recent[key]

    def tables(self, program: Program, layout: Layout) -> SourceTables:
        # All that they depend on, so that rules which read the same things share them.
        reads = frozenset(program.fields), program.is_immediate, bool(program.idle_update), bool(program.behavior)
        key = self.learns, reads, is_wide(program), program.model.is_linear, layout.seed
        return self.remembered("source", key, lambda: self._tables(program, layout))

    def _stacked_rows(self, tasks: list[Task]) -> Rows:
        if len(tasks) == 1:
            return tasks[0].offered_rows
        if not any(task.is_sparse for task in tasks):
            return np.concatenate([padded(task.offered_rows, self.n_rows) for task in tasks])
        each_rows = [sparse.csr_array(task.offered_rows, copy=True) for task in tasks]
        for each in each_rows:
            each.resize(self.n_rows, self.prototype.n_features)
        return sparse.vstack(each_rows, format="csr")

    def _tables(self, program: Program, layout: Layout) -> SourceTables:
        tasks, profile = [seen_by(task, self.learns) for task in self.tasks], self.profile
        rows, by_action = self._stacked_rows(tasks), self.learns != "state_values"
        chains = {
            each: chain_of(each, by_action, is_chosen=program.behavior is not None)
            for each in dict.fromkeys(task.dynamics for task in tasks)
        }
        for each in chains if self.learns == "optimal_values" else ():
            each.require_coverage_for_control()
        shape = SourceShape(
            sparse_length(program, layout, most_active(rows), profile.is_sparse),
            profile.is_sparse,
            profile.policies,
            per_seed=len(tasks) > 1,
            rests=not all(each.active.all() for each in chains),
            # Telling idle transitions apart pays only if they are common, or if many runs share each.
            idles=bool(program.idle_update) and profile.idle_share > (0 if layout.seed is Place.BLOCK else 0.25),
        )
        sampler = FiniteSampler(shape, fields_read(program, shape), not all(each.is_even for each in chains.values()))

        tables = feature_tables(program, shape, rows) | {"rows_per_task": np.array([self.n_rows])}
        if by_action:
            targets = (task.dynamics.targets.reshape(task.n_policies, -1).T for task in tasks)
            tables["target"] = np.array([padded(target, self.n_rows) for target in targets])
            tables["available"] = np.array([padded(task.dynamics.allowed.ravel(), self.n_rows) for task in tasks])
        words, firsts = _linked(sampler, list(chains.values()), tables)
        starts = {d: (first, np.cumsum(chain.start_probability)) for (d, chain), first in zip(chains.items(), firsts)}
        blanks = partial(_blanks, [starts[task.dynamics] for task in tasks], sampler.record_words)
        return SourceTables(sampler, words, np.array([task.initial_weights for task in tasks]), blanks)
