import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import impl
from harness.errors import InputError
from harness.experiment.building import build_schedule
from harness.experiment.plan import plan
from harness.experiment.reading import read_experiment
from harness.parity import checking, probing
from harness.ranks.adapter import advance, open_adapter
from harness.report.comparison import compare
from harness.report.pages import write_report
from harness.report.tables import comparison_table
from harness.results.provenance import describe_environment, run_id
from harness.runner.dependence import worker_dependence
from harness.tasks.data import TaskData
from impl.launcher.job_monitor import Supervisor
from impl.train.state import Evaluation
from impl.usercode import UserCode

ROOT = Path(__file__).parents[2]
RESNET = f"model={ROOT}/examples/resnet.py:build"
AWKWARD = """
from parts.mask import causal

def build(fw, input_shape, num_classes):
    class Net(fw.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = fw.nn.Conv2d(1, 4, 7, stride=7)
            self.conv.bias.requires_grad_(False)
            self.encoder = fw.nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
            self.register_buffer("mask", causal(fw, 16))
            self.head = fw.nn.Linear(64, num_classes)
            self.head.bias = fw.nn.Parameter(fw.zeros(2 * num_classes)[::2])  # with gaps
            self.drawn = fw.randn(64) * ("drawn" in '''NOISE''')

        def forward(self, x):
            pixels = x
            x = self.conv(x).view(len(x), -1).view(-1, 16, 4)  # not in channels-last memory
            x = fw.nn.functional.scaled_dot_product_attention(x, x, x, None, 0.1)
            return self.head(self.encoder(x, self.mask).flatten(1) + NOISE)

    return Net()
"""


def write_model(noise="0", fill='float("-inf")'):
    Path("parts").mkdir(exist_ok=True)
    Path("parts/mask.py").write_text(f"causal = lambda fw, n: fw.full((n, n), {fill}).triu(1)")
    Path("random.py").write_text(AWKWARD.replace("NOISE", noise))  # a name that Python has too
    return "model=random.py:build"


@pytest.fixture
def check(workers, read):
    return lambda *overrides: checking.check_parity(
        workers, read("train_samples: 1000\nworkers: 2", *overrides).cells[0]
    )


@pytest.mark.parametrize(
    "overrides",
    [
        ("model=cnn", "optimizer=adamw", "lr_schedule={name: cosine, warmup_steps: 3}"),
        ("model=cnn", "workers=3", "batch_size=2", "train_samples=5", "lr_schedule=step"),
        ("model=cnn", "workers=1", "batch_size=500", "optimizer={name: adam, amsgrad: true}"),
    ],
)
def test_the_cnn_passes_parity(check, overrides):
    verdict = check(*overrides)
    assert verdict.outcome == "pass"
    assert checking.WITHOUT_DROPOUT not in verdict.detail


def test_resnet20_passes_parity_and_is_marked_for_its_batch_statistics(sweep):
    images = np.random.default_rng(0).integers(256, size=(40, 6, 5, 3), dtype=np.uint8)
    labels = np.arange(40) % 4
    np.savez("small.npz", x_train=images, y_train=labels, x_test=images, y_test=labels)
    flags = "dataset=small.npz", "train_samples=all", "batch_size=20", "optimizer.lr=0.01"
    runs = sweep("model=resnet20", "workers=2", "epochs=1", *flags).runs
    assert runs["parity"].tolist() == ["pass"] * 2
    assert runs["depends_on_workers"].tolist() == ["batch statistics"] * 2


@pytest.mark.parametrize("train_samples", [1000, 65])  # the last leaves a rank with no sample
def test_an_awkward_model_passes_parity_with_dropout_off_and_says_so(check, train_samples):
    verdict = check(write_model(), f"train_samples={train_samples}")
    assert verdict.outcome == "pass"
    assert verdict.detail.endswith(checking.WITHOUT_DROPOUT)


