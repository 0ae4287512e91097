"""Activation checkpointing, which saves memory by computing a part of the forward pass twice.

The first call builds the ordinary graph, whose nodes then drop what they have saved. When backward
reaches one of them, a second call supplies those values again. So hooks, DDP and the compiler see
the graph that they would see without a checkpoint, and the gradients have the same bits.
"""

import copy
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any, TypeVar

from impl.autograd import engine
from impl.autograd.graph import Leaf, OpNode
from impl.autograd.mode import is_grad_enabled
from impl.autograd.tensor import Tensor
from impl.backend.dispatch import dispatch, modes
from impl.backend.memory import is_array
from impl.data.samples import tensors_in
from impl.generator import thread_generator

__all__ = ["checkpoint", "checkpoint_sequential"]

R = TypeVar("R")


def checkpoint(
    function: Callable[..., R],
    *args: Any,
    use_reentrant: bool | None = None,
    preserve_rng_state: bool = True,
    context_fn: None = None,
    determinism_check: str = "default",
    debug: bool = False,
    early_stop: bool = True,
    **kwargs: Any,
) -> R:
    """Return `function(*args, **kwargs)`, but keep none of its activations for backward.

    Backward calls the function again, so it must do the same work both times. As in torch, its side
    effects happen twice, such as the update of BatchNorm's running statistics. What a `Function` of
    your own saves is kept.

    Args:
        function: A module or a function. It returns a tensor, or tuples, lists and dicts of them.
        *args: Its arguments, which must not be changed in place until backward has run.
        use_reentrant: Accepted for torch's sake. It always works as torch's does with False, so the
            function's parameters get gradients even if no argument requires one.
        preserve_rng_state: Whether the second call gets the first one's draws from the default
            generator. Give False only if the function draws nothing.
        context_fn: Not supported.
        determinism_check: "default" or "none". With either, the two calls' shapes are compared.
        debug: Must be False.
        early_stop: Accepted for torch's sake. The second call always runs to its end.
        **kwargs: More arguments of the function.

    Examples:
        >>> from impl.utils.checkpoint import checkpoint
        >>> x = impl.tensor([3.0], requires_grad=True)
        >>> def fourth_power(x):
        ...     print("computing")
        ...     return x.square().square()
        >>> y = checkpoint(fourth_power, x)
        computing
        >>> y.backward()
        computing
        >>> x.grad
        tensor([108.])
    """
    if context_fn is not None or debug:
        raise NotImplementedError("checkpoint supports neither context_fn nor debug")
    if determinism_check not in ("default", "none"):
        raise ValueError(f'determinism_check is "default" or "none", not {determinism_check!r}')
    if not is_grad_enabled():
        return function(*args, **kwargs)
    inputs = tensors_in((args, kwargs))
    segment = _Segment(functools.partial(function, *args, **kwargs), inputs, preserve_rng_state)
    return segment.run_and_drop()


def checkpoint_sequential(
    functions: Iterable[Callable[[Any], Any]],
    segments: int,
    input: Any,
    use_reentrant: bool | None = None,
    *,
    preserve_rng_state: bool = True,
) -> Any:
    """Apply layers in turn, and keep only the activations between segments of them.

    The last segment has no checkpoint, since backward needs its activations first.

    Args:
        functions: An `nn.Sequential`, or a list of functions of one argument.
        segments: The number of segments of equal length. The last also gets the layers left over.
        input: The first layer's input.
        use_reentrant: See `checkpoint`.
        preserve_rng_state: See `checkpoint`.

    Examples:
        >>> from impl.utils.checkpoint import checkpoint_sequential
        >>> model, x = nn.Sequential(*(nn.Linear(2, 2) for _ in range(6))), impl.ones(2)
        >>> impl.equal(checkpoint_sequential(model, 3, x), model(x))
        True
    """
    layers = list(functions)
    if not 1 <= segments <= len(layers):
        raise ValueError(f"segments must be from 1 to the {len(layers)} layers, got {segments}")
    size = len(layers) // segments
    for start in range(0, last := size * (segments - 1), size):
        part = layers[start : start + size]
        input = checkpoint(_apply_in_turn, part, input, preserve_rng_state=preserve_rng_state)
    return _apply_in_turn(layers[last:], input)


