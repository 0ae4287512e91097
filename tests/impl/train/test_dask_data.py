"""Training, evaluating and predicting on Dask collections."""

import os
import signal
import subprocess
import sys
import warnings
from collections import Counter
from contextlib import nullcontext
from pathlib import Path

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client

import impl
from impl import nn
from impl.data import DataError
from impl.errors import DistributedError
from impl.parallel import Pipeline
from impl.train import Callback
from impl.train.cluster_data.survey import summarise
from impl.train.sources import buffers
from tests import clusters
from tests.impl.train import counting, small
from tests.impl.train.counting import counter, counts, last_steps
from tests.impl.train.small import BATCH, DATA, At, bits

pytestmark = pytest.mark.filterwarnings("ignore:data is sorted")

CHUNKS = (20, 0, 33, 1, 9, 25, 15)
TINY = {"window_mb": 0.0002}  # a dozen of the samples that are ids
FRAME = pd.DataFrame(DATA[0], index=range(500, 603), columns=list("abcdef")).assign(kind=DATA[1])


def ids(chunks=CHUNKS):
    return (da.arange(sum(chunks), chunks=(chunks,)),) * 2


def arrays():
    return da.from_array(DATA[0], (CHUNKS, 4)), da.from_array(DATA[1], (CHUNKS,))


def stop(trainer):
    trainer.stop()


@pytest.fixture
def fetches(monkeypatch):
    """The fetches that ranks in this process ask for."""
    made, make = [], buffers.Fetch.__new__
    monkeypatch.setattr(buffers.Fetch, "__new__", lambda *x: made.append(make(*x)) or made[-1])
    return made


@pytest.mark.parametrize(
    ("chunks", "workers", "batch_size"),
    [(CHUNKS, 1, 10), (CHUNKS, 3, 10), ((103,), 3, 64), ((1,) * 9, 3, 2), ((2, 0), 3, 8)],
)
def test_each_sample_is_used_once_in_an_epoch(chunks, workers, batch_size):
    with counter(total := sum(chunks), workers) as trainer:
        trainer.fit(ids(chunks), 2, batch_size, ids(chunks), **TINY)
    assert counts(trainer) == [2] * total
    assert trainer.steps == 2 * -(-total // batch_size)
    assert trainer.monitor.epochs[-1]["validation_id"] == pytest.approx((total - 1) / 2)


def test_the_order_follows_from_the_seed_and_the_epoch():
    def order(seed, epochs):
        with counter(103, 2, seed=seed) as trainer:
            trainer.fit(ids(), epochs, 10, **TINY)
        return [step - 11 * (epochs - 1) for step in last_steps(trainer)]

    assert order(2, 1) != order(1, 1) == order(1, 1) != order(1, 2)


def unknown_sizes():
    return tuple(x[arrays()[1] >= 0] for x in arrays())


def from_parquet(folder):
    dd.from_pandas(FRAME, 5).to_parquet(folder)
    return dd.read_parquet(folder)


@pytest.mark.parametrize("kind", ["arrays", "unknown sizes", "frame", "two frames"])
def test_one_worker_in_order_takes_the_steps_of_data_in_memory(kind, tmp_path):
    frame = from_parquet(tmp_path)
    given = {"arrays": arrays(), "unknown sizes": unknown_sizes(), "frame": frame}
    data = given.get(kind, (frame[list("abcdef")], frame.kind))
    with small.trainer() as lazy, small.trainer() as plain:
        lazy.fit(data, 2, BATCH, shuffle=False, label="kind", window_mb=0.001)
        plain.fit(DATA, 2, BATCH, shuffle=False)
        assert lazy.evaluate(data, label=-1) == pytest.approx(plain.evaluate(DATA))
    assert bits(lazy) == bits(plain)


@pytest.mark.parametrize("strategy", ["ddp", "sharded", Pipeline(stages=2), "tensor"])
def test_exact_strategies_take_the_step_of_one_process_with_padding(strategy):
    labels = np.where(np.arange(103) < 15, -100, DATA[1])  # Only one partition has padding.

    def weights(workers, data, **options):
        impl.manual_seed(0)
        model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3))
        with small.trainer(workers, kind="sgd", model=model, **options) as trainer:
            trainer.fit(data, 3, 103)
        return np.concatenate([x.numpy(force=True).ravel() for x in model.parameters()])

    lazy = arrays()[0], da.from_array(labels, (CHUNKS,))
    expected = weights(1, (DATA[0], labels))
    np.testing.assert_allclose(weights(4, lazy, strategy=strategy), expected, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"schedule": None}, {"strategy": "powersgd"}], ids=str)
