"""Waiting for ranks without ever hanging: all at once, each with a deadline."""

import math
import pickle
import time
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import Any

from impl.distributed.launcher.outcomes import Blame, Failure, Report, Returned, rank_error

CallActor = Callable[..., futures.Future[Any]]  # (rank, method, *args)
OnReport = Callable[[int, Any], None]

SILENCE_S = 60  # how long a live worker may take to answer
_GRACE_S = 2  # how long ranks get to stop after one has failed


def ask(call: CallActor, ranks: Sequence[int], method: str, *args: Any) -> None:
    """Make the same short call on each rank."""
    calls = {rank: call(rank, method, *args) for rank in ranks}
    for rank, pending in calls.items():
        try:
            pending.result(SILENCE_S)
        except Exception as error:
            raise rank_error([_lost(rank, error)]) from None


def watch(
    call: CallActor,
    ranks: Sequence[int],
    job_name: str,
    packed: bytes,
    timeout: float,
    on_report: OnReport,
) -> tuple[dict[int, Any], list[Failure]]:
    """Start the ranks and listen until each has returned, failed or been given up."""
    runs = {rank: call(rank, "run", packed) for rank in ranks}
    listening = {rank: (call(rank, "listen"), time.monotonic()) for rank in ranks}
    results: dict[int, Any] = {}
    failures: list[Failure] = []
    patience, give_up_at = max(timeout, SILENCE_S), math.inf
    while listening:
        futures.wait([pending for pending, _ in listening.values()], 0.25, futures.FIRST_COMPLETED)
        for rank, (pending, since) in list(listening.items()):
            now = time.monotonic()
            if pending.done():
                message = _read(rank, pending)
            elif runs[rank].done() and (error := runs[rank].exception()):
                message = _lost(rank, error)
            elif now > give_up_at:
                message = Failure(rank, Blame.STUCK, "was still busy, and was ended.")
            elif now > since + patience:
                message = Failure(rank, Blame.LOST, f"is frozen: silent for {patience:g} s.")
            else:
                continue

            del listening[rank]
            if isinstance(message, Returned):
                results[rank] = message.value
                for other in listening:
                    call(other, "note_return", job_name, rank)
            elif isinstance(message, Failure):
                failures.append(message)
                for other in listening:
                    call(other, "abort", job_name)
                give_up_at = min(give_up_at, now + _GRACE_S)
            else:
                listening[rank] = call(rank, "listen"), now
                if message:
                    on_report(rank, message.value)
    return results, failures


def _read(rank: int, answer: futures.Future[bytes | None]) -> Report | Returned | Failure | None:
    if error := answer.exception():
        return _lost(rank, error)
    packed = answer.result()
    try:
        return None if packed is None else pickle.loads(packed)
    except Exception as error:
        return Failure(rank, Blame.LOST, f"sent a value that cannot be unpickled: {error!r}")


def _lost(rank: int, error: BaseException) -> Failure:
    if isinstance(error, OSError) and not isinstance(error, TimeoutError):
        cause = "died: its process crashed or was killed, perhaps for lack of memory."
        return Failure(rank, Blame.LOST, cause)
    return Failure(rank, Blame.LOST, f"did not answer: {error!r}")
