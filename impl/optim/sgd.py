"""Stochastic gradient descent."""

import numpy as np

from impl import backend
from impl.autograd.tensor import wrap
from impl.backend import Array
from impl.optim.optimizer import Group, Optimizer, Params, State, check_options


class SGD(Optimizer):
    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
    ) -> None:
        """`foreach` and `fused` choose among torch's loops. Ours is always one fused pass."""
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "dampening": dampening,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
            "maximize": maximize,
        }
        super().__init__(params, defaults)

    def _validate(self, group: Group) -> None:
        check_options(group, non_negative=("lr", "momentum", "weight_decay"))
        if group["nesterov"] and (group["momentum"] == 0 or group["dampening"] != 0):
            raise ValueError("nesterov needs a momentum and no dampening")

    def _update(self, weight: Array, grad: Array, state: State, group: Group) -> None:
        velocity, dampening = None, group["dampening"]
        if group["momentum"]:
            if state.get("momentum_buffer") is None:
                state["momentum_buffer"] = wrap(np.zeros_like(weight, order="C"))
                dampening = 0  # torch starts from the undampened gradient
            velocity = state["momentum_buffer"]._array
        backend.of(weight).sgd_update(
            weight,
            grad,
            velocity,
            float(group["lr"]),
            float(group["momentum"]),
            float(dampening),
            float(group["weight_decay"]),
            bool(group["nesterov"]),
            bool(group["maximize"]),
        )
