"""Measuring the memory of one run, in a worker process that may have served earlier runs."""

import gc
import importlib
import threading
from typing import Any, Self

import psutil

from impl.backend.memory import release_freed

_INTERVAL_S = 0.1


def emptied_allocator(framework: str) -> Any:
    """Empty the cache of a framework's GPU allocator, and return the framework's module `cuda`.

    The allocator keeps what is freed afterwards, so one call of `memory_reserved` at the end of a
    run gives the peak.
    """
    cuda = importlib.import_module(framework).cuda
    gc.collect()
    cuda.empty_cache()
    return cuda


def release_memory(job: object = None) -> None:
    """Return to the system the freed memory that a worker keeps for reuse. This can be a job."""
    gc.collect()
    release_freed()


class PeakMemory:
    """Tracks the process's peak resident size during a `with` block, by polling on a thread."""

    def __enter__(self) -> Self:
        release_memory()  # An earlier run's must not count against this one.
        self.bytes = 0
        self._process, self._stop = psutil.Process(), threading.Event()
        self._sampler = threading.Thread(target=self._poll, name="rankwise-memory", daemon=True)
        self._sampler.start()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._stop.set()
        self._sampler.join()

    def sample(self) -> int:
        """Measure the resident size now, and return the peak so far in bytes."""
        self.bytes = max(self._process.memory_info().rss, self.bytes)
        return self.bytes

    def _poll(self) -> None:
        """Take a sample at regular intervals until the block ends."""
        while not self._stop.wait(_INTERVAL_S):
            self.sample()
