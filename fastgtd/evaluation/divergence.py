"""Inside the kernel: the divergence check."""

import math
from functools import reduce
from operator import add

from fastgtd.codegen.block import Block
from fastgtd.codegen.emit import Chunk
from fastgtd.codegen.protocols import DIVERGED_AT, NEVER
from fastgtd.evaluation.probes import estimates
from fastgtd.ir import operations as ops
from fastgtd.ir.assembler import Value, Variable
from fastgtd.ir.nodes import ZERO, Node

STATISTICS = (
    "threshold",
    "scale",
    DIVERGED_AT,
    "peak",
    # The latest finite magnitude, and its step.
    "magnitude",
    "magnitude_at",
    # The magnitudes at the last two powers of two. The growth rate starts from the earlier.
    "late_magnitude",
    "early_magnitude",
    "early_at",
)


def check(block: Block, t: Value) -> Value:
    code, plan, lanes = block.code, block.plan, block.layout.lanes
    any_diverged, is_milestone = Variable(code, False), (t & (t - 1)).equals(0)
    for index in block.chunks():
        # A sum is not finite if any term is not, whereas a maximum can pass over a NaN.
        largest, total = Variable(code, 0.0, lanes), Variable(code, 0.0, lanes)
        for policy in code.loop(plan.sampler.shape.policies):
            for _, estimate in estimates(block, index, policy, plan.program.estimate):
                size = abs(estimate)
                largest.set((largest.get() < size).where(size, largest.get()))
                total.set(total.get() + size)
            zeros = block.plain_chunk(index, policy).scalars([_times_zero(each) for each in plan.program.state])
            total.set(total.get() + reduce(add, zeros))
        magnitude = (total.get() < math.inf).where(largest.get(), math.inf)

        run = block.plain_chunk(index)
        run.cells("peak")[0] = _larger(run.cells("peak")[0], magnitude)
        is_within = (magnitude < math.inf) & (magnitude <= run.cells("threshold")[0] * run.cells("scale")[0])
        for is_eventful in code.either(is_milestone | (~is_within).any()):
            if is_eventful:
                any_diverged.set(any_diverged.get() | _judge(run, magnitude, t, is_milestone & (t > 0)).any())
            else:
                run.cells("magnitude")[0], run.cells("magnitude_at")[0] = magnitude, t.as_float()
    return any_diverged.get()


def _larger(a: Value, b: Value) -> Value:
    return (a < b).where(b, a)


def _times_zero(variable: Node) -> Node:
    """0, unless some element is not finite."""
    rows, length = variable.shape
    by_column = ops.DOT_ROWS(variable, ZERO, value=rows) if rows else variable
    return ops.DOT(by_column, ZERO, value=length) if length else ops.MULTIPLY(variable, ZERO)


def _judge(run: Chunk, magnitude: Value, t: Value, at_power_of_two: Value) -> Value:
    """Bring the statistics up to date, and give the lanes that diverge now."""
    old, now = {name: run.cells(name)[0] for name in STATISTICS}, t.as_float()
    scale = t.equals(0).where(_larger(old["scale"], magnitude), old["scale"])
    is_finite = magnitude < math.inf
    diverges = (~is_finite | (magnitude > old["threshold"] * scale)) & old[DIVERGED_AT].equals(NEVER)
    marks = is_finite & at_power_of_two
    run.cells("scale")[0] = scale
    for name, when, value in (
        (DIVERGED_AT, diverges, now),
        ("magnitude", is_finite, magnitude),
        ("magnitude_at", is_finite, now),
        ("late_magnitude", marks, magnitude),
        ("early_magnitude", marks, old["late_magnitude"]),
        ("early_at", marks, 0.5 * now),
    ):
        run.cells(name)[0] = when.where(value, old[name])
    return diverges
