"""Where gloo's ranks find each other. Torch's own stores need a shared disk or an open port."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist

from impl.distributed.errors import CollectiveError
from impl.distributed.launcher.job import Job
from reference_torch.group import gloo_group


@contextmanager
def gloo_over(job: Job) -> Iterator[None]:
    store = _DaskStore(job)  # torch does not keep a Python store alive
    with gloo_group(job.rank, job.world_size, store, job.plan.hosts[job.rank], job.plan.timeout):
        yield


class _DaskStore(dist.Store):
    """Each entry is posted to every rank, over Dask's connections."""

    def __init__(self, job: Job) -> None:
        super().__init__()
        self._job = job
        self._entries: dict[str, bytes] = {}

    def set(self, key: str, value: Any) -> None:
        self._entries[key] = content = value.encode() if isinstance(value, str) else bytes(value)
        for peer in range(self._job.world_size):
            if peer != self._job.rank:
                self._job.post(peer, b"\0".join((key.encode(), content)))

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._entries[key]

    def wait(self, keys: list[str], timeout: Any = None) -> None:
        job, started = self._job, time.monotonic()
        while True:
            for inbox in job.inboxes:
                while inbox:
                    key, _, content = inbox.popleft().partition(b"\0")
                    self._entries[key.decode()] = content
            if self._entries.keys() >= {*keys}:
                return
            if job.aborted:
                raise CollectiveError(f"gloo's start was stopped. {job.aborted}")
            if time.monotonic() - started > job.plan.timeout:
                raise job.fail(f"gloo's start: rank {job.rank} waited too long for {keys}.")
            job.wait_for_news(0.05)
