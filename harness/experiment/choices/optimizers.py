"""The optimisers, and which parameters each of them is given."""

from collections.abc import Iterable
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from harness.experiment.choices.base import Choice
from harness.experiment.choices.values import Amount, AnyCase, Beta, Flag, Fraction, Integer


class _OptimizerChoice(Choice):
    """An optimiser. `class_name` is its name in both frameworks."""

    class_name: ClassVar[str]
    # If two correct frameworks take different steps, this says what the parity check leaves out.
    unchecked_step: ClassVar[str | None] = None

    spare_biases_and_norms: Flag = False

    def arguments(self) -> dict[str, Any]:
        """Return the options that the optimiser's class takes."""
        return self.model_dump(exclude={"name", "spare_biases_and_norms"})

    def freeze(self, parameters: Iterable[Any]) -> None:
        """Freeze those of a model's parameters that the optimiser cannot train, if any."""

    def groups(self, parameters: Iterable[Any]) -> list[dict[str, Any]]:
        """Group either framework's parameters, with those that weight decay spares by themselves.

        Biases and the scales of norms are told by having fewer than two dimensions.
        """
        decayed: dict[str, Any] = {"params": []}
        spared: dict[str, Any] = {"params": [], "weight_decay": 0.0}
        for parameter in parameters:
            is_spared = self.spare_biases_and_norms and parameter.ndim < 2
            (spared if is_spared else decayed)["params"].append(parameter)
        return [group for group in (decayed, spared) if group["params"]]

    def columns(self, setting: str) -> dict[str, Any]:
        """Flatten the choice into result columns, with the class's own arguments first."""
        columns, last = super().columns(setting), f"{setting}.spare_biases_and_norms"
        return dict(sorted(columns.items(), key=lambda item: item[0] == last))


class SGD(_OptimizerChoice):
    """The options of the SGD optimiser."""

    class_name: ClassVar[str] = "SGD"

    name: Literal["sgd"]
    lr: Amount = 1e-3
    momentum: Amount = 0.0
    dampening: Amount = 0.0
    weight_decay: Amount = 0.0
    nesterov: Flag = False

    @model_validator(mode="after")
    def _check_nesterov(self) -> Self:
        if self.nesterov and (self.momentum == 0 or self.dampening != 0):
            raise ValueError("nesterov needs momentum. Give a momentum above 0 and no dampening.")
        return self


class _AdamOptions(_OptimizerChoice):
    """The options that Adam and AdamW have in common."""

    lr: Amount = 1e-3
    betas: tuple[Beta, Beta] = Field((0.9, 0.999), description="two numbers from 0 to below 1")
    eps: Amount = 1e-8
    amsgrad: Flag = False


class Adam(_AdamOptions):
    """The options of the Adam optimiser."""

    class_name: ClassVar[str] = "Adam"

    name: Literal["adam"]
    weight_decay: Amount = 0.0


class AdamW(_AdamOptions):
    """The options of the AdamW optimiser."""

    class_name: ClassVar[str] = "AdamW"

    name: Literal["adamw"]
    weight_decay: Amount = 1e-2


class RMSprop(_OptimizerChoice):
    """The options of the RMSprop optimiser."""

    class_name: ClassVar[str] = "RMSprop"

    name: Literal["rmsprop"]
    lr: Amount = 1e-2
    alpha: Fraction = 0.99
    eps: Amount = 1e-8
    weight_decay: Amount = 0.0
    momentum: Amount = 0.0
    centered: Flag = False


class Adagrad(_OptimizerChoice):
    """The options of the Adagrad optimiser."""

    class_name: ClassVar[str] = "Adagrad"

    name: Literal["adagrad"]
    lr: Amount = 1e-2
    lr_decay: Amount = 0.0
    weight_decay: Amount = 0.0
    initial_accumulator_value: Amount = 0.0
    eps: Amount = 1e-10


class Adadelta(_OptimizerChoice):
    """The options of the Adadelta optimiser."""

    class_name: ClassVar[str] = "Adadelta"

    name: Literal["adadelta"]
    lr: Amount = 1.0
    rho: Fraction = 0.9
    eps: Amount = 1e-6
    weight_decay: Amount = 0.0


class Muon(_OptimizerChoice):
    """The options of the Muon optimiser. It trains matrices, so biases and norms are frozen."""

    class_name: ClassVar[str] = "Muon"
    unchecked_step: ClassVar[str] = (
        "Muon's momentum was compared, but not its step, which torch takes in bfloat16"
    )

    name: Literal["muon"]
    lr: Amount = 1e-3
    weight_decay: Amount = 0.1
    momentum: Fraction = 0.95
    nesterov: Flag = True
    ns_steps: Integer = Field(5, ge=1, lt=100, description="a whole number from 1 to 99")
    adjust_lr_fn: Annotated[Literal["original", "match_rms_adamw"], AnyCase] = Field(
        "original", description="original or match_rms_adamw"
    )

    def freeze(self, parameters: Iterable[Any]) -> None:
        """Freeze the biases and the scales of norms."""
        for parameter in parameters:
            parameter.requires_grad_(parameter.requires_grad and parameter.ndim >= 2)

    def groups(self, parameters: Iterable[Any]) -> list[dict[str, Any]]:
        """Group only the parameters that are not frozen, since Muon would refuse the others."""
        return super().groups(x for x in parameters if x.requires_grad)


Optimizer = SGD | Adam | AdamW | RMSprop | Adagrad | Adadelta | Muon


def optimizer_options(choice: type[Choice]) -> list[str]:
    """List the options of `choice` that are themselves a choice of optimiser, such as `outer`."""
    return [name for name, field in choice.model_fields.items() if field.annotation == Optimizer]
