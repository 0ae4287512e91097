"""The backward pass. It owns the order, un-broadcasting, accumulation and release."""

import heapq
from collections.abc import Callable, Iterable

import numpy as np

from impl.autograd.graph import Delivery, Edge, Leaf, Node
from impl.backend import Array, dispatch
from impl.ops.reductions import sum_to_shape


def backward(root: Edge, seed: Array, retain_graph: bool) -> None:
    """Add the gradient of `root`, weighted by `seed`, to every leaf that it depends on.

    The youngest waiting node runs next. All that use its outputs are younger, so they have run.
    """
    waiting: list[tuple[int, Node]] = []
    received: dict[Node, list[Array | None]] = {}
    callbacks: list[Callable[[], None]] = []

    def deliver(deliveries: Iterable[Delivery]) -> None:
        for (target, output, shape), grad, owned in deliveries:
            if grad.shape != shape:
                grad, owned = dispatch(sum_to_shape, grad, shape), True
            if isinstance(target, Leaf):
                target.receive(grad, owned)
                callbacks.extend(target.after_backward)
                continue
            if target not in received:
                received[target] = [None] * target.outputs
                heapq.heappush(waiting, (-target.birth, target))
            earlier = received[target][output]
            received[target][output] = grad if earlier is None else dispatch(np.add, earlier, grad)

    deliver([(root, seed, False)])
    while waiting:
        _, node = heapq.heappop(waiting)
        _check(node)
        callbacks += node.after_backward
        deliver(node.backward(received.pop(node)))
        if node.guards and not retain_graph:  # a node that saved nothing can run again
            node.release()
    for callback in dict.fromkeys(callbacks):  # each once, in the order met
        callback()


def _check(node: Node) -> None:
    if not node.steps:
        raise RuntimeError(
            f"backward ran through {node.name} a second time, after its saved tensors were "
            "freed. Pass retain_graph=True to the first backward."
        )
    for version, count in node.guards:
        if version.count != count:
            raise RuntimeError(
                f"a tensor that {node.name} saved for backward was modified by an in-place "
                "operation. Change a clone of it, or call backward first."
            )
