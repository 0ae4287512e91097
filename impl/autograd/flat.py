"""One flat buffer for the gradients of many parameters, so that one collective carries them all.

Backward writes each gradient straight into its slice. None of this shows: once user code has been
given a `.grad`, that memory is left to it and the next step writes to a new buffer.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from impl.autograd.graph import Leaf, Slot
from impl.autograd.tensor import Tensor, wrap
from impl.backend import Array, dispatch


class _Storage:
    """The memory itself. Leaves refer to it, so it must not refer to them."""

    def __init__(self, like: Array, shapes: list[tuple[int, ...]]) -> None:
        self._shapes = shapes
        self._ends = list(itertools.accumulate(map(math.prod, shapes), initial=0))
        self._allocate(like)

    def claim(self, index: int) -> Array:
        if self._lent:
            self._allocate(self.flat)
        return self.slices[index]

    def lend(self) -> None:
        self._lent = True

    def _allocate(self, like: Array) -> None:
        self.flat = np.empty_like(like, shape=self._ends[-1])
        spans = zip(itertools.pairwise(self._ends), self._shapes, strict=True)
        self.slices = [self.flat[start:stop].reshape(shape) for (start, stop), shape in spans]
        self._lent = False


class FlatGradients:
    """The gradients of leaf tensors of one element type, side by side."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self.leaves = [parameter._as_leaf() for parameter in parameters]
        self._storage = _Storage(parameters[0]._array, [each.shape for each in parameters])
        for index, leaf in enumerate(self.leaves):
            leaf.slot = Slot(functools.partial(self._storage.claim, index), self._storage.lend)

    def gather(self) -> Tensor:
        """All the gradients as one tensor, to be changed in place. A missing one is zero there."""
        # A gradient lies elsewhere if the user assigned it, or kept it and went on adding to it.
        if self._strays():
            self._storage.claim(0)
        self._gathered = self._strays()
        for grad, place in self._gathered:
            dispatch(np.copyto, place, 0 if grad is None else grad)
        return wrap(self._storage.flat)

    def scatter(self) -> None:
        """Let the change show in every gradient."""
        gathered, self._gathered = self._gathered, []
        for grad, place in gathered:
            if grad is not None:
                dispatch(np.copyto, grad, place)
        for leaf in self.leaves:
            leaf.version.count += 1

    def places(self) -> Iterator[tuple[Leaf, Array]]:
        return zip(self.leaves, self._storage.slices, strict=True)

    def _strays(self) -> list[tuple[Array | None, Array]]:
        return [(leaf.grad, place) for leaf, place in self.places() if leaf.grad is not place]
