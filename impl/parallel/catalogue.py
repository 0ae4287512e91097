"""The strategies by their names."""

from collections.abc import Callable
from typing import Any

from impl.parallel.arguments import whole
from impl.parallel.ddp import DDP
from impl.parallel.fp16 import FP16
from impl.parallel.learner import Recipe
from impl.parallel.local_sgd import LocalSGD
from impl.parallel.pipeline import Pipeline
from impl.parallel.powersgd import PowerSGD
from impl.parallel.sharded import Sharded
from impl.parallel.shards import Shards
from impl.parallel.tensor import TensorParallel
from impl.parallel.topk import TopK

BY_NAME: dict[str, Callable[..., Recipe]] = {
    "ddp": DDP,
    "sharded": Sharded,
    "pipeline": Pipeline,
    "tensor": TensorParallel,
    "fp16": FP16,
    "topk": TopK,
    "powersgd": PowerSGD,
    "local_sgd": LocalSGD,
}


def recipe_for(strategy: Any, shards: int | None = None) -> Recipe:
    """From a name, which takes the default options, or an instance."""
    recipe = BY_NAME[strategy]() if isinstance(strategy, str) and strategy in BY_NAME else strategy
    if not isinstance(recipe, Recipe):
        raise (ValueError if isinstance(strategy, str) else TypeError)(
            f"strategy must be one of {', '.join(BY_NAME)}, or an instance such as TopK(0.01), "
            f"not {strategy!r}"
        )
    if shards is None:
        return recipe
    if not isinstance(recipe, DDP):
        raise ValueError("shards go only with the strategy ddp. Leave one of them out")
    return Shards(whole("shards", shards))
