"""Modes, attributes and layers: what the user has set stays, and what a fit changes is kept."""

import collections
import copy
import dataclasses
import importlib
import sys
import threading
import warnings

import numpy as np
import pytest

import impl
import impl.distributed as dist
from impl import nn, optim
from impl.nn import functional as F
from impl.train import Callback, KeepBest, Trainer, state
from impl.train.monitor import monitor
from impl.train.python_state.digests import digest
from tests.impl.train.small import BATCH, DATA, At, bits, network, trainer

GAIN, TABLE = 1.0, np.ones(10**6, "f4")


@pytest.mark.parametrize(("workers", "strategy"), [(1, "ddp"), (2, "ddp"), (2, "pipeline")])
def test_a_layer_in_eval_mode_stays_there(workers, strategy):
    def sample(made):  # as callbacks often do, without switching back
        made.model.eval()

    (model := network(nn.BatchNorm1d).eval())[3].train()
    before = copy.deepcopy(model[1].running_mean), [x.training for x in model.modules()]
    with trainer(workers, model=model, strategy=strategy) as made:
        made.fit(DATA, 2, BATCH, DATA, callbacks=[At({2: sample, 3: lambda t: t.evaluate(DATA)})])
    assert model[1].running_mean.equal(before[0])
    assert [each.training for each in model.modules()] == before[1]


def test_a_model_that_is_all_in_eval_mode_trains_and_is_left_so():
    results = []
    for model in (network(nn.BatchNorm1d), network(nn.BatchNorm1d).eval()):
        with trainer(model=model) as made:
            made.fit(DATA, 1, BATCH)
        results.append((bits(made), model[1].training))
    assert results == [(results[0][0], True), (results[0][0], False)]


def test_so_does_one_that_has_got_a_new_head_since():
    (model := network(nn.BatchNorm1d).eval())[4] = nn.Linear(9, 3)
    with trainer(model=model) as made:
        made.fit(DATA, 1, BATCH)
    assert model[1].num_batches_tracked == 6


def test_a_loss_module_is_in_eval_mode_for_evaluation():
    class Marked(nn.Module):
        def forward(self, output, targets):
            return output.sum() * 0 + self.training

    with trainer() as made:
        made.loss_fn = Marked()
        rows = made.fit(DATA, 2, BATCH, DATA).epochs
        assert (made.evaluate(DATA)["loss"], made.loss_fn.training) == (0, True)
    assert [(row["train_loss"], row["validation_loss"]) for row in rows] == [(1, 0)] * 2


@dataclasses.dataclass
class Options:
    gains: list


class Scaled(nn.Module):
    shift = 0.0

    def __init__(self, size):
        self.options, self.mask = Options([1.0]), impl.ones(size)

    def forward(self, x):
        return x * self.options.gains[-1] * self.mask * getattr(self, "extra", GAIN) + self.shift


def replace_head(made):
    made.model[4] = nn.Sequential(nn.Linear(9, 5), nn.ReLU(), nn.Linear(5, 3))
    made.optimizer.add_param_group({"params": made.model[4].parameters(), "lr": 0.01})


def add_a_parameter(made):
    made.model[1].extra = nn.Parameter(impl.full((9,), 2.0))
    made.optimizer.add_param_group({"params": [made.model[1].extra]})


def drop_out_before_a_sigmoid(made):
    """The layers keep their names, so the new order shows nowhere else."""
    made.model[2] = nn.Sigmoid()
    for name in ("2", "4"):
        layer = getattr(made.model, name)
        delattr(made.model, name)
        made.model.add_module(name, layer)


