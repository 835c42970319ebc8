"""Machine code for the processor: a function for one block of work, and the `@njit` loop that calls it on each.

Numba compiles a whole function under one lock and optimises it three times. So each block function is a library of
Numba's on its own, which one thread can write while another's is optimised, and one small loop serves them all.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import numba
import numpy as np
from llvmlite import binding, ir
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import CompileResult
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from fastgtd.devices import cache as kernel_cache
from fastgtd.ir import lookups
from fastgtd.ir.assembler import INT, Code, Memory, Value

# Writes the work on one block, given the arrays and the block's number.
Writer = Callable[[Sequence[Memory], Value], None]
# It takes each array's address and length, and the block. It gives 1 if it would have left an array.
BLOCK_FUNCTION = ir.FunctionType(INT, [INT.as_pointer(), INT])


@cache
def target() -> tuple[str, str]:
    """The processor that Numba compiles for, and its features."""
    name, features = numba.config.CPU_NAME, numba.config.CPU_FEATURES
    return (
        name or binding.get_host_cpu_name(),
        binding.get_host_cpu_features().flatten() if features is None else features,
    )


def register_lanes() -> int:
    return 8 if "+avx512f" in target()[1].split(",") else 4


class _Library(JITCodeLibrary):
    def _optimize_functions(self, module: object) -> None:
        """The pass over the whole module does it all again."""


@contextmanager
def _compiler() -> Iterator[Any]:
    with kernel_cache.NUMBA_LOCK, global_compiler_lock:
        yield cpu_target.target_context.codegen()


@cache
def _platform() -> tuple[str, str]:
    with _compiler() as codegen:
        return binding.get_process_triple(), str(codegen.target_data)


def _text(name: str, write: Writer, elements: Sequence[ir.Type]) -> str:
    module = ir.Module(name)
    module.triple, module.data_layout = _platform()
    function = ir.Function(module, BLOCK_FUNCTION, name)
    builder = ir.IRBuilder(function.append_basic_block())
    overrun = builder.append_basic_block() if numba.config.BOUNDSCHECK else None
    if overrun:
        ir.IRBuilder(overrun).ret(INT(1))
    code = Code(builder, overrun, permutes=register_lanes() == lookups.LANES)
    table = Memory(code, function.args[0], INT)
    arrays = [
        Memory(code, builder.inttoptr(table[2 * index].raw, each.as_pointer()), each, length=table[2 * index + 1])
        for index, each in enumerate(elements)
    ]
    with code.flushing_subnormals():
        write(arrays, Value(code, function.args[1]))
    builder.ret(INT(0))
    return str(module)


def _loaded(name: str, write: Writer, elements: Sequence[ir.Type]) -> tuple[Any, int]:
    """The library, and the address of its function."""
    file = kernel_cache.KernelFile(name)
    stored = file.read()
    text = _text(name, write, elements) if stored is None else ""
    with _compiler() as codegen:
        if stored is None:
            library = _Library(codegen, name)
            library.enable_object_caching()
            library.add_llvm_module(binding.parse_assembly(text))
            library.finalize()
            file.write(library.serialize_using_object_code)
        else:
            library = codegen.unserialize_library(stored)
        return library, library.get_pointer_to_function(name)


@intrinsic
def _call(_, function, arrays, block):  # type: ignore[no-untyped-def]
    def write(context: Any, builder: ir.IRBuilder, signature: Any, args: Sequence[ir.Value]) -> ir.Value:
        callee = builder.inttoptr(args[0], BLOCK_FUNCTION.as_pointer())
        return builder.call(callee, [builder.inttoptr(args[1], INT.as_pointer()), args[2]])

    return numba.int64(function, arrays, block), write


def _loop() -> kernel_cache.Dispatcher:
    def kernel(function: int, arrays: int, n_blocks: int) -> int:
        overruns = 0
        for block in range(n_blocks):
            overruns += _call(function, arrays, block)
        return overruns

    # It holds no array, so it needs none of Numba's runtime, which is slow to load.
    return numba.njit(nogil=True, no_cfunc_wrapper=True, _nrt=False)(kernel)


class NativeKernel:
    """`key` says all that the code depends on."""

    def __init__(self, key: object, write: Writer, elements: Sequence[ir.Type]) -> None:
        name = kernel_cache.name_for((key, target()))
        self.library, self._function = kernel_cache.once(name, lambda: _loaded(name, write, elements))
        self._loop = kernel_cache.compiled(
            target(),
            _loop,
            "i8(i8, i8, i8)",
            CompileResult._reduce,
            lambda context, payload: CompileResult._rebuild(context, *payload),
        )

    def __call__(self, arrays: Sequence[np.ndarray], n_blocks: int) -> None:
        assert all(each.flags.c_contiguous and each.itemsize == 8 for each in arrays)
        table = np.array([(each.ctypes.data, each.size) for each in arrays], np.int64)
        if self._loop(self._function, table.ctypes.data, n_blocks):
            raise IndexError("a kernel reached outside an array")
