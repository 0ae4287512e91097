import re
import runpy
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch

import impl
import impl.distributed as dist
from impl import data, nn, optim
from impl.errors import WorkerLostError
from impl.launcher.actor_group import ActorGroup
from impl.train import Callback, EarlyStopping, KeepBest, Monitor, Trainer
from impl.train.elastic import ElasticWorkers
from tests import clusters
from tests.impl.train.small import BATCH, DATA, At, bits, network, trained, trainer
from tests.torch_oracle import assert_close, torch_state


def plain(fw):
    fw.manual_seed(0)
    model = fw.nn.Sequential(fw.nn.Linear(6, 9), fw.nn.Tanh(), fw.nn.Linear(9, 3))
    model.spare = fw.nn.Parameter(fw.ones(2))  # which nothing uses
    optimizer = fw.optim.SGD(model.parameters(), 0.3, momentum=0.9, weight_decay=0.01)
    return model, optimizer, fw.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


@pytest.mark.parametrize(("workers", "shards"), [(1, None), (4, None), (1, 5), (2, 5)])
def test_the_callers_objects_end_as_those_of_a_torch_loop(workers, shards):
    (model, optimizer, schedule), (theirs, *steppers) = plain(impl), plain(torch)
    theirs.load_state_dict(torch_state(model))
    loss_fn, parameters = nn.CrossEntropyLoss(), list(model.parameters())
    with Trainer(
        model, optimizer, loss_fn, workers, "threads", schedule=schedule, shards=shards
    ) as t:
        first, _ = t.fit(DATA, 2, BATCH, shuffle=False).epochs
        scores = t.evaluate(DATA, 7)

    inputs, labels = torch.tensor(DATA[0]).float(), torch.tensor(DATA[1])
    seen = []
    for rows in torch.arange(103).split(BATCH) * 2:
        theirs.zero_grad()
        loss = torch.nn.functional.cross_entropy(logits := theirs(inputs[rows]), labels[rows])
        seen.append((loss.item() * len(rows), (logits.argmax(1) == labels[rows]).sum().item()))
        loss.backward()
        for each in steppers:
            each.step()
    for ours, expected in zip(parameters, theirs.parameters(), strict=True):
        assert_close(ours, expected)
        for name, buffer in steppers[0].state[expected].items():
            assert_close(optimizer.state[ours][name], buffer)
    assert schedule.get_last_lr() == pytest.approx(steppers[1].get_last_lr())
    assert (first["train_loss"], first["train_accuracy"]) == pytest.approx(
        np.sum(seen[:6], 0) / 103
    )
    loss = torch.nn.functional.cross_entropy(theirs(inputs), labels).item()
    accuracy = (theirs(inputs).argmax(1) == labels).sum().item() / 103
    assert scores == pytest.approx({"loss": loss, "accuracy": accuracy}, rel=1e-5)
    assert model.training


@pytest.mark.slow
@pytest.mark.parametrize("norm", [nn.LayerNorm, nn.BatchNorm1d])
def test_with_shards_the_bits_do_not_depend_on_the_workers(norm):
    def run(workers, *callbacks):
        with trainer(workers, model=network(norm), shards=4) as made:
            made.fit(DATA, 3, 19 if norm is nn.BatchNorm1d else BATCH, callbacks=callbacks)
        return bits(made)

    resizing = At({2: lambda t: t.resize(3), 9: lambda t: t.resize(1), 12: lambda t: t.resize(2)})
    assert run(1) == run(2) == run(3) == run(4) == run(5) == run(4, resizing)
    assert not resizing.actions


def test_without_shards_they_do():
    assert bits(trained(1)) != bits(trained(2))


