"""The `pipeline` strategy, in which each rank of a replica runs some of a Sequential's layers.

A batch flows through in micro-batches, so that the stages work at the same time. Activations and
their gradients are sent outside autograd: a stage's graph begins at the tensor that it has
received.
"""

import functools
import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import impl
import impl.distributed as dist
from impl import Tensor, nn, optim
from impl.arguments import is_int
from impl.autograd import engine
from impl.autograd.graph import Leaf
from impl.autograd.methods.conversion import to_device
from impl.compiler.compiled import RankStep
from impl.data.order import GlobalBatch, local_slice
from impl.data.samples import Samples, rows_of, tensors_in
from impl.distributed.groups import require_member
from impl.distributed.objects import all_gather_states
from impl.distributed.world import spend
from impl.parallel.arguments import require_untied_data
from impl.parallel.base import Engine, ParallelConfig, TrainSpec
from impl.parallel.buckets import sync_buffers
from impl.parallel.data.reducer import Reducer
from impl.parallel.mesh import all_gather_stacked, require_fit
from impl.parallel.objective import Score, Sums, Weighting, undivided, weighted
from impl.parallel.options import count_option, option
from impl.parallel.pipeline.p2p import StageChannel, shape_signature
from impl.parallel.pipeline.partition import stages_of
from impl.parallel.sharding import replace_parameter, retire
from impl.parallel.updates import as_scalar, compiled_update, scale_gradients


def _are_counts(value: Any) -> bool:
    """Tell whether `value` is a non-empty list or tuple of integers of 1 or more."""
    return isinstance(value, list | tuple) and len(value) > 0 and all(map(is_int, value))


@dataclass(frozen=True)
class Pipeline(ParallelConfig):
    """Pipeline parallelism: each rank holds and runs one stage, a run of a `Sequential`'s layers.

    A replica's batch is split into micro-batches, and the optimiser steps once after all of them,
    so the step is that of a single process. With 3 stages and 4 micro-batches, the stages order
    their forward (F) and backward (B) passes like this:

                    1f1b        gpipe
        stage 0     FFFBFBBB    FFFFBBBB
        stage 1     FFBFBFBB    FFFFBBBB
        stage 2     FBFBFBFB    FFFFBBBB

    A stage must pass on one tensor, and layers that share a weight stay in one stage. BatchNorm
    sees one micro-batch at a time. More workers than stages make several replicas, which split the
    batch.

    Args:
        stages: The number of ranks in a replica. By default it is the length of `balance`, or else
            the number of workers.
        micro_batches: The number of micro-batches that a replica's batch is split into.
        schedule: `"1f1b"` or `"gpipe"`. Both give the same bits, but under `"1f1b"` a stage keeps
            the activations of no more micro-batches than there are stages.
        balance: Each stage's number of layers, such as `[3, 3]`, counting those without parameters.
            By default the largest stage gets as few multiplications as possible, as estimated
            from the layers' weights and strides.

    Examples:
        >>> from impl.parallel import Pipeline, Stepper
        >>> def work(rank):
        ...     model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
        ...     optimizer = impl.optim.SGD(model.parameters())
        ...     stepper = Stepper(model, optimizer, nn.MSELoss(), Pipeline(micro_batches=3))
        ...     stepper.step(impl.ones(6, 4), impl.ones(6, 2))
        ...     return [type(layer).__name__ for layer in model.children()]
        >>> dist.spawn(work, nprocs=2)
        [['Linear', 'ReLU'], ['Linear']]
    """

    stages: int | None = count_option(None)
    micro_batches: int = count_option(4)
    schedule: str = option("1f1b", "1f1b or gpipe", lambda name: name in ("1f1b", "gpipe"))
    balance: Sequence[int] | None = option(
        None, "each stage's number of layers, such as [3, 3]", _are_counts
    )

    _splits_model = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.balance and self.stages not in (None, len(self.balance)):
            raise ValueError(
                f"balance lists {len(self.balance)} stages, but stages is {self.stages}. "
                "Give only one of them"
            )

    def check(self, model: nn.Module, optimizer: optim.Optimizer, workers: int) -> None:
        """Raise ValueError unless the model divides into stages, and the workers into replicas."""
        stages_of(model, self._mp_size(workers), self.balance)
        require_untied_data("pipeline", model)
        require_fit("pipeline", "stages", self._mp_size(workers), workers)

    def _build_engine(self, spec: TrainSpec) -> Engine:
        return _PipelineEngine(spec, self, self._mp_size(dist.get_world_size()))

    def _mp_size(self, workers: int) -> int:
        return self.stages or len(self.balance or ()) or workers


