"""The built-in modules."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from impl import dtypes
from impl.autograd.tensor import Tensor
from impl.creation import rand
from impl.nn import functional
from impl.nn.module import Module, Parameter


class Linear(Module):
    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        dtype: dtypes.dtype | None = None,
    ) -> None:
        self.in_features, self.out_features = in_features, out_features
        bound = 1 / math.sqrt(in_features) if in_features else 0

        def uniform(*shape: int) -> Parameter:
            return Parameter((rand(shape, dtype=dtype) * 2 - 1) * bound)

        self.weight = uniform(out_features, in_features)
        self.bias = uniform(out_features) if bias else None

    def forward(self, input: Tensor) -> Tensor:
        return functional.linear(input, self.weight, self.bias)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}"


class ReLU(Module):
    def __init__(self, inplace: bool = False) -> None:
        if inplace:
            raise NotImplementedError("ReLU: inplace=True is not supported. Leave it out.")

    def forward(self, input: Tensor) -> Tensor:
        return functional.relu(input)


class Flatten(Module):
    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, input: Tensor) -> Tensor:
        return input.flatten(self.start_dim, self.end_dim)

    def extra_repr(self) -> str:
        return f"start_dim={self.start_dim}, end_dim={self.end_dim}"


class CrossEntropyLoss(Module):
    def __init__(self, *, ignore_index: int = -100, reduction: str = "mean") -> None:
        self.ignore_index, self.reduction = ignore_index, reduction

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return functional.cross_entropy(
            input, target, ignore_index=self.ignore_index, reduction=self.reduction
        )


class Sequential(Module):
    """Runs its layers in order. They are named "0", "1", ..., or by the keys of one mapping."""

    def __init__(self, *layers: Module | Mapping[str, Module]) -> None:
        named: Mapping[str, Any] = {str(index): layer for index, layer in enumerate(layers)}
        if len(layers) == 1 and isinstance(layers[0], Mapping):
            named = layers[0]
        for name, layer in named.items():
            if not isinstance(layer, Module):
                raise TypeError(f"Sequential takes modules, but {name} is {type(layer).__name__}")
            setattr(self, name, layer)

    def forward(self, input: Any) -> Any:
        for layer in vars(self).values():
            if isinstance(layer, Module):
                input = layer(input)
        return input

    def __len__(self) -> int:
        return len(self._members(Module))

    def __iter__(self) -> Iterator[Module]:
        return (layer for _, layer in self._members(Module))

    def __getitem__(self, index: int | slice) -> Any:
        members = self._members(Module)
        return Sequential(dict(members[index])) if isinstance(index, slice) else members[index][1]
