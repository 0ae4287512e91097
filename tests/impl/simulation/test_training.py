"""Training on simulated ranks, and the strategies that are meant for uneven networks."""

import functools

import dask.array as da
import numpy as np
import pytest

import impl
import impl.distributed as dist
from impl import nn, optim
from impl.distributed import Compute, Link
from impl.distributed.simulation import hosting
from impl.parallel import Gossip, LocalSGD, Pipeline, PowerSGD, Stepper, TopK
from impl.train import Callback, Monitor, Trainer
from tests.impl.simulation.simulating import simulate

RANDOM = np.random.default_rng(0)
INPUTS = RANDOM.standard_normal((250, 6)).astype("f")
DATA = INPUTS, INPUTS[:, :3].argmax(1)
DILOCO = LocalSGD(2, functools.partial(optim.SGD, lr=0.7, momentum=0.9, nesterov=True))
SYNCHRONOUS = ["ddp", "sharded", "pipeline", "tensor", "fp16", TopK(0.2), PowerSGD(2), DILOCO]


def network(*more):
    impl.manual_seed(0)
    layers = [nn.Linear(6, 12), *more, nn.Tanh(), nn.Linear(12, 12), nn.Dropout(0.1)]
    return nn.Sequential(*layers, nn.Linear(12, 12), nn.ReLU(), nn.Linear(12, 3))


def trainer(workers, strategy="ddp", model=None, **options):
    model = model or network()
    options = {"transport": "simulated", "compute": Compute(10), "seed": 1, **options}
    optimizer = optim.SGD(model.parameters(), 0.1, momentum=0.5)
    loss_fn, scheduler = nn.CrossEntropyLoss(), options.pop("scheduler", "threads")
    return Trainer(model, optimizer, loss_fn, workers, scheduler, strategy=strategy, **options)


def bits(state):
    return {name: tensor.numpy().tobytes() for name, tensor in state.items()}


def some_steps(rank):
    found = []
    for strategy in (*SYNCHRONOUS, "gossip"):
        model = network()
        optimizer = optim.SGD(model.parameters(), 0.1, momentum=0.5)
        stepper = Stepper(model, optimizer, nn.CrossEntropyLoss(), strategy)
        for start in range(0, 115, 23):
            stepper.step(*(impl.tensor(x[start : start + 23]) for x in DATA))
        sent = {kind: traffic.sent_bytes for kind, traffic in dist.ledger().items()}
        found.append((bits(stepper.state_dict()), sent))
    return found


@pytest.mark.parametrize(("ranks", "algorithm"), [(2, "tree"), (3, "ring"), (4, "halving")])
def test_each_strategy_ends_with_the_bits_and_bytes_of_a_real_run(on_ranks, ranks, algorithm):
    real = on_ranks(ranks, some_steps, transport="tcp", algorithm=algorithm)
    assert simulate(ranks, some_steps, link=Link(10, 5), algorithm=algorithm) == real


def epoch(workers, strategy="ddp", batch_size=25, **options):
    with trainer(workers, strategy, **options) as made:
        return made.fit(DATA, 1, batch_size).epochs[0]


@pytest.mark.slow
def test_a_straggler_slows_ddp_by_its_factor_and_the_parameter_server_far_less():
    def slowdown(strategy):
        even = epoch(9, strategy, 8)["epoch_time_s"]
        return epoch(9, strategy, 8, compute=Compute(10, slow={3: 4}))["epoch_time_s"] / even

    assert slowdown("ddp") == pytest.approx(4)
    assert 1 < slowdown("parameter_server") < 1.2


@pytest.mark.parametrize(
    ("workers", "strategy", "compute", "step_ms"),
    [
        (1, "ddp", Compute(10), 10),
        (5, "ddp", Compute(1, sample_ms=2), 11),
        (5, "sharded", Compute(sample_ms=2), 10),
        (2, "tensor", Compute(sample_ms=2), 25),
        (2, Pipeline(micro_batches=5, schedule="gpipe"), Compute(10), 12),  # with its bubble
        (5, "topk", Compute(10, slow={4: 1.5}), 15),
    ],
)
def test_a_step_takes_the_time_that_compute_gives_it(workers, strategy, compute, step_ms):
    row = epoch(workers, strategy, compute=compute)
    assert (row["epoch_time_s"], row["simulated"]) == (pytest.approx(step_ms / 100), True)


