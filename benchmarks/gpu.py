"""Our step on a GPU against torch's there, in turn. `make test-gpu` ends with it.

python -m benchmarks.gpu [MODEL:BATCH ...]
"""

import statistics
import sys
import time
from collections.abc import Callable

import numpy as np

import impl
from benchmarks.peers import ROUNDS, with_range
from benchmarks.workloads import WORKLOADS, our_step
from impl.backend import Array, gpus, memory

CELLS = ("mlp:8", "mlp:256", "cnn:8", "cnn:256", "wide:256")
_STEPS = 200  # in a turn

Turn = Callable[[Array], float]  # a step for each row of indices. Waits, and gives their mean loss.


def main(cells: list[str]) -> None:
    from reference_torch import devices

    if obstacle := gpus.obstacle() or devices.gpu_obstacle():
        sys.exit(f"Nothing was timed. {obstacle}")
    print(f"{impl.cuda.get_device_name()}: our speed as a multiple of each, in {ROUNDS} pairs.")
    print("\n| Model | Batch | Our step, µs | torch | Ours, eager |\n|---|--:|--:|--:|--:|")
    with devices.tuned():
        for cell in cells:
            name, size = cell.split(":")
            ours, *others = race(turns(name, int(size), "cuda"), int(size), _STEPS)
            ratios = (with_range(list(np.divide(each, ours))) for each in others)
            row = f"`{name}`", size, f"{statistics.median(ours) * 1e6:,.0f}", *ratios
            print(f"| {' | '.join(row)} |", flush=True)


def turns(name: str, size: int, torch_device: str) -> list[Turn]:
    """Ours, torch's and our eager one: warmed up, and seen to train alike."""
    import torch

    from benchmarks.peer_steps import torch_replica

    def ours(compile: bool) -> Turn:
        step = our_step(WORKLOADS[name], compile, "cuda")

        def turn(batches: Array) -> float:
            on_gpu = memory.moved(batches, gpus.resolved("cuda"))
            return float(sum(map(step, on_gpu))) / len(batches)

        return turn

    def theirs(batches: Array) -> float:
        on_gpu = torch.from_numpy(batches).to(torch_device)
        return float(replica.steps(samples, on_gpu)) / batches.size

    replica, samples = torch_replica(WORKLOADS[name], False, torch_device)
    every = [ours(compile=True), theirs, ours(compile=False)]
    losses = [turn(np.arange(4 * size).reshape(-1, size)) for turn in every]
    if not np.allclose(losses, losses[0], rtol=1e-3):
        raise RuntimeError(f"{name}: our loss, torch's and our eager one are {losses}")
    return every


def race(every: list[Turn], size: int, steps: int) -> list[list[float]]:
    """Each one's seconds per step, by round. The order turns round with each."""
    random, times = np.random.default_rng(0), {turn: list[float]() for turn in every}
    for number in range(ROUNDS):
        batches = random.integers(60_000, size=(steps, size))
        for turn in reversed(every) if number % 2 else every:
            started = time.perf_counter()
            turn(batches)
            times[turn].append((time.perf_counter() - started) / steps)
    return list(times.values())


if __name__ == "__main__":
    main(sys.argv[1:] or list(CELLS))
