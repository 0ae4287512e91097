"""Traces NumPy code into a graph, by running it on `Symbol`s in place of arrays.

A symbol stands for values, and not for a layout. Asking it for a contiguous copy does nothing, and
an element-wise result keeps its operands' order in memory. Data is rearranged only for a `reshape`
that needs it, or where a kernel asks for it with `dense`. That is how the changes of layout between
neighbouring convolutions vanish.

Outside a `@fused` function, only operations that give NumPy's very bits can be traced. Anything
else raises `UntraceableError`, or `AttributeError` for a method that is missing, and the caller
then runs the NumPy code itself.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.lib.mixins import NDArrayOperatorsMixin

from impl.backend.faults import Fault
from impl.backend.graph import counting
from impl.backend.graph.nodes import (
    Buffer,
    Constant,
    Graph,
    Map,
    Native,
    Reduce,
    View,
    map_views,
)
from impl.backend.memory import Shape, dense_steps, extent

_BOOL, _F32, _F64 = map(np.dtype, "?fd")
_FLOATS = _F32, _F64
_NUMBERS = *_FLOATS, np.dtype("i4"), np.dtype("i8")
_PART_ELEMENTS, _MAX_PARTS = 1 << 15, 32  # A long sum is cut into parts, which threads can share.

# For each primitive, the dtypes of the operands that it takes. They have NumPy's names.
_EXACT = {
    **dict.fromkeys(("add", "subtract", "multiply", "negative", "absolute"), _NUMBERS),
    **dict.fromkeys(("less", "less_equal", "greater", "greater_equal"), _NUMBERS),
    **dict.fromkeys(("equal", "not_equal"), (*_NUMBERS, _BOOL)),
    **dict.fromkeys(("divide", "sqrt", "isnan", "isinf", "isfinite"), _FLOATS),
    **dict.fromkeys(("bitwise_and", "bitwise_or", "bitwise_xor", "invert"), (_BOOL,)),
}
# These round in their own way, or choose another of two zeros than NumPy does.
_INEXACT = dict.fromkeys(("exp", "log", "tanh", "erf", "maximum", "minimum"), _FLOATS)


class UntraceableError(TypeError):
    """NumPy code does something that a graph cannot hold."""


class Symbol(NDArrayOperatorsMixin):
    """A stand-in for a NumPy array, which adds to `graph` what is done to it."""

    __slots__ = ("graph", "view")

    def __init__(self, graph: Graph, view: View) -> None:
        self.graph, self.view = graph, view

    shape = property(lambda self: self.view.shape)
    dtype = property(lambda self: self.view.dtype)
    size = property(lambda self: self.view.size)
    ndim = property(lambda self: len(self.view.shape))
    itemsize = property(lambda self: self.view.dtype.itemsize)
    strides = property(lambda self: tuple(step * self.itemsize for step in self.view.steps))
    flags = property(lambda self: SimpleNamespace(c_contiguous=self.view.is_dense))
    T = property(lambda self: self.transpose())

    def __len__(self) -> int:
        return self.view.shape[0]

    def __bool__(self) -> bool:
        raise UntraceableError("a symbol has no value")

    def __array__(self, *args: Any, **options: Any) -> Any:
        raise UntraceableError("a symbol has no value")

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        if method != "__call__" or options:
            raise UntraceableError(f"this call of {ufunc.__name__} cannot be traced")
        kinds = [
            x.dtype if hasattr(x, "dtype") else _BOOL if type(x) is bool else type(x)
            for x in operands
        ]
        *inputs, result = ufunc.resolve_dtypes((*kinds, None))
        return self.apply(ufunc.__name__, operands, inputs, result)

    def __array_function__(self, function: Any, _: Any, args: Any, options: Any) -> Any:
        if function not in _FUNCTIONS:
            raise UntraceableError(f"{function.__name__} cannot be traced")
        return _FUNCTIONS[function](*args, **options)

    def __pow__(self, exponent: Any) -> Any:
        is_known = type(exponent) in (int, float) and exponent in _POWERS
        if not (is_known and self.graph.is_in_fused and self.dtype in _FLOATS):
            raise UntraceableError("this power cannot be traced")
        return _POWERS[exponent](self)

    def apply(self, primitive: str, operands: Any, inputs: Sequence[Any], result: Any) -> "Symbol":
        """Add an element-wise primitive, with its operands converted to the dtypes `inputs`."""
        known = _EXACT | _INEXACT if self.graph.is_in_fused else _EXACT
        if any(dtype not in known.get(primitive, ()) for dtype in inputs):
            raise UntraceableError(f"{primitive} cannot be traced for {inputs}")
        return self._map(primitive, list(map(_converted, operands, inputs)), result)

    def _map(self, primitive: str, operands: Sequence[View | Constant], dtype: Any) -> "Symbol":
        """Add a `Map`, which runs through memory in the order of an operand of its full size."""
        shape = np.broadcast_shapes(*(x.shape for x in operands if isinstance(x, View)))
        operands = [x.broadcast(shape) if isinstance(x, View) else x for x in operands]
        full = [x for x in operands if isinstance(x, View) and not x.repeats]
        leader = min(full, key=lambda view: view.buffer.is_external, default=None)
        order = leader.order() if leader else list(range(len(shape)))
        ordered = tuple(x.permuted(order) if isinstance(x, View) else x for x in operands)
        out = View.new(tuple(shape[dim] for dim in order), dtype)
        out = self.graph.add(Map(primitive, ordered, out))
        return Symbol(self.graph, out.permuted(sorted(range(len(order)), key=order.__getitem__)))

    # Copies

    def astype(self, dtype: Any, order: str = "K", copy: bool = True) -> "Symbol":
        """Convert to another dtype."""
        if (dtype := np.dtype(dtype)) == self.dtype:
            return self.copy() if copy else self
        from impl.backend.native.machine import CONVERTS_HALVES  # This loads LLVM.

        # Without the processor's own instructions, the code would call a function that is absent.
        may_cast_halves = self.graph.is_in_fused and CONVERTS_HALVES
        is_of_halves = {self.dtype.char, dtype.char} == {"e", "f"} and may_cast_halves
        is_known = self.dtype.kind in "biu" or self.dtype in _FLOATS
        widens = is_known and dtype in (*_FLOATS, _BOOL)
        if not (is_of_halves or widens or (self.dtype.kind in "biu" and dtype in _NUMBERS)):
            raise UntraceableError(f"a cast from {self.dtype} to {dtype} cannot be traced")
        return self._map("cast", [self.view], dtype)

    def copy(self, order: str = "C") -> "Symbol":
        """Return the values as they are now. That takes a copy only if they may change."""
        return self._map("copy", [self.view], self.dtype) if self.view.buffer.is_mutable else self

    def dense(self) -> "Symbol":
        """Return the same values, really contiguous in memory."""
        if self.view.is_dense:
            return Symbol(self.graph, self.view._replace(steps=dense_steps(self.shape)))
        out = View.new(self.shape, self.dtype)
        return Symbol(self.graph, self.graph.add(Map("copy", (self.view,), out)))

    def __setitem__(self, key: Any, values: Any) -> None:
        target = self[key].view
        if not target.buffer.is_mutable:
            raise UntraceableError("this symbol cannot be written to")
        source = _converted(values, self.dtype)
        if isinstance(source, View):
            if source.buffer.may_overlap(target.buffer):
                source = Symbol(self.graph, source).copy().view
            source = source.broadcast(target.shape).permuted(target.order())
        self.graph.nodes.append(Map("copy", (source,), target.permuted(target.order()), True))

    def in_memory(self, steps: Shape, may_keep_buffer: bool = True) -> "Symbol":
        """Return these values with those steps, in a buffer of their own that may be written to.

        With `may_keep_buffer`, nothing else has these values, so their buffer will do if it fits.
        """
        view, (start, length) = self.view, extent(self.shape, steps)
        is_own = may_keep_buffer and not view.buffer.is_external
        fills_buffer = (view.offset, view.buffer.nbytes) == (0, length * self.itemsize)
        if is_own and fills_buffer and view.has_steps(steps):
            view.buffer.is_mutable = True
            return Symbol(self.graph, view._replace(steps=steps))
        buffer = Buffer(length * self.itemsize, is_mutable=True)
        result = Symbol(
            self.graph, View(buffer, self.dtype, self.shape, steps, start * self.itemsize)
        )
        distinct = tuple(slice(None if step else 1) for step in steps)
        result[distinct] = self[distinct]
        return result

    def move_into(self, target: "Symbol") -> None:
        """Store these values, which nothing else will read, in `target`.

        A routine that has just made them writes there directly if it can, so `target` must not
        overlap what they are computed from.
        """
        here, there = (each.view.permuted(self.view.order()) for each in (self, target))
        last: Any = self.graph.nodes[-1] if self.graph.nodes else None
        is_just_made = isinstance(last, Native) and [x.buffer for x in last.writes] == [here.buffer]
        if not (is_just_made and here.is_whole and there.is_dense and there.shape == here.shape):
            target[...] = self
            return

        def moved(view: View) -> View:
            elsewhere = view._replace(buffer=there.buffer, offset=there.offset + view.offset)
            return elsewhere if view.buffer is here.buffer else view

        last.args, last.writes = map_views(moved, last.args), list(map(moved, last.writes))

    # Views

    def _viewed(self, make: Callable[[Any], Any]) -> "Symbol":
        """Return the view that NumPy's `make` would, by trying that on an array with no memory."""
        phantom = np.lib.stride_tricks.as_strided(_NOTHING, self.shape, self.view.steps)
        made = make(phantom)
        offset = self.view.offset + (made.ctypes.data - phantom.ctypes.data) * self.itemsize
        view = self.view._replace(shape=made.shape, steps=made.strides, offset=offset)
        return Symbol(self.graph, view)

    def __getitem__(self, key: Any) -> "Symbol":
        key = key if isinstance(key, tuple) else (key,)
        if not all(type(x) in (int, slice) or x is None or x is ... for x in key):
            raise UntraceableError("only basic indexing can be traced")
        return self._viewed(lambda array: array[key if ... in key else (*key, ...)])

    def reshape(self, *shape: Any, copy: bool | None = None) -> "Symbol":
        """Return the values in another shape. They are rearranged if they must be."""
        try:
            return self._viewed(lambda array: array.reshape(*shape, copy=False))
        except ValueError:
            return self.dense()._viewed(lambda array: array.reshape(*shape, copy=False))

    def ravel(self) -> "Symbol":
        """Return the values in one dimension."""
        return self.reshape(-1)

    def transpose(self, *dims: Any) -> "Symbol":
        """Permute the dimensions."""
        return self._viewed(lambda array: array.transpose(*dims))

    def swapaxes(self, first: int, second: int) -> "Symbol":
        """Exchange two dimensions."""
        return self._viewed(lambda array: array.swapaxes(first, second))

    def squeeze(self, dims: Any = None) -> "Symbol":
        """Remove dimensions of size 1."""
        return self._viewed(lambda array: array.squeeze(dims))

    # Reductions

    def sum(self, axis: Any = None, dtype: Any = None, keepdims: bool = False) -> "Symbol":
        """Sum in float64, in an order that depends on the shape alone."""
        if self.dtype == dtype == np.int64 and axis == tuple(range(self.ndim)):  # This is exact.
            out = empty(self, (1,) * self.ndim * keepdims)
            launch(counting.sum_integers, self.dense(), out, self.size, writes=[out])
            return out
        return self._reduced("sum", axis, keepdims).astype(dtype or self.dtype, copy=False)

    def max(self, axis: Any = None, keepdims: bool = False) -> "Symbol":
        """Return the largest value, or NaN if there is one."""
        return self._reduced("max", axis, keepdims)

    def _reduced(self, primitive: str, axis: Any, keepdims: bool) -> "Symbol":
        """Reduce over each run of neighbouring dimensions in turn, from the innermost on."""
        if not (self.graph.is_in_fused and self.dtype in _FLOATS):
            raise UntraceableError("this reduction cannot be traced")
        dims = range(self.ndim) if axis is None else normalize_axis_tuple(axis, self.ndim)
        if primitive == "max" and 0 in (self.shape[dim] for dim in dims):
            raise ValueError("no elements have a maximum")
        long = [dim for dim, size in enumerate(self.shape) if size != 1]
        runs = [(key, [*run]) for key, run in itertools.groupby(long, dims.__contains__)]
        result, shape = self, list(self.shape)
        for first, last in reversed([(run[0], run[-1] + 1) for reduced, run in runs if reduced]):
            sizes = map(math.prod, (shape[:first], shape[first:last], shape[last:]))
            result = result.reshape(*sizes)._over_middle(primitive)
            shape[first:last] = [1] * (last - first)
        kept = [size for dim, size in enumerate(shape) if keepdims or dim not in dims]
        return (result.copy() if result is self else result).reshape(kept)

    def _over_middle(self, primitive: str, may_cut: bool = True) -> "Symbol":
        outer, length, inner = self.shape
        dtype = _F64 if primitive == "sum" else self.dtype
        if not self.size:
            return _full_like(self, 0, dtype, shape=(outer, 1, inner))
        most = min(length * inner // _PART_ELEMENTS, _MAX_PARTS // outer, length // 16)
        span = -(-length // max(1, most)) if may_cut and inner > 1 else length
        out = View.new((outer, -(-length // span), inner), dtype)
        parts = Symbol(self.graph, self.graph.add(Reduce(primitive, (self.view,), out, span)))
        return parts if span == length else parts._over_middle(primitive, may_cut=False)


def empty(like: Symbol, shape: Sequence[int], dtype: Any = None) -> Symbol:
    """Return a new contiguous array in the graph of `like`, for one routine to fill."""
    return Symbol(like.graph, View.new(tuple(shape), np.dtype(dtype or like.dtype)))


def constant(like: Symbol, array: Any) -> Symbol:
    """Return a symbol in the graph of `like` for an array that never changes, such as a table."""
    return Symbol(like.graph, like.graph.constant(np.asarray(array, order="C")))


def launch(
    routine: Callable[..., None],
    *args: Any,
    writes: Sequence[Symbol],
    items: int = 1,
    cycles: float = 0,
    fault: Fault | None = None,
) -> None:
    """Add a launch of a routine, which gets a pointer for each symbol. See `native.runtime`."""
    graph = next(arg.graph for arg in (*writes, *args) if isinstance(arg, Symbol))
    views = [arg.view if isinstance(arg, Symbol) else arg for arg in args]
    graph.nodes.append(Native(routine, views, [x.view for x in writes], items, cycles, fault))


def _converted(operand: Any, dtype: Any) -> View | Constant:
    """Return an operand in `dtype`. An array is refused, since it may differ in the next run."""
    if isinstance(operand, Symbol):
        return operand.astype(dtype, copy=False).view
    if not isinstance(operand, int | float | np.generic):
        raise UntraceableError(f"{type(operand).__name__} cannot be traced")
    if dtype == np.float16:  # Numbers arrive as float64, and x86 has no instruction for that cast.
        raise UntraceableError("a number cannot be traced as float16")
    return Constant(dtype, np.array(operand, dtype).tobytes())


def _where(condition: Symbol, a: Any, b: Any) -> Symbol:
    dtype = np.result_type(*(x.dtype if isinstance(x, Symbol) else x for x in (a, b)))
    if dtype not in (*_NUMBERS, _BOOL):
        raise UntraceableError(f"where cannot be traced for {dtype}")
    operands = [_converted(condition, _BOOL), _converted(a, dtype), _converted(b, dtype)]
    return next(x for x in (condition, a, b) if isinstance(x, Symbol))._map(
        "where", operands, dtype
    )


def _argmax(a: Symbol, axis: int | None, keepdims: bool) -> Symbol:
    if not (axis == a.ndim - 1 and a.dtype in _FLOATS and 0 < a.shape[-1] < 1 << 30):
        raise UntraceableError("only the argmax of floats over the last dimension can be traced")
    out = empty(a, a.shape[:-1] + (1,) * keepdims, np.int64)
    args = a.dense(), out, a.shape[-1]
    launch(counting.argmax, *args, writes=[out], items=out.size, cycles=a.size / 4)
    return out


def _empty_like(like: Symbol, dtype: Any = None, order: str = "K", shape: Any = None) -> Symbol:
    """Return an array to be written to piece by piece, with the layout of `like` if it can."""
    shape = like.shape if shape is None else tuple(shape)
    dims = like.view.order() if len(shape) == like.ndim and order == "K" else range(len(shape))
    result = empty(like, [shape[dim] for dim in dims], dtype)
    result.view.buffer.is_mutable = True
    return result.transpose(np.argsort(dims)) if shape else result


def _full_like(like: Symbol, value: Any, *args: Any, **options: Any) -> Symbol:
    (result := _empty_like(like, *args, **options))[...] = value
    return result


def _concatenate(arrays: Sequence[Symbol], axis: int = 0) -> Symbol:
    (axis,), first = normalize_axis_tuple(axis, arrays[0].ndim), arrays[0]
    ends = list(itertools.accumulate(array.shape[axis] for array in arrays))
    shape = (*first.shape[:axis], ends[-1], *first.shape[axis + 1 :])
    result = _empty_like(first, np.result_type(*(array.dtype for array in arrays)), shape=shape)
    for array, end in zip(arrays, ends, strict=True):
        result[(*[slice(None)] * axis, slice(end - array.shape[axis], end))] = array
    return result


_NOTHING = np.empty(1, np.int8)
_POWERS: dict[float, Callable[[Any], Any]] = {
    0.5: np.sqrt,
    1: lambda a: a.copy(),
    2: lambda a: a * a,
    -0.5: lambda a: 1 / np.sqrt(a),
    -1: lambda a: 1 / a,
    -2: lambda a: 1 / (a * a),
}
_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.where: _where,
    np.copy: Symbol.copy,
    np.astype: Symbol.astype,
    np.max: Symbol.max,
    np.argmax: _argmax,
    np.broadcast_to: lambda a, shape: a._viewed(lambda array: np.broadcast_to(array, shape)),
    np.flip: lambda a, dims: a._viewed(lambda array: np.flip(array, dims) if a.ndim else array),
    np.moveaxis: lambda a, *dims: a._viewed(lambda array: np.moveaxis(array, *dims)),
    np.empty_like: _empty_like,
    np.full_like: _full_like,
    np.zeros_like: lambda like, *args, **options: _full_like(like, 0, *args, **options),
    np.concatenate: _concatenate,
    np.stack: lambda arrays: _concatenate([array[None] for array in arrays]),
}
