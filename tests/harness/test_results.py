"""Stored results: reading them back, rebuilding their report, and comparing folders."""

import csv
import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given, strategies as st

import harness
from harness.report.__main__ import main
from harness.results.csv_files import read_table, write_table
from tests.harness.conftest import finished

SAVED = Path(__file__).parents[1] / "saved" / "version_1" / "results"


@given(st.text("=+-@'\t\n\",; a", max_size=5))
def test_a_text_comes_back_as_it_was_and_starts_no_formula(tmp_path, text):
    write_table(path := tmp_path / "t.csv", ["text", "n"], [{"text": text, "n": -1}])
    _, (stored, number) = csv.reader(path.read_text().splitlines(keepends=True))
    assert not stored.startswith(tuple("=+-@\t\n"))
    assert number == "-1"
    assert read_table(path, ["text"], [])["text"].fillna("").tolist() == [text]


@pytest.mark.slow
def test_results_of_version_1_open_in_full(tmp_path, capsys):
    runs, epochs = tables = harness.load_results(SAVED)
    stored = pd.read_csv(SAVED / "runs.csv")
    assert (stored.shape, epochs.shape) == ((4, 61), (12, 7))
    pd.testing.assert_frame_equal(runs[stored.columns], stored, check_dtype=False)
    assert runs[["task", "test_accuracy"]].to_numpy().tolist() == [["classification", 0.9348]] * 4
    assert main([str(SAVED), "--out", str(tmp_path)]) == 0
    assert "Parity held in both settings" in capsys.readouterr().out

    first, evaluations = runs.iloc[0], tables.evaluations[:3]
    assert evaluations["step"].tolist() == [188, 376, 564]  # 12,000 samples in batches of 64
    assert evaluations["test_accuracy"].equals(epochs["test_accuracy"][:3])
    assert evaluations["training_time_s"].equals(epochs["epoch_time_s"][:3].cumsum())
    assert first["training_time_s"] == pytest.approx(evaluations["training_time_s"][2])
    assert first["steps_to_target"] == 188 * first["epochs_to_target"] > 0


@pytest.mark.usefixtures("undrawn")
def test_a_folder_of_version_1_stands_beside_a_newer_one(store):
    store("framework: impl\nworkers: 2", lambda run: finished(1, algorithm_used="ring"))
    assert "algorithm_used" not in harness.load_results(SAVED).runs
    assert main([str(SAVED), "out"]) == 0
    assert "## Set-up of out" in Path("results/comparison/report.md").read_text()


@pytest.mark.usefixtures("undrawn")
def test_a_report_is_rebuilt_from_the_tables_and_drops_only_its_own_figures(store, tmp_path):
    store("framework: impl\nsweep: {workers: [1, 2]}")
    assert main(["out"]) == 0
    assert Path("out/figures/scaling.pdf").exists()
    Path("out/figures/mine.png").touch()
    heading, first, _ = Path("out/runs.csv").read_text().splitlines()
    Path("out/runs.csv").write_text(f"{heading}\r\n{first}\r\n,,\r\n", "utf-8-sig")
    assert main(["out", "./out"]) == 0
    assert "The tables have 1 of the sweep's 2 runs." in Path("out/report.md").read_text()
    left = {each.stem for each in Path("out/figures").iterdir()}
    assert {"mine", "epoch_time", "accuracy", "loss"} <= left
    assert "scaling" not in left


@pytest.mark.usefixtures("undrawn")
def test_folders_stand_side_by_side_and_make_no_ratio_with_each_other(store, capsys):
    def ours_takes(seconds):
        return lambda run: finished(seconds if run.settings.framework == "impl" else 6)

    store("sweep: {batch_size: [1, 2]}", ours_takes(2), "a/out")
    store("epochs: 2\nsweep: {batch_size: [1, 2]}", ours_takes(3), "b/out")
    assert main(["a/out", "b/out"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[:4] for line in lines[2:6]] == [
        [size, folder, "shm", ratio]
        for size in "12"
        for folder, ratio in (("a/out", "3.00x"), ("b/out", "2.00x"))
    ]
    assert "In b/out (epochs=2):" in lines
    assert "## Set-up of a/out" in Path("results/comparison/report.md").read_text()
    assert not Path("a/out/report.md").exists()


def test_a_report_replaces_no_other(store, capsys):
    store("seed: 0", folder="a")
    store("seed: 1", folder="b")
    Path("report.md").write_text("mine")
    for out in ("b", "."):
        assert main(["a", "--out", out]) == 2
        assert "Give --out another folder" in capsys.readouterr().err
    assert Path("report.md").read_text() == "mine"


def replacing(name, old, new):
    """Return a function that replaces the first `old` in a file with `new`."""
    return lambda: Path(name).write_text(Path(name).read_text().replace(old, new, 1))


def setting(**entries):
    """Return a function that overwrites these entries of settings.json."""
    path = Path("settings.json")
    return lambda: path.write_text(json.dumps(json.loads(path.read_text()) | entries))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (Path("settings.json").unlink, "it has no settings.json of a sweep"),
        (Path("epochs.csv").unlink, "epochs.csv: No such file"),
        (setting(format_version=3), "its format is 3, and this rankwise reads up to 2"),
        (setting(hardware=None), "damaged at hardware"),
        (setting(runs={"../../x": 0}), "damaged at runs"),
        (setting(settings=[]), "a run has no settings"),
        (replacing("runs.csv", ",status,", ",state,"), 'runs.csv:1: no column "status"'),
        (replacing("runs.csv", ",ok,", ",fine,"), "row 2: status is 'fine'"),
        (replacing("runs.csv", ",0.9348,", ',"93,48",'), "row 2: test_accuracy is '93,48'"),
        (replacing("runs.csv", ",0.9348,", ",93.48,"), "'93.48', which is not from 0 to 1"),
        (replacing("runs.csv", ",0.9348,", ",inf,"), "test_accuracy is 'inf'"),
        (replacing("runs.csv", ",0.9348,", ",-1,"), "test_accuracy is '-1"),
        (replacing("runs.csv", ",[", ",[x"), "which is not a list of numbers"),
        (lambda: Path("runs.csv").write_text("run_id;status"), "runs.csv:1: semicolons"),
        (replacing("runs.csv", "\ntorch-", "\ntorch-0"), "row 3: run_id is"),
        (replacing("runs.csv", ",ok,", ",ok,,,"), "runs.csv: not CSV"),
        (lambda: Path("runs.csv").write_bytes(b""), "runs.csv: not CSV"),
    ],
    ids=range(17),
)
def test_damaged_results_get_one_line(tmp_path, monkeypatch, capsys, damage, message):
    monkeypatch.chdir(shutil.copytree(SAVED, tmp_path / "copy"))
    damage()
    assert main(["."]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not Path("report.html").exists()