class _Segment:
    """One checkpointed call, with all that is needed to repeat it."""

    def __init__(self, call: Callable[[], Any], inputs: Sequence[Tensor], has_draws: bool) -> None:
        self._call, self._draws = call, _Draws() if has_draws else None
        self._inputs = [(x, x._version.count, x.shape) for x in inputs]
        self._modes = [(mode, mode.value) for mode in modes.values()]
        self._outline: list[Any] = []  # Describes each gradient kernel's values, in order.
        self.recomputed: dict[int, Iterable[Any]] = {}  # Those not used yet, by that position.

    def run_and_drop(self) -> Any:
        """Make the first call, and replace what its nodes have saved."""
        if self._draws:
            dispatch(self._draws.note)
        result, nodes = self._run()
        for node in nodes:
            inputs: list[Any] = node.inputs
            for index, (edge, gradient, saved) in enumerate(inputs):
                dropped = _Dropped(self, len(self._outline), _outline(node, saved))
                inputs[index] = edge, gradient, dropped
                self._outline.append(dropped.outline)
        return result

    def recompute(self) -> None:
        """Repeat the call in the modes and with the draws of the first, and keep what it saves."""
        if any(x._version.count != count or x.shape != shape for x, count, shape in self._inputs):
            raise RuntimeError(
                "an input of checkpoint was modified by an inplace operation, so the function "
                "cannot be run again. Change a clone, and start no segment with an inplace layer."
            )
        with ExitStack() as stack:
            for mode, value in self._modes:
                stack.enter_context(mode.set_to(value))
            if self._draws:
                dispatch(self._draws.rewind)
                stack.callback(dispatch, self._draws.go_on)
            nodes = self._run()[1]
        found = [(node, saved) for node in nodes for _, _, saved in node.inputs]
        if [_outline(*each) for each in found] != self._outline:
            raise RuntimeError(
                "the function of a checkpoint did other work when backward called it again. It "
                "must not depend on anything that changes in between, such as a module's mode."
            )
        self.recomputed = {position: saved for position, (_, saved) in enumerate(found)}

    def _run(self) -> tuple[Any, list[OpNode]]:
        """Call the function. Return its result, and the nodes that saved tensors on the way."""
        before, result = Leaf().birth, self._call()
        edges = [x._edge for x in tensors_in(result) if x.requires_grad]
        nodes = engine._nodes_below(edges, before)
        return result, [node for node in nodes if isinstance(node, OpNode) and node.saved_versions]


class _Dropped:
    """Takes the place of the list of values that a node has saved for one gradient kernel."""

    def __init__(self, segment: _Segment, position: int, outline: Any) -> None:
        self._segment, self._position, self.outline = segment, position, outline

    def __iter__(self) -> Iterator[Any]:
        if self._position not in self._segment.recomputed:
            self._segment.recompute()
        return iter(self._segment.recomputed.pop(self._position))

    def clear(self) -> None:
        """Let go of the segment, whose inputs are freed with its last node."""
        self._segment.recomputed.pop(self._position, None)
        del self._segment


class _Draws:
    """Takes the default generator back to where a segment began. Its methods are kernels."""

    def note(self) -> None:
        """Remember where the generator is."""
        self._start = copy.deepcopy(vars(thread_generator()))

    def rewind(self) -> None:
        """Go back to the place that `note` has remembered."""
        generator = thread_generator()
        self._interrupted, generator.__dict__ = vars(generator), copy.deepcopy(self._start)

    def go_on(self) -> None:
        """Return to the place that `rewind` has left."""
        thread_generator().__dict__ = self._interrupted


def _outline(node: OpNode, saved: Iterable[Any]) -> Any:
    """Describe what a node has saved for one kernel, without keeping any of it alive."""
    if isinstance(saved, _Dropped):  # It is of a checkpoint inside this one.
        return saved.outline
    return node.name, [(x.dtype, x.shape) for x in saved if is_array(x)]


def _apply_in_turn(layers: Sequence[Callable[[Any], Any]], input: Any) -> Any:
    for layer in layers:
        input = layer(input)
    return input
