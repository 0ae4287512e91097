"""Torch's import paths, such as `nn.modules.batchnorm`, as modules that have no file.

They are entered in `sys.modules`, which Python consults before it looks for a file.
"""

import importlib.util
import pkgutil
import sys
from collections.abc import Callable, Iterable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from impl.compat.missing import explain_missing

_LAYER_FILES = (
    *("activation", "batchnorm", "container", "conv", "distance", "dropout", "flatten"),
    *("instancenorm", "linear", "loss", "module", "normalization", "padding", "pixelshuffle"),
    *("pooling", "rnn", "sparse", "transformer", "upsampling"),
)
# Each path, and the module of ours whose public names it offers. That is loaded on first use.
ALIASES = {
    "impl.multiprocessing": "impl.compat.multiprocessing",
    "impl.autograd.grad_mode": "impl.autograd.mode",
    "impl.nn.parameter": "impl.nn",
    "impl.nn.modules": "impl.nn",
    **{f"impl.nn.modules.{file}": "impl.nn" for file in _LAYER_FILES},
    "impl.nn.parallel.distributed": "impl.nn.parallel",
    "impl.nn.utils.clip_grad": "impl.nn.utils",
    **{f"impl.optim.{file}": "impl.optim" for file in ("adadelta", "adagrad", "adamw", "rmsprop")},
    **{f"impl.distributions.{x}": "impl.distributions" for x in ("categorical", "kl", "normal")},
}
# The private classes of torch's that scripts use, mostly for `isinstance`, and ours for each.
PRIVATE_CLASSES = {
    "impl.nn.modules.batchnorm._BatchNorm": "impl.nn.normalisation.channels:_BatchNorm",
    "impl.nn.modules.dropout._DropoutNd": "impl.nn.dropout:_Dropout",
    "impl.nn.modules.loss._Loss": "impl.nn.losses.base:_Loss",
    "impl.nn.modules.loss._WeightedLoss": "impl.nn.losses.base:_WeightedLoss",
    "impl.nn.modules.module._IncompatibleKeys": "impl.nn.module:IncompatibleKeys",
    "impl.optim.lr_scheduler._LRScheduler": "impl.optim.lr_scheduler:LRScheduler",
}


def publish(path: str, module: ModuleType) -> None:
    """Make `module` importable as `path`, and an attribute of that parent if it is loaded."""
    sys.modules[path] = module
    parent, _, name = path.rpartition(".")
    if parent in sys.modules:
        setattr(sys.modules[parent], name, module)


def module_at(path: str, **members: Any) -> ModuleType:
    """Publish a new module with these members as `path`, and return it."""
    module = importlib.util.module_from_spec(ModuleSpec(path, None))
    vars(module).update(members)
    explain_missing(module)
    publish(path, module)
    return module


def publish_aliases() -> None:
    """Publish `ALIASES` and `PRIVATE_CLASSES`, and the helpers of torch's `nn.modules.utils`."""
    for path, source in ALIASES.items():
        module_at(path, __getattr__=_public_names_of(source))
    for path, source in PRIVATE_CLASSES.items():
        module, _, name = path.rpartition(".")
        setattr(sys.modules[module], name, pkgutil.resolve_name(source))
    tuples = {name: _ntuple(n) for n, name in enumerate(("_single", "_pair", "_triple"), 1)}
    module_at("impl.nn.modules.utils", _ntuple=_ntuple, **tuples)


def _public_names_of(source: str) -> Callable[[str], Any]:
    """Return a module's `__getattr__` that looks public names up in the module `source`."""

    def __getattr__(name: str) -> Any:
        if name.startswith("_") and name != "__all__":
            raise AttributeError(repr(name))
        return getattr(importlib.import_module(source), name)

    return __getattr__


def _ntuple(n: int) -> Callable[[Any], tuple[Any, ...]]:
    """Return a function that repeats a number `n` times, and makes a tuple of any iterable."""
    return lambda value: tuple(value) if isinstance(value, Iterable) else (value,) * n
