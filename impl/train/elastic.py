"""How many workers a `Trainer` uses, and how it goes on when it cannot have them."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Literal, TypeVar

from impl import Tensor, cuda
from impl.arguments import check_int
from impl.distributed.simulation.hosting import MAX_RANKS, require_room
from impl.errors import DistributedError, RankError, UnsendableError, WorkerLostError
from impl.launcher.job_monitor import Supervisor
from impl.launcher.packing import PackingError, pack
from impl.parallel.arguments import model_device
from impl.parallel.base import count_replicas, fewest_workers
from impl.torch_objects import Facade, gradient_hooks
from impl.train.executor import Cached, Executor
from impl.train.memory_limits import memory_warning, simulated_rank_bytes
from impl.train.monitor.monitor import Monitor
from impl.train.worker import RankSpec

R = TypeVar("R")
WorkerCount = int | Literal["auto"]

_CORE_FRACTION = 0.75  # "auto" leaves the other cores to the driver and to other programs.
_SAMPLES_PER_RANK = 16  # With fewer of a batch, a further worker costs more than it saves.


class _NoWorkersError(Exception):
    """The job cannot go to the workers, though it might run in this process."""


class ElasticWorkers:
    """Chooses a number of workers that suits the strategy, and runs jobs on that many.

    `limit` is the most workers that "auto" may take. The strategy is always asked about the model
    and the optimiser as they are at that moment.
    """

    size: int

    def __init__(
        self, executor: Executor, spec: RankSpec, workers: WorkerCount, limit: int | None
    ) -> None:
        self.executor, self._spec, self._limit = executor, spec, limit
        self.supervisor = Supervisor()  # That of the latest job.
        self._has_lost_one = False
        self.request(workers, None)

    def request(self, workers: WorkerCount, batch_size: int | None) -> None:
        """Use that many workers from the next job on. Raise ValueError if the strategy cannot."""
        if workers == "auto" and self._spec.simulation:
            raise ValueError("give the number of workers to simulate, such as workers=64")
        if workers != "auto":
            self._check(workers := check_int("workers", workers, otherwise=', or "auto"'))
        self.size = self._automatic_size(batch_size) if workers == "auto" else workers
        self._is_automatic, self._size_before_fallback = workers == "auto", 0

    def end_fallback(self) -> None:
        """Try the workers again, if the last fit or evaluation had to run in this process."""
        self.size, self._size_before_fallback = self._size_before_fallback or self.size, 0

    def adapt_to(self, batch_size: int) -> None:
        """Choose the number of workers again for a new batch size, if the user left it open."""
        if self._is_automatic:
            self.size = self._automatic_size(batch_size)

    def run(
        self,
        function: Callable[..., R],
        spec: RankSpec,
        args: Sequence[Any],
        supervisor: Supervisor,
        monitor: Monitor,
        roll_back: Callable[[], None] = lambda: None,
    ) -> R:
        """Call `function(job, spec, *args)` on each rank, and return the result of rank 0.

        If the workers cannot be used, this warns, calls `roll_back`, and runs in this process.
        """
        spec.strategy.check(spec.state.model, spec.state.optimizer, self.size)
        self.supervisor, fewest = supervisor, self._fewest_that_suit()
        if spec.simulation:
            monitor._note(f"simulating from step {spec.state.steps} with workers={self.size}")
            return self._simulate(function, spec, args, supervisor)
        try:
            size = self._acquire(spec, args, fewest, monitor)
            self._check_memory(spec, args, size, monitor)
            monitor._note(f"training from step {spec.state.steps} with workers={size}")
            result = self._run_on(size, function, spec, args, supervisor)
        except WorkerLostError:
            self._has_lost_one = True
            raise
        except _NoWorkersError as error:
            cause = str(error)
        else:
            self._has_lost_one = False
            return result
        if fewest > 1:
            raise DistributedError(f"the strategy needs {fewest} workers, but {cause}")
        monitor._warn(f"Using one worker, in this process, because {cause}")
        self.executor.release()
        self._size_before_fallback, self.size = self.size, 1
        roll_back()
        return self.executor.run_here(function, (spec, *args), supervisor)

    def _simulate(
        self,
        function: Callable[..., R],
        spec: RankSpec,
        args: Sequence[Any],
        supervisor: Supervisor,
    ) -> R:
        """Run a job whose ranks are simulated, on one worker or else in this process."""
        executor, machine = self.executor, None
        if any(map(_has_hooks, spec.state.model.parameters())):
            raise ValueError("a parameter has a hook, which the simulated ranks' copies would lack")
        if executor.client:
            machine = executor.resize(1).start(executor.timeout).machines[0]
        elif not executor.uses_threads:
            executor.resize(1)
        data = sum(arg.value.nbytes for arg in args if isinstance(arg, Cached))
        require_room(self.size, self._simulated_rank_bytes(self.size), data, machine)
        sent = spec.without_weights() if executor.pool else spec
        return executor.run(function, (sent, *args), self.size, supervisor, spec.simulation)[0]

    def _simulated_rank_bytes(self, workers: int) -> float:
        state = self._spec.state
        return simulated_rank_bytes(state.model, state.optimizer, self._spec.strategy, workers)

    def _acquire(self, spec: RankSpec, args: Sequence[Any], fewest: int, monitor: Monitor) -> int:
        """Get the workers for a job, and return how many there are.

        A cluster may give as few as `fewest`, unless the user has just asked for an exact number.
        """
        executor, size = self.executor, self.size
        if self._size_before_fallback or (size == 1 and not executor.client):
            executor.release()
            return size
        if any(map(_has_hooks, spec.state.model.parameters())):
            raise _NoWorkersError("a parameter has a hook, which its copies would lack")
        if executor.uses_threads:
            return size
        earlier_pool, pool = executor.pool, executor.resize(size)
        if pool is not earlier_pool and not (self._is_automatic or self._has_lost_one):
            fewest = size
        try:
            pack(spec.without_weights())  # Workers would start in vain for what cannot be sent.
            for arg in args:
                if isinstance(arg, Cached):
                    arg.versioned()
            pool.size = len(pool.start(executor.timeout, fewest=fewest).addresses)
        except RankError:
            raise
        except (DistributedError, PackingError) as error:
            raise _NoWorkersError(str(error)) from None
        if pool.size < size:
            shortage = f"The cluster can give only {pool.size} of the {size} workers."
            self.size = size = self._most_that_suit(pool.size)
            self._is_automatic = False
            monitor._warn(f"{shortage} Going on with {size}.")
        return size

    def _check_memory(
        self, spec: RankSpec, args: Sequence[Any], size: int, monitor: Monitor
    ) -> None:
        """Warn if the workers that were acquired have too low a memory limit for this job."""
        if pool := self.executor.pool:
            state, parts = spec.state, size // count_replicas(spec.strategy, size)
            data = sum(arg.value.nbytes for arg in args if isinstance(arg, Cached))
            if text := memory_warning(
                pool.machines[:size], state.model, state.optimizer, parts, data
            ):
                monitor._warn_once(text)

    def _run_on(
        self,
        size: int,
        function: Callable[..., R],
        spec: RankSpec,
        args: Sequence[Any],
        supervisor: Supervisor,
    ) -> R:
        """Run a job on the workers that were acquired. A single local one is this process."""
        executor = self.executor
        if size == 1 and not executor.pool:
            return executor.run_here(function, (spec, *args), supervisor)
        try:
            sent = spec.without_weights() if executor.pool else spec
            return executor.run(function, (sent, *args), size, supervisor)[0]
        except (PackingError, UnsendableError) as error:
            raise _NoWorkersError(str(error).splitlines()[0]) from None

    def _automatic_size(self, batch_size: int | None) -> int:
        """Return what "auto" means, given the machine or the cluster and any batch size."""
        fed = batch_size and max(1, batch_size // _SAMPLES_PER_RANK)
        return self._most_that_suit(min(filter(None, (self._available(), fed, self._limit))))

    def _available(self) -> int:
        """Count a cluster's workers that are running or already ours, or else GPUs or cores."""
        executor = self.executor
        if executor.client:
            from impl.launcher import rpc  # This loads Dask.

            running = rpc.list_workers(executor.client, executor.timeout, running_only=True)
            listed = rpc.list_workers(executor.client, executor.timeout)
            ours = set(executor.pool.addresses if executor.pool else ()).intersection(listed)
            return max(1, len(ours.union(running)))
        if model_device(self._spec.state.model).type == "cuda":
            return cuda.device_count()
        from dask.system import cpu_count  # It knows of affinity and cgroup limits.

        return max(1, int(cpu_count() * _CORE_FRACTION) // self._spec.threads)

    def _most_that_suit(self, most: int) -> int:
        """Return the most workers up to `most` that suit the strategy, or else its minimum."""
        minimum = fewest_workers(self._spec.strategy)
        for count in range(most - most % minimum, minimum, -minimum):
            with suppress(ValueError):
                return self._check(count)
        return self._check(minimum)

    def _fewest_that_suit(self) -> int:
        """Return the fewest workers that suit the strategy, given that the present number does."""
        minimum = fewest_workers(self._spec.strategy)
        for count in range(minimum, self.size, minimum):
            with suppress(ValueError):
                return self._check(count)
        return self.size

    def _check(self, workers: int) -> int:
        """Return `workers`, or raise ValueError if the strategy cannot run on that many."""
        self._spec.strategy.check(self._spec.state.model, self._spec.state.optimizer, workers)
        if self._spec.simulation and (workers > MAX_RANKS or not self.executor.client):
            require_room(workers, self._simulated_rank_bytes(workers))
        return workers


def _has_hooks(parameter: Tensor) -> bool:
    """Say whether a parameter has a hook on its gradient, which no pickle carries."""
    if isinstance(parameter, Facade):
        return bool(gradient_hooks(parameter.wrapped))
    return bool(parameter._leaf and parameter._leaf.has_hooks)
