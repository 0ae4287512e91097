"""What an op costs besides its arithmetic, on tensors too small to have any."""

import impl
from impl import nn


class Overhead:
    def setup(self) -> None:
        self.plain, self.leaf = impl.ones(2, 2), impl.ones(2, 2, requires_grad=True)
        self.layer = nn.Linear(2, 2)
        self.compiled = impl.compile(lambda x: x + x)
        self.time_linear_and_backward()
        self.time_replay()

    def time_add(self) -> None:
        self.plain + self.plain

    def time_add_with_graph(self) -> None:
        self.leaf + self.leaf

    def time_view(self) -> None:
        self.plain.view(4)

    def time_linear_and_backward(self) -> None:
        self.layer(self.plain).backward(self.plain)

    def time_replay(self) -> None:
        self.compiled(self.plain)
