"""Ways to spread training over ranks."""

from impl.parallel.data_parallel import DistributedDataParallel
from impl.parallel.sync_batch_norm import SyncBatchNorm

__all__ = ["DistributedDataParallel", "SyncBatchNorm"]
