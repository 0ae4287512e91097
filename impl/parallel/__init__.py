"""Ways to spread training over ranks."""

from impl.parallel.data_parallel import DistributedDataParallel

__all__ = ["DistributedDataParallel"]
