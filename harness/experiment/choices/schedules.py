"""The learning-rate schedules."""

from typing import Literal

from pydantic import Field

from harness.experiment.choices.base import Choice
from harness.experiment.choices.values import Amount, Count, Fraction, Gamma, Integer, Real


class NoSchedule(Choice):
    """No learning-rate schedule."""

    name: Literal["none"]


class _WithWarmup(Choice):
    """A schedule that may begin with a linear warm-up."""

    warmup_steps: Integer = Field(0, ge=0, description="a whole number, 0 or more")


class Constant(_WithWarmup):
    """A learning rate that stays constant after the warm-up."""

    name: Literal["constant"]


class Cosine(_WithWarmup):
    """A learning rate that falls along a cosine, to `eta_min` at the end of the run."""

    name: Literal["cosine"]
    eta_min: Amount = 0.0


class Step(_WithWarmup):
    """A learning rate that is multiplied by `gamma` every `step_size` steps, or each epoch."""

    name: Literal["step"]
    step_size: Count | None = Field(None, description="a number of steps, 1 or more")
    gamma: Gamma = 0.1


class Exponential(_WithWarmup):
    """A learning rate that is multiplied by `gamma` at every step."""

    name: Literal["exponential"]
    gamma: Gamma = 0.999


class WarmRestarts(_WithWarmup):
    """A cosine that starts again after `period` steps, or each epoch. Periods grow by `growth`."""

    name: Literal["warm_restarts"]
    period: Count | None = Field(None, description="a number of steps, 1 or more")
    growth: Count = 1
    eta_min: Amount = 0.0


class OneCycle(Choice):
    """A learning rate that rises to the optimiser's `lr`, and then falls far below its start."""

    name: Literal["one_cycle"]
    pct_start: Real = Field(0.3, gt=0, lt=1, description="a share between 0 and 1")
    div_factor: Real = Field(25.0, ge=1, description="a number, 1 or more")
    final_div_factor: Real = Field(1e4, ge=1, description="a number, 1 or more")


class Plateau(Choice):
    """A learning rate that is multiplied by `factor` whenever the loss has stopped falling."""

    name: Literal["plateau"]
    factor: Real = Field(0.1, gt=0, lt=1, description="a factor between 0 and 1")
    patience: Integer = Field(10, ge=0, description="a whole number, 0 or more")
    threshold: Fraction = 1e-4
    min_lr: Amount = 0.0


Schedule = NoSchedule | Constant | Cosine | Step | Exponential | WarmRestarts | OneCycle | Plateau