CHANGES = {
    "a frozen layer": lambda t: t.model[0].requires_grad_(False),
    "a mode": lambda t: t.model[3].eval(),
    "an option": lambda t: setattr(t.model[3], "p", 0.5),
    "a list in an object": lambda t: t.model[1].options.gains.append(0.5),
    "a long list": lambda t: t.model[1].options.gains.extend([0.5] * 2000),
    "a plain tensor": lambda t: t.model[1].mask[:4].zero_(),
    "a new attribute": lambda t: setattr(t.model[1], "extra", np.float32(2)),
    "a class's attribute": lambda t: setattr(Scaled, "shift", 0.5),
    "a global": lambda t: globals().update(GAIN=2.0),
    "the loss's option": lambda t: setattr(t.loss_fn, "label_smoothing", 0.3),
    "the loss": lambda t: setattr(t, "loss_fn", nn.CrossEntropyLoss(impl.tensor([1.0, 2, 3]))),
    "a layer": lambda t: t.model.__setitem__(2, nn.LeakyReLU(0.3)),
    "the head": replace_head,
    "the order": drop_out_before_a_sigmoid,
    "a parameter": add_a_parameter,
    "a buffer": lambda t: t.model[1].register_buffer("extra", impl.arange(9) > 3),
    "a wrapped layer": lambda t: t.model.__setitem__(4, nn.Sequential(nn.Tanh(), t.model[4])),
    "a frozen norm": lambda t: t.model.__setitem__(2, nn.BatchNorm1d(9, affine=False).eval()),
}


def interrupt(made):
    raise KeyboardInterrupt


@pytest.fixture
def run(monkeypatch):
    """Runs the program as a new process would, with the module's own values."""

    def run(callbacks, workers=1, model=None, **options):
        monkeypatch.setattr(Scaled, "shift", 0.0)
        monkeypatch.setitem(globals(), "GAIN", 1.0)
        model = model or network(Scaled)
        with trainer(workers, model=model, schedule=None, **options) as made:
            try:
                made.fit(DATA, 3, BATCH, callbacks=callbacks)
            except KeyboardInterrupt:
                return None
        return bits(made)

    return run


@pytest.mark.slow
@pytest.mark.filterwarnings("error::RuntimeWarning:tests", "ignore:.*too many items")
@pytest.mark.parametrize("change", CHANGES)
def test_a_checkpoint_carries_what_a_callback_changed(run, change, tmp_path):
    workers = 1 + len(change) % 2
    unbroken = run([At({4: CHANGES[change]})], workers)
    assert run([At({4: CHANGES[change], 8: interrupt})], workers, checkpoints=tmp_path) is None
    assert run([At({14: interrupt})], workers, checkpoints=tmp_path) is None
    assert run([], workers, checkpoints=tmp_path) == unbroken != run([], workers)


def test_what_on_fit_start_sets_does_not_undo_later_changes(run, tmp_path):
    class Gradual(Callback):
        def on_fit_start(self, trainer):
            trainer.model[0].requires_grad_(False)
            replace_head(trainer)

        def on_epoch_end(self, trainer):
            trainer.model[0].requires_grad_(True)

    run([Gradual(), At({14: interrupt})], checkpoints=tmp_path)
    assert run([Gradual()], checkpoints=tmp_path) == run([Gradual()])


def test_a_resumption_that_fails_halfway_is_done_again(run, tmp_path):
    class Failing(Callback):
        on_fit_start = staticmethod(interrupt)

    run([At({4: replace_head, 8: interrupt})], checkpoints=tmp_path)
    with trainer(model=network(Scaled), schedule=None, checkpoints=tmp_path) as made:
        with pytest.raises(KeyboardInterrupt):
            made.fit(DATA, 3, BATCH, callbacks=[Failing()])
        made.fit(DATA, 2, BATCH)
    assert bits(made) == run([At({4: replace_head})])


def test_what_the_program_sets_is_not_replaced_by_a_checkpoint(run, tmp_path):
    run([At({8: interrupt})], checkpoints=tmp_path)
    (model := network(Scaled))[3].p = 0.4
    run([], model=model, checkpoints=tmp_path)
    assert model[3].p == 0.4


def test_a_change_that_is_not_plain_data_is_named_when_made_and_when_resumed(run, tmp_path):
    def change(made):
        made.loss_fn, made.model[2] = F.nll_loss, Scaled(9)

    with pytest.warns(RuntimeWarning, match="A callback changed (loss_fn|model.2), which") as said:
        run([At({4: change, 8: interrupt})], checkpoints=tmp_path)
    assert len(said) == 2
    with pytest.warns(RuntimeWarning, match="could not hold the change to model.2, loss_fn"):
        run([], checkpoints=tmp_path)


