"""An experiment's optimisers and schedules, which must train alike in both frameworks."""

import numpy as np
import pytest

from harness.errors import InputError

slow = pytest.mark.slow
TINY = "workers=2", "model.hidden=8", "train_samples=128", "batch_size=32"


@slow
@pytest.mark.parametrize(
    "flags",
    [
        (
            "optimizer={name: rmsprop, lr: 1e-3, momentum: 0.5}",
            "lr_schedule=one_cycle",
            "timeline=12",
        ),
        ("optimizer={name: adagrad, lr: 0.01}", "lr_schedule={name: warm_restarts, growth: 2}"),
        ("optimizer={name: adadelta, lr: 1}", "strategy=sharded"),
    ],
)
def test_both_frameworks_train_alike(sweep, flags):
    runs = sweep(*TINY, *flags).runs
    assert runs["parity"].eq("pass").all(), runs[["error", "parity_detail"]].values
    np.testing.assert_allclose(runs["test_loss"], runs["test_loss"][0], rtol=1e-3)


@slow
@pytest.mark.parametrize("flags", [(), ("validation=0.1", "evaluate_every=2")])
def test_a_plateau_lowers_the_rate_at_the_same_step_in_both_frameworks(sweep, flags):
    """No loss is good enough, so the second one that is watched all but stops the training."""
    plateau = "lr_schedule={name: plateau, patience: 0, threshold: 0.9, factor: 1e-6}"
    results = sweep(*TINY, "epochs=3", plateau, *flags)
    ours, theirs = (x["test_loss"].values for _, x in results.evaluations.groupby("run_id"))
    np.testing.assert_allclose(ours, theirs, rtol=1e-4)
    assert ours[0] - ours[1] > 1e-3
    assert ours[-1] == pytest.approx(ours[1], abs=1e-5)


@slow
def test_muon_trains_the_matrices_and_the_verdict_says_what_was_compared(sweep):
    results = sweep(*TINY, "optimizer={name: muon, lr: 0.05}", "max_grad_norm=1")
    assert results.runs["parity"].eq("pass").all(), results.runs[["error", "parity_detail"]].values
    assert "momentum was compared, but not its step" in results.runs["parity_detail"][0]
    for _, evaluations in results.evaluations.groupby("run_id"):
        assert evaluations["test_loss"].is_monotonic_decreasing


@pytest.mark.parametrize("setting", ["model: cnn", "strategy: sharded\nworkers: 2"])
def test_muon_is_refused_where_it_would_not_get_whole_matrices(read, setting):
    with pytest.raises(InputError, match="Muon"):
        read(f"optimizer: muon\n{setting}")
