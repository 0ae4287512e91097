"""The workers of a sweep, reused between its runs."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Self, TypeVar

import impl
from harness.building import build_model
from harness.experiment.settings import Settings
from harness.provenance import PACKAGES
from harness.ranks.trainee import State, model_state
from impl import models
from impl.data.labelled import LabelledData
from impl.distributed.launcher.borrowed import Needs
from impl.distributed.launcher.machines import Machine, by_host, usable_cores
from impl.distributed.launcher.pool import Pool, are_threads
from impl.distributed.launcher.watch import Supervisor

R = TypeVar("R")


class Workers:
    """A framework starts processes of its own with its first run, unless both borrow workers."""

    def __init__(
        self,
        datasets: dict[str, LabelledData],
        count: int,
        client: Any = None,
        *,
        need_torch: bool = True,
    ) -> None:
        self.datasets = datasets
        self._cleanup = ExitStack()
        libraries = (*Needs.libraries, "pydantic", "threadpoolctl", *["torch"] * need_torch)
        ours = self._cleanup.enter_context(Pool(count, client, Needs(libraries, PACKAGES)))
        theirs = ours if client else self._cleanup.enter_context(Pool(count))
        self._pools = {"impl": ours, "torch": theirs}
        self.are_threads = bool(client) and are_threads(ours.start())

    @property
    def machines(self) -> list[Machine]:
        return self._pools["impl"].machines

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self._cleanup.close()

    def run(
        self,
        function: Callable[..., R],
        settings: Settings,
        *args: Any,
        supervisor: Supervisor | None = None,
    ) -> list[R]:
        """Call `function(job, settings, data, *args)` on each rank of a run."""
        pool, data = self._pools[settings.framework], self.datasets[settings.dataset]
        args = (settings, pool.share(data.digest, data), *args)
        return pool.run(function, args, settings.workers, supervisor=supervisor)

    def is_oversubscribed(self, settings: Settings) -> bool:
        hosts = by_host(self.machines[: settings.workers])
        return any(len(host) * settings.threads > usable_cores(host) for host in hosts)

    def our_model(self, settings: Settings) -> impl.nn.Module:
        return build_model(impl, models, settings, self.datasets[settings.dataset])

    def initial_state(self, settings: Settings) -> State:
        """Our model's for the seed, which both frameworks start from."""
        return model_state(self.our_model(settings), impl)