def test_every_sample_is_used_once_in_each_epoch_through_resizes_and_stops(tmp_path):
    used = []

    class Counting(data.Dataset):
        def __len__(self):
            return 100

        def __getitem__(self, index):
            used.append(index)
            return DATA[0][index], int(DATA[1][index])

    options = {"checkpoints": tmp_path, "metrics": []}
    with trainer(2, **options) as first:
        first.fit(Counting(), 3, 12, callbacks=[At({3: lambda t: t.resize(4), 13: Trainer.stop})])
    with trainer(3, **options) as second:
        second.fit(Counting(), 2, 7)
        second.resize(1)
        history = second.fit(Counting(), 1, 30).to_frame()
    epochs = np.reshape(used, (3, 100))
    assert (np.sort(epochs) == np.arange(100)).all()
    assert len({each.tobytes() for each in epochs}) == 3
    assert history["workers"].tolist() == [4, 3, 1]


def test_two_fits_equal_one():
    with trainer(2) as halves:
        halves.fit(DATA, 1, BATCH, callbacks=[At({4: Trainer.stop})])
        assert (halves.epoch, halves.steps) == (0, 4)
        halves.fit(DATA, 1, BATCH)
        halves.fit(DATA, 2, BATCH)
    assert bits(halves) == bits(trained(2))


@pytest.mark.parametrize("workers", [1, 2])
def test_what_a_callback_changes_counts(workers):
    def freeze(made):
        made.optimizer.param_groups[0]["lr"] = 0
        kept.append((impl.compare_parameters(made.model, network()), made.evaluate(DATA)))

    kept = []
    made = trained(workers, schedule=None, callbacks=[At({4: freeze})])
    assert kept == [(impl.compare_parameters(made.model, network()), kept[0][1])]
    assert kept[0][0]
    assert made.monitor.epochs[-1]["validation_loss"] == pytest.approx(kept[0][1]["loss"])


def test_a_loss_that_closes_over_the_model_sees_each_ranks_copy():
    def run(workers):
        with trainer(workers, model=(model := network()), shards=2) as made:
            made.loss_fn = lambda out, y: (
                nn.functional.cross_entropy(out, y) + model[0].weight.sum()
            )
            made.fit(DATA, 1, BATCH)
        return bits(made)

    assert run(1) == run(2) != bits(trained(epochs=1, shards=2))


@pytest.mark.parametrize("shards", [None, 4])
def test_a_layer_that_a_callback_freezes_stays_as_it_is(shards):
    def freeze(made):
        frozen.append(made.model[0].requires_grad_(False).weight.tolist())

    frozen = []
    assert [trained(shards=shards, callbacks=[At({4: freeze})]).model[0].weight.tolist()] == frozen


def test_regression_with_two_inputs_and_a_metric_of_ones_own():
    class Sum(nn.Linear):
        def forward(self, a, b):
            return super().forward(a + b)

    def mae(output, targets):
        return (output - targets).abs().mean()

    tensors = data.TensorDataset(a := impl.randn(60, 2), b := impl.randn(60, 2), (a + b)[:, :1])
    train, test = data.random_split(tensors, [50, 10])
    for metrics, names in [(None, ["loss"]), ([mae], ["loss", "mae"])]:
        model = Sum(2, 1)
        with Trainer(
            model, optim.SGD(model.parameters(), 0.1), nn.MSELoss(), 1, None, metrics
        ) as t:
            t.fit(train, 20, 10)
            assert t.evaluate(test) == pytest.approx(dict.fromkeys(names, 0), abs=1e-4)


@pytest.mark.parametrize(
    ("cores", "options", "batch_size", "expected"),
    [(1, {}, 99, 1), (2, {}, 99, 1), (8, {}, 99, 6), (8, {}, 40, 2), (8, {}, 3, 1),
     (8, {"shards": 3}, 99, 3), (8, {"threads": 2}, 99, 3)],
)  # fmt: skip
def test_auto(monkeypatch, cores, options, batch_size, expected):
    monkeypatch.setattr("dask.system.cpu_count", lambda: cores)
    with trainer("auto", **options) as made:
        assert made.fit(DATA, 1, batch_size).epochs[0]["workers"] == made.workers == expected