def test_resuming_and_replaying_give_the_same_bits(options, tmp_path):
    def trained(*callbacks, **more):
        with small.trainer(3, **options, **more) as trainer:
            trainer.fit(arrays(), 2, 10, callbacks=callbacks, window_mb=0.0005)
        return bits(trainer)

    trained(At({4: stop}), checkpoints=tmp_path)
    trained(At({11: stop}), checkpoints=tmp_path)
    assert trained(checkpoints=tmp_path) == trained() == trained(compile=False)


def test_resizes_and_another_batch_size_miss_and_repeat_nothing(tmp_path):
    actions = {2: lambda x: x.resize(3), 3: lambda x: x.resize(1), 5: stop}
    with counter(103, 2, checkpoints=tmp_path) as trainer:
        trainer.fit(ids(), 2, 10, callbacks=[At(actions)], **TINY)
    with counter(103, 4, checkpoints=tmp_path) as trainer:
        trainer.fit(ids(), 2, 7, **TINY)
    assert trainer.resumed
    assert counts(trainer) == [2] * 103


def test_a_rank_fetches_one_window_ahead_and_keeps_data_that_fits(fetches):
    class Watch(Callback):
        def on_step(self, trainer):
            ahead.append(sum(len(x.piece.rows) for x in fetches) - 10 * trainer.steps)

    ahead = []
    with counter(300) as trainer:
        trainer.fit(ids((10,) * 30), 1, 10, callbacks=[Watch()], window_mb=30 * 16e-6)
        assert (min(ahead[:-3]), max(ahead)) == (30, 60)
        fetches.clear()
        trainer.fit(ids((10,) * 30), 3, 10)
    assert len(fetches) == 30


CALLS = Counter()


def counted(block, block_id=None):
    sys.modules[__name__].CALLS[block_id] += 1
    return block


def test_what_all_partitions_share_is_not_computed_for_each():
    inputs = da.from_array(DATA[0], (10, -1)).map_blocks(counted, meta=DATA[0][:0])
    with small.trainer() as trainer:
        trainer.fit((inputs - inputs.mean(0), da.from_array(DATA[1], 10)), 1, BATCH)
    assert set(CALLS.values()) == {4}  # for the mean and by itself, in the survey and in training


