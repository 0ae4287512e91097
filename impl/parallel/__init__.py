"""Ways to spread training over ranks."""

from impl.parallel.data_parallel import DistributedDataParallel
from impl.parallel.fp16 import FP16
from impl.parallel.local_sgd import LocalSGD
from impl.parallel.pipeline import Pipeline
from impl.parallel.powersgd import PowerSGD
from impl.parallel.sharded import Sharded
from impl.parallel.split_linear import ColumnLinear, RowLinear
from impl.parallel.stepper import Stepper
from impl.parallel.strategy import Gradients, Strategy
from impl.parallel.sync_batch_norm import SyncBatchNorm
from impl.parallel.tensor import TensorParallel
from impl.parallel.topk import TopK

__all__ = [
    "FP16",
    "ColumnLinear",
    "DistributedDataParallel",
    "Gradients",
    "LocalSGD",
    "Pipeline",
    "PowerSGD",
    "RowLinear",
    "Sharded",
    "Stepper",
    "Strategy",
    "SyncBatchNorm",
    "TensorParallel",
    "TopK",
]
