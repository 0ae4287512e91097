"""How an in-place change to one tensor reaches the history of all that share its memory.

A view remembers its parent and the op that made it. A change to a view is carried up those links,
and becomes part of the history of the base, the tensor that owns the memory. Every view then
derives its history from the base's again, when it is next used.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from impl.autograd import tensor as core
from impl.autograd.mode import enable_grad
from impl.ops import layout
from impl.ops.op import Op, Shape

if TYPE_CHECKING:
    from impl.autograd.tensor import Tensor


class View(NamedTuple):
    """How a view was made from its parent: `op(parent, *args)`."""

    parent: Tensor
    op: Op | None  # None if gradients cannot pass: it was made under `no_grad` or by a `Function`
    args: tuple[Any, ...]  # the op's arguments after the parent
    rewrites: int  # the value of `Version.rewrites` when this view's history was derived
    parent_shape: Shape  # the shape that `args` refer to, which `squeeze_` or the like may change


def lineage(tensor: Tensor) -> list[Tensor]:
    """Return a list of the tensor, its parent and so on, which ends with the base."""
    chain = [tensor]
    while view := chain[-1]._view:
        chain.append(view.parent)
    return chain


def refresh(tensor: Tensor) -> None:
    """Derive a view's history again if an in-place change has rewritten its base's.

    Call this before reading a tensor's `_grad_fn`, `_edge` or `_requires_grad`.
    """
    rewrites = tensor._version.rewrites
    if tensor._view is None or tensor._view.rewrites == rewrites:
        return
    for link in reversed(lineage(tensor)):
        view = link._view
        if view and view.rewrites != rewrites:
            if link._requires_grad or view.parent._requires_grad:
                with enable_grad():
                    parent = _in_shape(view.parent, view.parent_shape)
                    derived = core.apply(_op_of(view), parent, *view.args)
                if derived._requires_grad:
                    link._take_history(derived)
                else:
                    link._drop_history()
            link._view = view._replace(rewrites=rewrites)


def require_rewritable(tensor: Tensor) -> None:
    """Raise if autograd cannot record an in-place change to `tensor`.

    It cannot for a leaf that requires grad, a view of one, or a view whose op was not recorded.
    """
    *views, base = lineage(tensor)
    if base._requires_grad and base._grad_fn is None:
        raise RuntimeError(
            f"{'a view of ' * bool(views)}a leaf that requires grad cannot be used in an in-place "
            "operation. Update parameters under impl.no_grad(), or change a clone."
        )
    if tensor._version.is_cut and tensor._requires_grad and not base._requires_grad:
        raise RuntimeError(
            "a view that was made before its base called detach_ cannot be used in an in-place "
            "operation. Change a clone, or make the view again."
        )
    for view in views:
        _op_of(view._view)


def rewrite(tensor: Tensor, source: Tensor) -> None:
    """Record in the history of `tensor`'s base that `source` has been copied into `tensor`."""
    base = tensor
    while view := base._view:
        base = view.parent
        parent = _in_shape(base, view.parent_shape)
        source = core.apply(layout.write_through, parent, source, view.op, view.args)
        source = _in_shape(source, base._array.shape)
    base._take_history(source)
    base._version.rewrites += 1
    refresh(tensor)  # It must have its new history before the base can be detached.


def replace_by_view(tensor: Tensor, change: Callable[[Tensor], Tensor]) -> None:
    """Give `tensor` the shape of `change(tensor)`, which only adds or drops dimensions of size 1.

    A base stays a base. A view becomes a view of a stand-in for what it was before.
    """
    refresh(tensor)
    former = tensor.detach()
    former._view = tensor._view
    former._take_history(tensor)
    with enable_grad():  # Even under `no_grad`, a history must fit its tensor's shape.
        changed = change(former)
    tensor._array = changed._array
    tensor._take_history(changed)
    if tensor._view:
        tensor._view = changed._view
    elif tensor._requires_grad:  # From now on, the gradients of its views pass the new node.
        tensor._version.rewrites += 1


def _in_shape(tensor: Tensor, shape: Shape) -> Tensor:
    """Return `tensor`, or a view of it if it does not have `shape`."""
    return tensor if tensor._array.shape == shape else tensor.view(shape)


def _op_of(view: View | None) -> Op:
    """Return the op that made a view. Raise if it was not recorded."""
    if view is None or view.op is None:
        raise RuntimeError(
            "a view that was made under no_grad or returned by a Function cannot take part in an "
            "in-place operation that autograd records. Use a clone of it."
        )
    return view.op
