"""`python -m benchmarks.strategies`: an emulated link's accuracy, and a split model's memory."""

import re
import statistics
import time
from pathlib import Path

import impl
import impl.distributed as dist
from impl import data, models, nn, optim
from impl.parallel import Stepper

LINKS = (
    dist.Link(10, 1),
    dist.Link(100, 1),
    dist.Link(100, 20),
    dist.Link(1000, 10),
    dist.Link(5000, 0.1),
    dist.Link(10_000, 0.1),
)
TRANSFERS_S = (0.01, 0.03, 0.3)  # without the latency
HIDDEN = (4810,) * 3  # 50.1 million parameters
_ROUNDS = 7


def transfer_ratios(link: dist.Link, transport: str) -> list[tuple[int, float]]:
    """For each size, the median time of a transfer over the time that the link calls for."""
    sizes = [int(seconds * link.mbit_per_s * 1e6 / 8) for seconds in TRANSFERS_S]

    def moments(rank: int) -> list[list[float]]:
        """When each began on rank 0, and ended on rank 1. They share a clock."""
        by_size = []
        for size in sizes:
            content, times = impl.ones(size, dtype=impl.uint8), []
            for _ in range(_ROUNDS):
                dist.barrier()
                if rank == 0:
                    times.append(time.monotonic())
                    dist.send(content, 1)
                else:
                    dist.recv(content, 0)
                    times.append(time.monotonic())
            by_size.append(times)
        return by_size

    ratios = []
    by_rank = dist.spawn(moments, nprocs=2, transport=transport, link=link)
    for size, starts, ends in zip(sizes, *by_rank, strict=True):
        took = statistics.median(end - start for start, end in zip(starts, ends, strict=True))
        ratios.append((size, took / (link.latency_ms / 1000 + size * 8e-6 / link.mbit_per_s)))
    return ratios


def memory_mb(strategy: str) -> list[float]:
    """Each rank's exact peak from building the model on, above what it had with its data."""

    def megabytes(field: str) -> float:
        found = re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
        return int(found[0]) * 1024 / 1e6

    def train(hidden: tuple[int, ...], inputs: impl.Tensor, labels: impl.Tensor) -> None:
        model = models.mlp((784,), 10, hidden)
        optimizer = optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
        stepper = Stepper(model, optimizer, nn.CrossEntropyLoss(), strategy)
        for start in range(0, 5 * 64, 64):
            stepper.step(inputs[start : start + 64], labels[start : start + 64])

    def work(rank: int) -> float:
        tensors = data.mnist()[0].tensors
        train((8, 8, 8), *tensors)  # which loads the kernels
        idle = megabytes("VmRSS")
        Path("/proc/self/clear_refs").write_text("5")  # the peak starts again
        train(HIDDEN, *tensors)
        return megabytes("VmHWM") - idle

    return dist.spawn(work, nprocs=2)


if __name__ == "__main__":
    for link in LINKS:
        for transport in ("shm", "tcp"):
            cells = (f"{size:,} B {ratio:.3f}" for size, ratio in transfer_ratios(link, transport))
            print(f"{link} over {transport}, measured over ideal: {', '.join(cells)}")
    ddp = max(memory_mb("ddp"))
    print(f"ddp: {ddp:.0f} MB")
    for name in ("sharded", "pipeline", "tensor"):
        peaks = memory_mb(name)
        print(
            f"{name}: {' and '.join(f'{x:.0f}' for x in peaks)} MB, {max(peaks) / ddp:.0%} of ddp"
        )
