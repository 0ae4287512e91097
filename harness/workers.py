"""The worker processes of a sweep. Each framework has its own, reused between its runs."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Self, TypeVar

import impl
from harness.building import build_model
from harness.experiment.settings import Settings
from harness.ranks.trainee import State, model_state
from impl import models
from impl.data.labelled import LabelledData
from impl.distributed.launcher.actor import Shared
from impl.distributed.launcher.pool import Pool
from impl.distributed.launcher.watch import OnReport

R = TypeVar("R")


class Workers:
    """A framework's processes start with its first run."""

    def __init__(self, datasets: dict[str, LabelledData], count: int) -> None:
        self.datasets = datasets
        self._cleanup = ExitStack()
        self._pools = {name: self._cleanup.enter_context(Pool(count)) for name in ("impl", "torch")}
        self._shared: dict[tuple[str, str], Shared] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self._cleanup.close()

    def run(
        self,
        function: Callable[..., R],
        settings: Settings,
        *args: Any,
        on_report: OnReport = lambda rank, value: None,
    ) -> list[R]:
        """Call `function(job, settings, data, *args)` on each rank of a run."""
        pool, data = self._pools[settings.framework], self.datasets[settings.dataset]
        if (key := (settings.framework, data.digest)) not in self._shared:
            self._shared[key] = pool.share(data)
        args = (settings, self._shared[key], *args)
        return pool.run(function, args, settings.workers, on_report=on_report)

    def initial_state(self, settings: Settings) -> State:
        """Our model's for the seed, which both frameworks start from."""
        return model_state(
            build_model(impl, models, settings, self.datasets[settings.dataset]), impl
        )
