"""`make bench-ddp`: time our data-parallel step against torch's DDP, in turn on the same workers.

Ours is `Stepper.step`, which also adds up the ranks' losses. Torch's is the harness's reference.
"""

import numpy as np

import impl
import impl.distributed as dist
from benchmarks import racing
from benchmarks.processor import processor_name
from benchmarks.workloads import REAL_CELLS, WORKLOADS, Step, Workload, our_model, our_optimizer
from impl.backend.threads import limited_threads
from impl.distributed.world import joined
from impl.launcher.job import Job
from impl.launcher.pool import Pool
from impl.parallel import Stepper


def main() -> None:
    """Print a Markdown table with both steps' times and our speed-up."""
    parser = racing.cell_parser(__doc__, REAL_CELLS)
    parser.add_argument("--workers", type=racing.positive, default=2)
    parser.add_argument("--threads", type=racing.positive, default=1, help="for each worker")
    parser.add_argument("--rounds", type=racing.positive, default=racing.ROUNDS)
    options = parser.parse_args()
    print(f"{processor_name()}. Workers: {options.workers}. Threads of each: {options.threads}.")
    print(f"Our speed as a multiple of DDP's: the median of {options.rounds} paired ratios, and")
    print("their range. The workers split the batch, and the slowest one's time counts.")
    racing.print_headings("Our step, µs", "DDP's step, µs", "DDP")
    with Pool(options.workers) as pool:
        for name, size in options.cells:
            arguments = name, size, options.threads, options.rounds
            racing.print_duel(name, size, pool.run(_race, arguments, options.workers))


def _race(job: Job, name: str, size: int, threads: int, rounds: int) -> list[tuple[float, float]]:
    """Join both frameworks' groups, and return our and torch's seconds per step in each round."""
    import torch

    from benchmarks.peer_steps import torch_replica
    from harness.ranks.store import torch_process_group

    workload = WORKLOADS[name]
    samples = len(workload.data()[1])
    # Torch's group comes first, since its store reads whatever the other ranks have sent.
    with limited_threads(threads), torch_process_group(job, torch.device("cpu")):
        replica, data = torch_replica(workload, False, "cpu")

        def theirs(rows: np.ndarray) -> float:
            return replica.step(data, torch.from_numpy(rows))

        def their_mean_loss(rows: np.ndarray) -> float:
            return replica.total(theirs(rows)) / len(rows)

        try:
            with joined(job, "auto"):
                ours, limit = _our_step(workload), 0.05 if name == "transformer" else 1e-3
                racing.check_losses({"ours": ours, "DDP": their_mean_loss}, size, samples, limit)
                # All ranks must take equally many steps.
                dist.broadcast(
                    count := impl.tensor(racing.steps_per_turn(theirs, size, samples)), 0
                )
                race = racing.race({"ours": ours, "DDP": theirs}, size, samples, rounds, int(count))
                return [(times["ours"], times["DDP"]) for times in race]
        finally:
            replica.close()


def _our_step(workload: Workload) -> Step:
    """Return this rank's part of our step under `ddp`, which gathers the batch too."""
    model, columns = our_model(workload), workload.data()
    stepper = Stepper(model, our_optimizer(workload, model), workload.loss)
    return lambda rows: stepper.step(*(impl.from_numpy(column[rows]) for column in columns))


if __name__ == "__main__":
    main()
