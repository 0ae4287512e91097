"""The `powersgd` strategy: each gradient matrix travels as two thin factors (Vogels et al., 2019).

One round of power iteration finds them, starting from the last step's. What they miss is added to
the next gradient.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

import impl
import impl.distributed as dist
from impl import Tensor
from impl.parallel.arguments import whole
from impl.parallel.strategy import Gradients, Strategy


@dataclass
class PowerSGD(Strategy):
    rank: int = 4

    deviation = "it sends a low-rank approximation of the gradients"

    def __post_init__(self) -> None:
        whole("rank", self.rank)

    def reduce(self, gradients: Gradients) -> None:
        matrices = {name: x.flatten(1) for name, x in gradients.items() if self._gains(x)}
        others = [each for name, each in gradients.items() if name not in matrices]
        kept = [self._kept(name, each) for name, each in matrices.items()]
        # Each `m` is (rows, columns), its `p` (rows, rank), and its `q` (columns, rank).
        ms = [each["residual"].add_(x) for each, x in zip(kept, matrices.values(), strict=True)]
        ps = [m @ each["q"] for m, each in zip(ms, kept, strict=True)]
        _average([*ps, *others])
        ps = [impl.from_numpy(np.linalg.qr(p.numpy()).Q) for p in ps]
        qs = [m.T @ p for m, p in zip(ms, ps, strict=True)]
        _average(qs)
        for gradient, each, p, q in zip(matrices.values(), kept, ps, qs, strict=True):
            each["residual"] -= gradient.copy_(p @ q.T)
            each["q"] = impl.where(q.abs().amax(0) > 0, q, each["q"])  # zeros would stay so

    def _gains(self, gradient: Tensor) -> bool:
        """Whether the factors are smaller than the gradient."""
        if gradient.ndim < 2:
            return False
        return self.rank * sum(gradient.flatten(1).shape) < gradient.numel()

    def _kept(self, name: str, matrix: Tensor) -> dict[str, Tensor]:
        kept: dict[str, Tensor] = self.state.setdefault(name, {})
        if not kept:
            kept["residual"] = impl.zeros_like(matrix)
        if "q" not in kept or kept["q"].shape[1] != self.rank:
            same = impl.Generator().manual_seed(0)  # on every rank
            kept["q"] = impl.randn(matrix.shape[1], self.rank, dtype=matrix.dtype, generator=same)
        return kept


def _average(tensors: Sequence[Tensor]) -> None:
    """In place, by one all-reduce."""
    if tensors:
        joined = impl.cat([each.flatten() for each in tensors])
        dist.all_reduce(joined, dist.ReduceOp.AVG)
        parts = joined.split([each.numel() for each in tensors])
        for each, values in zip(tensors, parts, strict=True):
            each.copy_(values.view(each.shape))