class _PipelineEngine(Engine):
    """Runs one stage of the model. Only the last stage has the output, the loss and the sums."""

    # Only the targets are broadcast, since no stage but the first reads the inputs' values.
    _broadcast_columns = slice(-1, None)

    def __init__(self, spec: TrainSpec, config: Pipeline, stages: int) -> None:
        super().__init__(spec, stages)
        mesh = self.mesh
        if self.is_split:
            self._keep_only(stages_of(self.model, stages, config.balance)[mesh.mp_rank])
        trained = {name: x for name, x in self.model.named_parameters() if x.requires_grad}
        for parameter in trained.values():
            # Lets backward add to the gradient in place. An unsplit model may be the caller's own.
            parameter._as_leaf().is_private = stages > 1
        self._reducer = None
        if mesh.dp_size > 1 and trained:
            replicas = require_member("pipeline", mesh.dp_group)
            self._reducer = Reducer(trained, replicas, math.inf, allow_unused=True, overlap=False)
        self._has_output = mesh.mp_rank == stages - 1
        self._channel, self._micro_batches = StageChannel(mesh, self.device), config.micro_batches
        self._pools_sub_batches |= config.micro_batches > 1
        # GPipe runs all forward passes first. 1F1B runs only enough to fill the later stages.
        in_flight = config.micro_batches if config.schedule == "gpipe" else stages - mesh.mp_rank
        self._eager: Callable[..., Any] = functools.partial(
            _run_schedule,
            stage=self.model,
            channel=self._channel,
            scorer=self.objective.scorer(training=True),
            in_flight=in_flight,
        )
        self.compiled = RankStep(self._eager) if spec.compile else None
        self._seen: set[Any] = set()  # the signatures of the batches so far
        sharded = tuple(self.optimizer._parameters()) if self.is_split else None
        clipping = self._max_grad_norm, sharded, mesh.mp_group
        self._update = compiled_update(spec.compile, self.optimizer, *clipping)

    def train_step(self, samples: Samples, batch: GlobalBatch) -> Sums:
        mesh = self.mesh
        (rows, weight), weighting = mesh.local_batch(batch), self.weighting(samples)
        local = self._take_batch(samples, rows)
        self._drop_gradients()
        if self._has_buffers and mesh.dp_size > 1:
            sync_buffers(self.model, mesh.dp_group)
        count = min(self._micro_batches, len(rows))
        spans = [local_slice(len(rows), index, count) for index in range(count)]
        bounds = tuple((span.start, span.stop) for span in spans)

        # A new signature runs eagerly, since it sends shape headers that a replay must not repeat.
        signature = len(rows), shape_signature(self.model, local.columns)
        passes = self.compiled if self.compiled and signature in self._seen else self._eager
        self._seen.add(signature)
        scores = passes(weight, bounds, weighting, local.rows, *local.columns)
        sums = self.objective.zeros(training=True)
        for (start, stop), score in zip(bounds, scores if weight else (), strict=False):
            sums += self.objective.sums(score, stop - start)

        if self._reducer:
            self._reducer.average()
        if weighting is Weighting.POOLED:  # Stages other than the last add a denominator of 0.
            total = all_gather_stacked(as_scalar(sums.denominator, self.device)).sum()
            scale_gradients(self._local_parameters, len(batch), total)
        self._update()
        return sums

    def predict(self, *inputs: Tensor) -> Any:
        """Run the inputs through all stages, and give every rank the last stage's output."""
        output = super().predict(*inputs)
        outputs = all_gather_states(output if self._has_output else None)
        return to_device(outputs[self.mesh.mp_size - 1], self.device)

    def _forward(self, *inputs: Tensor) -> Any:
        return _forward(self.model, self._channel, inputs)[1]

    def _keep_only(self, names: Sequence[str]) -> None:
        """Remove from the model all layers but the named ones, and free the others' tensors.

        The optimiser gets an empty placeholder for each removed parameter, so its indices stay the
        same.
        """
        before = self.model.state_dict(keep_vars=True)
        vars(self.model)["_is_sharded"] = True
        for name, _ in self.model._members_of_kind(nn.Module):
            if name not in names:
                delattr(self.model, name)
        kept = self.model.state_dict()
        self.model_shards = {name: None for name in before if name not in kept}
        self.optimizer_shards = self.model_shards
        for name, parameter in self.trained.items():
            if name in self.model_shards:
                placeholder = nn.Parameter(parameter.new_empty(0), requires_grad=False)
                replace_parameter(self.optimizer, parameter, placeholder, None)
        for name in self.model_shards:
            retire(before[name])


