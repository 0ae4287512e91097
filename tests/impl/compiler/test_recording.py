import numpy as np
import pytest

import impl
from impl import models, nn
from impl.backend.dispatch import NotReplayableError
from impl.compiler.recording import record


def learner(build_optimizer):
    impl.manual_seed(0)
    model = models.mlp((1, 28, 28), 10, (128, 64))
    optimizer = build_optimizer(model.parameters())

    def step(x, y):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return loss

    return model, optimizer, step


@pytest.mark.parametrize(
    "build_optimizer",
    [lambda p: impl.optim.SGD(p, lr=0.1, momentum=0.9, dampening=0.5), impl.optim.Adam],
)
def test_a_recorded_mlp_step_replays_on_new_data_with_the_eager_result(
    build_optimizer, mnist, monkeypatch
):
    x = impl.from_numpy(mnist.standardise(mnist.train.inputs[:320]))
    y = impl.from_numpy(mnist.train.labels)
    first, *later = [(x[i : i + 64], y[i : i + 64]) for i in range(0, 320, 64)]

    eager_model, optimizer, step = learner(build_optimizer)
    expected = [step(*first).item()]
    for batch in later:
        optimizer.param_groups[0]["lr"] /= 2
        expected.append(step(*batch).item())

    model, optimizer, step = learner(build_optimizer)
    loss, recording = record(step, *first)
    monkeypatch.delattr(nn.Sequential, "forward")  # a replay runs none of the model's Python
    losses = [loss]
    for batch in later:
        optimizer.param_groups[0]["lr"] /= 2
        losses.append(recording.replay(*batch))

    assert [each.item() for each in losses] == expected
    for name, weights in eager_model.state_dict().items():
        np.testing.assert_array_equal(model.state_dict()[name].numpy(), weights.numpy())


def test_functions_random_draws_and_in_place_calls_replay():
    class Square(impl.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, grad):
            return 2 * ctx.saved_tensors[0] * grad

    weight = impl.ones(3, requires_grad=True)

    def step(a, b):
        weight.grad = None
        Square.apply(weight * a + impl.rand(3)).sum().backward()
        return impl.zeros(3).add_(weight.grad).sub_(b)

    same = impl.ones(3)
    _, recording = record(step, same, same)
    a, b = impl.randn(3), impl.randn(3)
    results = []
    for run in (recording.replay, step):
        impl.manual_seed(1)
        results.append(run(a, b).tolist())
    assert results[0] == results[1]


def test_what_a_replay_would_get_wrong_is_refused():
    with pytest.raises(NotReplayableError, match="reads a tensor's value"):
        record(lambda x: x if x.sum() == 0 else -x, impl.ones(2))
    _, recording = record(lambda x: -x, impl.ones(2))
    with pytest.raises(NotReplayableError, match=r"given float32 \(1,\)"):
        recording.replay(impl.ones(1))
