"""What a backward graph is made of.

It holds raw arrays and points only towards its leaves. So it has no cycles, and is freed with the
last tensor that came from it.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from impl.backend import Array, dispatch
from impl.ops.op import Gradient

# Where a tensor's gradient goes: the target, which of its outputs the tensor is, and its shape.
Edge: TypeAlias = "tuple[Node | Leaf, int, tuple[int, ...]]"
# A gradient on its way along an edge, and whether nothing else refers to its memory.
Delivery: TypeAlias = "tuple[Edge, Array, bool]"
Callbacks: TypeAlias = tuple[Callable[[], None], ...]

_births = itertools.count()


class Version:
    """Counts the in-place changes to a tensor and its views."""

    count = 0


class Slot(NamedTuple):
    """A leaf's place in a flat gradient buffer."""

    claim: Callable[[], Array]  # the memory to write a new gradient to
    lend: Callable[[], None]  # says that user code now holds that memory


class Leaf:
    """Collects the gradient of a tensor that no op produced."""

    def __init__(self) -> None:
        self.grad: Array | None = None
        self.version = Version()  # of `grad`; each new gradient has a new one
        self.slot: Slot | None = None
        self.frozen = False  # since the graph was built
        self.after_backward: Callbacks = ()  # run once a pass that came here has ended

    def receive(self, grad: Array, owned: bool) -> None:
        """The first gradient overwrites and later ones add. A borrowed array is never kept."""
        if self.frozen:
            return
        if self.grad is not None:
            dispatch(np.add, self.grad, grad, self.grad)
            self.version.count += 1
            return
        if self.slot is None:
            self.grad = grad if owned else dispatch(np.copy, grad, "C")
        else:
            self.grad = self.slot.claim()
            if grad is not self.grad:
                dispatch(np.copyto, self.grad, grad)
        self.version = Version()


class Node:
    """One op or `Function` call, as backward sees it."""

    def __init__(self, name: str, steps: list[Any], guards: list[tuple[Version, int]]) -> None:
        self.name = name
        self.birth = next(_births)
        self.outputs = 1
        self.after_backward: Callbacks = ()  # as for a leaf
        self.steps = steps  # one for each input that needs a gradient
        self.guards = guards  # of the saved tensors: each one's version, and its count when saved

    def __repr__(self) -> str:
        return f"<{self.name} backward>"

    def backward(self, grads: Sequence[Array | None]) -> Iterator[Delivery]:
        """Yield the inputs' gradients. The engine delivers each before it asks for the next."""
        raise NotImplementedError

    def release(self) -> None:
        """Free the saved tensors."""
        self.steps = []


class OpNode(Node):
    steps: list[tuple[Edge, Gradient, list[Any]]]  # with the values that the gradient reads

    def backward(self, grads: Sequence[Array | None]) -> Iterator[Delivery]:
        for edge, gradient, saved in self.steps:
            target, takes_out = edge[0], gradient.takes_out
            if takes_out and type(target) is Leaf and target.slot and target.grad is None:
                saved = [*saved, target.slot.claim()]  # write straight into the flat buffer
            yield edge, dispatch(gradient.kernel, grads[0], *saved), takes_out
