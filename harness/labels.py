"""Naming a run by the settings that set it apart from the others."""

from collections.abc import Mapping, Sequence
from typing import Any

Columns = Mapping[str, Any]  # a value is None where the setting does not apply


def varying(cells: Sequence[Columns]) -> list[str]:
    """The settings, apart from the framework, that take more than one value."""
    names = dict.fromkeys(name for cell in cells for name in cell if name != "framework")
    return [name for name in names if len({cell.get(name) for cell in cells} - {None}) > 1]


def label(cell: Columns, axes: Sequence[str]) -> str:
    return " ".join(f"{name}={cell[name]}" for name in axes if cell.get(name) is not None)
