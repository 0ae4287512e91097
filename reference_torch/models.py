"""The built-in models in torch, with the same parameter names and shapes as in `impl.models`."""

import copy
import itertools
import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_leaves


def mlp(input_shape: Sequence[int], num_classes: int, hidden: Sequence[int]) -> nn.Sequential:
    """Build a perceptron that flattens its input, with a ReLU after each `hidden` layer."""
    widths = [math.prod(input_shape), *hidden]
    layers: list[nn.Module] = [nn.Flatten()]
    for inputs, outputs in itertools.pairwise(widths):
        layers += [nn.Linear(inputs, outputs), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers, nn.Linear(widths[-1], num_classes))


def cnn(input_shape: Sequence[int], num_classes: int) -> nn.Sequential:
    """Build a network with two rounds of convolution and pooling, and then two linear layers."""
    height, width = (((side - 4) // 2 - 4) // 2 for side in input_shape[1:])
    return nn.Sequential(
        nn.Conv2d(input_shape[0], 8, 5),
        nn.ReLU(inplace=True),
        nn.AvgPool2d(2),
        nn.Conv2d(8, 16, 5),
        nn.ReLU(inplace=True),
        nn.AvgPool2d(2),
        nn.Flatten(),
        nn.Linear(16 * height * width, 64),
        nn.ReLU(inplace=True),
        nn.Linear(64, num_classes),
    )


def resnet20(input_shape: Sequence[int], num_classes: int) -> nn.Sequential:
    """Build ResNet-20, with three residual blocks each of 16, 32 and 64 channels."""
    blocks = [
        _ResidualBlock(inputs, outputs, stride=outputs // inputs)
        for inputs, outputs in itertools.pairwise([16] * 4 + [32] * 3 + [64] * 3)
    ]
    return nn.Sequential(
        nn.Conv2d(input_shape[0], 16, 3, padding=1, bias=False),
        nn.BatchNorm2d(16),
        nn.ReLU(inplace=True),
        *blocks,
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(64, num_classes),
    )


def gpt(
    input_shape: Sequence[int], num_classes: int, layers: int = 4, heads: int = 4, width: int = 128
) -> nn.Sequential:
    """Build a causal transformer, which scores the next token at each position of its input."""
    model = nn.Sequential(
        _Embeddings(num_classes, input_shape[0], width),
        *(_TransformerBlock(width, heads) for _ in range(layers)),
        nn.LayerNorm(width),
        nn.Linear(width, num_classes),
    )
    for module in model.modules():
        if isinstance(module, nn.Linear | nn.Embedding):
            nn.init.normal_(module.weight, std=0.02)
        if isinstance(module, nn.Linear):
            nn.init.zeros_(module.bias)
    return model


def copy_of(model: nn.Module) -> nn.Module:
    """Return a deep copy of a model, which may keep a Python module such as `torch` itself."""
    return copy.deepcopy(model, {id(module): module for module in list(sys.modules.values())})


@contextmanager
def fixed_buffers(model: nn.Module) -> Iterator[None]:
    """Raise RuntimeError if the block creates or resizes a buffer of the model's `state_dict`.

    No earlier state could be loaded after that, as it must be after a warm-up.
    """

    def shapes() -> dict[str, torch.Size]:
        saved = model.state_dict()
        return {name: x.shape for name, x in model.named_buffers() if name in saved}

    before = shapes()
    yield
    for name, shape in shapes().items():
        if before.get(name) != shape:
            raise RuntimeError(
                f"the model's forward pass creates or resizes the buffer {name}, so the torch "
                "reference cannot load the first weights. Register it in __init__ with its final "
                "shape, or with persistent=False if it need not be saved."
            )


def to_channels_last(model: nn.Module, images: Tensor) -> bool:
    """Convert a convolutional model on the CPU to channels-last, and say whether that was done.

    That layout is the fastest on the CPU. A copy of the model is first tried on `images`, since not
    every model can run in it. On a GPU the layout only helps tensor cores, which float32 without
    TF32 does not use.
    """
    if images.is_cuda:
        return False
    if images.ndim != 4 or not any(isinstance(module, nn.Conv2d) for module in model.modules()):
        return False
    layout: Any = {"memory_format": torch.channels_last}
    try:
        output = copy_of(model).to(**layout).eval()(images.to(**layout))
        tree_leaves(output)[0].sum().backward()
    except RuntimeError:  # The model calls `view` in a way that needs the usual layout.
        return False
    model.to(**layout)
    return True


class _ResidualBlock(nn.Module):
    """Two 3 x 3 convolutions with BatchNorm, whose result is added to the block's input.

    With a stride of 2, a 1 x 1 convolution first brings the input to the result's shape.
    """

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        self.norm1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False)
        self.norm2 = nn.BatchNorm2d(outputs)
        self.relu = nn.ReLU(inplace=True)
        self.shortcut: nn.Module = nn.Identity()
        if stride > 1:
            projection = nn.Conv2d(inputs, outputs, 1, stride, bias=False)
            self.shortcut = nn.Sequential(projection, nn.BatchNorm2d(outputs))

    def forward(self, x: Tensor) -> Tensor:
        """Transform a batch of images."""
        y = self.norm2(self.conv2(self.relu(self.norm1(self.conv1(x)))))
        y += self.shortcut(x)
        return self.relu(y)


class _Embeddings(nn.Module):
    """The first layer of `gpt`, which adds a learned vector for each token and for its position."""

    def __init__(self, vocabulary: int, context: int, width: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Embedding(context, width)

    def forward(self, tokens: Tensor) -> Tensor:
        """Turn tokens of shape (batch, length) into vectors of shape (batch, length, width)."""
        return self.tokens(tokens) + self.positions.weight[: tokens.shape[1]]


class _TransformerBlock(nn.Module):
    """Causal self-attention and then a perceptron, each after a LayerNorm and with a residual."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm1 = nn.LayerNorm(width)
        self.query_key_value = nn.Linear(width, 3 * width)
        self.projection = nn.Linear(width, width)
        self.norm2 = nn.LayerNorm(width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        """Transform vectors of shape (batch, length, width)."""
        batch, length, _ = x.shape  # Under tensor parallelism, a rank has only some of the heads.
        query, key, value = (
            part.view(batch, length, self.heads, -1).transpose(1, 2)
            for part in self.query_key_value(self.norm1(x)).chunk(3, 2)
        )
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.projection(mixed.transpose(1, 2).reshape(batch, length, -1))
        return x + self.mlp(self.norm2(x))
