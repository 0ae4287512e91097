import json
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch

from harness.errors import InputError
from harness.experiment.building import build_strategy
from harness.parity import checking
from harness.report.comparison import compare
from harness.report.notes import problems_in
from harness.report.pages import write_report
from harness.report.tables import comparison_table
from impl.parallel.registry import BY_NAME
from reference_torch.models import mlp

EXAMPLE = Path(__file__).parents[2] / "examples" / "quantised.py"


def rows_of(results):
    table = comparison_table(compare(results))
    return table, [dict(zip(table.headings, row, strict=True)) for row in table.rows]


def test_split_models_and_grids_pass_parity_and_save_the_whole_model(sweep, tmp_path, mnist):
    layouts = "[sharded, {name: pipeline, stages: 2, micro_batches: 3}, {name: tensor, parts: 2}]"
    results = sweep(
        *("workers=4", "epochs=1", "train_samples=300", "max_grad_norm=0.5", "timeline=2"),
        *("optimizer={name: adam, lr: 0.003}", "model.hidden=[16, 8]", f"strategy={layouts}"),
    )
    runs = results.runs
    assert set(zip(runs["status"], runs["parity"], strict=True)) == {("ok", "pass")}
    assert runs["train_loss"].tolist() == pytest.approx([runs["train_loss"][0]] * 7, rel=1e-3)
    assert runs["compiled"].tolist() == (runs["framework"] == "impl").tolist()
    names = ["ZeroRedundancyOptimizer", "DDP", "pipelining", "parallelize_module"]
    assert runs["reference"].dropna().tolist() == names
    inputs, model = (
        torch.from_numpy(mnist.standardise(mnist.test.inputs)),
        mlp((784,), 10, (16, 8)),
    )
    for run in runs.itertuples():
        folder = tmp_path / "out" / "runs" / run.run_id
        model.load_state_dict(safetensors.torch.load_file(folder / "model.safetensors"))
        accuracy = (model(inputs).argmax(1).numpy() == mnist.test.labels).mean()
        assert accuracy == pytest.approx(run.test_accuracy, abs=2e-4)
        assert (folder / "timeline.json").exists() == (run.framework == "impl")
        assert len(json.loads(run.peak_rss_mb_by_rank)) == 4
    write_report(compare(results), tmp_path / "out")
    figures = {each.stem for each in (tmp_path / "out" / "figures").iterdir()}
    assert figures >= {"accuracy_by_traffic", "memory", "timeline"}


def test_a_large_model_is_checked_a_few_steps_at_a_time(workers, read, monkeypatch):
    cell, *_ = read("workers: 2\ntrain_samples: 300\nstrategy: pipeline\nlr_schedule: cosine").cells
    at_once = checking.check_parity(workers, cell)
    monkeypatch.setattr(checking, "_WEIGHT_BYTES_AT_ONCE", 6 * 437_544)
    assert checking.check_parity(workers, cell) == at_once
    assert at_once.outcome == "pass"


def test_lossy_strategies_send_a_tenth_and_lose_under_a_point(sweep):
    lossy = "{name: topk, ratio: 0.01}, {name: powersgd, rank: 4}, {name: local_sgd, period: 16}"
    runs = sweep(
        *("framework=impl", "workers=2", "epochs=3", "train_samples=all", "optimizer.lr=0.01"),
        f"strategy=[ddp, {lossy}]",
    ).runs
    ddp, *others = runs.itertuples()
    assert ddp.test_accuracy > 0.97
    assert others[0].sent_mb_per_epoch == pytest.approx(938 * 2 * 1094 * 8 / 1e6)  # with indices
    for run in others:
        assert run.sent_mb_per_epoch * 10 <= ddp.sent_mb_per_epoch
        assert abs(run.test_accuracy - ddp.test_accuracy) <= 0.01
        assert run.parity == "unchecked"
        assert run.parity_detail.startswith(checking.BY_DESIGN) == (run.strategy != "local_sgd")


def test_torch_crosses_the_same_emulated_link_over_our_backend(sweep, tmp_path):
    results = sweep(
        *("workers=2", "epochs=1", "train_samples=640", "target_accuracy=0.1"),
        f"strategy=[ddp, {{name: '{EXAMPLE}:Quantised', levels: 7}}]",
        "link=[none, {mbit_per_s: 2000, latency_ms: 0.1}]",
    )
    theirs = results.runs[results.runs["framework"] == "torch"]
    assert theirs[["torch_backend", "transport_used"]].to_numpy().tolist() == [
        ["gloo", "gloo"],
        ["rankwise", "shm"],
    ]
    used = results.runs[results.runs["strategy"] == "ddp"]["algorithm_used"]
    assert used.fillna("").tolist() == ["direct", "", "swap", "swap"]  # `swap` is for links
    table, rows = rows_of(results)
    assert [(row["link"], row["parity"]) for row in rows] == [
        (link, verdict)
        for link in ("none", "emulated 2000 Mbit/s 0.1 ms")
        for verdict in ("pass", "unchecked")
    ]
    assert [row["speed-up"].rstrip("*")[-1] for row in rows] == ["x"] * 4
    assert [row["reference"] for row in rows] == ["DDP"] * 2 + ["DDP over rankwise"] * 2
    assert rows[1]["strategy"].endswith("Quantised(levels=7)")
    assert [row["sent MB"] for row in rows] == ["8.8 / -", "2.2 / -", "8.8 / 8.8", "2.2 / 8.8"]
    assert not problems_in(compare(results))
    assert any("rounds the gradients to a few levels" in note for note in table.notes)
    assert any("Quantised is plain DDP, since torch has nothing like it" in x for x in table.notes)
    page = write_report(compare(results), tmp_path / "out").read_text()
    assert "Epoch time on an emulated link" in page
    assert "Time to target against bandwidth (emulated)" in page


