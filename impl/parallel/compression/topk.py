"""The `topk` strategy, in which a rank sends only its largest gradients, with their indices."""

import math
from dataclasses import dataclass

import impl
from impl.arguments import is_number
from impl.parallel.compression.kernels import accumulate, add_sparse, remove_largest
from impl.parallel.compression.strategy import Gradients, Strategy
from impl.parallel.mesh import all_gather_stacked
from impl.parallel.options import option


@dataclass
class TopK(Strategy):
    """Data parallelism in which each rank sends only the largest elements of its gradients.

    What a rank holds back is added to its next gradients, which is called error feedback (Stich et
    al., 2018). With all of the model's `n` gradient elements as one vector:

        residual += gradient
        sent = the ceil(ratio * n) elements of residual that are largest in magnitude
        residual -= sent
        gradient = mean over ranks of sent

    Each element that is sent goes to every peer, with a 4-byte index.

    Args:
        ratio: The fraction of the elements that a rank sends, above 0 and up to 1.

    Examples:
        Each rank sends one of its four elements.

        >>> from impl.parallel import Stepper, TopK
        >>> def work(rank):
        ...     model = nn.Linear(4, 1, bias=False)
        ...     optimizer = impl.optim.SGD(model.parameters())
        ...     stepper = Stepper(model, optimizer, lambda y, t: (y * t).mean(), TopK(0.25))
        ...     inputs = impl.tensor([[8.0, 1.0, 1.0, 1.0], [1.0, 1.0, 1.0, 6.0]])
        ...     stepper.step(inputs, impl.ones(2, 1))
        ...     return stepper.gradients()["weight"].tolist()
        >>> dist.spawn(work, nprocs=2)[0]
        [[4.0, 0.0, 0.0, 3.0]]
    """

    ratio: float = option(
        0.01, "a fraction above 0 and up to 1", lambda ratio: is_number(ratio) and 0 < ratio <= 1
    )

    deviation = "it sends only the largest gradients"
    replayable = True

    def create_state(self, gradients: Gradients) -> None:
        """Start with a residual of zeros, unless there is one."""
        if "residual" not in self.state:
            self.state["residual"] = impl.zeros_like(gradients.flat)

    def reduce(self, gradients: Gradients) -> None:
        """Replace the gradients with the mean of each rank's largest elements."""
        self.create_state(gradients)
        total = gradients.flat
        residual = accumulate(self.state["residual"], total)
        k = math.ceil(self.ratio * len(residual))
        # Indices and values go in one message, to pay the latency only once.
        parts = [part.view(impl.uint8) for part in remove_largest(residual, k)]
        messages = all_gather_stacked(impl.cat(parts))

        total.zero_()
        for message in messages:
            # Copying aligns the bytes for their new type, which a GPU requires.
            indices = message[: len(parts[0])].clone().view(impl.int32)
            values = message[len(parts[0]) :].clone().view(residual.dtype)
            add_sparse(total, indices, values / len(messages))