@pytest.mark.parametrize(
    ("noise", "cause"),
    [
        ("fw.randn(1)", "random numbers"),
        ('__import__("numpy").random.rand()', "random numbers"),
        ("self.drawn", "the model's drawn differs between the frameworks"),
    ],
)
def test_other_randomness_gives_no_verdict(check, noise, cause):
    verdict = check(write_model(noise), "workers=1")
    assert (verdict.outcome, cause in verdict.detail) == ("unchecked", True)


@pytest.mark.parametrize(
    ("when", "quantity"),
    [
        ("0.01", "the"),
        ("(not self.training)", "the output in evaluation"),
        ("self.training * 9.0 * (pixels.sum((1, 2, 3)) > 230)[:, None]", "the"),  # a rare sample
    ],
)
def test_a_model_that_differs_between_the_frameworks_fails(check, when, quantity):
    verdict = check(write_model(f'(fw.__name__ == "impl") * {when}'), "workers=1")
    assert (verdict.outcome, quantity in verdict.detail) == ("fail", True)


def test_wrong_running_statistics_fail(check, monkeypatch):
    def compare_steps(job, settings, data, *args):
        momentum = impl.nn.BatchNorm2d.momentum = property(lambda self: 0.11, lambda *_: None)
        try:
            return momentum and probing.compare_steps(job, settings, data, *args)
        finally:
            del impl.nn.BatchNorm2d.momentum

    monkeypatch.setattr(probing, "compare_steps", compare_steps)
    assert "the buffer 3.norm.running_" in check(RESNET, "workers=1").detail


def test_a_schedule_that_goes_wrong_late_fails(check, monkeypatch):
    def rates(job, settings, data):
        found = probing.rates(job, settings, data)
        found[40] *= 1.01 if settings.framework == "impl" else 1
        return found

    monkeypatch.setattr(probing, "rates", rates)
    verdict = check("lr_schedule=exponential")
    assert (verdict.outcome, verdict.detail[:26]) == ("fail", "step 41: the learning rate")


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("{name: cosine, warmup_steps: 3}", [0.25, 0.5, 0.75, 1, 0.75, 0.25]),
        ("{name: constant, warmup_steps: 1}", [0.5, 1, 1, 1, 1, 1]),
        ("step", [1, 1, 0.1, 0.1, 0.01, 0.01]),
        ("{name: step, step_size: 4, gamma: 0.5}", [1, 1, 1, 1, 0.5, 0.5]),
        ("{name: exponential, gamma: 0.5}", [1, 0.5, 0.25, 0.125, 0.0625, 0.03125]),
    ],
)
def test_a_schedule_advances_with_each_step(read, schedule, expected):
    settings = read(f"train_samples: 100\nlr_schedule: {schedule}").cells[0]
    optimizer = impl.optim.SGD([impl.ones(1)], lr=1)
    assert advance(build_schedule(impl, optimizer, settings), 6) == pytest.approx(expected)


@pytest.mark.usefixtures("undrawn")
def test_own_model_and_data_from_file_to_report(sweep, mnist, tmp_path):
    keep = mnist.train.labels[:2000] < 4
    images = np.repeat(
        mnist.train.inputs[:2000][keep, 0, 2:26, 4:24, None], 3, 3
    )  # colour, 24 x 20
    np.savez("=own.npz", x_train=images, y_train=mnist.train.labels[:2000][keep])
    results = sweep(RESNET, "dataset==own.npz", "train_samples=all", "lr_schedule=cosine")
    runs = results.runs
    assert set(zip(runs["status"], runs["parity"], runs["dataset"], strict=True)) == {
        ("ok", "pass", "=own.npz")
    }
    assert (runs["test_samples"] + runs["train_samples"]).tolist() == [keep.sum()] * 2
    assert runs["test_accuracy"].min() > 0.6

    data = impl.data.reading.read(Path("=own.npz"))
    model = (
        read_experiment(Path("sweep.yaml"), [RESNET])
        .cells[0]
        .model.code.load()(torch, (3, 24, 20), 4)
    )
    for run in runs.itertuples():  # with the running statistics that were scored
        saved = tmp_path / "out" / "runs" / run.run_id / "model.safetensors"
        model.load_state_dict(safetensors.torch.load_file(saved))
        guesses = model.eval()(torch.from_numpy(data.standardise(data.test.inputs))).argmax(1)
        assert (guesses.numpy() == data.test.labels).mean() == pytest.approx(run.test_accuracy)

    page = write_report(compare(results), tmp_path / "out").read_text()
    assert "20% of its samples are a hold-out, drawn with seed 0" in page
    assert checking.WITHOUT_DROPOUT in page


