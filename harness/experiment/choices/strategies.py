"""The built-in strategies, whose choices are generated from `impl.parallel.registry`."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Annotated, Any, get_args

from pydantic import AfterValidator, Field, InstanceOf, create_model

from harness.experiment.choices.base import Choice
from harness.experiment.choices.optimizers import Optimizer, optimizer_options
from harness.experiment.choices.values import AnyCase, Flag, Integer, OneOrMore, Real
from impl.parallel.options import OptimizerFactory, check_option
from impl.parallel.registry import BY_NAME


class BuiltInStrategy(Choice):
    """A strategy from the registry. `_strategy_choice` generates one subclass for each."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle by the strategy's name, since a generated class cannot be imported."""
        return _unpickle_strategy, (dict(self),)


def _unpickle_strategy(values: dict[str, Any]) -> Choice:
    """Rebuild a built-in strategy's choice from its name and its already validated options."""
    return STRATEGIES[values["name"]].model_construct(**values)


class Counterpart(Choice):
    """What torch runs for a built-in strategy of `ours`. It has that one's name and columns."""

    ours: InstanceOf[BuiltInStrategy]
    arguments: str  # those of the reference's class, as JSON, so that the choice can be hashed

    def options(self) -> dict[str, Any]:
        """Return the options of our strategy."""
        return self.ours.options()

    def columns(self, setting: str) -> dict[str, Any]:
        """Return the columns of our strategy, by which the report pairs the two."""
        return self.ours.columns(setting)


# How a file writes a strategy's option of each Python type.
_OPTION_TYPES: dict[Any, Any] = {
    bool: Flag,
    int: Integer,
    float: Real,
    str: Annotated[str, AnyCase],
    Sequence[int]: Annotated[tuple[Integer, ...], OneOrMore],
    OptimizerFactory: Optimizer,
}


def _strategy_choice(config: type) -> type[BuiltInStrategy]:
    """Generate the `Choice` of a built-in strategy from the fields of its dataclass."""
    fields: dict[str, Any] = {}
    for option in dataclasses.fields(config) if dataclasses.is_dataclass(config) else ():
        kind = _OPTION_TYPES[get_args(option.type)[0] if option.default is None else option.type]
        if option.metadata:
            kind = Annotated[kind, AfterValidator(functools.partial(check_option, option))]
        expected = option.metadata.get("expected", "another value")
        fields[option.name] = kind, Field(option.default, description=expected)
    choice = create_model(config.__name__, __base__=BuiltInStrategy, **fields)
    choice.unset = "none" if optimizer_options(choice) else "auto"
    return choice


STRATEGIES = {name: _strategy_choice(config) for name, config in BY_NAME.items()}
DDP = STRATEGIES["ddp"](name="ddp")
