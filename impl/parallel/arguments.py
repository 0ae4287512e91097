"""Checks of the model, the optimiser and other arguments, made before any rank communicates."""

import inspect
import math
from collections.abc import Iterable
from typing import Any

from impl import Tensor, dtypes, nn, optim
from impl.arguments import is_number
from impl.devices import CPU, device
from impl.torch_objects import Facade, is_torch


def require_trainable(model: Any, optimizer: Any, schedule: Any, loss_fn: Any) -> None:
    """Raise TypeError or ValueError unless the model, optimiser, schedule and loss fit together."""
    expected = ("model", model, nn.Module), ("optimizer", optimizer, optim.Optimizer)
    for name, value, kind in expected:
        if not isinstance(value, kind):
            given = f"{type(value).__module__}.{type(value).__name__}"
            raise TypeError(f"{name} must be a rankwise {kind.__name__}, not {given}")
    require_plain_step(optimizer)
    if any(hasattr(module, "_is_sharded") for module in model.modules()):
        raise ValueError(
            "the model has been split among ranks already. Build a new one, and load the whole "
            "state_dict into it."
        )
    if not set(optimizer._parameters()) <= set(model.parameters()):
        raise ValueError(
            "the optimiser has a parameter that is not in the model, so it would not be kept in "
            "step. Make it a member of the model."
        )
    model_device(model)
    if schedule is not None and getattr(schedule, "optimizer", None) is not optimizer:
        raise ValueError("schedule must be a learning-rate schedule of the same optimiser")
    if not callable(loss_fn) or isinstance(loss_fn, type):
        raise TypeError("loss_fn must be a function or a loss, such as nn.CrossEntropyLoss()")
    if (reduction := getattr(loss_fn, "reduction", "mean")) not in ("mean", "batchmean"):
        raise ValueError(f'loss_fn must give a batch\'s mean, but its reduction is "{reduction}"')
    _require_same_framework(model, loss_fn)


def require_plain_step(optimizer: Any) -> None:
    """Raise ValueError if the `step` of an optimiser, ours or torch's, needs an argument."""
    kind = type(optimizer)
    try:
        inspect.signature(kind.step).bind(optimizer)
    except TypeError:
        raise ValueError(
            f"{kind.__name__}.step needs an argument, such as a closure, but the trainer computes "
            "one gradient for each step. Use another optimiser."
        ) from None


def _require_same_framework(model: nn.Module, function: Any) -> None:
    """Raise TypeError if a loss function is plainly of another framework than the model."""
    package = str(getattr(function, "__module__", "")).partition(".")[0]
    if isinstance(model, Facade):
        if package == "impl" or isinstance(function, nn.Module):
            raise TypeError("the model is torch's, so loss_fn must be too, and not rankwise's")
    elif package == "torch" or is_torch(function, "Module"):
        raise TypeError("the model is rankwise's, so loss_fn must be too, and not torch's")


def float_type(model: nn.Module) -> dtypes.dtype:
    """Return the type of the model's first floating-point parameter, which its inputs are given."""
    return next((x.dtype for x in model.parameters() if x.is_floating_point()), dtypes.float32)


def model_device(model: nn.Module) -> device:
    """Return the device of the model's parameters, or raise ValueError if they are on several."""
    first, *others = dict.fromkeys(parameter.device for parameter in model.parameters()) or [CPU]
    if others:
        raise ValueError(f"the model must be on one device, but is on {first} and {others[0]}")
    return first


def norm_limit(value: Any) -> float | None:
    """Return `max_grad_norm` as a float or None, or raise ValueError unless it is above 0."""
    if not (value is None or (is_number(value) and 0 < value < math.inf)):
        raise ValueError(f"max_grad_norm must be a number above 0, got {value!r}")
    return value and float(value)


def require_elementwise(strategy: str, optimizer: optim.Optimizer) -> None:
    """Raise ValueError unless the optimiser can update a shard of a parameter without the rest.

    An optimiser says so with its attribute `elementwise`. Without that, only the built-in `step`
    is taken to be able to.
    """
    if getattr(optimizer, "elementwise", type(optimizer).step is optim.Optimizer.step):
        return
    kind = type(optimizer).__name__
    advice = f"If {kind} treats each element alone, give it the attribute elementwise = True"
    if hasattr(optimizer, "elementwise"):
        advice = f"{kind} needs each parameter whole, so use ddp or pipeline"
    raise ValueError(f"{strategy} gives the optimiser pieces of parameters. {advice}")


def require_untied_data(strategy: str, model: nn.Module) -> None:
    """Raise ValueError if two parameters share their `.data`, which sharding would untie."""
    arrays = [id(parameter._array) for parameter in model.parameters()]
    if len(set(arrays)) < len(arrays):
        raise ValueError(
            f"{strategy} would untie weights that share their .data. Tie the parameters "
            "themselves, as in b.weight = a.weight"
        )


def require_one_dtype(strategy: str, parameters: Iterable[Tensor]) -> None:
    """Raise ValueError unless the trained parameters have one dtype, as one flat buffer needs."""
    types = {str(parameter.dtype) for parameter in parameters if parameter.requires_grad}
    if len(types) != 1:
        found = " and ".join(sorted(types)) or "none"
        raise ValueError(f"{strategy} needs trained parameters of one type, and found {found}")
