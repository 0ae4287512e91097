"""`Tensor`, and `apply`, which runs an op on tensors and records it in the graph.

The class here has the members that concern autograd. It inherits the rest from `methods/table.py`.
"""

from __future__ import annotations

from typing import Any, Self, overload

import numpy as np

from impl import devices, dtypes
from impl.autograd import engine, hooks, passes, views
from impl.autograd.graph import Edge, Leaf, Node, OpNode, Version
from impl.autograd.methods.conversion import sizes_in
from impl.autograd.methods.operands import on_one_device, values_of
from impl.autograd.methods.table import Methods
from impl.autograd.mode import grad_mode
from impl.autograd.shapes import Size, resolve_dim
from impl.backend import Array, dispatch, memory, pickling
from impl.backend.dispatch import require_eager
from impl.ops.op import Op

_UNCHANGING = Version()  # the version of ops' extras, which no tensor can reach to change
_HOST_ARRAY = np.ndarray


class Tensor(Methods):
    """An n-dimensional array that can record how it was computed, to find gradients later.

    It holds a NumPy array on the CPU, or a CuPy array on a GPU, and follows torch's rules for
    broadcasting, dtypes, indexing and views. Methods whose names end in `_` work in place.

    Make one with `impl.tensor`, `impl.zeros`, `impl.randn` and the like. The class itself always
    gives float32: `Tensor([1, 2])` holds those values, and `Tensor(2, 3)` zeros of that shape.

    Unlike in torch, an expanded tensor cannot be changed in place, and a copied or pickled tensor
    is a leaf without a gradient or hooks.

    Examples:
        >>> x = impl.tensor([[1.0, 2.0], [3.0, 4.0]], requires_grad=True)
        >>> x.shape, x.dtype
        ((2, 2), impl.float32)
        >>> y = (x[0] * x[1]).sum()
        >>> y.item()
        11.0
        >>> y.backward()
        >>> x.grad
        tensor([[3., 4.],
                [1., 2.]])
    """

    _array: Array
    _version: Version
    _view: views.View | None = None
    _requires_grad = False
    _edge: Edge  # where its gradient goes; set once it requires grad
    _leaf: Leaf | None = None  # holds its gradient
    _grad_fn: Node | None = None
    _grad: Tensor | None = None  # the object last returned by `.grad`
    _grad_of: Leaf | None = None  # if this tensor is a `.grad`, the leaf that it belongs to

    def __init__(self, *args: Any) -> None:
        """Make a float32 tensor from a list of values, or one of zeros from sizes."""
        if (sizes := sizes_in("Tensor", args)) is None:
            self._array = dispatch(np.array, values_of(args[0]), np.float32)
        else:
            self._array = dispatch(np.zeros, sizes, np.float32)
        self._version = Version()

    @property
    def shape(self) -> Size:
        """The size of each dimension, as a tuple."""
        return Size(self._array.shape)

    @property
    def ndim(self) -> int:
        """The number of dimensions."""
        return self._array.ndim

    @property
    def dtype(self) -> dtypes.dtype:
        """The type of the elements, such as `impl.float32`."""
        return dtypes.BY_NUMPY.get(self._array.dtype) or dtypes.of(self._array.dtype)

    @property
    def device(self) -> devices.device:
        """The device that holds the elements: the CPU or one of the GPUs."""
        return memory.device_of(self._array)

    @property
    def is_cuda(self) -> bool:
        """Whether the tensor is on a GPU."""
        return self.device.type == "cuda"

    @property
    def T(self) -> Tensor:
        """A transposed view of a matrix. It raises for more than two dimensions; see `mT`."""
        return self.t()

    @property
    def mT(self) -> Tensor:
        """A view with the last two dimensions swapped, which transposes a batch of matrices."""
        return self.transpose(-2, -1)

    def dim(self) -> int:
        """Return the number of dimensions, as `ndim` does."""
        return self._array.ndim

    @overload
    def size(self, dim: None = None) -> Size: ...
    @overload
    def size(self, dim: int) -> int: ...
    def size(self, dim: int | None = None) -> Any:
        """Return the shape, or the size of dimension `dim` if one is given."""
        return self.shape if dim is None else self._array.shape[resolve_dim(dim, self.ndim)]

    def __len__(self) -> int:
        return len(self._array)

    @property
    def requires_grad(self) -> bool:
        """Whether ops on this tensor are recorded, so that backward can find its gradient.

        Assigning to it is the same as calling `requires_grad_`.
        """
        if self._view:
            views.refresh(self)
        return self._requires_grad

    @requires_grad.setter
    def requires_grad(self, required: bool) -> None:
        self.requires_grad_(required)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Set whether backward computes a gradient for this tensor, and return the tensor.

        Only a floating-point tensor can require grad, and only a leaf can stop requiring it.
        """
        if self.grad_fn is not None:
            if not requires_grad:
                raise RuntimeError("only a leaf can stop requiring gradients. Use detach().")
        elif requires_grad:
            if not self.dtype.is_floating_point:
                raise RuntimeError(f"only floating-point tensors have gradients, not {self.dtype}")
            self._edge, self._view = (self._as_leaf(), 0, self._array.shape), None
        self._requires_grad = bool(requires_grad)
        if self._leaf:
            self._leaf.frozen = not requires_grad
        return self

    @property
    def grad_fn(self) -> Node | None:
        """The graph's node for the op that produced this tensor, or None for a leaf."""
        views.refresh(self)
        return self._grad_fn

    @property
    def is_leaf(self) -> bool:
        """Whether no recorded op produced this tensor. Backward fills the `.grad` of leaves."""
        return self.grad_fn is None

    @property
    def grad(self) -> Tensor | None:
        """The gradient that backward passes have accumulated, or None if there is none yet.

        Only leaves get one, and tensors that have called `retain_grad`. Assign None to clear it, or
        a tensor of the same shape, dtype and device to replace it.
        """
        require_eager("uses .grad in a hook or a Function", inside_call=True)
        leaf = self._leaf
        if leaf is None or leaf.grad is None:
            return None
        if leaf.grad is leaf.slot:  # the next step overwrites the slot, so hand out a copy
            leaf.grad, leaf.version = dispatch(np.copy, leaf.grad), Version()
        if self._grad is None or self._grad._version is not leaf.version:
            self._grad = wrap(leaf.grad, leaf.version)
            self._grad._grad_of = leaf
        return self._grad

    @grad.setter
    def grad(self, grad: Tensor | None) -> None:
        require_eager("uses .grad in a hook or a Function", inside_call=True)
        leaf = self._as_leaf()
        if grad is None:
            leaf.grad = None
        else:
            self._require_same_spec(grad, "grad")
            leaf.grad, leaf.version, grad._grad_of = grad._array, grad._version, leaf
        self._grad = grad

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    @property
    def data(self) -> Tensor:
        """A tensor over the same memory that autograd knows nothing of.

        Backward does not notice an in-place change through it, so prefer `detach` or `no_grad`.
        Assigning to it makes this tensor use the memory of the assigned one.
        """
        return wrap(self._array)

    @data.setter
    def data(self, data: Tensor) -> None:
        """Use `data`'s memory. Only a leaf may change its shape, dtype or device this way.

        It then loses its gradient, but keeps its hooks.
        """
        if getattr(data, "_array", None) is not self._array:
            require_eager("assigns to .data")
        if self._grad_of and self._grad_of.grad is self._array:
            self._require_same_spec(data, "data")
            self._grad_of.grad = data._array
        elif not self.is_leaf or not isinstance(data, Tensor):
            self._require_same_spec(data, "data")
        elif self._leaf and data._spec() != self._spec():
            leaf = wrap(data._array).requires_grad_(self._requires_grad)._as_leaf()
            leaf.hooks, self._leaf = self._leaf.hooks, leaf
            self._edge = leaf, 0, data._array.shape
        self._array, self._view = data._array, None

    def detach(self) -> Tensor:
        """Return a tensor that shares this one's memory, but has no history and needs no grad.

        If it is changed in place, a backward pass that needs the old values raises.
        """
        return wrap(self._array, self._version)

    def detach_(self) -> Self:
        """Drop this tensor's history in place, so that it is a leaf without grad. Return it.

        What was computed from it earlier keeps its history. So do its views, until their memory is
        next changed. As in torch, a view itself is refused.

        Examples:
            >>> state = impl.ones(2, requires_grad=True) * 3
            >>> state.detach_()
            tensor([3., 3.])
        """
        if self._view:
            raise RuntimeError("a view cannot be detached in place. Use detach().")
        if self._grad_fn is None:
            return self.requires_grad_(False)
        self._drop_history()
        self._version.is_cut = True
        return self

    def backward(
        self,
        gradient: Tensor | None = None,
        retain_graph: bool | None = None,
        create_graph: bool = False,
        inputs: passes.Tensors | None = None,
    ) -> None:
        """Compute this tensor's gradient for each leaf that it depends on, and add it to `.grad`.

        Gradients add up from one call to the next, so clear them between training steps.

        Args:
            gradient: The gradient to start from, of this tensor's shape. For a tensor of one
                element it can be left out, and is then 1.
            retain_graph: Whether to keep the saved tensors, so that another pass can follow.
            create_graph: Must be False, since there are no gradients of gradients.
            inputs: If given, only these tensors get a `.grad`.

        Examples:
            >>> x = impl.tensor([1.0, 2.0], requires_grad=True)
            >>> (x * x).sum().backward()
            >>> x.grad
            tensor([2., 4.])
            >>> (x * 10).backward(impl.tensor([1.0, 0.0]))
            >>> x.grad
            tensor([12.,  4.])
        """
        if inputs is None and not create_graph:  # the usual case skips the general checks
            engine.backward([passes.seed(self, gradient)], bool(retain_graph))
        else:
            passes.backward(self, [gradient], retain_graph, create_graph, inputs=inputs)

    register_hook = hooks.register_hook
    register_post_accumulate_grad_hook = hooks.register_post_accumulate_grad_hook
    retain_grad = hooks.retain_grad

    @property
    def retains_grad(self) -> bool:
        """Whether this tensor is not a leaf, but keeps its gradient because of `retain_grad`."""
        node = self._grad_fn
        return bool(node and node.hooks and node.hooks[self._edge[1]].retained)

    def _zero_grad(self, set_to_none: bool) -> None:
        """Drop the gradient or fill it with zeros, without the copy that reading `.grad` makes."""
        leaf = self._leaf
        if leaf is None or leaf.grad is None:
            return
        if set_to_none:
            leaf.grad = self._grad = None
        else:
            wrap(leaf.grad, leaf.version).zero_()

    def _as_leaf(self) -> Leaf:
        """Return the `Leaf` that holds this tensor's gradient, creating it on first use."""
        if self._leaf is None:
            self._leaf = Leaf()
        return self._leaf

    def _attach(self, node: Node, output: int) -> None:
        """Record that this tensor is output number `output` of `node`."""
        self._grad_fn, self._requires_grad = node, True
        self._edge = node, output, self._array.shape

    def _take_history(self, other: Tensor) -> None:
        """Replace this tensor's history with `other`'s, if it has one. `retain_grad` carries on."""
        if other._grad_fn is None:
            return
        if retains := self.retains_grad:
            self._edge[0].hooks_of(self._edge[1]).retained = None
        self._attach(other._grad_fn, other._edge[1])
        if retains:
            self._edge[0].hooks_of(self._edge[1]).retained = self._leaf

    def _drop_history(self) -> None:
        """Make this tensor, which has a history, a leaf that needs no grad and holds no graph."""
        self._grad_fn, self._requires_grad = None, False
        del self._edge

    def _require_same_spec(self, other: Tensor, role: str) -> None:
        """Raise unless `other` has this tensor's dtype, shape and device. `role` names it."""
        if not isinstance(other, Tensor):
            raise TypeError(f"{role} must be a tensor, not {type(other).__name__}")
        if other.device != self.device:
            raise RuntimeError(f"{role} must be on {self.device}, but is on {other.device}")
        if other._spec() != self._spec():
            raise RuntimeError(
                f"{role} must be {self.dtype} {self.shape}, got {other.dtype} {other.shape}"
            )

    def _spec(self) -> tuple[Any, ...]:
        """Return the NumPy dtype, the shape and the device."""
        return self._array.dtype, self._array.shape, self.device

    def __getstate__(self) -> tuple[Array, bool, dict[str, Any]]:
        """Return what a copy or pickle keeps: values, `requires_grad` and users' attributes.

        The graph, the gradient and the hooks are left out, so the copy is a leaf.
        """
        added = {name: x for name, x in vars(self).items() if name not in Tensor.__annotations__}
        return pickling.outgoing(self._array), self._requires_grad, added

    def __setstate__(self, state: tuple[Array, bool, dict[str, Any]]) -> None:
        vars(self).update(state[2])
        self._array = pickling.incoming(state[0])
        self._version = Version()
        self.requires_grad_(state[1])


