"""Learning-rate schedules, with the names and meanings of `torch.optim.lr_scheduler`.

Call a schedule's `step` after the optimiser's, either once per epoch or once per batch. In the
formulas, `t` is the number of such calls so far, which the attribute `last_epoch` holds. `base_lr`
is a parameter group's rate before any schedule changed it.

Most schedules derive the next rate from the current one, so the factors of several schedules on one
optimiser multiply.
"""

from impl.optim.lr_scheduler.base import LRScheduler
from impl.optim.lr_scheduler.cycles import (
    CosineAnnealingLR,
    CosineAnnealingWarmRestarts,
    OneCycleLR,
)
from impl.optim.lr_scheduler.factors import (
    ConstantLR,
    ExponentialLR,
    LambdaLR,
    LinearLR,
    MultiStepLR,
    StepLR,
)
from impl.optim.lr_scheduler.plateau import ReduceLROnPlateau
from impl.optim.lr_scheduler.sequential import SequentialLR

__all__ = [
    "ConstantLR",
    "CosineAnnealingLR",
    "CosineAnnealingWarmRestarts",
    "ExponentialLR",
    "LRScheduler",
    "LambdaLR",
    "LinearLR",
    "MultiStepLR",
    "OneCycleLR",
    "ReduceLROnPlateau",
    "SequentialLR",
    "StepLR",
]
