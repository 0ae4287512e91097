"""The built-in strategies by name. `Trainer`, `Stepper` and the harness all read this table."""

from typing import Any

from impl.arguments import check_int
from impl.parallel.base import ParallelConfig
from impl.parallel.compression.fp16 import FP16
from impl.parallel.compression.gossip import Gossip
from impl.parallel.compression.local_sgd import LocalSGD
from impl.parallel.compression.powersgd import PowerSGD
from impl.parallel.compression.topk import TopK
from impl.parallel.data.ddp import DDP
from impl.parallel.data.deterministic import Shards
from impl.parallel.data.parameter_server import ParameterServer
from impl.parallel.data.zero1 import Sharded
from impl.parallel.pipeline.schedule import Pipeline
from impl.parallel.tensor.strategy import TensorParallel

BY_NAME: dict[str, type[ParallelConfig]] = {
    "ddp": DDP,
    "sharded": Sharded,
    "pipeline": Pipeline,
    "tensor": TensorParallel,
    "fp16": FP16,
    "topk": TopK,
    "powersgd": PowerSGD,
    "local_sgd": LocalSGD,
    "gossip": Gossip,
    "parameter_server": ParameterServer,
}


def resolve_strategy(strategy: Any, shards: int | None = None) -> ParallelConfig:
    """Turn the argument `strategy`, which is a name or an instance, into a `ParallelConfig`.

    A name takes the default options. With `shards`, "ddp" becomes its deterministic variant.
    """
    config = BY_NAME[strategy]() if isinstance(strategy, str) and strategy in BY_NAME else strategy
    if not isinstance(config, ParallelConfig):
        raise (ValueError if isinstance(strategy, str) else TypeError)(
            f"strategy must be one of {', '.join(BY_NAME)}, or an instance such as TopK(0.01), "
            f"not {strategy!r}"
        )
    if shards is None:
        return config
    if not isinstance(config, DDP):
        raise ValueError("shards go only with the strategy ddp. Leave one of them out")
    return Shards(check_int("shards", shards))
