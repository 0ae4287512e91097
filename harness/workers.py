"""The worker processes of a sweep. Each framework has its own, reused between its runs."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Self, TypeVar

from harness.experiment.settings import Settings
from harness.ranks.ours import build_model
from harness.ranks.trainee import State
from impl.data.images import Images
from impl.distributed.launcher.pool import Pool
from impl.distributed.launcher.watch import OnReport

R = TypeVar("R")


class Workers:
    """A framework's processes start with its first run."""

    def __init__(self, data: Images, count: int) -> None:
        self.data = data
        self._cleanup = ExitStack()
        self._pools = {name: self._cleanup.enter_context(Pool(count)) for name in ("impl", "torch")}
        self._shared = {name: pool.share(data) for name, pool in self._pools.items()}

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
        pool, data = self._pools[settings.framework], self._shared[settings.framework]
        return pool.run(function, (settings, data, *args), settings.workers, on_report=on_report)

    def initial_state(self, settings: Settings) -> State:
        weights = build_model(settings, self.data).state_dict()
        return State({name: tensor.numpy() for name, tensor in weights.items()})
