"""What a backward graph is made of. It holds raw arrays and points only towards its leaves, so it
has no cycles and is freed with the last tensor that came from it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from impl.backend import Array, dispatch
from impl.ops.op import Gradient


class Version:
    """Counts the in-place changes to a tensor and its views."""

    count = 0


class Edge(NamedTuple):
    """Where one tensor's gradient goes."""

    target: Node | Leaf
    output: int  # which of the target's outputs the tensor is
    shape: tuple[int, ...]


class Leaf:
    """Collects the gradient of a tensor that no op produced."""

    def __init__(self) -> None:
        self.grad: Array | None = None
        self.version = Version()  # of `grad`; each new gradient has a new one
        self.slot: Slot | None = None

    def vacant_slot(self) -> Array | None:
        """Where the next gradient may be written directly, if anywhere."""
        return self.slot.claim() if self.slot and self.grad is None else None

    def receive(self, grad: Array, owned: bool) -> None:
        """The first gradient overwrites and later ones add. A borrowed array is never kept."""
        if self.grad is not None:
            dispatch(np.add, self.grad, grad, self.grad)
            self.version.count += 1
            return
        slot = self.vacant_slot()
        if slot is None:
            self.grad = grad if owned else dispatch(np.copy, grad, "C")
        else:
            if grad is not slot:
                dispatch(np.copyto, slot, grad)
            self.grad = slot
        self.version = Version()


class Slot(NamedTuple):
    """A leaf's place in a flat gradient buffer."""

    claim: Callable[[], Array]  # the memory to write a new gradient to
    lend: Callable[[], None]  # says that user code now holds that memory


class Node:
    """One op or `Function` call, as backward sees it."""

    after_backward: tuple[Callable[[], None], ...] = ()  # run once a pass through here has ended
    outputs = 1

    def __init__(self, name: str, edges: list[Edge]) -> None:
        self.name = name
        self.edges = edges
        self.guards: list[tuple[Version, int]] = []  # the saved tensors' versions when saved
        self.released = False

    def __repr__(self) -> str:
        return f"<{self.name} backward>"

    def backward(self, grads: Sequence[Array | None]) -> Iterator[tuple[Array | None, bool]]:
        """Yield, edge by edge, a gradient and whether nothing else refers to its memory."""
        raise NotImplementedError

    def release(self) -> None:
        """Drop what was saved for backward, if anything was."""
        raise NotImplementedError

    def check(self) -> None:
        if self.released:
            raise RuntimeError(
                f"backward ran through {self.name} a second time, after its saved tensors were "
                "freed. Pass retain_graph=True to the first backward."
            )
        for version, saved_at in self.guards:
            if version.count != saved_at:
                raise RuntimeError(
                    f"a tensor that {self.name} saved for backward was modified by an in-place "
                    "operation. Change a clone of it, or call backward first."
                )


class OpNode(Node):
    def __init__(self, name: str) -> None:
        super().__init__(name, [])
        self.gradients: list[tuple[Gradient, list[Any]]] = []  # per edge, with what it reads

    def backward(self, grads: Sequence[Array | None]) -> Iterator[tuple[Array | None, bool]]:
        for (target, _, _), (gradient, saved) in zip(self.edges, self.gradients, strict=True):
            if gradient.takes_out:
                out = target.vacant_slot() if isinstance(target, Leaf) else None
                yield dispatch(gradient.kernel, grads[0], *saved, out), True
            else:
                yield dispatch(gradient.kernel, grads[0], *saved), False

    def release(self) -> None:
        if self.guards:
            self.gradients.clear()
            self.released = True
