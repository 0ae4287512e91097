"""A user's Function or hook in a replay. The loops after it take its results' forms for granted."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from impl.backend.dispatch import Array, Kernel
from impl.backend.memory import device_of


def held_to_form(kernel: Kernel, recorded: Sequence[Array | None]) -> Kernel:
    """The kernel, with results of the recorded shapes, types and order in memory."""
    forms = _forms(recorded)
    strides = [None if each is None else each.strides for each in recorded]
    dense = [
        None if x is None else np.empty_like(x, order="C" if 0 in x.strides else "K")
        for x in recorded
    ]

    def held(*args: Any) -> list[Array | None]:
        results = list(kernel(*args))
        if (now := _forms(results)) != forms:
            raise RuntimeError(
                f"a Function returned {_listed(now)}, but {_listed(forms)} when the step was "
                "recorded. That cannot be replayed: turn compile off."
            )
        for number, result in enumerate(results):
            if result is not None and result.strides != strides[number]:
                results[number] = np.empty_like(dense[number])
                results[number][...] = result
        return results

    return held


def _forms(results: Sequence[Array | None]) -> list[Any]:
    return [None if each is None else (each.dtype, each.shape, device_of(each)) for each in results]


def _listed(forms: list[Any]) -> str:
    return ", ".join("None" if each is None else "{} {} on {}".format(*each) for each in forms)
