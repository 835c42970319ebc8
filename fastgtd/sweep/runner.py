"""Complete plans, computing only what a directory lacks."""

import math
import platform
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from pathlib import Path

import pyarrow as pa

from fastgtd.devices import find_device
from fastgtd.digests import source_digest
from fastgtd.store.assembly import Assembly
from fastgtd.store.commands import group_statuses
from fastgtd.store.directory import Store
from fastgtd.store.headers import Context
from fastgtd.store.identity import Current
from fastgtd.store.manifest import Manifest, Measured, Planned, PlannedGroup, order_of
from fastgtd.store.parts import Part, without_overlap
from fastgtd.store.results import Results
from fastgtd.store.seeds import NONE, Shard, among, edges_of, seeds_of
from fastgtd.sweep.cluster import Client, dask_client, on_cluster
from fastgtd.sweep.computing import versions
from fastgtd.sweep.fingerprints import Examiner
from fastgtd.sweep.plan import Group, Plan
from fastgtd.sweep.units import Unit, missing_units
from fastgtd.sweep.workers import Keep, on_threads

# How often a long unit's state is saved.
SAVE_SECONDS = 30.0
# Taken now, so that it describes the code that is loaded even if the files change later.
source_digest()


@contextmanager
def _progress_bar(total: int, is_shown: bool) -> Iterator[Callable[[int], None]]:
    if not is_shown:
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True)) as bar:
        task = bar.add_task("Learning", total=total)
        yield lambda updates: bar.advance(task, updates)


def _planned(group: Group) -> PlannedGroup:
    schedule = group.schedule
    measured = Measured(
        measure_every=schedule.stride,
        strides_grow=schedule.grows,
        checkpoints=min(schedule.n_checkpoints, schedule.steps),
        check_every=schedule.check_stride,
    )
    ids = " ".join(group.ids)
    return PlannedGroup(task=group.case.name, algorithm=group.algorithm, config_ids=ids, measured=measured)