def test_the_example_follows_the_load(monkeypatch):
    example = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "elastic.py"))
    callback, memory = example["FollowTheLoad"](most=3, seconds=0), iter([10, 10, 10, 95, 80])
    callback.every = 5
    monkeypatch.setattr(psutil, "cpu_percent", lambda: 0)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(percent=next(memory)))
    history = trained(1, epochs=4, callbacks=[callback]).monitor.to_frame()
    assert history["workers"].tolist() == [2, 3, 3, 2]


def locked():
    model = network()
    model.lock = threading.Lock()
    return model


def hooked():
    model = network()
    model[0].weight.register_hook(lambda grad: None)
    return model


@pytest.mark.parametrize(
    ("scheduler", "model", "cause"),
    [
        ("processes", locked, "a value cannot be sent.*lock"),
        ("threads", locked, "a value cannot be copied.*lock"),
        ("processes", hooked, "a parameter has a hook"),
        ("processes", network, "2 local workers did not start: planted"),
    ],
)
def test_where_workers_cannot_be_used_it_says_why_and_trains_on_one(
    scheduler, model, cause, monkeypatch
):
    def refuse(*_, **__):
        raise OSError("planted")

    monkeypatch.setattr("impl.launcher.local.LocalCluster", refuse)
    with pytest.warns(RuntimeWarning, match=f"Using one worker.* because {cause}"):
        made = trained(2, scheduler, model=model())
    assert (made.workers, bits(made)) == (1, bits(trained(1)))


def test_a_model_that_the_workers_cannot_unpickle(threads):
    class Fragile:
        def __reduce__(self):
            return int, ("planted",)

    model = network()
    model.extra = Fragile()
    with pytest.warns(RuntimeWarning, match="Using one worker.* cannot be unpickled.*planted"):
        assert bits(trained(2, threads, model=model)) == bits(trained(1))


def test_on_a_client_data_travels_once_unless_it_changes(threads, monkeypatch):
    ask, sent = ActorGroup.call_each, []
    monkeypatch.setattr(ActorGroup, "call_each", lambda *args: sent.append(args[2]) or ask(*args))
    inputs = DATA[0].astype("f4")
    with trainer("auto", threads) as made:
        made.fit((inputs, DATA[1]), 1, 48)
        made.fit((inputs, DATA[1]), 1, 48)
        assert (made.workers, sent.count("store_chunk")) == (3, 1)
        inputs[:] = np.nan
        assert np.isnan(made.fit((inputs, DATA[1]), 1, 48).epochs[-1]["train_loss"])
    assert dist.spawn(abs, (), 3, threads, timeout=5) == [0, 1, 2]  # the workers are free again


@pytest.mark.parametrize("workers", [1, 2])
def test_an_error_in_the_users_code_is_not_retried_and_loses_no_epoch(workers, tmp_path):
    def loss_fn(output, targets):
        if dist.get_rank() == 0:
            (tmp_path / f"call {len(list(tmp_path.iterdir())) + 1}").touch()
            1 / (not (tmp_path / "call 9").exists())
        return nn.functional.cross_entropy(output, targets)

    with trainer(workers) as made:
        made.loss_fn = loss_fn
        with pytest.raises(dist.RankError, match="raised ZeroDivisionError"):
            made.fit(DATA, 3, BATCH)
    assert len(list(tmp_path.iterdir())) == 9
    assert bits(made) == bits(trained(workers, epochs=1))


def test_another_thread_can_resize_and_close():
    with trainer(2, monitor=Monitor(3)) as made, ThreadPoolExecutor(1) as thread:
        large = np.tile(DATA[0], (3000, 1)), np.tile(DATA[1], 3000)
        fitting = thread.submit(made.fit, large, 1, 4)
        clusters.eventually(lambda: made.monitor.samples)
        with pytest.raises(RuntimeError, match="in use by another thread"):
            made.evaluate(DATA)
        made.resize(3)
        clusters.eventually(lambda: made.steps)
        made.close()
    assert fitting.result().samples[-1]["step"] == made.steps
    assert made.epoch == 0
    with pytest.raises(RuntimeError, match="closed"):
        made.fit(DATA, 1, BATCH)


