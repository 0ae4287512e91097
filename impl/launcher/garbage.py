"""Keeps Python's garbage collector from walking the objects of libraries again and again.

Torch alone makes about 270,000 objects that are never freed. A full collection takes a tenth of a
second or more to walk them, and a short job has several collections.
"""

import gc
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from impl.launcher.process import once_per_process

_LIBRARY_MODULES = 50  # Fewer new modules than this are not worth a full collection.

_frozen_modules = 0  # how many modules were loaded at the last freeze


def collection_paused() -> AbstractContextManager[None]:
    """Return a context without automatic collections, for imports, which leave little garbage."""
    return once_per_process("garbage", _disabled)


@contextmanager
def _disabled() -> Iterator[None]:
    """Switch the collector off for the block, unless it is off already."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def freeze_libraries() -> None:
    """Exempt all live objects from collections, if a library was loaded since the last time.

    An exempt object in a reference cycle is not freed. So call this only between jobs, and only in
    a process of our own.
    """
    global _frozen_modules
    if len(sys.modules) > _frozen_modules + _LIBRARY_MODULES:
        gc.unfreeze()
        gc.collect()
        gc.freeze()
        _frozen_modules = len(sys.modules)


def thaw() -> None:
    """Undo `freeze_libraries`, because a value that was alive then is being dropped."""
    global _frozen_modules
    if _frozen_modules:
        gc.unfreeze()
        _frozen_modules = 0
