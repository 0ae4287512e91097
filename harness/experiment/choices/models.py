"""The built-in models."""

from typing import Annotated, Literal

from pydantic import Field

from harness.experiment.choices.base import Choice
from harness.experiment.choices.values import Count, OneOrMore


class MLP(Choice):
    """The built-in multilayer perceptron, with the widths of its hidden layers."""

    name: Literal["mlp"]
    hidden: Annotated[tuple[Annotated[Count, Field(le=10**6)], ...], OneOrMore] = Field(
        (128, 64), description="a list of widths up to a million, such as [128, 64]"
    )


class CNN(Choice):
    """The built-in convolutional network."""

    name: Literal["cnn"]


class ResNet20(Choice):
    """The built-in residual network."""

    name: Literal["resnet20"]


class GPT(Choice):
    """The built-in transformer for language modelling."""

    name: Literal["gpt"]
    layers: Count = Field(4, le=1000, description="a whole number, 1 to 1000")
    heads: Count = 4
    width: Count = Field(128, le=10**5, description="a whole number, 1 to 100000")
