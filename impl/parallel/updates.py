"""The end of a step: clipping by the whole model's norm, and the optimiser's update."""

from collections.abc import Collection, Iterable

import impl
import impl.distributed as dist
from impl import Tensor, optim
from impl.distributed.groups import Group
from impl.nn.clipping import clip_grad_norm_, gradients_of, scale_down


def update(
    optimizer: optim.Optimizer,
    max_norm: float | None,
    spread: Collection[Tensor] | None = None,
    group: Group = None,
) -> None:
    clip(optimizer, max_norm, spread, group)
    optimizer.step()


def clip(
    optimizer: optim.Optimizer,
    max_norm: float | None,
    spread: Collection[Tensor] | None = None,
    group: Group = None,
) -> None:
    """In `group`, no other rank holds what this one has of the `spread` parameters.

    Of each other parameter, all have a copy.
    """
    if max_norm is None:
        return
    parameters = list(optimizer._parameters())
    if spread is None:
        clip_grad_norm_(parameters, max_norm)
        return
    own = set(spread)
    total = _squares(each for each in parameters if each in own).to(parameters[0].device)
    dist.all_reduce(total, group=group)
    total = total + _squares(each for each in parameters if each not in own)
    scale_down(gradients_of(parameters), total.sqrt(), max_norm)


def _squares(parameters: Iterable[Tensor]) -> Tensor:
    norms = (each.norm().double() for each in gradients_of(parameters) if each.numel())
    return sum((each * each for each in norms), impl.zeros((), dtype=impl.float64))
