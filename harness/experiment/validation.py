"""Checking located values against the settings, and saying in one line what is wrong."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from pydantic import ValidationError

from harness.errors import InputError
from harness.experiment.located import Located, quoted
from harness.experiment.settings import CHOICES, LIST_OPTIONS, Section, Settings, folded

S = TypeVar("S", bound=Section)


def validate_settings(values: Mapping[str, Located]) -> Settings:
    """`values` holds settings by name, and single options as `optimizer.lr`."""
    plain = {name: value for name, value in values.items() if "." not in name}
    for name, kinds in CHOICES.items():
        given = plain[name]
        options = dict(given.value) if isinstance(given.value, dict) else {"name": given}
        for key, value in values.items():
            if key.startswith(f"{name}."):
                options[key.removeprefix(f"{name}.")] = value
        remedy = f"Give {' or '.join(kinds)}"
        if "name" not in options:
            refuse_unknown(options, {o for kind in kinds.values() for o in kind.model_fields}, name)
            raise InputError(given.where, f"{name} has no name. {remedy}, as in {{name: ...}}.")
        kind = folded(options["name"].value)
        if not isinstance(kind, str) or kind not in kinds:
            raise InputError(
                options["name"].where, f"{name} cannot be {options['name'].shown()}. {remedy}."
            )
        options["name"] = Located(kind, given.where)
        refuse_unknown(options, kinds[kind].model_fields, kind)
        plain[name] = Located(validate(kinds[kind], options, f"{name}."), given.where)
    return validate(Settings, plain)


def validate(section: type[S], values: Mapping[str, Located], prefix: str = "") -> S:
    try:
        return section.model_validate({name: value.plain() for name, value in values.items()})
    except ValidationError as invalid:
        error: Any = invalid.errors()[0]
    if not error["loc"]:  # options that do not go together
        raise InputError(values["name"].where, str(error["ctx"]["error"]))
    name = error["loc"][0]
    given = values[name]
    key, remedy = f"{prefix}{name}", f"Give {section.model_fields[name].description}"
    if prefix and isinstance(given.value, list) and key not in LIST_OPTIONS:
        remedy += f', or list the values under sweep as "{key}"'
    raise InputError(given.where, f"{key} cannot be {given.shown()}. {remedy}.")


def refuse_unknown(values: Mapping[str, Located], known: Iterable[str], owner: str = "") -> None:
    known = sorted(known)
    for name, value in values.items():
        if name not in known:
            close = difflib.get_close_matches(name.lower(), known, n=1, cutoff=0.7)
            noun = f"{owner} option" if owner else "setting"
            remedy = f'Did you mean "{close[0]}"?' if close else f"Use one of {', '.join(known)}."
            raise InputError(value.where, f"unknown {noun} {quoted(name)}. {remedy}")
