"""The most multiply-adds that a core can do."""

from numba import njit, types
from numba.extending import intrinsic

from fastgtd.devices.cpu import register_lanes
from fastgtd.ir.assembler import Code, Value, Variable

CHAINS = 12


@intrinsic
def _multiply_adds(_, rounds, factor):
    def write(context, builder, signature, args):
        code = Code(builder)
        chains = [Variable(code, code.counting(chain, register_lanes()), register_lanes()) for chain in range(CHAINS)]
        for _ in code.loop(Value(code, args[0])):
            for chain in chains:
                chain.set(chain.get().fma(Value(code, args[1]), 1.0))
        return sum(chain.get().lane(lane) for chain in chains for lane in range(register_lanes())).raw

    return types.float64(types.int64, types.float64), write


@njit
def peak_job(rounds):
    """Independent chains of full-width fused multiply-adds, and nothing else."""
    return _multiply_adds(rounds, 0.5 + 1 / (rounds + 2))


def peak_operations(rounds):
    return rounds * CHAINS * register_lanes()