@pytest.mark.slow
def test_close_ends_its_processes_and_names_a_stuck_rank(tmp_path):
    def loss_fn(output, targets):
        (tmp_path / str(psutil.Process().pid)).touch()
        time.sleep(600 * dist.get_rank())
        return output.sum()

    with trainer(2, "processes") as made, ThreadPoolExecutor(1) as thread:
        made.loss_fn = loss_fn
        fitting = thread.submit(made.fit, DATA, 1, BATCH)
        clusters.eventually(lambda: len(list(tmp_path.iterdir())) == 2)
        with pytest.warns(UserWarning, match="close: rank 1 did not stop within 2 s"):
            made.close(2)
        assert not any(psutil.pid_exists(int(each.name)) for each in tmp_path.iterdir())
    assert "The trainer was closed" in str(fitting.exception())


def test_early_stopping_and_keeping_the_best_also_across_a_restart(tmp_path):
    def run(*more, **options):
        def score(output, targets):
            return [0.1, 0.5, 0.7, 0.6, 0.71, 0.3, 0.9][made.epoch]

        best = KeepBest(metric="validation_score", restore=True)
        callbacks = [EarlyStopping("validation_score", 3, min_delta=0.05), best, *more]
        with trainer(metrics=[score], **options) as made:
            made.fit(DATA, 7, BATCH, DATA, callbacks=callbacks)
        return made.epoch, best.epoch, impl.compare_parameters(made.model, trained(epochs=5).model)

    assert run() == (6, 5, {})
    assert run(At({32: Trainer.stop}), checkpoints=tmp_path) == (5, 5, {})
    assert run(checkpoints=tmp_path) == run(checkpoints=tmp_path) == (6, 5, {})
    assert impl.model_info(tmp_path / "best.safetensors")["epochs"] == 5


def test_the_monitor(tmp_path, capsys):
    class Look(Callback):
        def on_epoch_end(self, trainer):
            pictures.add((tmp_path / "live.png").read_bytes())

    pictures = set()
    monitor = Monitor(4, progress=True, log=tmp_path / "log", figure=tmp_path / "live.png")
    trained(2, monitor=monitor, callbacks=[Look()])
    epochs, samples = monitor.to_frame(), monitor.to_frame("samples")
    assert list(epochs) == [
        *("epoch", "train_loss", "train_accuracy", "validation_loss", "validation_accuracy"),
        *("epoch_time_s", "samples_per_s", "communication_share", "workers", "lr"),
    ]
    assert (epochs["samples_per_s"] * epochs["epoch_time_s"]).tolist() == pytest.approx([103] * 3)
    assert epochs["communication_share"].between(0, 1, "neither").all()
    assert samples["step"].tolist() == [4, 6, 8, 12, 16, 18]
    assert samples["train_loss"][:2] @ [80, 23] / 103 == pytest.approx(epochs["train_loss"][0])
    assert monitor.best()["validation_loss"] == epochs["validation_loss"].min()
    assert monitor.best("train_accuracy")["train_accuracy"] == epochs["train_accuracy"].max()

    log = (tmp_path / "log").read_text().splitlines()
    assert all(re.match(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}[+-]", line) for line in log)
    assert len(log) == 1 + 6 + 3
    assert f"epoch 3: train_loss={epochs['train_loss'][2]:.4g} " in log[-1]
    assert log[-1].partition(" ")[2] in capsys.readouterr().err
    assert (tmp_path / "live.png").read_bytes() not in pictures
    loss_panel = monitor.plot(tmp_path / "plot.svg").axes[0]
    assert list(loss_panel.lines[2].get_ydata()) == epochs["validation_loss"].tolist()
    assert "<svg" in (tmp_path / "plot.svg").read_text()


def test_a_schedule_may_be_given_as_the_scheduler_as_torch_calls_it():
    model, optimizer, schedule = plain(impl)
    with Trainer(model, optimizer, nn.CrossEntropyLoss(), 1, schedule) as made:
        made.fit(DATA, 1, BATCH)
    assert schedule.last_epoch == 6


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda: trainer(0), 'workers must be a whole number, 1 or more, or "auto", got 0'),
        (lambda: trainer(2, "thread"), "neither an address nor a scheduler file"),
        (lambda: trainer(2, 5), "scheduler must be a distributed.Client"),
        (lambda: trainer(metrics=["f1"]), "the metric 'f1' must be"),
        (lambda: trainer(model=network(nn.SyncBatchNorm), shards=2), "SyncBatchNorm cannot"),
        (lambda: Trainer(network(), plain(torch)[1], max), "rankwise Optimizer, not torch"),
        (lambda: Trainer(network(), plain(impl)[1], max), "not in the model"),
        (lambda: Trainer(*plain(impl)[:2], nn.L1Loss(reduction="sum")), "a batch's mean"),
        (lambda: Trainer(*plain(impl)[:2], nn.L1Loss), r"such as nn.CrossEntropyLoss\(\)"),
        (lambda: trainer().fit(DATA, 1, 0), "batch_size must be a whole number"),
        (lambda: trainer().fit(DATA[0], 1, 1), r"a tuple such as \(inputs, targets\)"),
        (lambda: trainer().fit((DATA[0], DATA[1][1:]), 1, 1), r"\[103, 102\] rows"),
        (lambda: trainer().fit((DATA[0][:0], DATA[1][:0]), 1, 1), "data has no samples"),
        (lambda: trainer().fit(data.DataLoader([1]), 1, 1), "Give its .dataset"),
        (lambda: trainer().fit(DATA, 1, 1, callbacks=[print]), "an instance of Callback"),
        (lambda: trainer().fit(DATA, 1, 1, callbacks=[KeepBest()]), "Give fit a validation set"),
    ],
)
def test_bad_input_is_refused(act, message):
    with pytest.raises((TypeError, ValueError), match=message):
        act()


