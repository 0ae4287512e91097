"""One timed run on one rank, measured the same way for both frameworks."""

import hashlib
import math
import time
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from harness.experiment.settings import Settings
from harness.ranks.memory import PeakMemory
from harness.ranks.trainee import Arrays, Epoch, State, model_state, open_trainee
from impl.data.labelled import LabelledData
from impl.distributed.launcher.job import Job


@dataclass(frozen=True)
class RankResult:
    epochs: list[Epoch]  # with those from before the checkpoint
    wall_s: float  # that this process spent on the others, checkpoints included
    cpu_s: float | None  # within that. None where the process is not the rank's alone.
    peak_rss_bytes: int | None
    transport: str
    compiled: bool
    eager_reason: str | None
    weights_digest: str
    weights: Arrays | None  # from rank 0 alone


def train(
    job: Job,
    settings: Settings,
    data: LabelledData,
    start: State,
    checkpoint: Mapping[str, Any] | None,
) -> RankResult:
    watching = nullcontext() if job.plan.borrowed else PeakMemory()
    with watching as memory, open_trainee(job, settings, data) as trainee:
        trainee.restore(start)
        trainee.warm_up()
        epochs = trainee.resume(checkpoint) if checkpoint else []
        coming, earlier = trainee.epochs(), len(epochs)
        started, cpu_started = time.perf_counter(), time.process_time()
        # The loss is the same on every rank, so all stop.
        while (not epochs or math.isfinite(epochs[-1].train_loss)) and (
            epoch := next(coming, None)
        ):
            epochs.append(epoch)
            if job.rank == 0:
                job.report(epoch)
        wall_s, cpu_s = time.perf_counter() - started, time.process_time() - cpu_started
        is_measured = len(epochs) > earlier and not job.plan.threaded
        peak = memory.sample() if memory else None
        compiled, eager_reason = trainee.compilation()
        state = model_state(trainee.model, trainee.framework)
    weights = state.weights | state.buffers
    digest = hashlib.sha256(b"".join(array.tobytes() for array in weights.values())).hexdigest()
    return RankResult(
        epochs,
        wall_s,
        cpu_s if is_measured else None,
        peak,
        trainee.transport,
        compiled,
        eager_reason,
        digest,
        None if job.rank else weights,
    )