@pytest.mark.filterwarnings("error::RuntimeWarning:tests", "ignore:A callback changed")
def test_a_layer_that_on_fit_start_installs_again_gets_its_state(run, tmp_path):
    class Install(At):
        def on_fit_start(self, trainer):
            if trainer.resumed:
                install(trainer)

    def install(made):
        made.model[2] = Scaled(9)

    steps = {2: install, 4: lambda made: made.model[2].mask.mul_(2)}
    run([Install(steps | {8: interrupt})], checkpoints=tmp_path)
    assert run([Install({})], checkpoints=tmp_path) == run([Install(steps)])


class Counting(nn.Module):
    def forward(self, x):
        self.seen = getattr(self, "seen", collections.defaultdict(int))
        self.seen[x.dtype] += len(x)
        self.last = x.shape, x.device
        return x


@pytest.mark.filterwarnings("error::RuntimeWarning:tests", "ignore::impl.compiler.EagerWarning")
def test_what_steps_change_comes_back_from_every_stage():
    with trainer(2, model=network().append(Counting()), strategy="pipeline") as made:
        made.fit(DATA, 1, BATCH), made.fit(DATA, 1, BATCH)
    counting = made.model[5]
    assert (counting.seen, counting.seen["new"]) == ({impl.float32: 206, "new": 0}, 0)
    assert counting.last == ((1, 3), impl.device("cpu"))


@pytest.mark.filterwarnings("ignore::impl.compiler.EagerWarning")
def test_an_attribute_that_returns_to_its_first_value_comes_back_too():
    def flip(layer, args):
        layer.sign = -layer.sign

    (model := network())[2].sign = 1
    model[2].register_forward_pre_hook(flip)
    with trainer(2, model=model) as made:
        made.fit(DATA, 2, 103)
    assert model[2].sign == 1


def test_a_digest_tells_parts_of_a_mapped_file_apart_without_reading_them(tmp_path):
    np.save(tmp_path / "rows.npy", np.arange(64.0))
    rows, again = (np.load(tmp_path / "rows.npy", "r") for _ in range(2))
    assert digest(rows[:32]) == digest(again[:32]) != digest(rows[32:])
    assert digest(rows.astype("f4")) != digest((rows * 5).astype("f4"))


@pytest.mark.filterwarnings("ignore::impl.compiler.EagerWarning")
def test_a_callbacks_small_change_to_a_large_global_counts(monkeypatch):
    monkeypatch.setitem(globals(), "TABLE", TABLE.copy())
    with trainer(2) as made:
        made.loss_fn = lambda out, y: out.sum() * 0 + float(TABLE[7])
        rows = made.fit(DATA, 2, 103, callbacks=[At({1: lambda _: TABLE.put(7, 3)})]).epochs
    assert [row["train_loss"] for row in rows] == [1, 3]


def test_keep_best_starts_afresh_when_the_head_gets_another_size():
    best = KeepBest(metric="train_loss", mode="max", restore=True)
    widen = At({8: lambda t: t.model.__setitem__(4, nn.Linear(9, 4).requires_grad_(False))})
    with trainer() as made:
        made.fit(DATA, 2, BATCH, callbacks=[widen, best])
    assert best.epoch == 2


@pytest.mark.filterwarnings("ignore::impl.compiler.EagerWarning")
@pytest.mark.parametrize("change", ["the loss", "the head"])
def test_changes_count_where_the_model_cannot_be_pickled(run, change):
    (model := network(Scaled)).lock = threading.Lock()
    expected = run([At({4: CHANGES[change]})], model=network(Scaled))
    network(Scaled)  # for the same draws
    assert run([At({4: CHANGES[change]})], model=model) == expected


def test_an_error_in_a_callback_undoes_its_changes():
    def fail(made):
        replace_head(made), CHANGES["a frozen layer"](made), CHANGES["a list in an object"](made)
        raise ZeroDivisionError

    head = (model := network(Scaled))[4]
    with trainer(model=model) as made, trainer(model=network(Scaled)) as unbroken:
        with pytest.raises(ZeroDivisionError):
            made.fit(DATA, 1, BATCH, callbacks=[At({4: fail})])
        made.fit(DATA, 1, BATCH), unbroken.fit(DATA, 1, BATCH)
    assert (model[4] is head, bits(made)) == (True, bits(unbroken))


