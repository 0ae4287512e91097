"""Adam and AdamW."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from impl import backend
from impl.autograd.tensor import Tensor, wrap
from impl.backend import Array
from impl.optim.optimizer import Group, Optimizer, Params, State, check_options


class Adam(Optimizer):
    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
    ) -> None:
        """`foreach` and `fused` choose among torch's loops. Ours is always one fused pass."""
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "decoupled_weight_decay": decoupled_weight_decay,
        }
        super().__init__(params, defaults)

    def _validate(self, group: Group) -> None:
        check_options(group, non_negative=("lr", "eps", "weight_decay"))
        if len(group["betas"]) != 2 or not all(0 <= beta < 1 for beta in group["betas"]):
            raise ValueError(f"betas must be two numbers in [0, 1), got {group['betas']}")

    def _update(self, weight: Array, grad: Array, state: State, group: Group) -> None:
        if not state:
            state["step"] = wrap(np.zeros((), np.float32))
            state["exp_avg"] = wrap(np.zeros_like(weight, order="C"))
            state["exp_avg_sq"] = wrap(np.zeros_like(weight, order="C"))
        if group["amsgrad"] and "max_exp_avg_sq" not in state:
            state["max_exp_avg_sq"] = wrap(np.zeros_like(weight, order="C"))
        if not isinstance(state["step"], Tensor):  # as old checkpoints have it
            state["step"] = wrap(np.array(state["step"], np.float32))
        step = state["step"]._array
        step += 1
        backend.of(weight).adam_update(
            weight,
            grad,
            state["exp_avg"]._array,
            state["exp_avg_sq"]._array,
            state["max_exp_avg_sq"]._array if group["amsgrad"] else None,
            *map(float, (step, group["lr"], *group["betas"], group["eps"], group["weight_decay"])),
            bool(group["decoupled_weight_decay"]),
            bool(group["maximize"]),
        )


class AdamW(Adam):
    """Adam that shrinks the weights itself, and not through their gradients."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
    ) -> None:
        options = (lr, betas, eps, weight_decay, amsgrad)
        super().__init__(params, *options, maximize=maximize, decoupled_weight_decay=True)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        super().load_state_dict(state_dict)
        for group in self.param_groups:  # also if the state was Adam's
            group["decoupled_weight_decay"] = True
