"""Which of a model's layers are split, and which of those hand their slices to each other.

A module declares that in its attribute `tensor_parallel_plan`. The built-in modules need none:
their `forward` is known, so their plans are derived here. Every other `Linear` is split alone.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from impl import nn
from impl.arguments import is_int
from impl.nn import functional
from impl.parallel.data.sync_batch_norm import SyncBatchNorm
from impl.parallel.tensor.layers import SPLIT_CLASSES, ColumnLinear, SplitLayer

_COLUMN_STYLES = ("colwise", "packed_colwise")
_STYLES = (*SPLIT_CLASSES, "heads")

_ACTIVATIONS = (
    *(functional.relu, functional.relu6, functional.leaky_relu, functional.elu, functional.gelu),
    *(functional.silu, functional.hardswish, functional.softplus, functional.hardsigmoid),
)
_ELEMENTWISE = (
    *(nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Hardswish, nn.Softplus),
    *(nn.Tanh, nn.Sigmoid, nn.Hardsigmoid),
)
_POOLS = (nn.AvgPool2d, nn.MaxPool2d, nn.AdaptiveAvgPool2d, nn.AdaptiveMaxPool2d)
_IMAGE_NORMS = (nn.BatchNorm2d, SyncBatchNorm)
# For the two kinds of pair, the layers that can run between its halves on a slice.
_BETWEEN: dict[type, tuple[type, ...]] = {
    nn.Linear: (*_ELEMENTWISE, nn.Identity, nn.Dropout),
    nn.Conv2d: (*_ELEMENTWISE, nn.Identity, nn.Dropout, nn.Dropout2d, *_POOLS, *_IMAGE_NORMS),
}


class Cut(NamedTuple):
    """How one layer is split: the class that it becomes, and the fields of its `Split`."""

    kind: type[SplitLayer]
    size: int
    units: int
    packs: int = 1


class Region(NamedTuple):
    """Column layers, the row layers that take their slices, and any split layers between.

    Attributes:
        cuts: How each of the layers is split.
        heads: The attributes that count heads, each as its module and its name.
        units: The number of pieces, such as heads, that the ranks divide among themselves.
    """

    cuts: dict[nn.Module, Cut]
    heads: list[tuple[nn.Module, str]]
    units: int


class _UnsplittableError(Exception):
    """A region is well declared but cannot be split. The message gives the reason."""


class Plan:
    """How a model is split into `parts`. Making one raises ValueError if a declaration is wrong.

    Attributes:
        cuts: How each layer is split. The others run in full on every rank.
        regions: For each module, the regions within its `forward`.
        notes: One sentence for each declared region or attention layer that is not split as such.
    """

    def __init__(self, model: nn.Module, parts: int) -> None:
        self.cuts: dict[nn.Module, Cut] = {}
        self.regions: dict[nn.Module, list[Region]] = {}
        self.notes: list[str] = []
        self._parts, self._uses = parts, Counter(model.state_dict(keep_vars=True).values())
        for module in model.modules():
            for entries in _declared_regions(module) if is_declared(module) else ():
                self._add(module, entries, is_expected=True)
        for module in model.modules():
            if not is_declared(module):
                self._derive(module)
        for layer in model.modules():
            if type(layer) is nn.Linear and not self._obstacle(layer, "colwise"):
                self.cuts[layer] = Cut(ColumnLinear, len(layer.weight), units=len(layer.weight))

    def _derive(self, module: nn.Module) -> None:
        """Add the regions of a module that has no plan, if it is a built-in one."""
        for entries in _pairs(_chain(module)):
            self._add(module, entries, is_expected=False)
        if isinstance(module, nn.MultiheadAttention):
            entries = {"": "packed_colwise", "out_proj": "rowwise", "num_heads": "heads"}
            self._add(module, entries, is_expected=True)
            self.regions.pop(module, None)  # Its split class passes on the slices itself.

    def _add(self, module: nn.Module, entries: Mapping[str, str], *, is_expected: bool) -> None:
        """Add a region of `module`. If it cannot be split although that `is_expected`, note why."""
        try:
            region = self._region(module, entries)
        except _UnsplittableError as reason:
            how = "by heads" if "heads" in entries.values() else "as its plan says"
            if is_expected:
                self.notes.append(
                    f"tensor cannot split {type(module).__name__} {how}, since {reason}. The "
                    "result is the same, but every rank repeats more of the work."
                )
        else:
            self.cuts |= region.cuts
            self.regions.setdefault(module, []).append(region)

    def _region(self, module: nn.Module, entries: Mapping[str, str]) -> Region:
        """Work out how the layers of one region are cut, so that their slices fit each other."""
        heads = [_owner_and_name(module, path) for path in entries if entries[path] == "heads"]
        styles = {path: style for path, style in entries.items() if style != "heads"}
        layers = {path: module.get_submodule(path) for path in styles}
        for path, layer in layers.items():
            if obstacle := self._obstacle(layer, styles[path]):
                raise _UnsplittableError(f"{path or 'it'} {obstacle}")
        sizes = {path: _size(layer, styles[path]) for path, layer in layers.items()}
        width = sizes[list(layers)[-1]]  # The last layer is a row layer, and takes one pack.
        packs = {x: sizes[x] // width if styles[x] == "packed_colwise" else 1 for x in layers}
        counts = [vars(owner)[name] for owner, name in heads]
        units = math.gcd(*counts or sizes.values())
        for path, size in sizes.items():
            multiple = width if styles[path] == "packed_colwise" else units
            if size % multiple:
                fault = f"the {size} features of {path!r} do not divide by {multiple}"
                raise wrong_plan(module, fault)
        if units < self._parts:
            what = f"{'head' if heads else 'feature'}{'s' * (units > 1)}"
            raise _UnsplittableError(f"it has {units} {what} for {self._parts} parts")
        cuts = {
            layer: Cut(SPLIT_CLASSES[styles[path]][type(layer)], sizes[path], units, packs[path])
            for path, layer in layers.items()
        }
        return Region(cuts, heads, units)

    def _obstacle(self, layer: nn.Module, style: str) -> str | None:
        """Say what keeps a layer from being split in that style, or return None if nothing does."""
        tensors = [tensor for _, tensor in layer._direct_state()]
        if type(layer) not in SPLIT_CLASSES[style] or "forward" in vars(layer):
            return f"is a {type(layer).__name__}, which cannot be split {style}"
        if getattr(layer, "groups", 1) > 1:
            return "has groups"
        if layer._call_hooks or any(x._leaf and x._leaf.hooks for x in tensors):
            return "has hooks"
        if any(self._uses[tensor] > 1 for tensor in tensors):
            return "has tied weights"
        return "is in another plan too" if layer in self.cuts else None


def is_declared(module: nn.Module) -> bool:
    """Tell whether a module has a plan of its own, which replaces any that would be derived."""
    return getattr(module, "tensor_parallel_plan", None) is not None


def _declared_regions(module: Any) -> list[dict[str, str]]:
    """Check a module's plan, and cut it wherever a column layer follows a row layer."""
    plan = module.tensor_parallel_plan
    if not isinstance(plan, Mapping):
        raise wrong_plan(module, f"it must be a dict from names to styles, not {plan!r}")
    regions: list[dict[str, str]] = []
    for path, style in plan.items():
        _check_entry(module, path, style)
        if not regions or (style in _COLUMN_STYLES and "rowwise" in regions[-1].values()):
            regions.append({})
        regions[-1][path] = style
    for region in regions:
        styles = [style for style in region.values() if style != "heads"]
        if not (styles and styles[0] in _COLUMN_STYLES and styles[-1] == "rowwise"):
            fault = f"{list(region)} must begin with a colwise layer and end with a rowwise one"
            raise wrong_plan(module, fault)
    return regions