def test_options_nest_and_can_be_swept(read):
    cells = read(
        "framework: impl\nstrategy: {name: local_sgd, outer: sgd}\nlink.latency_ms: 1",
        "timeline=true",
        "strategy.outer.lr=[0.5, 1]",
        "link.mbit_per_s=10",
    ).cells
    columns = [cell.columns() for cell in cells]
    assert [each["strategy.outer.lr"] for each in columns] == [0.5, 1]
    expected = {"link": "emulated", "link.mbit_per_s": 10, "link.latency_ms": 1, "timeline": 4}
    assert columns[0].items() >= expected.items()


@pytest.mark.parametrize("name", BY_NAME)
def test_a_file_has_each_strategy_with_the_defaults_that_python_has(read, name):
    (cell,) = read(f"framework: impl\nstrategy: {name}").cells
    built = build_strategy(cell)
    assert (type(built), vars(built)) == (BY_NAME[name], vars(BY_NAME[name]()))
    assert pickle.loads(pickle.dumps(cell)) == cell


NEW_STRATEGY = """
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from impl.parallel import Strategy, registry
from impl.parallel.options import option

@dataclass
class Noisy(Strategy):
    scale: float = option(0.5, "a scale below 1", lambda scale: scale < 1)
    layers: Sequence[int] | None = None

registry.BY_NAME["noisy"] = Noisy

from harness.errors import InputError
from harness.experiment.building import build_strategy
from harness.experiment.reading import read_experiment

for flag in ("strategy.layers=[1, 3]", "strategy.scale=2"):
    try:
        print(build_strategy(read_experiment(Path("quick"), ["strategy=noisy", flag]).cells[0]))
    except InputError as error:
        print(error)
"""


@pytest.mark.slow
def test_a_line_in_the_registry_is_all_that_a_file_needs():
    done = subprocess.run(
        [sys.executable, "-c", NEW_STRATEGY], cwd=EXAMPLE.parents[1], capture_output=True, text=True
    )
    assert done.stdout.splitlines() == [
        "Noisy(scale=0.5, layers=(1, 3))",
        '--set "strategy.scale=2": strategy.scale cannot be 2. Give a scale below 1.',
    ], done.stderr


def test_set_drops_the_files_options_for_what_it_replaces(read):
    content = "strategy: topk\nstrategy.ratio: 0.5\nsweep: {link.mbit_per_s: [1, 2]}"
    flags = "link=none", "strategy.stages=auto", "strategy=pipeline"
    assert read(content, *flags).cells == read("strategy: pipeline").cells


BAD_FILES = {
    "strategy: local_sgd\nstrategy.outer.lr: 1": '2: "outer.lr" needs an outer optimiser',
    "link: {mbit: 1}": '1: unknown link option "mbit".',
    "workers: 7\nstrategy: pipeline": "2: pipeline cannot make 7 stages of the model's 6 layers.",
    "workers: 3\nstrategy: {name: pipeline, stages: 2}": "2: pipeline with 2 stages does not fit 3",
    "sweep:\n  workers: [2, 3]\n  strategy: {name: tensor, parts: 2}": "3: tensor with 2 parts",
    "strategy: {name: pipeline, balance: [5]}": "1: balance [5] has 5 layers in all",
    "strategy: {name: pipeline, stages: 1, balance: [3, 3]}": "1: balance lists 2 stages",
    "strategy: {name: pipeline, schedule: fifo}": '1: strategy.schedule cannot be "fifo". Give',
    "strategy: {name: topk, ratio: 2}": "1: strategy.ratio cannot be 2. Give a fraction",
    "strategy: {name: topk, rank: 2}": '1: unknown topk option "rank".',
    "strategy: {name: local_sgd, outer: lion}": '1: strategy.outer cannot be "lion". Give sgd',
    "strategy: zero": '1: strategy cannot be "zero". Give ddp, sharded, pipeline,',
    "strategy: mine.py": '1: strategy "mine.py" names no class. Write FILE.py:Class.',
    f"strategy: {{name: '{EXAMPLE}:Quantised', bits: 1}}": "1: strategy",
    f"strategy: '{EXAMPLE}:Gradients'": "1: strategy",
    "strategy: topk\nshards: 2": "2: shards go only with the strategy ddp.",
    "link: 100": "1: link cannot be 100. Give none, or a link such as",
    "link: {latency_ms: 1}": "1: link.mbit_per_s is missing. Give a bandwidth",
    "link: {mbit_per_s: 0}": "1: link.mbit_per_s cannot be 0. Give a bandwidth",
    "link: {mbit_per_s: 1}\nalgorithm: direct": "2: algorithm direct would bypass the link.",
    "timeline: often": '1: timeline cannot be "often". Give true, false, or',
    "max_grad_norm: 0": "1: max_grad_norm cannot be 0. Give none, or a number above 0.",
}


@pytest.mark.parametrize("content", BAD_FILES, ids=range(len(BAD_FILES)))
def test_what_cannot_run_is_refused_when_the_file_is_read(read, content):
    with pytest.raises(InputError) as caught:
        read(content)
    assert str(caught.value).startswith(f"sweep.yaml:{BAD_FILES[content]}")
    assert "\n" not in str(caught.value)
