"""Tracks the Python state that a fit has changed, through callbacks or code that runs in a step.

A checkpoint stores these changes and no other Python state. Whatever the program sets before the
fit is left to the program, which sets it again when it is rerun.
"""

import functools
from collections import ChainMap
from collections.abc import Collection, Iterable, Sequence
from types import SimpleNamespace

from impl.train.python_state.namespaces import MEMBER_ORDER
from impl.train.python_state.snapshot import NOT_PLAIN, Key, Saved, Snapshot, has_tensors
from impl.train.state import TrainState


class Changes:
    """The driver's record of the Python values that have changed during a fit.

    It finds changes by comparing the live objects with a baseline `Snapshot`, and takes the same
    `state` and `trainer` as that class.
    """

    def __init__(self, state: TrainState, trainer: SimpleNamespace) -> None:
        self._take_snapshot = functools.partial(Snapshot, state, trainer)
        self._changed: dict[Key, None] = {}  # used as an ordered set
        self._last = self._take_snapshot()
        self.has_reshaped = False  # whether tensors or parameter groups were added or removed

    def reset_baseline(self) -> None:
        """Make the present state the baseline, without recording any change."""
        self._last = self._take_snapshot()

    def detect(self) -> list[Key]:
        """Record and return what has changed since the baseline, and start a new baseline."""
        earlier, self._last = self._last, self._take_snapshot()
        found = self._last.changes_since(earlier)
        self._changed |= dict.fromkeys(found)
        return found

    def undo(self) -> None:
        """Set instance attributes back to the baseline, but not classes, globals or closures."""
        now = self._take_snapshot()
        self._last.restore(filter(now.is_instance_attribute, now.changes_since(self._last)))
        self.reset_baseline()

    def state_dict(self) -> Saved:
        """Return the baseline's value of everything recorded as changed, for a checkpoint."""
        return self._last.save(self._changed)

    def apply(self, saved: Saved, remade: Collection[Key] = ()) -> list[str]:
        """Apply a rank's or a checkpoint's changes, and return the names of those that failed.

        A value that is not plain data cannot be applied. It does not count as failed if its key is
        in `remade`, the keys that the program has just changed again by itself, and its class
        matches.
        """
        if not saved:
            return []
        self.reset_baseline()
        unapplied: list[str] = []
        replaced: list[str] = []  # objects whose class here differs from the saved one
        for label, values in saved.items():  # An owner comes before what it holds.
            for name, value in sorted(values.items(), key=lambda item: item[0] == MEMBER_ORDER):
                self._changed[label, name] = None
                if _is_within(path := _path((label, name)), replaced):
                    continue
                if (namespace := self._last.namespaces.get(label)) is None:
                    unapplied.append(path)
                elif value[0] == NOT_PLAIN:
                    if type(namespace.values.get(name)).__qualname__ != value[1]:
                        replaced.append(path)
                    if path in replaced or (label, name) not in remade:
                        unapplied.append(path)
                else:
                    self._last.assign((label, name), value)
                    self.has_reshaped |= value[0] == "state"  # A step may have made a buffer.
                    if value[0] in ("layer", "state"):  # The new object has namespaces too.
                        self.reset_baseline()
        self.reset_baseline()
        return _outermost(unapplied)

    def unsavable(self, keys: Iterable[Key]) -> list[str]:
        """Return the names of those values at `keys` that a checkpoint cannot hold."""
        saved = self._last.save(keys)
        kinds = {(label, name): saved[label][name][0] for label in saved for name in saved[label]}
        return _outermost([_path(key) for key, kind in kinds.items() if kind == NOT_PLAIN])


def rank_changes(now: Snapshot, earlier: Snapshot, is_split: bool) -> tuple[Saved, list[str]]:
    """Return what changed on this rank between two snapshots, and the names of what is left out.

    Only instance attributes that can be saved go back to the driver. If `is_split`, each rank has a
    different optimiser state, so tensors in the optimiser's attributes are left out too.
    """
    keys = now.changes_since(earlier)
    saved = now.save(filter(now.is_instance_attribute, keys))
    omitted = [_path(key) for key in keys if not now.is_instance_attribute(key)]
    for label, values in saved.items():
        for name, value in list(values.items()):
            is_shard = is_split and label.startswith("optimizer") and has_tensors(value)
            if is_shard or value[0] == NOT_PLAIN:
                omitted.append(_path((label, name)))
                del values[name]
    return saved, _outermost(omitted)


def merge_changes(by_rank: Sequence[Saved]) -> Saved:
    """Combine the changes from the ranks of one replica, which may each hold different layers.

    Where several ranks changed the same value, the first of them wins.
    """
    labels = dict.fromkeys(label for saved in by_rank for label in saved)
    return {x: dict(ChainMap(*(dict(saved.get(x, {})) for saved in by_rank))) for x in labels}


def _path(key: Key) -> str:
    """Return a key as the dotted name that the user would write, such as `model.head.rate`."""
    return ".".join(key).removeprefix("trainer.").removeprefix("__main__.")


def _is_within(path: str, owners: Iterable[str]) -> bool:
    """Return whether `path` names an attribute or an item inside one of `owners`."""
    return any(path.startswith((f"{owner}.", f"{owner}[")) for owner in owners)


def _outermost(paths: list[str]) -> list[str]:
    """Return the paths that do not lie inside another of the paths."""
    return [path for path in paths if not _is_within(path, paths)]