def _check_entry(module: nn.Module, path: Any, style: Any) -> None:
    """Raise ValueError unless `style` is known, and `path` leads to what that style applies to."""
    if style not in _STYLES:
        raise wrong_plan(module, f"{path!r} is {style!r}, and not one of {', '.join(_STYLES)}")
    try:
        owner, name = _owner_and_name(module, path)
        value = vars(owner)[name]
    except (AttributeError, KeyError):
        raise wrong_plan(module, f"the module has no attribute {path!r} of its own") from None
    if style == "heads" and not is_int(value):
        raise wrong_plan(module, f"{path!r} must be a number of heads, not {type(value).__name__}")
    if style != "heads" and not isinstance(value, nn.Module):
        raise wrong_plan(module, f"{path!r} must be a layer, not {type(value).__name__}")
    if isinstance(value, nn.MultiheadAttention):
        raise wrong_plan(module, f"{path!r} is split by heads without a plan. Leave it out")


def wrong_plan(module: nn.Module, fault: str) -> ValueError:
    """Make the error for a mistake in a module's plan."""
    return ValueError(f"the tensor_parallel_plan of {type(module).__name__} is wrong: {fault}")


def _owner_and_name(module: nn.Module, path: str) -> tuple[nn.Module, str]:
    """Return the module that has the attribute at a dotted path, and the attribute's name."""
    parent, _, name = path.rpartition(".")
    return module.get_submodule(parent), name


def _size(layer: Any, style: str) -> int:
    """Return the number of features or channels that a style divides in a layer."""
    if style == "channelwise":
        return layer.num_features
    weight = layer.in_proj_weight if isinstance(layer, nn.MultiheadAttention) else layer.weight
    return weight.shape[1 if style == "rowwise" else 0]


def _chain(module: nn.Module) -> dict[str, Any]:
    """Return by name the members of a built-in module that each feed only the next, in order."""
    if _runs_methods_of(nn.Sequential, module, "forward"):
        return dict(module._members_of_kind(nn.Module))
    blocks = nn.TransformerEncoderLayer, nn.TransformerDecoderLayer
    if any(_runs_methods_of(kind, module, "forward", "_ff_block") for kind in blocks):
        return {x: getattr(module, x) for x in ("linear1", "activation", "dropout", "linear2")}
    return {}


def _runs_methods_of(kind: type, module: nn.Module, *names: str) -> bool:
    """Tell whether these methods of `module` are those of `kind`, and have not been replaced."""
    found = (vars(module).get(name, getattr(type(module), name, None)) for name in names)
    return list(found) == [getattr(kind, name) for name in names]


def _pairs(chain: Mapping[str, Any]) -> Iterator[dict[str, str]]:
    """Yield a plan for each two Linear or Conv2d layers with no mixing of features between."""
    names = list(chain)
    ends = [index for index, name in enumerate(names) if type(chain[name]) in _BETWEEN]
    for start, stop in itertools.pairwise(ends):
        first, *between, last = names[start : stop + 1]
        kind = type(chain[first])
        if type(chain[last]) is kind and all(_runs_on_slices(chain[x], kind) for x in between):
            norms = {name: "channelwise" for name in between if type(chain[name]) in _IMAGE_NORMS}
            yield {first: "colwise", **norms, last: "rowwise"}


def _runs_on_slices(member: Any, kind: type) -> bool:
    """Tell whether a layer or function can work on a slice of the output of a `kind` of layer."""
    if not isinstance(member, nn.Module):
        return member in _ACTIVATIONS
    return type(member) in _BETWEEN[kind] and not (member._call_hooks or "forward" in vars(member))
