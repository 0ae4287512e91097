"""What a rank knows of the job that it is part of."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

DEFAULT_TIMEOUT_S = 60


class Job:
    """The rank's thread reads it, and its actor's event loop brings the news."""

    def __init__(
        self,
        rank: int,
        world_size: int,
        timeout: float,
        scratch_file: Path,
        post: Callable[[int, bytes, bytes], Future[None]],
        report: Callable[[Any], None],
    ) -> None:
        self.rank, self.world_size, self.timeout = rank, world_size, timeout
        self.scratch_file = scratch_file  # a free path, in memory if possible; the driver clears it
        self.name = scratch_file.name
        self.post = post  # put a (header, content) message in a peer's inbox
        self.report = report  # hand a value to the driver's `on_report`
        self.inboxes: list[deque[tuple[bytes, bytes]]] = [deque() for _ in range(world_size)]
        self.returned: frozenset[int] = frozenset()  # peers whose function has returned
        self.aborted = False
        self._news = threading.Event()

    def announce(self) -> None:
        self._news.set()

    def wait_for_news(self, seconds: float) -> None:
        """Sleep until a message, a receipt or an abort arrives. Look again afterwards."""
        self._news.wait(seconds)
        self._news.clear()