def wrap(array: Array, version: Version | None = None) -> Tensor:
    """Return a tensor over `array`, without a copy or a history.

    If the array shares memory with another tensor, pass that tensor's `version`.
    """
    tensor = Tensor.__new__(Tensor)
    tensor._array = array
    tensor._version = version or Version()
    return tensor


def apply(op: Op, *args: Any) -> Tensor:
    """Run an op on tensors and plain values, and record it in the graph if a gradient is needed.

    It converts no dtypes. `elementwise` in `methods/operands.py` does that, and then calls this.
    """
    # Both lists are in the order of `op.names`. A value that is not a tensor has no version.
    values: list[Any] = []
    versions: list[Version | None] = []
    enabled, needs_grad, off_host = grad_mode.value, False, False
    for arg in args:
        if isinstance(arg, Tensor):
            if arg._view is not None and enabled:
                views.refresh(arg)
            values.append(arg._array)
            versions.append(arg._version)
            needs_grad |= arg._requires_grad
            off_host |= type(arg._array) is not _HOST_ARRAY
        else:
            values.append(arg)
            versions.append(None)

    if off_host and (moved := on_one_device(op.name, args)) is not args:
        return apply(op, *moved)
    results = dispatch(op.forward, *values)
    result = results[0] if op.extras else results
    if op.may_be_view and (np.may_share_memory(result, values[0]) or not result.size):
        out = wrap(result, versions[0])
        how = op if enabled else None
        out._view = views.View(args[0], how, args[1:], out._version.rewrites, values[0].shape)
    else:
        out = wrap(result)
    if not (needs_grad and enabled and op.gradients):
        return out

    # Record a node. For each input that needs a gradient, save what that gradient reads.
    values += results if op.extras else (result,)
    versions += [out._version] + [_UNCHANGING] * op.extras
    inputs, saved_versions = [], []
    for gradient in op.gradients:
        source = args[gradient.argument]
        if versions[gradient.argument] and source._requires_grad:
            saved = []
            for index, shape_only in gradient.reads:
                saved.append(values[index].shape if shape_only else values[index])
                if not shape_only and (version := versions[index]):
                    saved_versions.append((version, version.count))
            inputs.append((source._edge, gradient, saved))
    if inputs:
        out._attach(OpNode(op.name, inputs, saved_versions), 0)
    return out
