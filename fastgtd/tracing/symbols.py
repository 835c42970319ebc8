"""Stand-ins for numbers and arrays, which act as NumPy's do and record what is done to them."""

import inspect
import numbers
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NoReturn, Protocol

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import ArrayLike

from fastgtd.digests import digest_bytes
from fastgtd.errors import InputError
from fastgtd.ir.bounds import MODERATE
from fastgtd.ir.facts import Ranges
from fastgtd.ir.nodes import Node, constant
from fastgtd.tracing import arrays, indexing
from fastgtd.tracing.arrays import Array
from fastgtd.usercode import is_ours

# How each of NumPy's functions is traced; `functions.py` fills these.
UFUNCS: dict[np.ufunc, Callable[..., "Symbol"]] = {}
FUNCTIONS: dict[Callable[..., object], Callable[..., Any]] = {}
KINDS = {"b": bool, "i": int, "u": int, "f": float}
MOST_INDEX_VALUES = 32
# Of numbers, these make arrays with no axes, which can be changed in place.
NEVER_SCALAR = (np.where, np.array, np.asarray, np.copy, np.zeros_like, np.ones_like, np.full_like)


class Tracer(Protocol):
    def decide(self, condition: "Symbol") -> bool: ...
    def count_operation(self) -> None: ...


tracer: ContextVar[Tracer] = ContextVar("tracer")
# Told of each real array that was meant to receive a traced result, and could not.
on_lost_write: ContextVar[Callable[[np.ndarray], None]] = ContextVar("on_lost_write", default=lambda _: None)


def _forwarded(function: Any) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: function(self, *args, **kwargs)


