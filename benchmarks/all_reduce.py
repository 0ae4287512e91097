"""All-reduce between two ranks, timed inside them so that starting the cluster does not count."""

import itertools
import statistics
import time

import impl
import impl.distributed as dist
from impl.distributed.launcher.pool import Pool
from impl.distributed.spawning import in_group


class AllReduce:
    params = (("shm", "tcp", "dask"), (4, 64_000, 437_544, 16_000_000))  # the MLP's is 437 kB
    param_names = ("transport", "bytes")
    unit = "seconds"

    def setup_cache(self) -> dict[tuple[str, int], float]:
        def median_seconds(rank: int, size: int) -> float:
            tensor, times = impl.zeros(size // 4), []
            for _ in range(100 if size < 1e6 else 9):
                started = time.perf_counter()
                dist.all_reduce(tensor)
                times.append(time.perf_counter() - started)
            return statistics.median(times)

        with Pool(2) as pool:
            return {
                (name, size): max(pool.run(in_group, (median_seconds, (size,), name, "auto"), 2))
                for name, size in itertools.product(*self.params)
            }

    def track_latency(self, seconds: dict[tuple[str, int], float], *cell: str | int) -> float:
        return seconds[cell]