def _run_schedule(
    weight: float,
    bounds: Sequence[tuple[int, int]],
    weighting: Weighting,
    rows: Tensor | None,
    *columns: Any,
    stage: nn.Module,
    channel: StageChannel,
    scorer: Callable[..., Score],
    in_flight: int,
) -> list[Score]:
    """Run this stage's forward and backward passes for all micro-batches of one step.

    `bounds` has each micro-batch's start and stop. A backward pass runs as soon as `in_flight`
    micro-batches are waiting for one, which is all that tells the two schedules apart. The last
    stage returns each micro-batch's score, and the others an empty list.
    """
    # The (input, output) of each micro-batch whose backward pass is still to come.
    waiting: deque[tuple[Tensor | None, Tensor]] = deque()
    scores, share = [], 1 / (3 * len(bounds))  # of the step, for one forward pass
    for start, stop in bounds:
        selected = slice(start, stop) if rows is None else rows[start:stop]
        with weighting.logging() as log:
            received, output = _forward(stage, channel, columns[:-1], selected, share)
            if channel.next is None:
                targets, count = rows_of(columns[-1], selected), stop - start
                began, score = Leaf().birth, scorer(output, targets, count, log)
                if channel.previous is not None:
                    _require_no_weights(score.loss, began)
                scores.append(score.detached(weighting))
                micro_weight = weight * count / bounds[-1][1]
                output = weighted(score, undivided(score, micro_weight, count, weighting))
        waiting.append((received, output))
        if len(waiting) == in_flight:
            _backward(channel, *waiting.popleft(), 2 * share)
    while waiting:
        _backward(channel, *waiting.popleft(), 2 * share)
    return scores


def _require_no_weights(loss: Tensor, began: int) -> None:
    """Raise RuntimeError if the loss function has used a parameter directly, as in a penalty.

    The loss function made those nodes of the graph that are younger than `began`.
    """
    if loss.requires_grad and engine.uses_a_leaf(loss._edge, began):
        raise RuntimeError(
            "the loss uses the model's weights, of which a pipeline's last stage has only some. "
            "Use the optimiser's weight_decay, or another strategy."
        )


def _forward(
    stage: nn.Module,
    channel: StageChannel,
    inputs: Sequence[Any],
    selected: Any = slice(None),
    share: float = 0,
) -> tuple[Tensor | None, Any]:
    """Run one stage's forward pass on the `selected` rows, and send the output to the next stage.

    The first stage reads `inputs`, and the others receive an activation. Returns that activation,
    or None on the first stage, and the output. In training, the pass is that `share` of the step.
    """
    every_row = range(len(tensors_in(inputs)[0]))
    size = len(selected if isinstance(selected, Tensor) else every_row[selected])
    signature, received = (size, shape_signature(stage, inputs)), None
    if channel.previous is None:
        output = stage(*rows_of(inputs, selected))
    else:
        received = channel.receive(signature)
        received.requires_grad_(received.is_floating_point())
        output = stage(received.clone())  # The first layer may work in place.
    if share:
        spend(share)
    if channel.next is not None:
        channel.send(signature, output)
    return received, output


def _backward(channel: StageChannel, received: Tensor | None, output: Tensor, share: float) -> None:
    """Run one stage's backward pass, and send the gradient of `received` to the previous stage.

    On the last stage `output` is the weighted loss. The others receive its gradient from the next.
    """
    if channel.next is None:
        output.backward()
    elif output.is_floating_point():
        gradient = channel.receive_gradient(output)
        if output.requires_grad:
            output.backward(gradient)
    spend(share)
    if received is not None and received.requires_grad:
        grad = received.grad
        channel.send_gradient(impl.zeros_like(received) if grad is None else grad)
