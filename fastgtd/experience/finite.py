"""A finite task as a source: a record for each outcome, linked to those that can follow it."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from threading import Lock
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
from scipy import sparse

from fastgtd.algorithms.registry import Learns
from fastgtd.codegen.layout import Layout, Place
from fastgtd.codegen.packing import Pack, padded, rounded_up
from fastgtd.codegen.protocols import FEATURE_TABLES, SourceShape, Tables
from fastgtd.experience.alias import UNIT, alias_table
from fastgtd.experience.source import Profile, SourceTables, feature_tables, fields_read, sparse_length
from fastgtd.ir.assembler import INT32, Index, Value
from fastgtd.ir.leaves import Side
from fastgtd.learning.draws import Use, uniform
from fastgtd.learning.program import Program
from fastgtd.tasks import Task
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

    def records(self, chain: Chain, first_outcome: int, first_group: int) -> tuple[np.ndarray, np.ndarray]:
        """The outcomes of `chain` followed by its blank ones, and its groups."""
        size, stride = len(chain.probability), self.record_words
        first = (first_outcome + np.cumsum(chain.counts) - chain.counts) * stride
        records = np.zeros((size + len(chain.start_row), stride))
        links = records.view(np.uint32)
        threshold, alias = alias_table(chain.probability, chain.counts)
        links[:size, LINK["threshold"]], links[:size, LINK["alias"]] = threshold, (alias + first_outcome) * stride
        links[:size, LINK["group"]] = first_group + chain.group
        following = np.concatenate([chain.successor, chain.start_group])
        links[:, LINK["first"]] = first_group + following if chain.is_chosen else first[following]
        links[:, LINK["count"]] = chain.counts[following]
        for side in ("x", "next", "here"):
            links[:, LINK[side]] = np.concatenate([chain.rows(side), chain.start_row])
        for column, name in enumerate(self.fields):
            records[:size, LINK_WORDS + column :: self.field_stride] = chain.field(name).T
        return records, np.column_stack([first, chain.counts])


def _blanks(starts: list[tuple[int, np.ndarray]], stride: int, keys: np.ndarray) -> np.ndarray:
    """`starts` has each task's first blank outcome, and the running sum of their probabilities."""
    draws = np.split(uniform(keys, Use.START, np.zeros(1)), len(starts))
    return stride * np.concatenate([first + np.searchsorted(sums[:-1], u) for (first, sums), u in zip(starts, draws)])


_remembered: WeakKeyDictionary[Task, dict[Hashable, Any]] = WeakKeyDictionary()
_lock = Lock()


class FiniteSource:
    """One task, or one for each seed.

    Choices that affect rounding follow `prototype`, so that they do not depend on which seeds are run together.
    """

    def __init__(self, tasks: Sequence[Task], learns: Learns, prototype: Task | None = None) -> None:
        self.tasks, self.learns = tasks, learns
        self.prototype = seen_by(prototype or tasks[0], learns)

    @cached_property
    def profile(self) -> Profile:
        task = self.prototype
        dynamics = task.dynamics
        idle_share = dynamics.distribution @ (dynamics.behavior * (dynamics.targets == 0)).sum(axis=2).mean(axis=0)
        learning = dynamics.active.sum(axis=0).mean()
        active = most_active(task.feature_rows)
        return Profile(task.n_states, task.is_sparse, active, task.n_policies, float(learning), float(idle_share))

    @cached_property
    def n_rows(self) -> int:
        """Of features, for each task."""
        return max(seen_by(task, self.learns).feature_rows.shape[0] for task in self.tasks)

    def remembered(self, key: Hashable, build: Callable[[], T]) -> T:
        """Tables of one task serve many units of work."""
        with _lock:
            if len(self.tasks) > 1:
                return build()
            recent = _remembered.setdefault(self.tasks[0], {})
            if key not in recent:
                # Those of two programs, since the first unit of one runs beside the rest of the one before.
                for old in list(recent)[:-3]:
                    del recent[old]
                recent[key] = build()
            return recent[key]

    def tables(self, program: Program, layout: Layout) -> SourceTables:
        return self.remembered(("source", program.key, layout), lambda: self._tables(program, layout))

    def _stacked_rows(self, tasks: list[Task]) -> Rows:
        if len(tasks) == 1:
            return tasks[0].feature_rows
        if not any(task.is_sparse for task in tasks):
            return np.concatenate([padded(task.feature_rows, self.n_rows) for task in tasks])
        each_rows = [sparse.csr_array(task.feature_rows, copy=True) for task in tasks]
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

        outcomes, groups, starts, n_outcomes, n_groups = [], [], {}, 0, 0
        for dynamics, chain in chains.items():
            records, its_groups = sampler.records(chain, n_outcomes, n_groups)
            outcomes.append(records)
            groups.append(its_groups)
            starts[dynamics] = n_outcomes + len(chain.probability), np.cumsum(chain.start_probability)
            n_outcomes, n_groups = n_outcomes + len(records), n_groups + len(its_groups)
        tables = feature_tables(program, shape, rows) | {"rows_per_task": np.array([self.n_rows])}
        tables["outcomes"], tables["groups"] = (
            np.concatenate(each) if each[1:] else each[0] for each in (outcomes, groups)
        )
        if by_action:
            targets = (task.dynamics.targets.reshape(task.n_policies, -1).T for task in tasks)
            tables["target"] = np.array([padded(target, self.n_rows) for target in targets])
        blanks = partial(_blanks, [starts[task.dynamics] for task in tasks], sampler.record_words)
        return SourceTables(sampler, sampler.pack.write(tables), np.array([t.initial_weights for t in tasks]), blanks)