def test_a_rank_computes_for_the_samples_of_its_shards():
    row = epoch(5, shards=2, compute=Compute(10, sample_ms=1), compile=False)
    assert row["epoch_time_s"] == pytest.approx(10 * 0.023)


@pytest.mark.parametrize("earlier", ["ddp", "parameter_server"])
def test_a_pass_through_ddp_counts_its_samples_also_after_a_stepper(earlier):
    def work(rank):
        model, times = nn.Linear(1, 1), []
        stepper = Stepper(model, optim.SGD(model.parameters()), nn.MSELoss(), earlier)
        stepper.step(impl.ones(2, 1), impl.ones(2, 1))
        replica = nn.parallel.DistributedDataParallel(nn.Linear(1, 1))
        for samples in (8, 3):
            started = dist.now()
            replica(impl.ones(samples, 1)).sum().backward()
            times.append(dist.now() - started)
        return times

    assert simulate(2, work, compute=Compute(sample_ms=1))[1] == pytest.approx([0.008, 0.003])


class StopAt(Callback):
    every = 6

    def on_step(self, trainer):
        trainer.stop()


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", PowerSGD(2), "gossip", "parameter_server"])
def test_a_run_repeats_and_resumes_with_the_same_times_and_bits(tmp_path, strategy):
    def run(folder=None, **more):
        model, monitor = network(nn.BatchNorm1d(12)), Monitor(3)
        options = {"link": Link([10, 1, 10], 1), "compute": Compute(10, 0.3), "monitor": monitor}
        with trainer(5, strategy, model, checkpoints=folder, **options) as made:
            made.fit(DATA, 2, 25, DATA, **more)
        return bits(model.state_dict()), monitor.epochs

    weights, rows = run()
    assert rows[0]["epoch_time_s"] != rows[1]["epoch_time_s"]
    assert rows[1]["validation_accuracy"] > 0.6
    assert run(tmp_path, callbacks=[StopAt()])[1] == []
    assert run(tmp_path) == (weights, rows)


@pytest.mark.parametrize("order", [1, -1])
def test_an_epoch_on_both_a_real_and_a_virtual_clock_has_no_time(tmp_path, order):
    def run(options, **more):
        with trainer(2, checkpoints=tmp_path, monitor=Monitor(3), **options) as made:
            return made.fit(DATA, 2, 25, **more)

    first, second = [{"transport": "auto", "compute": None}, {}][::order]
    run(first, callbacks=[StopAt()])
    with pytest.warns(RuntimeWarning, match="Epoch 1 has no time.*simulated") as caught:
        monitor = run(second)
    assert len(caught) == 1
    split, whole = monitor.epochs
    for name in ("epoch_time_s", "samples_per_s", "communication_share"):
        assert np.isnan([split[name], whole[name]]).tolist() == [True, False]
    assert split["train_loss"] == epoch(2)["train_loss"]
    assert ("simulated" in whole) == (order == 1)


@pytest.mark.parametrize("order", [1, -1])
def test_a_plot_has_only_the_speeds_of_the_latest_clock(order):
    monitor = Monitor()
    speeds = [{"samples_per_s": 1}, {"samples_per_s": 2, "simulated": True}][::order]
    monitor.epochs += [{"epoch": n, "train_loss": 1, **x} for n, x in enumerate(speeds, 1)]
    loss, speed, _ = monitor.plot().axes
    assert [[*axes.lines[0].get_xdata()] for axes in (loss, speed)] == [[1, 2], [2]]
    assert speed.get_ylabel().endswith("simulated") == (order == 1)


