"""The workers of a sweep, which are reused between its runs."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Self, TypeVar

from harness.experiment.building import (
    build_compute,
    build_our_model,
    build_state,
    our_engine,
    replicas_of,
    simulation_bytes,
)
from harness.experiment.choices.user_code import ModelFile
from harness.experiment.counterparts import ALIKE, for_torch
from harness.experiment.settings import Settings
from harness.hosts import Hosts
from harness.ranks.adapter import State, gpu_status, model_state
from harness.ranks.gpus import GpuStatus, gpu_obstacle
from harness.results.provenance import PACKAGES
from harness.tasks.data import TaskData
from impl.distributed import Compute
from impl.distributed.simulation.hosting import needed_bytes, require_room, room_on
from impl.launcher import rpc
from impl.launcher.borrowed import Requirements
from impl.launcher.job_monitor import Supervisor
from impl.launcher.machines import Machine, by_host, usable_cores
from impl.launcher.pool import are_threads
from impl.launcher.process import interrupts_deferred
from impl.parallel import SyncBatchNorm
from impl.train.cluster_data.feeder import Feeder
from impl.train.executor import Cached, Executor
from impl.train.memory_limits import memory_warning

R = TypeVar("R")

_NEEDS_PROCESSES = "Torch needs a process for each rank, and these workers are threads."
_NEEDS_CPU = "Our backend carries only CPU tensors. Give torch_backend: gloo, and no emulated link."


class Workers:
    """An executor for each framework, and what the runs need to know of their workers.

    Each framework starts processes of its own with its first run, so that neither's libraries count
    in the other's memory. So do the runs that load both, which are torch's over our backend and
    ours of torch's model. On a cluster, all borrow the same workers.

    `count` is the size of the largest real run. `oracles` is how many workers torch needs to check
    the simulated runs, which a cluster need not have.
    """

    def __init__(
        self,
        datasets: dict[str, TaskData],
        count: int,
        client: Any = None,
        *,
        need_torch: bool = True,
        feeder: Feeder | None = None,
        oracles: int = 0,
    ) -> None:
        self.datasets, self._client = datasets, client
        libraries = (*Requirements.libraries, "pydantic", "threadpoolctl", *["torch"] * need_torch)
        self._new_executor = functools.partial(
            Executor,
            client or "processes",
            requirements=Requirements(libraries, PACKAGES),
            feeder=feeder,
        )
        ours = self._new_executor()
        self._executors = {"impl": ours} | {
            name: ours if client else self._new_executor() for name in ("torch", "both")
        }
        self._pools = {
            name: executor.resize(max(count, oracles) if client or name == "torch" else count)
            for name, executor in self._executors.items()
        }
        self._hosts: Hosts | None = None
        self._gpus: dict[str, list[GpuStatus]] = {"impl": [], "torch": []}  # Each list is by rank.
        self.are_threads = bool(client) and are_threads(self._pools["impl"].start(fewest=count))

    @property
    def machines(self) -> list[Machine]:
        """The machine of each of our ranks."""
        return self._pools["impl"].machines

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        with ExitStack() as stack:
            for executor in self._executors.values():
                stack.callback(executor.close)

    def run(
        self,
        function: Callable[..., R],
        settings: Settings,
        *args: Any,
        supervisor: Supervisor | None = None,
    ) -> list[R]:
        """Call `function(job, settings, data, *args)` on each rank of a run."""
        data = self.datasets[settings.data_name]
        args = (settings, Cached(data.digest, data, data.digest, is_fresh=True), *args)
        loads_both = settings.is_torch_over_ours or settings.computed_by != settings.framework
        name = "both" if loads_both else settings.framework
        simulation = (build_compute(settings) or Compute()) if settings.is_simulated else None
        if not (simulation and self._hosts):
            executor = self._executors[name]
            return executor.run(function, args, settings.workers, supervisor, simulation)
        need = needed_bytes(settings.workers, *simulation_bytes(settings, data))
        with self._hosts.lease(need, supervisor := supervisor or Supervisor()) as host:
            return host.run(function, args, settings.workers, supervisor, simulation)

    @contextmanager
    def simulating(self) -> Iterator[Hosts]:
        """Spread the simulated jobs of the block over all cores, or all of a cluster's workers.

        Several threads may then call `run`, but for nothing real.
        """
        limit = Machine.here().cores
        if self._client:
            self._pools["impl"].close()  # Its workers are needed too. A later job takes them again.
            timeout = self._executors["impl"].timeout
            limit = max(1, len(rpc.list_workers(self._client, timeout, running_only=True)))
        self._hosts = hosts = Hosts(self._new_executor, limit)
        try:
            yield hosts
        finally:
            self._hosts = None
            with interrupts_deferred():
                hosts.close()

    def require_room(self, settings: Settings) -> None:
        """Raise ValueError unless a borrowed worker has the memory for a simulated run."""
        each, shared = simulation_bytes(settings, self.datasets[settings.data_name])
        require_room(settings.workers, each, shared, max(self.machines, key=room_on))

    def log_event(self, event: Mapping[str, Any]) -> None:
        """Add an event to the log of the cluster, if the workers are borrowed."""
        self._executors["impl"].log_event(event)

    def memory_warning(self, settings: Settings) -> str | None:
        """Return a warning if the workers' memory limit is too low for a run."""
        machines, data = self.machines[: settings.workers], self.datasets[settings.data_name]
        if settings.is_simulated or not any(machine.memory_limit for machine in machines):
            return None
        state, replicas = build_state(settings, data), replicas_of(settings)
        return memory_warning(
            machines, state.model, state.optimizer, settings.workers // replicas, data.nbytes()
        )

    def gpu_statuses(self, framework: str, count: int) -> list[GpuStatus]:
        """Ask the first `count` ranks about their GPUs. The driver's machine may have none."""
        if framework == "torch" and self.are_threads:
            return [GpuStatus(_NEEDS_PROCESSES)] * count
        if len(self._gpus[framework]) < count:
            self._gpus[framework] = self._executors[framework].run(gpu_status, (framework,), count)
        return self._gpus[framework][:count]

    def gpu_statuses_for(self, cells: Sequence[Settings]) -> dict[str, list[GpuStatus]]:
        """Return, by framework, what each rank that a `cuda` run will use says of its GPU."""
        by_size = sorted(cells, key=lambda cell: cell.workers)
        counts = {x.framework: x.workers for x in by_size if x.device == "cuda"}
        return {name: self.gpu_statuses(name, count) for name, count in counts.items()}

    def obstacle(self, settings: Settings) -> str | None:
        """Say why these workers cannot do a run, or return None if they can."""
        if settings.device == "cuda" and settings.is_torch_over_ours:
            return _NEEDS_CPU
        if settings.device == "cuda":
            return gpu_obstacle(settings, self.gpu_statuses(settings.framework, settings.workers))
        if settings.framework != "torch":
            return None
        if self.are_threads:
            return _NEEDS_PROCESSES
        if isinstance(settings.model, ModelFile) and settings.workers > 1:
            modules = self.our_model(settings).modules()
            if any(isinstance(module, SyncBatchNorm) for module in modules):
                return "Torch's SyncBatchNorm needs a GPU."
        return None

    def oracle(self, settings: Settings) -> Settings:
        """Return the torch run that checks a run's steps. It is on the CPU if it lacks a GPU.

        That is plain DDP, unless both frameworks have the same inexact strategy. It has a worker
        for each of the run's replicas, so that BatchNorm sees the same samples in both.
        """
        changes: dict[str, Any] = {"workers": replicas_of(settings)}
        if settings.strategy.name in ALIKE:
            changes["strategy"] = for_torch(settings, self.datasets[settings.data_name]).strategy
        reference = settings.reference().model_copy(update=changes)
        if reference.device == "cuda" and self.obstacle(reference):
            return reference.model_copy(update={"device": "cpu"})
        return reference

    def is_oversubscribed(self, settings: Settings) -> bool:
        """Say whether a run has more real compute threads on some host than that has cores."""
        hosts = [] if settings.is_simulated else by_host(self.machines[: settings.workers])
        return any(len(host) * settings.threads > usable_cores(host) for host in hosts)

    def our_model(self, settings: Settings) -> Any:
        """Build the model that our runs train, in this process."""
        return build_our_model(settings, self.datasets[settings.data_name])

    def initial_state(self, settings: Settings) -> State:
        """Return the weights that both frameworks start from, which are ours for the run's seed."""
        return model_state(self.our_model(settings), our_engine(settings))
