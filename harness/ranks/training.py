"""One timed run on one rank, measured the same way for both frameworks."""

import hashlib
import math
import time
from contextlib import nullcontext
from dataclasses import dataclass

from harness.experiment.settings import Settings
from harness.ranks.memory import PeakMemory
from harness.ranks.trainee import Arrays, Epoch, State, model_state, open_trainee
from impl.data.labelled import LabelledData
from impl.distributed.launcher.job import Job


@dataclass(frozen=True)
class RankResult:
    epochs: list[Epoch]
    elapsed_s: list[float]  # at the end of each epoch's evaluation, since the first began
    cpu_s: float | None  # None where the process is not the rank's alone
    peak_rss_bytes: int | None
    transport: str
    weights_digest: str
    weights: Arrays | None  # from rank 0 alone


def train(job: Job, settings: Settings, data: LabelledData, start: State) -> RankResult:
    watching = nullcontext() if job.plan.borrowed else PeakMemory()
    with watching as memory, open_trainee(job, settings, data) as trainee:
        trainee.restore(start)
        trainee.warm_up()
        epochs, elapsed = [], []
        started, cpu_started = time.perf_counter(), time.process_time()
        for epoch in trainee.epochs():
            epochs.append(epoch)
            elapsed.append(time.perf_counter() - started)
            if job.rank == 0:
                job.report(epoch)
            if not math.isfinite(epoch.train_loss):  # the same on every rank, so all stop
                break
        cpu_s = None if job.plan.threaded else time.process_time() - cpu_started
        peak = memory.sample() if memory else None
        state = model_state(trainee.model, trainee.framework)
    weights = state.weights | state.buffers
    digest = hashlib.sha256(b"".join(array.tobytes() for array in weights.values())).hexdigest()
    return RankResult(
        epochs, elapsed, cpu_s, peak, trainee.transport, digest, None if job.rank else weights
    )
