"""Runs on `cuda`. The stand-in serves only our ranks, so torch's are then skipped."""

from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed

from harness import run
from harness.ranks.gpus import Gpu, GpuStatus
from harness.report.comparison import compare
from harness.report.devices import device_table
from harness.report.table import number_text
from harness.report.tables import comparison_table
from harness.results.reading import read_results
from reference_torch import devices, group


@pytest.fixture
def asked_anew(workers):
    with mock.patch.dict(workers._gpus, impl=[], torch=[]):
        yield


def test_another_task_with_augmentation_gives_the_cpus_figures(workers, sweep, gpus, asked_anew):
    gpus.require(1)
    flags = "framework=impl", "workers=1", "model.hidden=4", "steps=3", "target_accuracy=none"
    with gpus.on(workers._pools["impl"], 1):
        runs = sweep(*flags, "task=regression", "augment=crop", "device=[cpu, cuda]").runs
    assert runs["status"].tolist() == ["ok", "ok"]
    assert runs["test_rmse"][1] == pytest.approx(runs["test_rmse"][0], rel=1e-4)


def test_runs_on_gpus_pass_parity_and_say_what_they_ran_on(workers, sweep, gpus, asked_anew):
    gpus.require(2)
    with gpus.on(workers._pools["impl"], 2):
        flags = "epochs=1", "train_samples=200", "model.hidden=[16]", "workers=[1, 2]"
        results = sweep(*flags, "device=[cpu, cuda]")
    ours = results.runs[results.runs["framework"] == "impl"].set_index(["device", "workers"])
    assert set(zip(ours["status"], ours["parity"], ours["compiled"], strict=True)) == {
        ("ok", "pass", True)
    }
    assert ours["train_loss"].tolist() == pytest.approx([ours["train_loss"].iloc[0]] * 4, rel=1e-4)
    on_cpu, on_gpu = ours.loc["cpu"], ours.loc["cuda"]
    assert on_gpu["transport_used"].tolist() == ["none", "nccl"]
    assert on_gpu["algorithm_used"].tolist() == ["none", "nccl"]
    assert on_gpu["gpus"].tolist() == [1, 2]
    assert (on_gpu["gpu_memory_mb"] > 10_000 * 784 * 4 / 1e6).all()  # the test images alone
    assert on_gpu["allreduce_mb_per_epoch"].equals(on_cpu["allreduce_mb_per_epoch"])
    assert on_gpu["sent_mb_per_epoch"].isna().tolist() == [False, True]
    assert on_cpu[["gpus", "gpu", "gpu_memory_mb"]].isna().all(axis=None)

    table, seconds = device_table(compare(results)), ours["epoch_time_s"]
    last = dict(zip(table.headings, table.rows[3], strict=True))
    assert [row[3] for row in table.rows[:4]] == [
        *("1 CPU worker", "2 CPU workers", "1 GPU", "2 GPUs")
    ]
    for heading, base in (("over the step before", "cuda"), ("over 1 CPU worker", "cpu")):
        assert last[heading] == number_text(seconds[base, 1] / seconds["cuda", 2], ".2f") + "x"


@pytest.mark.slow
@pytest.mark.usefixtures("undrawn")
def test_without_a_gpu_its_runs_are_skipped_and_the_others_go_on(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    command = [str(Path(__file__).parents[2] / "experiments" / "gpu.yaml"), "--out", str(tmp_path)]
    command += [
        "--set",
        "model=mlp",
        "batch_size=256",
        "workers=1",
        "train_samples=256",
        "epochs=1",
    ]
    assert run.main([*command, "device=cuda"]) == 1
    assert "Nothing ran on a GPU" in capsys.readouterr().out
    assert read_results(tmp_path).runs["error"].str.contains("Install").tolist() == [True, True]
    assert run.main([*command, "framework=impl"]) == 0
    runs = read_results(tmp_path).runs
    assert runs["status"].tolist() == ["ok", "skipped"]
    assert runs.loc[1, ["epoch_time_s", "test_accuracy", "gpu"]].isna().all()


def test_nccl_is_skipped_where_ranks_would_share_a_gpu(workers, sweep, asked_anew):
    workers._gpus["impl"] = [GpuStatus(gpu=Gpu("a", "imagined"), library="CuPy")] * 3
    results = sweep("framework=impl", "device=cuda", "transport=nccl")
    assert results.runs["status"].tolist() == ["skipped"]
    assert any("3 ranks have 1" in note for note in comparison_table(compare(results)).notes)


def test_the_reference_has_tf32_off_and_takes_nccl_only_with_a_gpu_each(monkeypatch):
    switches = torch.backends.cudnn.conv, torch.backends.cuda.matmul
    before = [each.fp32_precision for each in switches]
    with devices.tuned():
        assert [each.fp32_precision for each in switches] == ["ieee", "ieee"]
    assert [each.fp32_precision for each in switches] == before

    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: True)
    (store := torch.distributed.HashStore()).set("device/1", "a")
    assert [group.backend_for(0, 2, store, mine) for mine in "ab"] == ["gloo", "nccl"]
