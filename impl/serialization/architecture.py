"""Describing a model of built-in layers as plain data, to build it again without its code.

A layer is stored as its class's name and its constructor's arguments, because those are public and
do not change between releases. The description is a tree with three kinds of node:

- A layer has `layer`, `arguments`, `training`, and a node for each of its `members`.
- A tensor has `tensor` ("parameter" or "buffer") and `requires_grad`. Its values are stored apart
  from the tree, under its name in the `state_dict`.
- A layer or tensor that occurred before has only `same_as`, the path of its first occurrence.
"""

import inspect
from collections.abc import Mapping
from typing import Any

from impl import nn
from impl.autograd.tensor import Tensor
from impl.generator import temporary_generator
from impl.nn import functional
from impl.torch_objects import is_torch, unwrapped

Node = dict[str, Any]

_LAYERS = set(nn.__all__) - {"DataParallel"}  # That wrapper names a GPU of the saving machine.
_CONTAINERS = (
    *(nn.Sequential, nn.ModuleList, nn.ModuleDict),
    *(nn.ParameterList, nn.ParameterDict, nn.Identity),
)
# These arguments follow from the saved tensors, or have no meaning outside the saving process.
_UNSAVED_ARGUMENTS = ("device", "dtype", "process_group", "weight", "pos_weight", "bias")
# The arguments that are modules. A placeholder stands for each, until the saved members replace it.
_CHILD_ARGUMENTS: dict[type, tuple[str, ...]] = {
    nn.TransformerEncoder: ("encoder_layer",),
    nn.TransformerDecoder: ("decoder_layer",),
    nn.Transformer: ("custom_encoder", "custom_decoder"),
}
_ACTIVATIONS: dict[object, str] = {functional.relu: "relu", functional.gelu: "gelu"}


class UserCodeError(Exception):
    """The model cannot be described, because some of it is the user's code or was altered."""


def describe(model: nn.Module) -> Node:
    """Return the description of `model`, after checking that it can be built from it again.

    Raises:
        UserCodeError: If the model could not be rebuilt without the user's code.
    """
    if is_torch(unwrapped(model), "Module"):
        raise UserCodeError("the model is torch's")
    node = _describe(model, "", {})
    try:
        rebuild(node, model.state_dict())
    except Exception as error:  # A layer's constructor may raise anything.
        raise UserCodeError(f"a layer no longer fits its own arguments ({error})") from None
    return node


def rebuild(node: Node, tensors: Mapping[str, Tensor]) -> nn.Module:
    """Build the model that `node` describes, using `tensors` as its parameters and buffers."""
    # Constructors draw weights, which must not advance the caller's generator.
    with temporary_generator(0):
        return _rebuild(node, "", tensors, {})


def _describe(member: nn.Module | Tensor, path: str, seen: dict[int, str]) -> Node:
    """Return the node for the layer or tensor at `path`. `seen` maps ids to their first paths."""
    if seen.setdefault(id(member), path) != path:
        return {"same_as": seen[id(member)]}
    if isinstance(member, Tensor):
        kind = "parameter" if isinstance(member, nn.Parameter) else "buffer"
        return {"tensor": kind, "requires_grad": member.requires_grad}
    name, where = type(member).__name__, path or "the model"
    if name not in _LAYERS or getattr(nn, name) is not type(member):
        raise UserCodeError(f"{where} is a {name}, which is not a built-in layer")
    hooks = member._call_hooks
    if "forward" in vars(member) or (hooks and (hooks.before or hooks.after)):
        raise UserCodeError(f"{where} has a forward hook, or a forward of its own")
    members: list[tuple[str, Any]] = [*member._direct_state(), *member._members_of_kind(nn.Module)]
    return {
        "layer": name,
        "arguments": _arguments(member, where),
        "training": member.training,
        "members": {key: _describe(x, _join(path, key), seen) for key, x in members},
    }


def _arguments(layer: Any, where: str) -> dict[str, Any]:
    """Return the constructor arguments to store for `layer`, which `where` names in errors.

    Tensors and child modules are left out, since they are stored as members. Most layers keep each
    argument in an attribute of the same name. The containers and transformers are exceptions.
    """
    if isinstance(layer, _CONTAINERS):
        return {}
    if isinstance(layer, nn.TransformerEncoder | nn.TransformerDecoder):
        return {"num_layers": layer.num_layers}
    if isinstance(layer, nn.TransformerEncoderLayer | nn.TransformerDecoderLayer):
        if not (layer.activation in _ACTIVATIONS or isinstance(layer.activation, nn.Module)):
            raise UserCodeError(f"{where} has a function as its activation")
        return {
            "d_model": layer.self_attn.embed_dim,
            "nhead": layer.self_attn.num_heads,
            "dim_feedforward": layer.linear1.out_features,
            "activation": _ACTIVATIONS.get(layer.activation, "relu"),
            "norm_first": layer.norm_first,
        }
    names = (x for x in inspect.signature(type(layer)).parameters if x not in _UNSAVED_ARGUMENTS)
    arguments = {name: getattr(layer, name) for name in names if hasattr(layer, name)}
    if isinstance(getattr(layer, "bias", None), bool):  # A recurrent layer's is no tensor.
        arguments["bias"] = layer.bias
    return arguments


def _rebuild(node: Node, path: str, tensors: Mapping[str, Tensor], built: dict[str, Any]) -> Any:
    """Build the layer or tensor at `path`. `built` has the earlier ones by path, for `same_as`."""
    if "same_as" in node:
        return built[node["same_as"]]
    if "tensor" in node:
        is_parameter, requires_grad = node["tensor"] == "parameter", node["requires_grad"]
        built[path] = nn.Parameter(tensors[path], requires_grad) if is_parameter else tensors[path]
        return built[path]
    kind = getattr(nn, node["layer"]) if node["layer"] in _LAYERS else None
    if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
        raise ValueError(f"there is no layer {node['layer']!r}")
    arguments = {k: tuple(x) if isinstance(x, list) else x for k, x in node["arguments"].items()}
    arguments |= {name: nn.Identity() for name in _CHILD_ARGUMENTS.get(kind, ())}
    layer = built[path] = kind(**arguments)
    layer.training = bool(node["training"])
    for name, _ in (*layer._direct_state(), *layer._members_of_kind(nn.Module)):
        if name not in node["members"]:
            setattr(layer, name, None)
    for name, inner in node["members"].items():
        _attach(layer, name, _rebuild(inner, _join(path, name), tensors, built), path)
    return layer


def _attach(layer: nn.Module, name: str, member: nn.Module | Tensor, path: str) -> None:
    """Set a rebuilt `member` on `layer`, replacing what the constructor made under that name.

    A tensor must have the shape of the one that it replaces.
    """
    if isinstance(member, nn.Module):
        # A transformer block was built with a function as its activation, and gets a module.
        if inspect.isfunction(vars(layer).get(name)):
            delattr(layer, name)
        layer.add_module(name, member)
        return
    initial = vars(layer).get(name)
    if isinstance(initial, Tensor) and initial.shape != member.shape:
        raise ValueError(f"{_join(path, name)} has shape {member.shape}, expected {initial.shape}")
    if isinstance(member, nn.Parameter):
        layer.register_parameter(name, member)
    else:
        layer.register_buffer(name, member)


def _join(path: str, name: str) -> str:
    """Return the dotted path of the member `name` of the module at `path`."""
    return f"{path}.{name}" if path else name
