"""Settings × seeds of one program, taken through a schedule in launches short enough to interrupt."""

import math
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from fastgtd.codegen.block import JOB, Arrays, Launch
from fastgtd.codegen.layout import Place
from fastgtd.codegen.packing import aligned, rounded_up
from fastgtd.codegen.plan import KernelPlan
from fastgtd.codegen.protocols import NEVER
from fastgtd.devices import Device
from fastgtd.devices.base import Buffer, Kernel
from fastgtd.engine.start import RunState
from fastgtd.evaluation.exact import EvaluationTables
from fastgtd.evaluation.schedule import Schedule, events
from fastgtd.ir.leaves import Table

LAUNCH_SECONDS = 0.05


class Snapshot(NamedTuple):
    """All that a simulation needs in order to go on, in any layout and on any device."""

    now: int
    state: np.ndarray
    diverged_at: np.ndarray
    curves: np.ndarray


class Simulation:
    """Made by `simulate`. A run's number is setting × seeds + seed."""

    def __init__(
        self,
        plan: KernelPlan,
        device: Device,
        schedule: Schedule,
        source: np.ndarray,
        truth: EvaluationTables,
        state: RunState,
    ) -> None:
        self.plan, self.device, self.schedule, self.now = plan, device, schedule, 0
        self.n_settings, self.n_seeds = state.words.shape[:2]
        self.diverged_at = np.full(self.n_settings * self.n_seeds, NEVER)
        self._capacity, self._truth = device.capacity(plan), truth

        started = time.perf_counter()
        self._kernel = self._compiled(len(source))
        self.compile_seconds = time.perf_counter() - started
        self._arrays = Arrays(
            device.upload(source),
            device.upload(truth.words),
            None,
            device.upload(state.words.reshape(-1)),
            device.upload(self.diverged_at),
            None,
            device.upload(self._scratch()),
        )
        # On the device, as [run, checkpoint, error].
        self.curves = device.empty(self.diverged_at.size * len(schedule.checkpoints) * len(plan.monitor.errors))
        self._state: RunState | None = state
        self._blocks: dict[str, np.ndarray] = {}
        self._n_arranged = -1

    def _compiled(self, source_words: int) -> Kernel:
        return self.device.compile(self.plan, source_words)

    def _scratch(self) -> np.ndarray:
        plan, (starts, constant_words) = self.plan, self.plan.constants
        blocks = self.diverged_at.size if plan.layout.per_thread else 1
        scratch = aligned(constant_words + blocks * plan.block_words(self._capacity) + 1)
        for node, start in starts.items():
            assert isinstance(node.value, Table)
            scratch[start : start + node.shape.size] = node.value.values
        return scratch

    @property
    def state(self) -> RunState:
        """After changing it, call `commit`."""
        if self._state is None:
            words = self.device.download(self._arrays.state)
            self._state = RunState(self.plan, words.reshape(self.n_settings, self.n_seeds, -1))
        return self._state

    def commit(self) -> None:
        self._arrays = self._arrays._replace(state=self.device.upload(self.state.words.reshape(-1)))

    def variable(self, name: str) -> np.ndarray:
        return self.state.variable(name)

    def snapshot(self) -> Snapshot:
        return Snapshot(self.now, self.state.words, self.diverged_at, self.device.download(self.curves))

    def restore(self, snapshot: Snapshot) -> None:
        self.now, self.state.words[:], self.diverged_at = snapshot.now, snapshot.state, snapshot.diverged_at.copy()
        self.commit()
        self._arrays = self._arrays._replace(diverged_at=self.device.upload(self.diverged_at))
        self.curves = self.device.upload(snapshot.curves.copy())

    def _arranged(self) -> dict[str, np.ndarray]:
        """The live runs, cut into blocks."""
        alive, layout = (self.diverged_at == NEVER).reshape(self.n_settings, self.n_seeds), self.plan.layout
        if self._n_arranged != np.count_nonzero(alive):
            seed, setting = np.nonzero(alive.T)
            order, groups, self._n_arranged = setting * self.n_seeds + seed, np.bincount(seed), len(seed)
            if layout.seed is Place.LOOP:
                # A seed's last run fills the rest of its chunk.
                copies = np.ones_like(order)
                copies[np.cumsum(groups)[groups > 0] - 1] += -groups[groups > 0] % layout.lanes
                order = np.repeat(order, copies)
            groups = groups if layout.seed is Place.BLOCK else np.array([len(order)])
            rank = np.arange(len(order)) - np.repeat(np.cumsum(groups) - groups, groups)
            # Even blocks, since a small last one has too few runs to overlap.
            n_blocks = -(-groups // self._capacity)
            sizes = rounded_up(-(-groups // np.maximum(n_blocks, 1)), layout.lanes)
            starts = np.flatnonzero(rank % np.repeat(sizes, groups) == 0)
            self._blocks = {"order": order, "bounds": np.append(starts, len(order))}
        return self._blocks

    @property
    def is_finished(self) -> bool:
        return self.now == self.schedule.steps or not (self.diverged_at == NEVER).any()

    def advance(self, stop: int) -> None:
        """To step `stop`, or until every run has diverged."""
        while self.now < stop and not self.is_finished:
            self._launch(min(stop, self.now + self.schedule.longest_launch(self.now)))

    def _launch(self, stop: int) -> None:
        self._run_kernel(stop, events(self.schedule, self.now, stop), self.curves, len(self.schedule.checkpoints))

    def _run_kernel(self, stop: int, due: Mapping[str, np.ndarray], curves: Buffer, n_points: int) -> None:
        schedule, blocks = self.schedule, self._arranged()
        launch = Launch(self.now, stop, schedule.steps, schedule.check_stride, n_points, self._capacity)
        job = self.device.upload(JOB.write({"launch": launch, **blocks, **due}))
        self._kernel(self._arrays._replace(job=job, curves=curves), len(blocks["bounds"]) - 1)
        self.now, self.diverged_at, self._state = stop, self.device.download(self._arrays.diverged_at), None

    def finish(
        self,
        seconds_per_update: float = 1e-8,
        report: Callable[[int], None] = lambda _: None,
        seconds: float = math.inf,
    ) -> None:
        """Take every run to its end, or as far as `seconds` allow.

        `report` hears how many updates have been done or spared, and may raise to stop.
        """
        steps, size, deadline = self.schedule.steps, self.diverged_at.size, time.perf_counter() + seconds
        # Short launches first, so that runs which diverge early give up their lanes early.
        span = int(min(max(LAUNCH_SECONDS / (seconds_per_update * size), 1), 1024))
        while not self.is_finished:
            began, started = self.now, time.perf_counter()
            self.advance(min(steps, began + min(span, self.schedule.longest_launch(began))))
            report(((steps if self.is_finished else self.now) - began) * size)
            elapsed, span = time.perf_counter() - started, self.now - began
            if started + elapsed > deadline:
                return
            if elapsed < LAUNCH_SECONDS:
                room = LAUNCH_SECONDS / elapsed
                span *= 2 if (self.diverged_at > began).any() or room < 4 else 4 if room < 16 else 16
            elif elapsed > 4 * LAUNCH_SECONDS:
                span = max(span // 2, 1)

    @property
    def updates(self) -> int:
        return int(np.where(self.diverged_at == NEVER, self.now, self.diverged_at).sum())
