"""The `ddp` strategy: ranks split each batch, and take the step that one process would."""

import functools
from collections.abc import Collection

from impl import Tensor
from impl.backend import Array
from impl.data.samples import Samples
from impl.parallel.data_parallel import DistributedDataParallel
from impl.parallel.learner import Learner, Recipe, Setup
from impl.parallel.local_step import LocalStep
from impl.parallel.objective import Sums
from impl.parallel.updates import update


class DDP(Recipe):
    def _learner(self, setup: Setup) -> Learner:
        return DDPLearner(setup)


class DDPLearner(Learner):
    def __init__(self, setup: Setup, width: int = 1) -> None:
        super().__init__(setup, width)
        grid, spread = self._grid, self._split()
        replica = DistributedDataParallel(
            self.model,
            init_sync=False,
            process_group=grid.column,
            find_unused_parameters=setup.allow_unused,
        )
        finish = functools.partial(update, self.optimizer, setup.max_grad_norm, spread, grid.row)
        self._local = LocalStep(replica, self.objective, setup.compile, finish)
        self.compiled = self._local.compiled

    def train_step(self, samples: Samples, batch: Array) -> Sums:
        rows, weight = self._grid.share(batch)
        self.optimizer.zero_grad()
        return self._local.learn(self._take(samples, rows), weight)

    def _split(self) -> Collection[Tensor] | None:
        """Where replicas are split within their layers: do that, and return the pieces."""
        return None