class Symbol(NDArrayOperatorsMixin):
    """`origin` is a digest of the NumPy calls that made it, and owes nothing to how they are compiled.

    `is_python` marks what would be one of Python's own numbers, whose True + True is 2 where NumPy's is True.
    """

    is_cell = False  # an array with no axes, as opposed to a number

    def __init__(self, array: Array, origin: str = "", is_python: bool = False) -> None:
        self._array, self._origin, self.is_python = array, origin, is_python

    @classmethod
    def of(cls, node: Node, origin: str, kind: type = float) -> "Symbol":
        return cls(Array.of(node, tuple(size for size in node.shape if size), kind), origin)

    @property
    def array(self) -> Array:
        return self._array

    @property
    def origin(self) -> str:
        return self._origin

    def overwrite(self, array: Array, origin: str) -> None:
        self._array, self._origin = array, origin

    @property
    def memory(self) -> np.ndarray:
        """A real array that is laid out as this one would be, from which to learn when NumPy makes a copy."""
        return np.empty(self.shape, np.int8)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """To `isinstance` in anyone else's code, this is what it stands for."""
        if is_ours(sys._getframe(1).f_code.co_filename):
            return type(self)
        return np.ndarray if self.shape or self.is_cell else self.array.kind if self.is_python else self.dtype.type

    def __getattr__(self, name: str) -> NoReturn:
        if hasattr(np.ndarray, name) and not name.startswith("_"):
            raise InputError(f"The method .{name} cannot be compiled.")
        raise AttributeError(f"an array has no attribute '{name}'")

    shape = property(lambda self: self.array.shape)
    ndim = property(lambda self: len(self.shape))
    size = property(lambda self: self.array.size)
    dtype = property(lambda self: np.dtype(self.array.kind))
    T = property(np.transpose)
    sum, mean, max, min, argmax, argmin, any, all = map(
        _forwarded, (np.sum, np.mean, np.max, np.min, np.argmax, np.argmin, np.any, np.all)
    )
    dot, clip, ravel, transpose = map(_forwarded, (np.dot, np.clip, np.ravel, np.transpose))

    def copy(self, *_: object) -> "Symbol":
        return Symbol(self.array, self.origin, self.is_python)

    __copy__ = __deepcopy__ = copy

    def fill(self, value: Any) -> None:
        self[...] = value

    def flatten(self) -> "Symbol":
        return self.ravel().copy()

    def reshape(self, *shape: Any) -> "Symbol":
        return np.reshape(self, shape[0] if len(shape) == 1 else shape)  # type: ignore[return-value]

    def astype(self, dtype: Any, copy: bool = True) -> "Symbol":
        if not copy and dtype == self.dtype:
            return self
        if np.dtype(dtype) not in (np.float64, np.int64, np.bool_):
            raise InputError(f"A rule computes with float, int and bool, not with {np.dtype(dtype)}.")
        kind = KINDS[np.dtype(dtype).kind]
        return Symbol(arrays.cast(self.array, kind), origin_of("astype", self, kind.__name__))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, out: Any = None, **options: Any) -> Any:
        if any(isinstance(each, Selected) for each in inputs):
            return NotImplemented
        if ufunc not in UFUNCS:
            raise InputError(f"{_name(ufunc)} cannot be compiled.")
        if method != "__call__" or set(options) - {"where"} or (options and out is None):
            raise InputError(f"{_name(ufunc)} can be compiled only as a plain call, or with `out` and `where`.")
        operands = list(map(symbol, inputs))
        result = UFUNCS[ufunc](*operands)
        result = Symbol(result.array, origin_of(ufunc.__name__, *operands), result.is_python)
        if options:
            result = symbol(np.where(symbol(options["where"]), result, out[0]))
        return result if out is None else _into(out[0], result)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function not in FUNCTIONS:
            raise InputError(f"{_name(function)} cannot be compiled.")
        out = kwargs.pop("out", None)
        try:
            result = FUNCTIONS[function](*args, **kwargs)
        except TypeError:
            _require_arguments(function, args, kwargs)
            raise
        if type(result) is Symbol and not any(result is each for each in args):
            result = Symbol(result.array, origin_of(function.__name__, *args, *sorted(kwargs.items())))
            result.is_cell = function in NEVER_SCALAR
        return result if out is None else _into(out, result)

    def __invert__(self) -> Any:
        if self.is_python and self.array.kind is bool:
            raise InputError("For Python's own True and False, ~ gives −2 and −1. Use `not`.")
        return super().__invert__()

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a number has no len()")
        return self.shape[0]

    def __iter__(self) -> Iterator["Symbol"]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        index = self._checked(index)
        if isinstance(index, tuple):
            view = View(self, lambda whole: indexing.read(whole, index), index, self.memory[index])
            return view if view.shape else view.copy()
        if index.array.kind is bool:
            return Selected(self.copy(), index)
        return Symbol(indexing.read_at(self.array, index.array), origin_of("getitem", self, index))

    def __setitem__(self, index: Any, value: Any) -> None:
        index = self._checked(index)
        is_mask = isinstance(index, Symbol) and index.array.kind is bool
        value = Selected.spread(value, index) if is_mask else symbol(value)
        if isinstance(index, tuple):
            changed = indexing.written(self.array, index, value.array)
        else:
            changed = (indexing.masked if is_mask else indexing.written_at)(self.array, index.array, value.array)
        self.overwrite(changed, origin_of("setitem", self, index, value))

    def _checked(self, index: Any) -> "Symbol | indexing.Basic":
        """A mask, a position that the run computes, or an index that is known now."""
        if not self.shape:
            raise InputError("A number cannot be indexed.")
        if isinstance(index, Symbol | list) or np.ndim(index if isinstance(index, np.ndarray) else 0):
            given = symbol(index).copy()
            if (given.array.kind, given.shape) in ((bool, self.shape), (int, ())) and (given.shape or self.ndim == 1):
                return given
        parts = index if isinstance(index, tuple) else (index,)
        if any(isinstance(each, list | tuple | bool) or getattr(each, "ndim", 0) for each in parts):
            raise InputError("An index is a whole number, a slice, or a mask of the array's own shape.")
        return tuple(each.__index__() if hasattr(each, "__index__") else each for each in parts)

    def __bool__(self) -> bool:
        if self.size > 1:
            raise InputError("A whole vector is neither true nor false. Use np.where, np.minimum or np.maximum.")
        return tracer.get().decide(Symbol(arrays.reshaped(arrays.cast(self.array, bool), ()), self.origin))

    def __index__(self) -> int:
        """A whole number with few possible values is followed through each of them, as an `if` is."""
        low, high, *_ = Ranges(MODERATE, lambda _: True)(self.array.node)
        if self.shape or self.array.kind is not int or high - low > MOST_INDEX_VALUES:
            raise InputError(
                "This value is not known until the run, so it cannot index a list or be a loop's length, unless it is "
                f"a whole number with at most {MOST_INDEX_VALUES} values. Annotate a parameter as `n: int` to use it."
            )
        return next((value for value in range(int(low), int(high)) if self == value), int(high))

    def __int__(self) -> int:
        return self.astype(int).__index__()

    def __format__(self, _: str) -> str:
        return "<not known until the run>"

    def __float__(self) -> NoReturn:
        raise InputError(
            "This value is not known until the run, so `math`, float() and real arrays cannot take it. "
            "Use NumPy's functions, and np.zeros_like(step.x) for an array to write into."
        )

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise InputError(
            "This is not known until the run. Gather such values with np.array([...]), and choose with np.where."
        )


class View(Symbol):
    """Shares its elements with another array, so that a write to either shows in both."""

    def __init__(
        self,
        base: Symbol,
        read: Callable[[Array], Array],
        how: object,
        memory: np.ndarray,
        undo: Callable[[Array], Array] | None = None,
    ) -> None:
        """`how` is the index, unless `undo` gives the whole base back from the view."""
        self._base, self._read, self._how, self._undo, self.is_python = base, read, how, undo, False
        self._memory = memory
        self._seen: Array | None = None

    @property
    def memory(self) -> np.ndarray:
        return self._memory

    @property
    def array(self) -> Array:
        if self._seen is not (whole := self._base.array):
            self._seen, self._array = whole, self._read(whole)
        return self._array

    @property
    def origin(self) -> str:
        return origin_of("view", self._base, self._how)

    def overwrite(self, array: Array, origin: str) -> None:
        if self._undo:
            whole = self._undo(array)
        else:
            assert isinstance(self._how, tuple)
            whole = indexing.written(self._base.array, self._how, array)
        self._base.overwrite(whole, origin_of("write", self._base, self._how, origin))


