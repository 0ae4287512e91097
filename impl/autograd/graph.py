"""The nodes, leaves and edges of the backward graph.

The graph holds raw arrays, not tensors, and points only towards its leaves. So it has no reference
cycles, and is freed with the last tensor that was computed from it.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from impl.backend import Array, dispatch
from impl.backend.dispatch import require_eager
from impl.ops.layout import embed_slices
from impl.ops.op import Gradient

# Where a tensor's gradient goes: (target, which of its outputs the tensor is, the tensor's shape).
Edge: TypeAlias = "tuple[Node | Leaf, int, tuple[int, ...]]"
# A gradient on its way to a target: (edge, gradient, whether nothing else refers to its memory).
Delivery: TypeAlias = "tuple[Edge, Array, bool]"
# The targets that a pass for given inputs needs gradients for. None in a pass to all leaves.
Needed: TypeAlias = "Container[Node | Leaf] | None"

_births = itertools.count()


class Version:
    """A counter of in-place changes, shared by a tensor and all its views."""

    count = 0
    rewrites = 0  # how many of the changes also changed the history
    # Whether `detach_` has cut a history that views may still have. The next change takes theirs.
    is_cut = False


class Hooks:
    """The hooks on one tensor's gradient. Each is stored under the key of its `RemovableHandle`."""

    def __init__(self) -> None:
        self.filters: dict[int, Callable[[Array], tuple[Array]]] = {}  # may replace the gradient
        self.retained: Leaf | None = None  # holds `.grad` after `retain_grad`
        self.accumulated: dict[int, Callable[[], None]] = {}  # run after `.grad` is updated


class Target:
    """A node or a leaf: something that receives gradients in a backward pass.

    `birth` numbers the targets in the order of their creation. A target is older than every node
    that sends it a gradient.
    """

    birth: int
    outputs = 1
    hooks: defaultdict[int, Hooks] | None = None  # by the number of the output
    after_backward: tuple[Callable[[], None], ...] = ()  # run at the end of a pass that came here

    def __lt__(self, other: Target) -> bool:
        return self.birth < other.birth

    @property
    def has_hooks(self) -> bool:
        """Whether a hook has been registered, and has not been removed again."""
        return any(each.filters or each.accumulated for each in (self.hooks or {}).values())

    def hooks_of(self, output: int) -> Hooks:
        """Return the hooks of output number `output`, creating an empty set on first use."""
        if self.hooks is None:
            self.hooks = defaultdict(Hooks)
        return self.hooks[output]


class Leaf(Target):
    """The target that accumulates the gradient of a tensor that no op produced.

    A tensor that calls `retain_grad` keeps its gradient in one too.
    """

    def __init__(self) -> None:
        self.birth = next(_births)
        self.grad: Array | None = None
        self.version = Version()  # counts changes to `grad`; a new gradient gets a new one
        # A fixed buffer for each new gradient, under DDP and in a compiled step. Users get copies.
        self.slot: Array | None = None
        self.frozen = False  # the tensor has stopped requiring grad, but a graph may lead here
        self.is_private = False  # no graph reads `grad`, so an op may add to it in place

    def can_receive_now(self) -> bool:
        """Return whether a gradient can be stored as it arrives, before the leaf's turn.

        It cannot if there are hooks, which must see the complete gradient, or if there is an
        earlier `grad`, which a node may still read.
        """
        return self.grad is None and not self.hooks

    def can_add_in_place(self) -> bool:
        """Return whether an op's `adding` kernel may add straight into the existing `grad`."""
        return self.is_private and self.grad is not None and not (self.hooks or self.frozen)

    def accumulate(self, grad: Array) -> None:
        """Add the complete gradient from one pass, and then run the post-accumulate hooks."""
        self.receive(grad, False)
        if self.hooks and not self.frozen:
            for callback in list(self.hooks[0].accumulated.values()):
                require_eager("has a hook that runs once a gradient has been accumulated")
                callback()

    def receive(self, grad: Array, owned: bool) -> None:
        """Store `grad` if there is no gradient yet, and otherwise add it to the one there is.

        The array itself is kept only if it is `owned`, which means that nothing else refers to its
        memory. A frozen leaf ignores the call.
        """
        if self.frozen:
            return
        if self.grad is not None:
            dispatch(add_to, self.grad, grad)
            self.version.count += 1
            return
        if self.slot is None:
            self.grad = grad if owned else dispatch(np.copy, grad, "C")
        else:
            self.grad = self.slot
            if grad is not self.grad:
                dispatch(np.copyto, self.grad, grad)
        self.version = Version()


class Node(Target):
    """One call of an op or a `Function` in the graph. It is what `Tensor.grad_fn` returns."""

    released = False

    def __init__(self, name: str, inputs: list[Any], versions: list[tuple[Version, int]]) -> None:
        self.name = name
        self.birth = next(_births)
        self.inputs = inputs  # a tuple (edge, ...) for each input that needs a gradient
        self.saved_versions = versions  # each saved tensor's version, and its count then

    def __repr__(self) -> str:
        return f"<{self.name} backward>"

    def backward(self, grads: Sequence[Array | None], needed: Needed) -> Iterator[Delivery]:
        """Yield the gradients of the inputs, given those of the outputs.

        The engine delivers each before it asks for the next. Those not `needed` may be skipped.
        """
        raise NotImplementedError

    def release(self) -> None:
        """Free the saved tensors. The node cannot run again after that."""
        raise NotImplementedError


class OpNode(Node):
    """The node for a call of an `@op`. It runs the op's gradient kernels."""

    inputs: list[tuple[Edge, Gradient, list[Any]]]  # the list holds the gradient's saved values

    def backward(self, grads: Sequence[Array | None], needed: Needed) -> Iterator[Delivery]:
        """Yield each input's gradient, writing it straight into a leaf where the kernel can."""
        together = None  # The result of a kernel that computes several of them.
        for edge, gradient, saved in self.inputs:
            target, takes_out = edge[0], gradient.takes_out
            if needed is not None:
                if target not in needed:
                    continue
            elif gradient.adding and type(target) is Leaf and target.can_add_in_place():
                dispatch(gradient.adding, target.grad, grads[0], *saved)
                target.version.count += 1
                continue
            elif takes_out and type(target) is Leaf and target.can_receive_now():
                saved = saved if target.slot is None else [*saved, target.slot]
            if gradient.item is None:
                yield edge, dispatch(gradient.kernel, grads[0], *saved), takes_out
            else:
                together = together or dispatch(gradient.kernel, grads[0], *saved)
                yield edge, together[gradient.item], True

    def release(self) -> None:
        """Drop the values that were saved for the gradient kernels."""
        self.released = True
        for _, _, saved in self.inputs:
            saved.clear()


class SplitNode(Node):
    """One node for all the views that `split`, `chunk` or `unbind` make of a tensor.

    With a node for each view, every one of them would allocate a gradient of the full size.
    """

    inputs: list[tuple[Edge]]

    def __init__(self, edge: Edge, keys: Sequence[Any]) -> None:
        super().__init__("split", [(edge,)], [])
        self.outputs, self._keys = len(keys), keys

    def backward(self, grads: Sequence[Array | None], needed: Needed) -> Iterator[Delivery]:
        """Yield one full-size gradient, assembled from the gradients of the views."""
        ((edge,),) = self.inputs
        yield edge, dispatch(embed_slices, edge[2], self._keys, *grads), True


def add_to(total: Array, term: Array) -> None:
    """Add `term` to `total` in place."""
    total += term
