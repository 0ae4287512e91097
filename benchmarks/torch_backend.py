"""`python -m benchmarks.torch_backend`: torch's DDP over our backend and over gloo, in turn.

Both run the harness's reference step on the same workers.
"""

from benchmarks import racing
from benchmarks.processor import processor_name
from benchmarks.workloads import REAL_CELLS, WORKLOADS
from impl.distributed.world import joined
from impl.launcher.job import Job
from impl.launcher.pool import Pool

_CELLS = ("mlp:64", "mlp:1024", "cnn:64", "wide:64", *REAL_CELLS)


def main() -> None:
    """Print a Markdown table with both steps' times and the speed-up."""
    parser = racing.cell_parser(__doc__, _CELLS)
    parser.add_argument("--workers", type=racing.positive, default=2)
    parser.add_argument("--transport", choices=("shm", "tcp"), default="shm")
    parser.add_argument("--rounds", type=racing.positive, default=racing.ROUNDS)
    options = parser.parse_args()
    print(f"{processor_name()}. Workers: {options.workers}. Transport: {options.transport}.")
    racing.print_headings("rankwise, µs", "gloo, µs", "Speed-up")
    with Pool(options.workers) as pool:
        for name, size in options.cells:
            arguments = name, size, options.transport, options.rounds
            racing.print_duel(name, size, pool.run(_race, arguments, options.workers))


def _race(job: Job, name: str, size: int, transport: str, rounds: int) -> list[list[float]]:
    """Return the seconds per step over our backend and over gloo, in each round."""
    import torch
    import torch.distributed as dist

    import impl.interop  # noqa: F401
    from benchmarks.peer_steps import torch_replica
    from harness.ranks.store import torch_process_group

    workload = WORKLOADS[name]
    samples = len(workload.data()[1])

    def step_over(group: dist.ProcessGroup):
        replica, data = torch_replica(workload, False, "cpu", group=group)
        return lambda rows: replica.step(data, torch.from_numpy(rows))

    # Gloo's group comes first, since its store reads whatever the other ranks have sent.
    with torch_process_group(job, torch.device("cpu")):
        dist.barrier()
        with joined(job, transport):
            group = dist.new_group(backend="rankwise")
            steps = {"ours": step_over(group), "gloo": step_over(dist.group.WORLD)}
            racing.check_losses(steps, size, samples)
            count = torch.tensor(racing.steps_per_turn(steps["gloo"], size, samples))
            dist.broadcast(count, 0)  # All ranks must take equally many steps.
            race = racing.race(steps, size, samples, rounds, int(count))
            times = [[each["ours"], each["gloo"]] for each in race]
            steps.clear()
            dist.destroy_process_group(group)
    return times


if __name__ == "__main__":
    main()