class Runner:
    """Plans given to one runner count as one sweep: none supersedes another's rows."""

    def __init__(self, out: str | Path | None, workers: int | None, device: str, shard: Shard = (0, 1)) -> None:
        self.store, self.device, self.shard = None if out is None else Store(out), find_device(str(device)), shard
        self.workers, self.computed = workers or self.device.default_workers(), 0
        self._examiner, self._started = Examiner(), datetime.now(UTC)
        self._client: Client = None
        self._shows_progress = False
        # Each of many shards would read them all again.
        if self.store and shard[1] == 1:
            self.store.check_parts()

    def _manifest(self, plan: Plan) -> Manifest:
        groups = plan.groups
        fingerprints = {subject: each for group in groups for subject, each in group.claims.fingerprints.items()}
        provenance = {
            "versions": versions(),
            "device": self.device.name,
            "platform": f"{platform.system()} {platform.release()} {platform.machine()}",
        }
        return Manifest(
            sweep=plan.spec.described(),
            provenance=provenance | {"started": f"{self._started:%Y-%m-%dT%H:%M:%SZ}"},
            order=order_of(
                [(g.case.name, g.algorithm, g.case.values, g.variant.names, g.claims.rule.own) for g in groups]
            ),
            learns={group.algorithm: group.program.learns for group in groups},
            current=Current(fingerprints=fingerprints, outlines=plan.outlines),
            plan=Planned(
                seeds=edges_of(plan.spec.seed_array).tolist(), shards=self.shard[1], groups=list(map(_planned, groups))
            ),
        )

    def _contexts(self, plan: Plan, manifest: Manifest) -> list[Context]:
        tasks, algorithms = (
            {name: i for i, name in enumerate(each)} for each in (manifest.order.task, manifest.order.algorithm)
        )
        common = {
            "started": f"{self._started:%Y-%m-%dT%H:%M:%S.%fZ}",
            "threshold": plan.spec.threshold,
            "measure_every": plan.spec.measure_every,
            "recording": manifest.sweep.recording,
        }
        return [
            Context(
                places=(tasks[group.case.name], algorithms[group.algorithm]),
                parameters=list(group.variant.names),
                steps=manifest.current.steps.get(group.case.name, []),
                **common,  # type: ignore[arg-type]
            )
            for group in plan.groups
        ]

    def _examined(self, plan: Plan, manifest: Manifest) -> Manifest:
        """The manifest that the directory should have now."""
        assert self.store
        old = self.store.stored_manifest()
        if old:
            manifest.require_same_recording(old, self.store.directory)
        self._examiner.learn(
            ((group.case, group.claims.task) for group in plan.groups),
            ((plan.rules[group.algorithm], group.claims.rule) for group in plan.groups),
        )
        current = self._examiner.current([part.header for part in self.store.parts()])
        manifest = manifest.model_copy(update={"current": Current.latest([manifest.current, current])})
        return manifest.after(old) if old else manifest

    def _missing(self, plan: Plan, manifest: Manifest) -> list[Unit]:
        stored = without_overlap(self.store.split(manifest)[0]) if self.store else {}
        unfinished = self.store.unfinished() if self.store else []
        return missing_units(plan, self._contexts(plan, manifest), stored, unfinished, self.shard, self.device)

    def missing(self, plan: Plan) -> list[Unit]:
        """Writes nothing."""
        manifest = self._manifest(plan)
        return self._missing(plan, self._examined(plan, manifest) if self.store else manifest)

    @contextmanager
    def working(self, cluster: str | Client = None, progress: bool = False) -> Iterator[None]:
        self._shows_progress = progress
        with ExitStack() as stack:
            if cluster is None:
                self.device.require()
            else:
                self._client = stack.enter_context(dask_client(cluster))
            if self.store:
                stack.enter_context(self.store.claimed(f"shard-{self.shard[0] + 1}-of-{self.shard[1]}"))
            yield

    def _compute(self, units: list[Unit], keep: Keep) -> None:
        seconds = SAVE_SECONDS if self.store else math.inf
        with _progress_bar(sum(unit.updates for unit in units), self._shows_progress) as report:
            if self._client is None:
                on_threads(units, self.workers, keep, report, seconds)
            else:
                on_cluster(units, self._client, keep, report, seconds)
        self.computed += sum(unit.runs for unit in units)

    def _in_memory(self, plan: Plan) -> Results:
        manifest, parts = self._manifest(plan), list[Part]()
        self._compute(self._missing(plan, manifest), parts.append)  # type: ignore[arg-type]
        return Results(Assembly(parts, manifest.order).table, manifest, None, self.computed)

    def _filled(self, store: Store, plan: Plan) -> Manifest:
        """Once the directory holds this shard's share of the plan."""
        ours = self._manifest(plan)
        manifest = self._examined(plan, ours)
        store.begin(manifest)
        while units := self._missing(plan, manifest):
            self._compute(units, store.add)
            # Other processes may have added parts meanwhile, from other versions of the user's files.
            if (latest := self._examined(plan, ours)) != manifest:
                store.record(manifest := latest)
        if begun := store.unfinished():
            stored = without_overlap(store.split(manifest)[0])
            for each in begun:
                if all(among(seeds_of(each.progress.seeds), stored.get(i, NONE)).all() for i in each.progress.ids):
                    store.discard(each.name)
        return manifest

    def results(self, plan: Plan) -> Results:
        """All that the directory holds once the plan is complete, with its tables written."""
        if not (store := self.store):
            return self._in_memory(plan)
        # A second round is needed only if reading the parts for the tables finds one damaged.
        while True:
            manifest = self._filled(store, plan)
            if self.shard[1] > 1 and any(each.missing for each in group_statuses(store, manifest)):
                # The last shard to finish writes the tables.
                return store.results(self.computed, lazily=True)
            damaged = store.n_damaged
            results = store.results(self.computed, write=True)
            if store.n_damaged == damaged:
                results.superseded_runs = sum(part.header.timing.runs for part in store.split(results.manifest)[1])
                return results

    def runs(self, plan: Plan) -> pa.Table:
        """A table that has the plan's runs and perhaps others. None is written, so the cost follows the plan's size."""
        if not (store := self.store):
            return self._in_memory(plan).arrow("runs")
        ids = {each for group in plan.groups for each in group.ids}
        while True:
            manifest, damaged = self._filled(store, plan), store.n_damaged
            parts = [part for part in store.split(manifest)[0] if not ids.isdisjoint(part.ids)]
            assembly = store.assembled(manifest, parts)
            if store.n_damaged == damaged:
                return assembly.table("runs")