@pytest.mark.parametrize("strategy", ["ddp", "topk"])
def test_a_head_that_is_replaced_between_fits_trains_once_the_optimiser_has_it(strategy):
    with trainer(2, strategy=strategy, schedule=None) as made:
        made.fit(DATA, 1, BATCH)
        made.model[4] = nn.Linear(9, 4)
        drawn = made.model[4].weight.clone()
        with pytest.warns(RuntimeWarning, match="new 4.weight, 4.bias will not be trained"):
            made.fit(DATA, 1, BATCH)
        assert made.model[4].weight.equal(drawn)
        made.optimizer.add_param_group({"params": made.model[4].parameters()})
        made.fit(DATA, 1, BATCH)
        assert not made.model[4].weight.equal(drawn)
        made.optimizer.add_param_group({"params": [nn.Parameter(impl.ones(1))]})
        with pytest.raises(ValueError, match="a parameter that is not in the model"):
            made.fit(DATA, 1, BATCH)


class Averaging(optim.Optimizer):
    """It keeps its state in attributes of its own, and assigns to `.data`."""

    elementwise = True

    def __init__(self, params, has_memory):
        super().__init__(params, {"lr": 0.1})
        self.count, self.has_memory, self.memory = 0, has_memory, {}

    def step(self):
        self.count += 1
        for each in self.param_groups[0]["params"]:
            if (grad := each.grad) is not None:
                if self.has_memory:
                    grad = self.memory[each] = grad + 0.5 * self.memory.get(each, 0)
                each.data = each.data - grad / (5 + self.count)


def averaged(callbacks=(), workers=2, has_memory=True, **options):
    optimizer = Averaging((model := network()).parameters(), has_memory)
    model[3].p = 0
    with Trainer(
        model, optimizer, nn.CrossEntropyLoss(), workers, "threads", seed=1, **options
    ) as t:
        try:
            t.fit(DATA, 2, BATCH, callbacks=callbacks)
        except KeyboardInterrupt:
            assert optimizer.count == t.steps
    return t


@pytest.mark.filterwarnings("ignore::impl.compiler.EagerWarning")
@pytest.mark.parametrize("workers", [1, 2])
def test_an_optimisers_own_attributes_come_back_and_are_resumed(workers, tmp_path):
    averaged([At({8: interrupt})], workers, checkpoints=tmp_path)
    resumed = averaged([], workers, checkpoints=tmp_path)
    assert (resumed.optimizer.count, bits(resumed)) == (12, bits(averaged([], workers)))
    assert resumed.optimizer.memory.keys() == set(resumed.model.parameters())


@pytest.mark.filterwarnings("ignore::impl.compiler.EagerWarning")
def test_such_an_optimiser_updates_shards_and_is_told_what_stays_on_the_ranks():
    sharded, whole = (averaged(has_memory=False, strategy=x) for x in ("sharded", "ddp"))
    assert not impl.compare_parameters(sharded.model, whole.model, atol=1e-5)
    with pytest.warns(RuntimeWarning, match="optimizer.memory changes during training"):
        averaged(strategy="sharded")


SOURCE = """
import threading
import settings_of_the_net
from impl import nn

OFFSET, LOCK, UNSET, GUARD = 0.0, threading.Lock(), object(), None
SHARED = {"lock": threading.Lock(), "level": 1}

def activation(x):
    return x

class Net(nn.Linear):
    temperature, squash = 1.0, staticmethod(activation)

    @property
    def has_sentinel(self, given=UNSET):
        return given is UNSET

    def forward(self, x, scale=UNSET):
        assert scale is UNSET and self.has_sentinel and [GUARD, SHARED]
        with LOCK:
            x = self.squash(activation(super().forward(x + OFFSET)))
        return x / self.temperature * settings_of_the_net.TABLE["gain"]
"""


