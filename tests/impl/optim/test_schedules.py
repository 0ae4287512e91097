import copy

import pytest
import torch

import impl

SCHEDULES = {
    "step": lambda s, o: s.StepLR(o, 3, 0.5),
    "milestones": lambda s, o: s.MultiStepLR(o, [0, 4, 4, 9]),
    "exponential": lambda s, o: s.ExponentialLR(o, 0.9),
    "cosine": lambda s, o: s.CosineAnnealingLR(o, 5, 0.01),
    "constant": lambda s, o: s.ConstantLR(o, 0.2, 4),
    "warm-up": lambda s, o: s.LinearLR(o, 0.1, total_iters=9),
    "linear to zero": lambda s, o: s.LinearLR(o, 1, 0, 6),
    "lambda": lambda s, o: s.LambdaLR(o, [lambda t: 1 / (1 + t), lambda t: 0.5**t]),
    "sequential": lambda s, o: s.SequentialLR(
        o,
        [s.LinearLR(o, 0.1, total_iters=3), s.CosineAnnealingLR(o, 8), s.StepLR(o, 2)],
        [3, 12],
    ),
    "sequential, cut short": lambda s, o: s.SequentialLR(
        o, [s.ExponentialLR(o, 0.5), s.LinearLR(o, 0.1), s.LambdaLR(o, lambda t: t + 2)], [4, 6]
    ),
}


def rates(fw, names, restart_at=None):
    def build():
        groups = [{"params": [fw.ones(1, requires_grad=True)], "lr": lr} for lr in (0.3, 2)]
        optimizer = fw.optim.SGD(groups)
        return [optimizer, *(SCHEDULES[name](fw.optim.lr_scheduler, optimizer) for name in names)]

    parts, seen = build(), []
    for step in range(25):
        if step == restart_at:
            saved, parts = copy.deepcopy([each.state_dict() for each in parts]), build()
            for each, state in zip(parts, saved, strict=True):
                each.load_state_dict(state)
        seen += [*(group["lr"] for group in parts[0].param_groups), *parts[-1].get_last_lr()]
        for each in parts:
            each.step()
    return seen


@pytest.mark.parametrize(
    "names",
    [*([name] for name in SCHEDULES), ["exponential", "cosine"], ["warm-up", "step"]],
    ids=str,
)
@pytest.mark.parametrize("restart_at", [None, 2, 7])
def test_rates_match_torch_step_for_step(names, restart_at):
    assert rates(impl, names, restart_at) == pytest.approx(
        rates(torch, names), rel=1e-12, abs=1e-15
    )


@pytest.mark.parametrize("name", ["StepLR", "ExponentialLR", "CosineAnnealingLR", "LinearLR"])
def test_resuming_by_last_epoch_matches_torch(name):
    def resumed(fw):
        optimizer = fw.optim.SGD([{"params": [fw.ones(1)], "lr": 0.2, "initial_lr": 1}])
        option = {"ExponentialLR": 0.9, "LinearLR": 0.1}.get(name, 4)
        schedule = getattr(fw.optim.lr_scheduler, name)(optimizer, option, last_epoch=2)
        return [(schedule.get_last_lr()[0], optimizer.step(), schedule.step())[0] for _ in range(6)]

    assert resumed(impl) == pytest.approx(resumed(torch))