class Selected(NDArrayOperatorsMixin):
    """v[mask]. Its length is not known until the run, so all of v is carried along."""

    def __init__(self, whole: Symbol, mask: Symbol) -> None:
        self.whole, self.mask = whole, mask

    @staticmethod
    def spread(value: Any, mask: Symbol) -> Symbol:
        if isinstance(value, Selected) and value.mask.array == mask.array:
            return value.whole
        if isinstance(value, Selected) or symbol(value).size > 1:
            raise InputError("v[mask] combines only with numbers, and with u[mask] for the same mask. Use np.where.")
        return symbol(value)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, out: Any = None) -> Any:
        if ufunc is np.matmul:
            return np.multiply(*inputs).sum()
        result = getattr(ufunc, method)(*(self.spread(each, self.mask) for each in inputs))
        if out and isinstance(out[0], Selected):
            _into(out[0].whole, result)
            return out[0]
        return Selected(result, self.mask)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise InputError(f".{name} of v[mask] cannot be compiled. Use np.where on all of v.")

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Symbol:
        if function.__name__ != "sum" or len(args) + len(kwargs) > 1:
            raise InputError(f"np.{function.__name__} of v[mask] cannot be compiled. Use np.where on all of v.")
        return self.sum()

    def __bool__(self) -> NoReturn:
        raise InputError("v[mask] is neither true nor false. Use np.any or np.all on all of v.")

    def sum(self) -> Symbol:
        return np.where(self.mask, self.whole, 0).sum()


def _name(function: Callable[..., object]) -> str:
    homes = (("np.", np), ("np.linalg.", np.linalg))
    return next((prefix for prefix, home in homes if hasattr(home, function.__name__)), "") + function.__name__


def _require_arguments(function: Callable[..., object], args: Any, kwargs: Any) -> None:
    signature = inspect.signature(FUNCTIONS[function])
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise InputError(
            f"Only {_name(function)}({', '.join(signature.parameters)}) can be compiled: {error}."
        ) from None


def _into(out: "Symbol | np.ndarray", result: Symbol) -> Symbol:
    if isinstance(out, np.ndarray):
        on_lost_write.get()(out)
        out = symbol(out)
        out.is_cell = True
    if not (out.shape or out.is_cell):
        # `a += b` only binds the name of a number anew.
        return result
    if not np.can_cast(result.dtype, out.dtype, "same_kind"):
        raise InputError(f"A result of {result.dtype} cannot be written into an array of {out.dtype}.")
    if result.shape == out.shape:
        out.overwrite(result.array._replace(kind=out.array.kind), result.origin)
    else:
        out[...] = result
    return out


def holds_symbols(value: object) -> bool:
    return isinstance(value, Symbol) or (isinstance(value, list | tuple) and any(map(holds_symbols, value)))


def symbol(value: "ArrayLike | Symbol") -> Symbol:
    if isinstance(value, Symbol):
        return value
    if isinstance(value, int | float):
        kind = bool if isinstance(value, bool) else int if isinstance(value, int) else float
        return Symbol(Array.of(constant(value), (), kind), repr(float(value)), not isinstance(value, np.generic))
    if isinstance(value, list | tuple) and holds_symbols(value):
        items = list(map(symbol, value))
        if len({each.shape for each in items}) > 1:
            raise InputError("The rows of an array must have equal lengths.")
        whole = arrays.reshaped(arrays.joined([each.array for each in items]), (len(items), *items[0].shape))
        return Symbol(whole, origin_of("array", *items))
    values = np.asarray(value) if isinstance(value, np.ndarray | np.generic | list | tuple | numbers.Real) else None
    if values is None or values.dtype.kind not in KINDS:
        raise InputError(f"A rule computes with numbers and arrays of them, not with {type(value).__name__}.")
    floats, shape = values.astype("<f8"), arrays.extent(values.shape)
    origin = digest_bytes([repr(values.shape).encode(), floats.tobytes()]) if values.shape else repr(float(floats))
    return Symbol(Array.of(arrays.table(floats, shape), values.shape, KINDS[values.dtype.kind]), origin)


def origin_of(*call: object) -> str:
    """Each call that a trace makes comes through here once, so it is counted here too."""

    def described(value: object) -> str:
        if isinstance(value, list | tuple):
            return f"[{','.join(map(described, value))}]"
        if isinstance(value, slice):
            return f"slice{described([value.start, value.stop, value.step])}"
        if isinstance(value, Symbol | np.ndarray | np.generic | int | float):
            return symbol(value).origin
        return np.dtype(value).name if isinstance(value, type | np.dtype) else repr(value)

    if current := tracer.get(None):
        current.count_operation()
    return digest_bytes([described(call).encode()])
