"""Tensor: an array with a place in the graph, and `apply`, which runs an op on tensors."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from impl import dtypes
from impl.autograd import engine, shapes
from impl.autograd.graph import Edge, Leaf, Node, OpNode, Version
from impl.autograd.methods import arithmetic, inplace, layout, reductions
from impl.autograd.mode import grad_mode
from impl.backend import Array, dispatch
from impl.backend.dispatch import observe
from impl.ops.op import Op

_UNCHANGING = Version()  # of an op's extras, which no tensor can reach


class Tensor:
    """An n-dimensional array that can record how it was computed. Make one with `impl.tensor`."""

    _array: Array
    _version: Version
    _requires_grad = False
    _edge: Edge  # set once the tensor takes part in a graph
    _leaf: Leaf | None = None
    _grad_fn: Node | None = None
    _grad: Tensor | None = None  # the object last returned by `.grad`
    _grad_of: Leaf | None = None  # set on that object

    def __init__(self, data: Any) -> None:
        """A float32 tensor of the given values."""
        if not isinstance(data, list | np.ndarray):  # a tuple or a number may be meant as a size
            raise TypeError("Tensor takes a list. Use impl.tensor(values) or impl.zeros(size).")
        self._array = dispatch(np.array, data, np.float32)
        self._version = Version()

    @property
    def shape(self) -> tuple[int, ...]:
        return self._array.shape

    @property
    def ndim(self) -> int:
        return self._array.ndim

    @property
    def dtype(self) -> dtypes.dtype:
        return dtypes.BY_NUMPY[self._array.dtype]

    def dim(self) -> int:
        return self._array.ndim

    def numel(self) -> int:
        return self._array.size

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[shapes.position(dim, self.ndim)]

    def __len__(self) -> int:
        return len(self._array)

    # Ops

    add = __add__ = __radd__ = arithmetic.add
    sub = __sub__ = arithmetic.sub
    mul = __mul__ = __rmul__ = arithmetic.mul
    div = __truediv__ = arithmetic.div
    neg = __neg__ = arithmetic.neg
    pow = __pow__ = arithmetic.power
    matmul = __matmul__ = arithmetic.matmul
    __rsub__ = arithmetic.rsub
    __rtruediv__ = arithmetic.rdiv
    eq = arithmetic.equal
    ne = arithmetic.not_equal
    to = arithmetic.to

    sum = reductions.total
    mean = reductions.mean
    argmax = reductions.argmax

    clone = layout.clone
    reshape = layout.reshape
    view = layout.view
    flatten = layout.flatten
    transpose = layout.transpose
    T = property(layout.reverse_dims)
    __getitem__ = layout.getitem

    __setitem__ = inplace.setitem
    add_ = __iadd__ = inplace.add_
    sub_ = __isub__ = inplace.sub_
    mul_ = __imul__ = inplace.mul_
    div_ = __itruediv__ = inplace.div_
    copy_ = inplace.copy_
    fill_ = inplace.fill_
    zero_ = inplace.zero_

    def __eq__(self, other: object) -> Any:
        return self.eq(other) if arithmetic.is_operand(other) else NotImplemented

    def __ne__(self, other: object) -> Any:
        return self.ne(other) if arithmetic.is_operand(other) else NotImplemented

    __hash__ = object.__hash__
    __array_priority__ = 1000  # so that `np.float32(2) * tensor` comes to us

    # Autograd

    @property
    def requires_grad(self) -> bool:
        return self._requires_grad

    @requires_grad.setter
    def requires_grad(self, required: bool) -> None:
        self.requires_grad_(required)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        if self._grad_fn is not None:
            if not requires_grad:
                raise RuntimeError("only a leaf can stop requiring gradients. Use detach().")
        elif requires_grad:
            if not self.dtype.is_floating_point:
                raise RuntimeError(f"only floating-point tensors have gradients, not {self.dtype}")
            self._edge = self._as_leaf(), 0, self.shape
        self._requires_grad = bool(requires_grad)
        if self._leaf:
            self._leaf.frozen = not requires_grad
        return self

    @property
    def grad_fn(self) -> Node | None:
        return self._grad_fn

    @property
    def is_leaf(self) -> bool:
        return self._grad_fn is None

    @property
    def grad(self) -> Tensor | None:
        leaf = self._leaf
        if leaf is None or leaf.grad is None:
            return None
        if leaf.slot:
            leaf.slot.lend()
        if self._grad is None or self._grad._version is not leaf.version:
            self._grad = wrap(leaf.grad, leaf.version)
            self._grad._grad_of = leaf
        return self._grad

    @grad.setter
    def grad(self, grad: Tensor | None) -> None:
        leaf = self._as_leaf()
        if grad is None:
            leaf.grad = None
        else:
            self._require_same_form(grad, "grad")
            leaf.grad, leaf.version, grad._grad_of = grad._array, grad._version, leaf
        self._grad = grad

    @property
    def data(self) -> Tensor:
        return wrap(self._array)

    @data.setter
    def data(self, data: Tensor) -> None:
        self._require_same_form(data, "data")
        if self._grad_of and self._grad_of.grad is self._array:
            self._grad_of.grad = data._array
        self._array = data._array

    def detach(self) -> Tensor:
        return wrap(self._array, self._version)

    def backward(self, gradient: Tensor | None = None, retain_graph: bool | None = None) -> None:
        if not self._requires_grad:
            raise RuntimeError("backward on a tensor that does not require grad")
        if gradient is not None:
            gradient = gradient.to(self.dtype) if isinstance(gradient, Tensor) else gradient
            self._require_same_form(gradient, "gradient")
            seed = gradient._array
        elif self._array.size == 1:
            seed = dispatch(_one_like, self._array)
        else:
            raise RuntimeError(f"backward on shape {self.shape} needs a gradient of that shape")
        engine.backward(self._edge, seed, bool(retain_graph))

    def _zero_grad(self, set_to_none: bool) -> None:
        if set_to_none and self._leaf:
            self._leaf.grad = self._grad = None
        elif self.grad is not None:
            self.grad.zero_()

    def _as_leaf(self) -> Leaf:
        if self._leaf is None:
            self._leaf = Leaf()
        return self._leaf

    def _attach(self, node: Node, output: int) -> None:
        self._grad_fn, self._requires_grad = node, True
        self._edge = node, output, self._array.shape

    def _require_same_form(self, other: Tensor, role: str) -> None:
        if not isinstance(other, Tensor):
            raise TypeError(f"{role} must be a tensor, not {type(other).__name__}")
        if (other.dtype, other.shape) != (self.dtype, self.shape):
            raise RuntimeError(
                f"{role} must be {self.dtype} {self.shape}, got {other.dtype} {other.shape}"
            )

    # Python and NumPy values

    def item(self) -> Any:
        if self._array.size != 1:
            raise RuntimeError(f"a tensor with {self._array.size} elements is not one number")
        return observe(self._array).item()

    def tolist(self) -> Any:
        return observe(self._array).tolist()

    def numpy(self) -> Array:
        """The same memory as a NumPy array."""
        if self._requires_grad and grad_mode.enabled:
            raise RuntimeError("this tensor requires grad. Use tensor.detach().numpy().")
        return observe(self._array).view()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype=dtype, copy=copy)

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if self.ndim == 0 else super().__format__(spec)

    def __iter__(self) -> Iterator[Tensor]:
        return (self[row] for row in range(len(self)))

    def __repr__(self) -> str:
        parts = [np.array2string(self._array, separator=", ", precision=4, prefix="tensor(")]
        if self.dtype not in (dtypes.float32, dtypes.int64, dtypes.bool_):
            parts.append(f"dtype={self.dtype}")
        if self._requires_grad:
            parts.append(f"grad_fn={self._grad_fn}" if self._grad_fn else "requires_grad=True")
        return f"tensor({', '.join(parts)})"

    def __getstate__(self) -> tuple[Array, bool]:
        """A copy is a leaf with the same values. It has no graph, gradient or flat buffer."""
        return self._array, self._requires_grad

    def __setstate__(self, state: tuple[Array, bool]) -> None:
        self._array = np.require(state[0], requirements="W")
        self._version = Version()
        self.requires_grad_(state[1])


def _one_like(single: Array) -> Array:
    """What `np.ones_like` gives for one element, in less time."""
    return np.array(1, single.dtype, ndmin=single.ndim, like=single)


def wrap(array: Array, version: Version | None = None) -> Tensor:
    """A tensor over `array`. Pass the version of the tensor that it shares memory with."""
    tensor = Tensor.__new__(Tensor)
    tensor._array = array
    tensor._version = version or Version()
    return tensor


def apply(op: Op, *args: Any) -> Tensor:
    """Run an op on tensors and plain values, and add it to the graph if a gradient is wanted."""
    # Both lists follow `op.names`. A value that is no tensor has no version.
    values: list[Any] = []
    versions: list[Version | None] = []
    wanted = False
    for arg in args:
        if isinstance(arg, Tensor):
            values.append(arg._array)
            versions.append(arg._version)
            wanted |= arg._requires_grad
        else:
            values.append(arg)
            versions.append(None)

    results = dispatch(op.forward, *values)
    result = results[0] if op.extras else results
    is_view = op.may_be_view and np.may_share_memory(result, values[0])
    out = wrap(result, versions[0] if is_view else None)
    if not (wanted and op.gradients and grad_mode.enabled):
        return out

    values += results if op.extras else (result,)
    versions += [out._version] + [_UNCHANGING] * op.extras
    steps, guards = [], []
    for gradient in op.gradients:
        source = args[gradient.argument]
        if versions[gradient.argument] and source._requires_grad:
            saved = []
            for position, shape_only in gradient.reads:
                saved.append(values[position].shape if shape_only else values[position])
                if not shape_only and (version := versions[position]):
                    guards.append((version, version.count))
            steps.append((source._edge, gradient, saved))
    if steps:
        out._attach(OpNode(op.name, steps, guards), 0)
    return out