@pytest.mark.parametrize("targets", [np.sort(DATA[1]), np.arange(103.0)])
def test_sorted_data_is_warned_of_unless_the_windows_hold_it_all(targets):
    def fit(targets, **options):
        model = nn.Sequential(nn.Linear(6, 1), nn.Flatten(0))
        trainer = small.trainer(model=model)
        trainer.loss_fn = lambda output, y: (output - y).abs().mean()
        trainer.fit(
            (da.ones((len(targets), 6), chunks=(len(targets) // 5, 6)), targets), 0, 9, **options
        )

    with pytest.warns(RuntimeWarning, match="data is sorted by its targets.* raise window_mb"):
        fit(da.from_array(targets, 20), **TINY)
    warnings.simplefilter("error")
    fit(da.from_array(targets, 20))
    fit(da.from_array(np.tile(targets, 5), 103), **TINY)


def test_predictions_are_lazy_and_of_the_model_as_it_was(tmp_path):
    with small.trainer() as trainer:
        frame = from_parquet(tmp_path)
        trainer.fit(frame, 1, BATCH, label="kind")
        expected = trainer.predict(DATA[0])
        lazy = [trainer.predict(x) for x in (arrays()[0], unknown_sizes()[0], frame[frame.a > 0])]
        trainer.fit(DATA, 1, BATCH)
    assert (lazy[0].shape, lazy[0].chunks[0], lazy[0].dtype) == ((103, 3), CHUNKS, np.float32)
    array, unsized, table = dask.compute(*lazy, scheduler="threads")
    np.testing.assert_allclose([array, unsized], [expected] * 2, atol=1e-6)
    np.testing.assert_allclose(table, expected[FRAME.a > 0], atol=1e-6)
    assert table.index.equals(FRAME.index[FRAME.a > 0])
    assert list(table) == ["output_0", "output_1", "output_2"]


@pytest.mark.parametrize("nest", [tuple, list, lambda parts: {"x": parts[0]}])
def test_predict_never_computes_a_nested_collection_in_the_driver(nest):
    with pytest.raises(TypeError, match="predict takes one Dask array"):
        small.trainer().predict(nest(arrays()[:1]))


def raising(block):
    if len(block) == 9:
        raise KeyError("no such sensor")
    return block


def faults(folder):
    x, y = arrays()
    frame = from_parquet(folder / "a")
    missing = from_parquet(folder / "b")
    missing.optimize()
    (folder / "b/part.3.parquet").unlink()
    return {
        r"data: its parts have \[7, 2\] partitions.* must line up": (x, y.rechunk(60)),
        r"data, partition \d: its parts have .* rows.* line up": (x, y.rechunk((CHUNKS[::-1],))),
        r"data, partition \d: its parts have different indexes": (
            frame[["a"]],
            frame.kind.map_partitions(lambda each: each[::-1]),
        ),
        r"data, partition \d: the column 'town' holds str": frame.assign(town="Ely"),
        "data.*: computing it raised FileNotFoundError.*part.3": missing,
        "data, partition 4: computing it raised KeyError: 'no such": (x.map_blocks(raising), y),
        "data: each of its partitions needs all others": frame.shuffle("a", shuffle_method="disk"),
        "needs all others.* Persist it": frame.shuffle("a", shuffle_method="p2p"),
        "data: it has no samples": frame[frame.a > 99],
        "data mixes Dask arrays or frames with a ndarray": (x, DATA[1]),
        "data needs inputs and targets": x,
        "data must be made of Dask arrays or frames with a row": (x, frame.a.sum()),
        r"data, partition \d: a tensor cannot hold uint16": (x, y.astype("u2")),
    }


@pytest.mark.parametrize("on_cluster", [False, True])
def test_bad_data_is_refused_and_leaves_all_as_it_was(on_cluster, threads, tmp_path):
    kept = threads.persist(arrays())
    threads.gather(threads.futures_of(kept))
    before = threads.who_has().keys()
    with small.trainer(2, threads if on_cluster else "threads") as trainer:
        for message, data in faults(tmp_path).items():
            with pytest.raises((DataError, TypeError), match=message):
                trainer.fit(data, 1, BATCH, label="kind")
        assert trainer.steps == 0
        trainer.fit(kept if on_cluster else arrays(), 1, BATCH)
    clusters.eventually(lambda: threads.who_has().keys() == before)
    np.testing.assert_array_equal(threads.compute(kept[0], sync=True), DATA[0])


@pytest.mark.parametrize("on_cluster", [False, True])
def test_a_partition_that_fails_later_ends_the_fit_at_its_last_pause(on_cluster, threads, tmp_path):
    class Damage(Callback):
        def on_epoch_end(self, trainer):
            for file in tmp_path.iterdir():
                FRAME[:3].to_parquet(file)

    with small.trainer(2, threads if on_cluster else "threads") as trainer:
        from_parquet(tmp_path)
        frame = dd.from_map(pd.read_parquet, sorted(tmp_path.iterdir()))
        with pytest.raises(DataError, match=r"partition \d: it has 3 rows, but had 2\d before"):
            trainer.fit(frame, 9, BATCH, callbacks=[Damage()], label="kind", **TINY)
        assert trainer.steps == 6 * trainer.epoch > 0
        trainer.fit(frame, 1, BATCH, label="kind")


def test_a_partition_in_a_new_order_each_time_is_refused():
    random = np.random.default_rng(0)
    both = da.stack(ids((20,) * 5), 1).rechunk((20, 2))
    shuffled = both.map_blocks(lambda block: random.permutation(block), meta=both._meta)
    with counter(100, 2) as trainer, pytest.raises(DataError, match=r"another order.* Seed any"):
        trainer.fit((shuffled[:, 0], shuffled[:, 1]), 1, 10)


def test_a_partition_may_have_new_inputs_and_rounding_but_no_other_shape_or_type():
    inputs, targets = np.float32(DATA[0]), np.float32(DATA[0][:, :2] + 100)
    summary = summarise((inputs, targets))
    summary.require_same((-inputs, np.nextafter(targets, 0)))
    for changed in (inputs[:, :1], targets), (np.int64(inputs), targets), (inputs, targets[::-1]):
        with pytest.raises(DataError, match="must be the same each time"):
            summary.require_same(changed)


def test_files_may_change_between_calls(tmp_path):
    def write(*cuts):
        for file, rows in zip(files, np.split(np.arange(30), cuts)[:2], strict=True):
            np.save(file, rows)

    files = [tmp_path / "0.npy", tmp_path / "1.npy"]
    blocks = [da.from_delayed(dask.delayed(np.load)(x), (np.nan,), int) for x in files]
    data = (da.concatenate(blocks),) * 2
    with counter(30) as trainer:
        write(10, 10)
        trainer.fit(data, 1, 10)
        write(10, 30)
        trainer.fit(data, 1, 10)
    assert counts(trainer) == [2] * 10 + [1] * 20


def test_a_failed_evaluation_in_a_callback_leaves_the_fit_its_data(monkeypatch):
    def evaluate(trainer):
        with pytest.raises(ValueError, match="planted"):
            trainer.evaluate(data)

    monkeypatch.setattr("impl.train.trainer.evaluate", lambda *_: int("planted"))
    data = ids()
    with counter(103) as trainer:
        trainer.fit(data, 2, 10, callbacks=[At({1: evaluate})], **TINY)
    assert counts(trainer) == [2] * 103


@pytest.mark.parametrize(("workers", "on_cluster"), [(1, False), (2, False), (2, True)])
def test_what_an_interrupted_callback_changed_in_place_is_undone(workers, on_cluster, threads):
    def halve(trainer):
        moments = (x for state in trainer.optimizer.state.values() for x in state.values())
        for tensor in (*trainer.model.state_dict().values(), *moments):
            tensor.mul_(0.5)

    def interrupt(trainer):
        halve(trainer)
        raise KeyboardInterrupt

    options = {"kind": "sgd", "strategy": "local_sgd", "compile": False}
    with small.trainer(workers, **options) as expected:
        expected.fit(arrays(), 1, BATCH, callbacks=[At({2: halve})])
    with small.trainer(workers, threads if on_cluster else "threads", **options) as trainer:
        with pytest.raises(KeyboardInterrupt):
            trainer.fit(arrays(), 1, BATCH, callbacks=[At({2: halve, 3: interrupt})])
        trainer.fit(arrays(), 1, BATCH)
    assert bits(trainer) == bits(expected)


def placed(client, chunks):
    """Ids whose partitions lie on the workers in turn."""
    workers = sorted(client.nthreads())
    blocks = np.split(np.arange(sum(chunks)), np.cumsum(chunks)[:-1])
    futures = [
        client.submit(np.array, x, workers=[workers[i % len(workers)]], pure=False)
        for i, x in enumerate(blocks)
    ]
    parts = [da.from_delayed(f, x.shape, x.dtype) for f, x in zip(futures, blocks, strict=True)]
    return (da.concatenate(parts),) * 2, futures


def test_ranks_take_the_partitions_on_their_own_workers(threads, fetches):
    data, futures = placed(threads, (10,) * 9)
    with counter(90, 3, threads) as trainer:
        trainer.fit(data, 2, 9, **TINY)
        holders = threads.who_has(futures)
        assert all(holders[futures[x.piece.partition].key] == [x.worker] for x in fetches)
        trainer.resize(2)
        trainer.fit(data, 1, 9, **TINY)
    assert counts(trainer) == [3] * 90
    assert threads.who_has(futures) == holders
    with counter(90, 3, threads) as persisted, counter(90, 3) as lazy:
        persisted.fit(data, 1, 9, prefer_local=False)
        lazy.fit(ids((10,) * 9), 1, 9)
    assert last_steps(persisted) == last_steps(lazy)


def test_persisted_data_needs_its_cluster_and_to_be_there(threads):
    data = threads.persist(arrays())
    with pytest.raises(
        ValueError, match=r"data is persisted on the cluster at .* scheduler=client"
    ):
        small.trainer().fit(data, 1, BATCH)
    threads.cancel(threads.futures_of(data))
    with small.trainer(2, threads) as trainer, pytest.raises(DataError, match="Persist it again"):
        trainer.fit(data, 1, BATCH)
    with Client(threads.scheduler.address, set_as_default=False) as other:
        other.gather(other.futures_of(data := other.persist(ids())))
    with pytest.raises(DataError, match="Persist it again"):
        small.trainer().fit(data, 1, BATCH)


def test_the_clusters_owner_sees_tasks_spans_and_epochs(threads):
    class Evaluate(Callback):
        def on_epoch_end(self, trainer):
            scores.append(trainer.evaluate(data))

    inputs, labels = threads.persist(arrays())
    data, scores = (inputs - inputs.mean(0), labels), []
    earlier = len(threads.get_events("rankwise"))
    with small.trainer(2, threads) as trainer:
        rows = trainer.fit(data, 2, BATCH, data, callbacks=[Evaluate()]).epochs
    assert scores[-1]["loss"] == pytest.approx(rows[-1]["validation_loss"])
    clusters.eventually(lambda: len(threads.get_events("rankwise")) == earlier + 2)
    assert threads.get_events("rankwise")[-1][1] == {"step": 12, **rows[-1]}
    scheduler = threads.cluster.scheduler
    assert {"rankwise-rank", "rankwise-survey", "rankwise-fetch"} <= scheduler.task_prefixes.keys()
    assert ("rankwise", "data") in scheduler.extensions["spans"].spans_search_by_name


def test_a_worker_that_stays_paused_is_an_error_and_no_hang(threads):
    data, futures = placed(threads, (10,) * 3)
    threads.gather(futures)
    with (
        counter(30, 2, threads, timeout=1) as trainer,
        clusters.paused(threads, min(threads.nthreads())),
        pytest.raises(DistributedError, match=r"no worker could compute.*--memory-limit"),
    ):
        trainer.fit(data, 1, 10)


def test_a_memory_limit_below_a_ranks_need_is_warned_of(threads, monkeypatch):
    for worker in threads.cluster.workers.values():
        monkeypatch.setattr(worker.memory_manager, "memory_limit", 10**8)
    with small.trainer(2, threads) as trainer, pytest.warns(RuntimeWarning, match="--memory-limit"):
        trainer.fit(DATA, 1, BATCH)


@pytest.mark.slow
def test_our_own_processes_compute_a_lazy_collection():
    with counter(103, 2, "processes") as trainer:
        trainer.fit(ids(), 2, 10, **TINY)
    assert counts(trainer) == [2] * 103


def survive(scheduler_file, folder):
    """Train on persisted ids through a kill, a resize and a resumption, and check the counts."""

    def kill(trainer):
        if not killed:
            killed.append(max(client.run(os.getpid).items())[1])
            os.kill(killed[0], signal.SIGKILL)

    killed = []
    with Client(scheduler_file=scheduler_file) as client:
        client.wait_for_workers(3, timeout=120)
        data = client.persist(ids((13,) * 20))
        actions = {3: kill, 9: lambda x: x.resize(1), 12: stop}
        with (
            counter(260, 3, client, checkpoints=folder) as trainer,
            warnings.catch_warnings(record=True) as said,
        ):
            warnings.simplefilter("always")
            trainer.fit(data, 2, 16, callbacks=[At(actions)], window_mb=0.0004)
        assert any("died" in str(warning.message) for warning in said)
        assert (trainer.steps, sum(counts(trainer))) == (12, 12 * 16)
        with counter(260, 2, client, checkpoints=folder) as trainer:
            trainer.fit(data, 2, 16, window_mb=0.0004)
            predicted = trainer.predict(data[0]).compute()
        assert counts(trainer) == [2] * 260
        assert predicted[:, 3].tolist() == data[0].compute().tolist() == list(range(260))


@pytest.mark.slow
@pytest.mark.parametrize("hosts", ["one host", "two hosts"])
def test_no_sample_is_missed_or_repeated_through_a_kill(hosts, tmp_path):
    places = clusters.two_hosts() if hosts == "two hosts" else nullcontext([("127.0.0.1", [])] * 2)
    with (
        places as (first, second),
        clusters.started(tmp_path, host=first[0], prefix=first[1]) as cluster,
    ):
        for host, prefix in (first, second, second):
            cluster.start(
                "worker",
                host,
                "--nthreads",
                "1",
                "--memory-limit",
                "0",
                "--no-nanny",
                prefix=prefix,
            )
        code = (
            f"import {__name__} as x; x.survive({str(cluster.file)!r}, {str(tmp_path / 'run')!r})"
        )
        root = Path(counting.__file__).parents[3]
        subprocess.run([*first[1], sys.executable, "-c", code], cwd=root, check=True, timeout=300)
