"""Reading a small table at a different place in each lane, which AVX-512 does without leaving its registers."""

from dataclasses import replace

from llvmlite import ir

from fastgtd.ir.assembler import INT32, Memory, Value

LANES = 8


def table_size(count: int) -> int:
    """What a table of `count` entries is padded to."""
    return max(1 << (count - 1).bit_length(), LANES)


def lookup(table: Memory, index: Value, size: int) -> Value:
    """Floats or 32-bit integers, from a table with a `table_size`."""
    code = table.code
    if not code.permutes or index.width != LANES:
        return code.packed([table[index.lane(lane)] for lane in range(index.width)])
    is_narrow = table.element == INT32
    one, two, width = ("si", "d", 2 * LANES) if is_narrow else ("df", "pd", LANES)
    if size > 2 * width:
        half = size // 2
        return (index & half).equals(0).where(lookup(table, index, half), lookup(table.at(half), index, half))

    # Narrow entries land in the low half of each lane.
    places = code.builder.bitcast(index.raw, ir.VectorType(INT32, width)) if is_narrow else index.raw
    # Lifted out of the loop, the table would only push other values out of the registers.
    table = replace(table, is_constant=False)
    first = table.raw_load(0, width)
    if size > width:
        found = code.call(
            f"llvm.x86.avx512.vpermi2var.{two}.512", first.type, first, places, table.raw_load(width, width)
        )
    else:
        found = code.call(f"llvm.x86.avx512.permvar.{one}.512", first.type, first, places)
    return Value(code, code.builder.bitcast(found, index.raw.type)) & 0xFFFFFFFF if is_narrow else Value(code, found)
