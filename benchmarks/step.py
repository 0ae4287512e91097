"""One eager training step of a built-in model, on one thread."""

from threadpoolctl import threadpool_limits

import impl
from impl import models, nn
from impl.data.bundled import load_mnist


class Step:
    params = (("mlp", "cnn"), (8, 64, 256, 1024))
    param_names = ("model", "batch_size")

    def setup(self, model: str, batch_size: int) -> None:
        self.limits = threadpool_limits(1)
        data = load_mnist()
        self.inputs = impl.from_numpy(data.standardise(data.train.inputs[:batch_size]))
        self.labels = impl.from_numpy(data.train.labels[:batch_size])
        impl.manual_seed(0)
        options = {"hidden": (128, 64)} if model == "mlp" else {}
        self.model = getattr(models, model)(data.input_shape, data.num_classes, **options)
        # A rate of zero does the same arithmetic, and keeps every timed step alike.
        self.optimizer = impl.optim.SGD(self.model.parameters(), lr=0, momentum=0.9)
        self.time_step(model, batch_size)

    def teardown(self, model: str, batch_size: int) -> None:
        self.limits.restore_original_limits()

    def time_step(self, model: str, batch_size: int) -> None:
        self.optimizer.zero_grad()
        nn.functional.cross_entropy(self.model(self.inputs), self.labels).backward()
        self.optimizer.step()