def test_the_reference_convolves_channels_last(workers, read):
    def work(job, settings, data):
        with open_adapter(job, settings, data) as adapter:
            return adapter.model[3].weight.is_contiguous(memory_format=torch.channels_last)

    assert workers.run(work, read("model: cnn\nframework: torch").cells[0]) == [True]


def test_a_run_id_follows_the_modules_that_a_model_file_imports(read):
    def first_id(**changes):
        experiment = read("seed: 0", write_model(**changes))
        environment = json.loads(json.dumps(describe_environment(experiment)))
        return run_id(plan(experiment)[0][0], environment)

    assert first_id() == first_id() != first_id(fill="-1e9")


def test_a_module_beside_the_model_file_outranks_one_in_the_current_folder(read, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())  # as `python -m` has it
    Path("sub").mkdir()
    for name, text in {"width": "N = 3", "depth": "N = 4", "sub/width": "N = 5"}.items():
        Path(f"{name}.py").write_text(text)
    Path("sub/m.py").write_text("import depth, width\nsizes = lambda: (width.N, depth.N)")
    code = UserCode.read(Path("sub/m.py"), "sizes")
    assert (code.load()(), len(code.sources)) == ((5, 4), 3)


def test_a_module_may_have_the_name_of_a_folder_of_the_checkout(read, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])  # as an editable install has it
    Path("experiments.py").write_text("N = 3")
    Path("m.py").write_text("import experiments")
    assert "experiments" in [each.module for each in UserCode.read(Path("m.py")).sources]


def test_paths_start_from_the_experiment_file(read):
    Path("sub").mkdir()
    Path("sub/d.csv").write_text("0,1,2\n1,3,4\n0,5,6\n1,7,8\n0,9,9")
    Path("sub/m.py").write_text("make = lambda fw, shape, classes: fw.nn.Linear(*shape, classes)")
    Path("sub/e.yaml").write_text("dataset: d.csv\nmodel: m.py:make")
    for flags in ([], ["dataset=sub/d.csv"], ["dataset=d.csv"]):
        assert read_experiment(Path("sub/e.yaml"), flags).cells[0].train_samples == 4
    with pytest.raises(InputError, match=r"cnn needs images .* not samples of shape \(2,\)"):
        read_experiment(Path("sub/e.yaml"), ["model=cnn"])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def build(:", r"m.py:1: invalid syntax"),
        ("import sys\nsys.exit(3)", r"m.py:2: .* failed with SystemExit: 3"),
        ("x = 1", r"sweep.yaml:1: .* has no function build"),
        ("def build(fw, *_):\n  return fw.nn.Conv3d()", r"m.py:2: .* no attribute 'Conv3d'"),
        ("build = lambda fw, *_: None", r"sweep.yaml:1: .* returned NoneType"),
        ("build = lambda fw, *_: fw.nn.Linear(28, 10)", r".* must return logits \(3, 10\)"),
        ("build = lambda fw, *_: fw.nn.Flatten()", r".* no parameter to train"),
    ],
)
def test_a_bad_model_file_is_bad_input(read, source, message):
    Path("m.py").write_text(source)
    with pytest.raises(InputError, match=message):
        read("model: m.py:build")


