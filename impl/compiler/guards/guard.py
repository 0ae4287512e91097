"""Guards: the Python state that a recording assumes, which is checked before each replay."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from impl.compiler.signature import is_plain

ITEM, ENTRY, LENGTH = "{0}[{1}]", "{0}.get({1})", "len({0})"  # Common guard expressions.
_MISSING_ERRORS = (AttributeError, LookupError, ValueError)  # The guarded value is gone.


class Guard(NamedTuple):
    """One value that a step depends on, and how to read it again."""

    label: str  # How a warning names it.
    expression: str  # Reads it, with {0} for the owner and {1} for the key. Never a user's text.
    owner: Any
    key: Any
    value: Any  # What the expression gave when the step was recorded.


def make_guard(label: str, expression: str, owner: Any, key: Any = None) -> Guard:
    """Return a guard on the value that `expression` has now."""
    return Guard(label, expression, owner, key, _evaluator(expression)(owner, key))


def first_change(guards: Iterable[Guard]) -> str | None:
    """Return the label of the first guard that fails, or None if all of them hold.

    A plain value, such as a number, still passes if an equal one has replaced it.
    """
    for label, expression, owner, key, then in guards:
        try:
            now = _evaluator(expression)(owner, key)
        except _MISSING_ERRORS:
            return label
        if now is not then and not (is_plain(now) and is_plain(then) and repr(now) == repr(then)):
            return label
    return None


class Guards:
    """All the guards of a recording."""

    def __init__(self, guards: Sequence[Guard]) -> None:
        self._guards = guards

    @functools.cached_property
    def _are_identical(self) -> Callable[[], bool]:
        """The guards as one compiled expression, which takes a third of the time of a loop.

        Compiling takes far longer than the loop, so guards that are checked once use the loop.
        """
        names: dict[str, Any] = {}
        tests = []
        for n, guard in enumerate(self._guards):
            names |= {f"o{n}": guard.owner, f"k{n}": guard.key, f"v{n}": guard.value}
            comparison = "==" if guard.expression == LENGTH else "is"
            tests.append(f"({guard.expression.format(f'o{n}', f'k{n}')}) {comparison} v{n}")
        return eval(f"lambda: {' and '.join(tests)}", names)

    def hold(self) -> bool:
        """Return whether every guarded value is as it was when the step was recorded."""
        try:
            return self._are_identical() or self.first_change() is None
        except _MISSING_ERRORS:
            return False

    def first_change(self) -> str | None:
        """Return the label of the first guard that fails, or None if all of them hold."""
        return first_change(self._guards)


@functools.cache
def _evaluator(expression: str) -> Callable[[Any, Any], Any]:
    """Compile a guard's expression into a function of its owner and key."""
    return eval(f"lambda owner, key: {expression.format('owner', 'key')}")
