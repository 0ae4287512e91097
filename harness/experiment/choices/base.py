"""What all settings with options have in common."""

from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict

from harness.experiment.choices.values import as_scalar


class Section(BaseModel):
    """An immutable group of settings, which refuses unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)


class Choice(Section):
    """A setting that has options, written `{name: sgd, lr: 0.1}`, or just `sgd`."""

    unset: ClassVar[str] = "auto"  # how files and results spell an option that is None

    name: str

    def options(self) -> dict[str, Any]:
        """Return the options by name, as keyword arguments for what the choice builds."""
        return self.model_dump(exclude={"name"})

    def columns(self, setting: str) -> dict[str, Any]:
        """Flatten the choice into result columns, such as `optimizer` and `optimizer.lr`."""
        columns = {setting: self.name}
        for option, value in self.options().items():
            if isinstance(inner := vars(self).get(option), Choice):
                columns |= inner.columns(f"{setting}.{option}")
            else:
                columns[f"{setting}.{option}"] = self.unset if value is None else as_scalar(value)
        return columns