@pytest.mark.filterwarnings("ignore::impl.compiler.EagerWarning")
def test_worker_processes_get_class_attributes_and_globals(tmp_path, monkeypatch, cluster):
    def fit(*where):
        impl.manual_seed(0)
        optimizer = optim.SGD((model := module.Net(6, 3)).parameters(), 0.1)
        with Trainer(model, optimizer, nn.CrossEntropyLoss(), *where) as made:
            return made.fit(DATA, 1, BATCH).epochs[0]["train_loss"]

    (tmp_path / "a_users_net.py").write_text(SOURCE)
    (tmp_path / "settings_of_the_net.py").write_text("TABLE = {'gain': 1}")
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("a_users_net")
    try:
        module.Net.temperature, module.OFFSET, module.activation = 0.25, 1.0, F.gelu
        module.settings_of_the_net.TABLE["gain"] = 3
        module.Net.squash = staticmethod(impl.tanh)
        module.GUARD, module.SHARED["level"] = threading.Lock(), 2
        with pytest.warns(
            RuntimeWarning, match="a_users_net.(GUARD|SHARED) cannot be sent"
        ) as said:
            assert fit(2, cluster.user) == pytest.approx(fit(1), rel=1e-5)
        assert sum("cannot be sent" in str(each.message) for each in said) == 2
    finally:
        del sys.modules["a_users_net"], sys.modules["settings_of_the_net"]


@pytest.mark.parametrize(
    ("norm", "samples", "options"),
    [
        (nn.BatchNorm1d, 43, {"workers": 2}),
        (nn.BatchNorm1d, 41, {"workers": 1}),
        (nn.BatchNorm1d, 43, {"workers": 2, "strategy": "pipeline"}),
        (nn.BatchNorm1d, 43, {"workers": 1, "shards": 4}),
        (nn.SyncBatchNorm, 41, {"workers": 2}),
        (lambda size: nn.BatchNorm1d(size, track_running_stats=False), 41, {"workers": 3}),
    ],
)
def test_a_short_last_batch_may_leave_batch_norm_one_sample(norm, samples, options):
    with trainer(model=network(norm), **options) as made:
        made.fit([each[:samples] for each in DATA], 2, BATCH)
    assert made.steps == 6
    assert all(each.isfinite().all() for each in made.model.state_dict().values())


def test_a_lone_sample_is_normalised_as_in_evaluation_but_a_full_batch_of_them_is_refused():
    data = [each[:1] for each in DATA]
    (model := network(nn.BatchNorm1d))[3].p = 0
    with trainer(model=model) as made:
        loss = made.evaluate(data)["loss"]
        assert made.fit(data, 1, 2).epochs[0]["train_loss"] == pytest.approx(loss)
        with pytest.raises(dist.RankError, match="more than 1 value per channel"):
            made.fit(DATA, 1, 1)


def test_drop_last_leaves_out_the_short_batch_also_after_a_change_of_batch_size():
    with trainer(2) as dropping, trainer(2) as cut:
        dropping.fit(DATA, 2, BATCH, shuffle=False, drop_last=True)
        cut.fit([each[:100] for each in DATA], 2, BATCH, shuffle=False)
        assert bits(dropping) == bits(cut)
        dropping.fit(DATA, 1, BATCH, drop_last=True, callbacks=[At({14: Trainer.stop})])
        dropping.fit(DATA, 1, 50, drop_last=True)
        assert (dropping.epoch, dropping.steps) == (3, 14)
        with pytest.raises(ValueError, match="no batch of 200 from 103 samples"):
            dropping.fit(DATA, 1, 200, drop_last=True)


def test_each_epochs_results_are_converted_once(monkeypatch, tmp_path):
    def counted(function):
        return lambda value: calls.append(type(value)) or function(value)

    calls = []
    monkeypatch.setattr(state, "asdict", counted(state.asdict))
    monkeypatch.setattr(monitor, "_epoch_row", counted(monitor._epoch_row))
    with trainer(checkpoints=tmp_path) as made, warnings.catch_warnings(action="error"):
        assert len(made.fit(DATA, 20, 103, callbacks=[Callback()]).epochs) == 20
    assert calls.count(state.EpochResult) == 2 * 20