@pytest.mark.parametrize(
    ("overrides", "target", "epochs"),
    [((), 0.907, 8), (("optimizer=adam", "batch_size=64"), 0.98, 3)],
)
def test_the_cnn_reaches_its_accuracy_in_time(workers, overrides, target, epochs):
    def work(job, settings, data):
        with open_adapter(job, settings, data) as adapter:
            evaluations = (each for each in adapter.train() if isinstance(each, Evaluation))
            return any(each.scores["test"].means["accuracy"] > target for each in evaluations)

    flags = [*overrides, f"epochs={epochs}", "workers=2"]
    settings = read_experiment(ROOT / "experiments" / "cnn.yaml", flags).cells[0]
    going_on = Supervisor(print, lambda pauses: True)
    assert workers.run(work, settings, supervisor=going_on) == [True, True]


@pytest.mark.parametrize(
    ("layer", "cause", "statuses"),
    [
        ("Identity()", None, ["ok", "ok"]),
        ("BatchNorm1d(10)", "batch statistics", ["ok", "ok"]),
        ("Dropout()", "random masks", ["ok", "ok"]),
        ("SyncBatchNorm(10)", None, ["ok", "skipped"]),
    ],
)
def test_a_result_that_depends_on_the_worker_count_is_marked(sweep, layer, cause, statuses):
    layers = f"fw.nn.Flatten(), fw.nn.Linear(784, 10), fw.nn.{layer}"
    Path("m.py").write_text(f"build = lambda fw, *_: fw.nn.Sequential({layers})")
    results = sweep("model=m.py:build", "workers=2", "epochs=1", "train_samples=128")
    assert results.runs["status"].tolist() == statuses
    assert set(results.runs["depends_on_workers"].dropna()) == {cause} - {None}
    table = comparison_table(compare(results))
    assert any("^" in cell for cell in table.rows[0]) == bool(cause)
    assert any(f"worker count, through {cause}." in note for note in table.notes) == bool(cause)


LATE_BUFFER = """
def build(fw, shape, classes):
    class Net(fw.nn.Linear):
        def forward(self, x):
            if {when} and not hasattr(self, "seen"):
                self.register_buffer("seen", fw.zeros(()))
            return super().forward(x.flatten(1))

    return Net(784, classes)
"""


@pytest.mark.parametrize("when", ["self.training", "True"])
def test_the_reference_names_a_buffer_that_a_forward_pass_creates(sweep, when):
    Path("m.py").write_text(LATE_BUFFER.format(when=when))
    (error,) = sweep("model=m.py:build", "framework=torch", "workers=2").runs["error"]
    first_line = error.partition("\n")[0]
    assert "creates or resizes the buffer seen" in first_line
    assert "Register it in __init__" in first_line


def test_the_parity_check_names_a_buffer_that_a_step_creates(check):
    Path("m.py").write_text(LATE_BUFFER.format(when="self.training"))
    with pytest.raises(impl.distributed.RankError, match="creates or resizes the buffer seen"):
        check("model=m.py:build", "workers=1")


def test_an_algorithm_of_ones_own_is_swept_like_ours(sweep):
    results = sweep("transport=tcp", f"algorithm=[hub, {ROOT}/examples/butterfly.py:butterfly]")
    runs = results.runs[results.runs["framework"] == "impl"]
    assert runs["parity"].tolist() == ["pass"] * 2
    sent = runs["sent_mb_per_epoch"] / runs["allreduce_mb_per_epoch"]
    assert sent.tolist() == pytest.approx([4, 4])
    table = comparison_table(compare(results))
    assert [row[table.headings.index("algorithm")][-9:] for row in table.rows] == [
        "hub",
        "butterfly",
    ]


def test_a_wrong_algorithm_is_bad_input(read):
    Path("a.py").write_text("def f(exchange, array, combine):\n    exchange.send(5, array)")
    message = r'^sweep.yaml:1: algorithm "a.py:f" failed its check.* no peer 5 \(.*a.py:2\)$'
    with pytest.raises(InputError, match=message):
        read("algorithm: a.py:f")


@pytest.mark.parametrize(("is_tracked", "cause"), [(True, "batch statistics"), (False, None)])
def test_the_running_statistics_of_instance_norm_depend_on_the_workers(mnist, is_tracked, cause):
    model = impl.nn.InstanceNorm2d(1, track_running_stats=is_tracked)
    assert worker_dependence(model, TaskData.from_files(mnist)) == cause
