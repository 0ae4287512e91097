"""Attaches this package's names to the modules where torch has them. `import impl` does it once."""

import sys

from impl import autograd, cuda, data, distributions, nn, optim
from impl.autograd.tensor import Tensor
from impl.compat import accelerator, amp, backends, cuda_amp, cuda_names, random
from impl.compat.missing import explain_missing, explain_missing_members
from impl.compat.paths import publish, publish_aliases

_MODULES = {
    "impl.accelerator": accelerator,
    "impl.amp": amp,
    "impl.backends": backends,
    "impl.cuda.amp": cuda_amp,
    "impl.random": random,
}


def install() -> None:
    """Publish torch's import paths, complete `impl.cuda`, and explain missing names."""
    for path, module in _MODULES.items():
        publish(path, module)
    publish_aliases()
    vars(cuda).update({name: getattr(cuda_names, name) for name in cuda_names.__all__})
    explain_missing(sys.modules["impl"], autograd, cuda, data, distributions, *_MODULES.values())
    explain_missing(nn, nn.functional, nn.init, nn.utils, optim, optim.lr_scheduler)
    explain_missing_members(Tensor)
