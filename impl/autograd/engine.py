"""The backward pass. It owns the order, un-broadcasting, accumulation and release."""

from collections.abc import Callable

import numpy as np

from impl.autograd.graph import Edge, Leaf, Node
from impl.backend import Array, dispatch
from impl.ops.reductions import sum_to_shape


def backward(root: Edge, seed: Array, retain_graph: bool) -> None:
    """Add the gradient of `root`, weighted by `seed`, to every leaf that it depends on."""
    nodes = _consumers_first(root.target) if isinstance(root.target, Node) else []
    for node in nodes:  # before any leaf is touched
        node.check()

    pending: dict[Node, list[Array | None]] = {}

    def deliver(edge: Edge, grad: Array, owned: bool) -> None:
        target, output, shape = edge
        if grad.shape != shape:
            grad, owned = dispatch(sum_to_shape, grad, shape), True
        if isinstance(target, Leaf):
            target.receive(grad, owned)
            return
        grads = pending.setdefault(target, [None] * target.outputs)
        earlier = grads[output]
        grads[output] = grad if earlier is None else dispatch(np.add, earlier, grad)

    deliver(root, seed, False)
    callbacks: list[Callable[[], None]] = []
    for node in nodes:
        callbacks += node.after_backward
        if node in pending:  # a `Function` may have returned None for it
            gradients = node.backward(pending.pop(node))
            for edge, (grad, owned) in zip(node.edges, gradients, strict=True):
                if grad is not None:
                    deliver(edge, grad, owned)
        if not retain_graph:
            node.release()
    for callback in dict.fromkeys(callbacks):
        callback()


def _consumers_first(root: Node) -> list[Node]:
    """Every node under `root`, each after all the nodes that use its outputs."""
    uses: dict[Node, int] = {}
    unvisited = [root]
    while unvisited:
        for target, _, _ in unvisited.pop().edges:
            if isinstance(target, Node):
                if target not in uses:
                    unvisited.append(target)
                uses[target] = uses.get(target, 0) + 1

    order = [root]
    for node in order:  # grows as nodes become ready
        for target, _, _ in node.edges:
            if isinstance(target, Node):
                uses[target] -= 1
                if uses[target] == 0:
                    order.append(target)
    return order