def test_the_parameter_server_uses_each_sample_once_and_reports_its_staleness():
    def summed(output, targets):
        return targets.sum(), targets.numel() / 250

    options = {"metrics": [summed], "link": Link(100, 1)}
    row = epoch(5, "parameter_server", 31, compute=Compute(10, 0.5), **options)  # The last has 2.
    assert row["train_summed"] == pytest.approx(DATA[1].sum())
    assert 2.5 < row["staleness"] <= 3
    assert "staleness" not in epoch(5)


def test_the_parameter_server_refuses_a_layer_that_needs_all_ranks():
    with pytest.raises(ValueError, match="SyncBatchNorm cannot join them"):
        trainer(3, "parameter_server", network(nn.SyncBatchNorm(12)))


def test_one_worker_and_its_server_train_as_one_process_does():
    def weights(workers, strategy, **options):
        model = nn.Sequential(*network()[:2], nn.Linear(12, 3))
        with trainer(workers, strategy, model, max_grad_norm=0.3, **options) as made:
            made.fit(DATA, 2, 32)
        return bits(model.state_dict())

    real = weights(2, "parameter_server", transport="auto", compute=None)
    assert weights(2, "parameter_server") == real == weights(1, "ddp")


def test_gossip_keeps_the_mean_and_agrees_after_log_ranks_steps():
    def work(rank, topology):
        model = nn.Linear(1, 1, bias=False)
        stepper = Stepper(model, optim.SGD(model.parameters(), 0), nn.MSELoss(), Gossip(topology))
        nn.init.constant_(model.weight, rank)
        for _ in range(3):
            stepper.step(impl.ones(8, 1), impl.ones(8, 1))
        return model.weight.item()

    assert simulate(8, work, "exponential") == [3.5] * 8
    assert simulate(8, work, "ring") == [5.5, 3.5, 1.5, 1.5, 2.5, 3.5, 4.5, 5.5]


@pytest.mark.slow
def test_a_simulation_on_a_cluster_takes_dask_data_callbacks_and_a_resize(threads):
    class Grow(Callback):
        def on_epoch_end(self, trainer):
            scores.append(trainer.evaluate(DATA)["loss"])
            trainer.resize(12)

    data, scores = tuple(da.from_array(x, (60, *x.shape[1:])) for x in DATA), []
    with trainer(7, scheduler=threads) as made:
        rows = made.fit(data, 2, 50, callbacks=[Grow()]).epochs
        assert made.evaluate(data)["loss"] == pytest.approx(scores[-1])
    assert [(x["workers"], x["epoch_time_s"]) for x in rows] == [
        (count, pytest.approx(0.05)) for count in (7, 12)
    ]


def test_a_real_rank_is_slowed_by_its_share_of_compute(monkeypatch):
    from impl.distributed.comm.traffic import Ledger
    from impl.distributed.pace import Pace

    class Clock:
        time = 0

        def now(self):
            return self.time

        def sleep(self, seconds):
            self.time += seconds

    clock = Clock()
    pace = Pace(Compute(slow={1: 3}), 1, clock, ledger := Ledger(clock))
    clock.sleep(100)
    pace.begin(1)
    clock.sleep(1 + 10)
    ledger.record("barrier", 1, 0, 0, clock.now() - 10)
    pace.spend(1)
    assert clock.now() == 100 + 3 + 10


def test_ranks_that_would_not_fit_are_refused_with_the_estimate(monkeypatch):
    monkeypatch.setattr(hosting, "room_on", lambda machine: 2e9)
    with pytest.raises(ValueError, match=r"need about 4\.4 GB, but .* 2\.0 GB, .* enough for 99"):
        trainer(250, model=nn.Linear(1000, 1000))
    with pytest.raises(ValueError, match=r"need about 21\.7 GB"):  # Each holds all ranks' 1.8 MB.
        trainer(100, TopK(0.22), nn.Linear(1000, 1000))
    with pytest.raises(ValueError, match=r"need about 2\.3 GB"):
        trainer(50, "parameter_server", nn.Linear(1000, 1000))
    with pytest.raises(ValueError, match="give the number of workers"):
        trainer("auto")
    with pytest.raises(ValueError, match="give no partition"):
        trainer(4, "parameter_server", partition="iid")