def test_the_workers_are_tried_again_after_a_fallback():
    with trainer(2) as made:
        handle = next(made.model.parameters()).register_hook(lambda grad: grad)
        with pytest.warns(RuntimeWarning, match="Using one worker"):
            made.evaluate(DATA)
        handle.remove()
        assert made.fit(DATA, 1, BATCH).epochs[0]["workers"] == 2


def test_a_sample_covers_all_its_steps_when_attempts_end_between_them():
    def losses(*callbacks):
        made = trained(monitor=Monitor(interval=4), callbacks=callbacks, epochs=1)
        return [sample["train_loss"] for sample in made.monitor.samples]

    restarts = At({step: lambda t: setattr(t.model, "note", t.steps) for step in (1, 3, 5)})
    assert losses(restarts) == pytest.approx(losses())


def test_a_stop_between_two_attempts_leaves_a_checkpoint_and_starts_no_other(tmp_path, monkeypatch):
    def lose_a_worker_while_stopping(*args):
        if made.steps:
            made.stop()
            raise WorkerLostError("Rank 1 has gone.", 1)
        return run(*args)

    run = ElasticWorkers.run
    monkeypatch.setattr(ElasticWorkers, "run", lose_a_worker_while_stopping)
    with trainer(checkpoints=tmp_path) as made, pytest.warns(RuntimeWarning, match="has gone"):
        made.fit(DATA, 3, BATCH, callbacks=[At({2: lambda t: t.resize(2)})])
    assert made.steps == 2
    assert [path.name for path in tmp_path.glob("check*")] == ["checkpoint-000000002.safetensors"]


def test_a_model_that_no_longer_suits_the_strategy_is_refused_by_the_driver():
    model = nn.Sequential(nn.Linear(6, 4), nn.ReLU(), nn.Linear(4, 3))
    with trainer(2, model=model, strategy=impl.parallel.Pipeline(2, balance=[2, 1])) as made:
        model.append(nn.Tanh())
        with pytest.raises(ValueError, match="balance"):
            made.fit(DATA, 1, BATCH)
