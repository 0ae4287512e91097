"""A LocalCluster on loopback, set up for timing, that leaves no trace in the driver."""

import logging
import os
import signal
import sys
import tempfile
import threading
import types
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing import resource_tracker
from typing import Any

import dask.config
import psutil
from distributed import Client, LocalCluster, Nanny

from impl.distributed.errors import DistributedError

_START_TIMEOUT_S = 120

_CONFIG = {
    "distributed.nanny.pre-spawn-environ": {
        # Dask's default of 64 kB returns each freed temporary to the kernel, and a training step
        # then spends most of its time on page faults.
        "MALLOC_TRIM_THRESHOLD_": 1 << 30,
        "MALLOC_MMAP_THRESHOLD_": 32 << 20,
        # Where ranks start. They may raise it.
        "OMP_NUM_THREADS": 1,
        "MKL_NUM_THREADS": 1,
        "OPENBLAS_NUM_THREADS": 1,
    },
    # Dask's watchers would take the GIL from a training rank every few milliseconds.
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "1s",
    "distributed.admin.tick.limit": "1d",
    "distributed.admin.system-monitor.interval": "10s",
    "distributed.admin.system-monitor.gil.enabled": False,
    "distributed.worker.memory.monitor-interval": "1d",
    "distributed.scheduler.active-memory-manager.start": False,
    "distributed.scheduler.work-stealing": False,
    "distributed.worker.multiprocessing-method": "spawn",
    # No web pages: nothing uses them, and they take time to load.
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
}

_starting = threading.Lock()  # starting borrows process-wide state


class _OneLifeNanny(Nanny):
    """A new process would not be the rank that died, so none is started."""

    async def instantiate(self) -> Any:
        return await super().instantiate() if self.process is None else self.status


class LocalWorkers:
    """Worker processes of one thread each, and a client that talks to them directly."""

    def __init__(self, count: int) -> None:
        self._cleanup = ExitStack()
        self._nannies: list[Any] = []
        try:
            with _starting, _interrupts_deferred(), _driver_isolated(), dask.config.set(_CONFIG):
                self._start(count)
        except BaseException as error:
            self.close(busy=True)
            if isinstance(error, Exception):
                raise DistributedError(f"{count} local workers did not start: {error}") from error
            raise

    def all_alive(self) -> bool:
        return all(nanny.is_alive() for nanny in self._nannies)

    def close(self, *, busy: bool) -> None:
        """End every process. A busy rank cannot be asked to stop, so it is killed with its own."""
        with _interrupts_deferred():
            for nanny in self._nannies if busy else ():
                if nanny.is_alive():
                    nanny.close_gracefully()
                    _kill_tree(nanny.pid)
            self._nannies = []
            self._cleanup.close()

    def _start(self, count: int) -> None:
        self._cleanup.enter_context(_dask_logs_silenced())
        # Workers insist on a scratch folder but never spill, so it need not outlast their start.
        with (
            tempfile.TemporaryDirectory(prefix="rankwise-") as folder,
            dask.config.set({"temporary-directory": folder}),
        ):
            cluster = LocalCluster(
                n_workers=count,
                threads_per_worker=1,
                worker_class=_OneLifeNanny,
                host="127.0.0.1",
                dashboard_address="127.0.0.1:0",  # None would still take port 8787
                scheduler_kwargs={"dashboard": False},
                memory_limit=0,  # shared pages would count against every rank
                silence_logs=logging.CRITICAL,
                death_timeout=_START_TIMEOUT_S,
            )
        self._cleanup.enter_context(cluster)
        self._nannies = list(cluster.workers.values())
        self.addresses: list[str] = [nanny.worker_address for nanny in self._nannies]
        self.client = self._cleanup.enter_context(
            Client(cluster, set_as_default=False, direct_to_workers=True)
        )


def _kill_tree(pid: int) -> None:
    with suppress(psutil.NoSuchProcess):
        worker = psutil.Process(pid)
        for process in (worker, *worker.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                process.kill()


@contextmanager
def _dask_logs_silenced() -> Iterator[None]:
    """Failures reach the user as errors. `silence_logs` alone ends before the cluster does."""

    def only_critical(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.CRITICAL

    with ExitStack() as restore:
        for handler in logging.getLogger("distributed").handlers:
            handler.addFilter(only_critical)
            restore.callback(handler.removeFilter, only_critical)
        yield


@contextmanager
def _driver_isolated() -> Iterator[None]:
    """Keep the nannies' settings out of our environment, and our main script out of the workers.

    A worker would import the script again, which needs a `__main__` guard and costs its imports.
    Functions defined there travel by value anyway.
    """
    environment, main = dict(os.environ), sys.modules["__main__"]
    sys.modules["__main__"] = types.ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)


@contextmanager
def _interrupts_deferred() -> Iterator[None]:
    """Hold back fatal signals until the block ends: half a cluster cannot be cleaned up.

    Processes started meanwhile inherit the blocked SIGINT and SIGHUP. So those, which a terminal
    sends to all of them, reach the driver alone.
    """
    held: list[int] = []

    def release() -> None:
        if held:
            signal.raise_signal(held[0])

    with ExitStack() as restore:
        restore.callback(release)
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                if signal.getsignal(number) is not None:  # else it could not be put back
                    handler = signal.signal(number, lambda number, _: held.append(number))
                    restore.callback(signal.signal, number, handler)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGHUP})
        restore.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
        # The process that removes Dask's semaphores must outlive a hang-up. Starting it unblocks
        # SIGINT, so that comes second.
        resource_tracker.ensure_running()
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        yield
