"""The optimiser's parameters, kept in step with a model whose layers are added or replaced."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from impl import Tensor, nn, optim
from impl.torch_objects import unwrapped

Groups = Sequence[Sequence[Tensor]]


def shapes_of(weights: Mapping[str, Any]) -> dict[str, Any]:
    """Return the shape of each tensor in a `state_dict`, which says whether another one fits it."""
    return {name: tensor.shape for name, tensor in weights.items()}


def groups_of(optimizer: optim.Optimizer) -> list[list[Tensor]]:
    """List the optimiser's parameters, group by group."""
    return [[*group["params"]] for group in optimizer.param_groups]


def names_in_groups(model: nn.Module, optimizer: optim.Optimizer) -> list[list[str]]:
    """Name the optimiser's parameters as the model does, group by group."""
    names: dict[Tensor, str] = {parameter: name for name, parameter in model.named_parameters()}
    return [[names[each] for each in group] for group in groups_of(optimizer)]


def regroup(optimizer: optim.Optimizer, groups: Groups) -> None:
    """Make those the optimiser's groups. It forgets its state for any other parameter."""
    optimizer = unwrapped(optimizer)  # A facade has no list of groups of its own.
    known = optimizer.param_groups
    known[len(groups) :] = []
    known += [dict(optimizer.defaults) for _ in groups[len(known) :]]
    for group, parameters in zip(known, groups, strict=True):
        group.setdefault("params", [])[:] = map(unwrapped, parameters)
    trained = {each for group in known for each in group["params"]}
    for each in optimizer.state.keys() - trained:
        if not isinstance(each, str):  # An optimiser may also keep values under a name.
            del optimizer.state[each]


def follow_model(
    model: nn.Module, optimizer: optim.Optimizer, earlier: Collection[Tensor]
) -> list[str]:
    """Drop from the optimiser what has left the model since it had the `earlier` parameters.

    Return the names of the new parameters that want a gradient but are not in the optimiser.
    """
    present, trained = set(model.parameters()), set(optimizer._parameters())
    if not trained <= {*present, *earlier}:
        raise ValueError(
            "the optimiser has a parameter that is not in the model, so it would not be kept in "
            "step. Make it a member of the model."
        )
    if not trained <= present:
        regroup(optimizer, [[x for x in group if x in present] for group in groups_of(optimizer)])
    known = trained.union(earlier)
    return [name for name, x in model.named_parameters() if x.requires_grad and x not in known]
