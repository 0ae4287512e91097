"""Tasks other than plain classification, trained on both frameworks and held to parity."""

import gzip
import json
import math
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import harness
import impl
from harness.errors import InputError
from harness.experiment.building import build_optimizer
from harness.tasks.augmentation import Augmenter
from harness.tasks.data import TaskData
from harness.tasks.text import read_text
from impl.data.labelled import DataError, Split
from reference_torch import models

slow = pytest.mark.slow

ANY_TASK = ("target_accuracy=none", "train_samples=all", "workers=2")
TEXT = "the quick brown fox jumps over the lazy dog.\n" * 40
LANGUAGE = (
    *ANY_TASK,
    "dataset=t.txt",
    "task={name: language_model, context: 8}",
    "model={name: gpt, layers: 2, heads: 2, width: 16}",
    "batch_size=7",
    "steps=6",
)
OWN = """
import numpy as np
import harness

def prices():
    x = np.random.default_rng(0).normal(size=(203, 4))
    y = np.stack([1e6 + 5e4 * x[:, 0], 3 * x[:, 1]], 1)
    return (x[:150], y[:150]), (x[150:], y[150:])

def padded():
    tokens = np.random.default_rng(0).integers(6, size=(90, 5))
    return tokens, np.where(np.arange(5) <= tokens[:, :1], tokens % 3, -100)

def tagger(fw, shape, classes):
    class Tagger(fw.nn.Module):
        def __init__(self):
            super().__init__()
            self.fw = fw
            self.vectors, self.head = fw.nn.Embedding(6, 8), fw.nn.Linear(8, classes)

        def forward(self, tokens):
            vectors = self.vectors(tokens)
            return {"logits": self.head(vectors).transpose(1, 2), "size": (vectors**2).mean((1, 2))}

    return Tagger()

class Tagging(harness.Task):
    better = {"hits": "higher"}

    def __init__(self, penalty):
        self.penalty = penalty

    def loss(self, fw):
        def loss(output, y):
            total = fw.nn.functional.cross_entropy(output["logits"], y, reduction="sum")
            return total + self.penalty * output["size"].sum(), (y != -100).sum()

        return loss

    def metrics(self, fw):
        return {"hits": lambda out, y: ((out["logits"].argmax(1) == y).sum(), (y != -100).sum())}

class Weighted(harness.Classification):
    def loss(self, fw):
        return fw.nn.CrossEntropyLoss(fw.arange(self.data.num_classes) + 1.0)
"""


@pytest.fixture(autouse=True)
def _files(read):
    Path("own.py").write_text(OWN)
    Path("t.txt").write_text(TEXT)


def weights_of(run_id):
    return safetensors.torch.load_file(Path("out/runs", run_id, "model.safetensors"))


def assert_frameworks_agree(runs, *columns):
    assert runs["status"].eq("ok").all(), runs["error"].tolist()
    assert runs["parity"].eq("pass").all(), runs["parity_detail"].tolist()
    assert runs.loc[runs["framework"] == "impl", "compiled"].all(), runs["eager_reason"]
    for column in ("train_loss", "test_loss", *columns):
        np.testing.assert_allclose(runs[column], runs[column][0], rtol=1e-4)


@slow
def test_rmse_is_in_the_targets_own_units(sweep, read):
    flags = *ANY_TASK, "dataset=own.py:prices", "task=regression", "model.hidden=8"
    runs = sweep(*flags, "strategy=[ddp, sharded]").runs
    assert_frameworks_agree(runs, "test_rmse")
    assert runs["test_accuracy"].isna().all()

    # The stored scale is all that a user needs to get predictions from the stored weights.
    (described,) = json.loads(Path("out/settings.json").read_text())["data"].values()
    exec(OWN, names := {})
    (_, train_targets), (inputs, targets) = names["prices"]()
    np.testing.assert_allclose(described["target_scale"]["mean"], train_targets.mean(0), rtol=1e-6)
    model = models.mlp((4,), 2, [8])
    model.load_state_dict(weights_of(runs["run_id"][0]))
    output = model(torch.tensor(inputs).float()).detach().numpy()
    predictions = output * described["target_scale"]["std"] + described["target_scale"]["mean"]
    rmse = np.sqrt(np.mean((predictions - targets) ** 2))
    assert runs["test_rmse"][0] == pytest.approx(rmse, rel=1e-4)


@slow
def test_a_language_model_is_scored_by_token_on_the_last_tenth(sweep):
    decay = "optimizer={name: sgd, lr: 0.1, weight_decay: 0.5, spare_biases_and_norms: true}"
    strategies = "strategy=[ddp, pipeline, tensor]"
    runs = sweep(*LANGUAGE, decay, strategies, "max_grad_norm=1", "lr_schedule=cosine").runs
    assert_frameworks_agree(runs, "test_perplexity")

    characters = sorted(set(TEXT))
    tokens = torch.tensor([characters.index(each) for each in TEXT[len(TEXT) * 9 // 10 :]])
    inputs, targets = tokens[:176].view(22, 8), tokens[1:177]
    model = models.gpt((8,), len(characters), layers=2, heads=2, width=16)
    model.load_state_dict(weights := weights_of(runs["run_id"][0]))
    loss = torch.nn.functional.cross_entropy(model(inputs).flatten(0, 1), targets).item()
    assert runs["test_loss"][0] == pytest.approx(loss, rel=1e-5)
    assert runs["test_perplexity"][0] == pytest.approx(math.exp(loss), rel=1e-5)
    # The scales of the norms start at 1, and decay would have taken them to 0.84.
    assert weights["3.weight"].mean() == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize(("spare", "decays"), [(True, [0.5, 0, 0, 0]), (False, [0.5] * 4)])
def test_weight_decay_can_spare_biases_and_norms(read, spare, decays):
    (settings, _) = read(
        f"optimizer: {{name: adamw, weight_decay: 0.5, spare_biases_and_norms: {spare}}}"
    ).cells
    model = impl.nn.Sequential(impl.nn.Linear(2, 2), impl.nn.LayerNorm(2))
    groups = build_optimizer(settings.optimizer, model.parameters()).param_groups
    by_parameter = {x: group["weight_decay"] for group in groups for x in group["params"]}
    assert [by_parameter[x] for x in model.parameters()] == decays


@slow
def test_a_users_task_with_tokens_padding_and_several_outputs(sweep):
    own = "dataset=own.py:padded", "model=own.py:tagger", "task={name: own.py:Tagging, penalty: 2}"
    runs = sweep(
        *ANY_TASK, *own, "workers=[1, 3]", "batch_size=35", "target={metric: hits, value: 0}"
    ).runs
    assert_frameworks_agree(runs, "test_hits")  # The last batch leaves one rank without a sample.
    assert runs["steps_to_target"].tolist() == [3] * 4
    assert runs["depends_on_workers"].isna().all()


@slow
def test_class_weights_give_one_result_in_both_frameworks(sweep):
    runs = sweep("task=own.py:Weighted", "train_samples=100", "workers=[1, 3]").runs
    assert_frameworks_agree(runs, "test_accuracy")


@slow
def test_both_frameworks_see_the_same_augmented_images_on_any_workers(sweep):
    flags = "train_samples=100", "model.hidden=8", "optimizer.lr=0.01"
    runs = sweep(*flags, "augment=[flip, crop]", "workers=[1, 3]").runs
    assert_frameworks_agree(runs)
    plain = sweep(*flags, "framework=impl").runs
    assert plain["train_loss"][0] != pytest.approx(runs["train_loss"][0], rel=1e-2)


@pytest.mark.parametrize(
    ("kinds", "variants"), [(["flip"], 2), (["crop"], 3 * 5), (["crop", "flip"], 30)]
)
def test_an_augmented_image_is_a_shifted_or_mirrored_copy(kinds, variants):
    image = np.arange(1, 1 + 2 * 5 * 16, dtype=np.uint8).reshape(2, 5, 16)
    part = Split(np.repeat(image[None], 400, 0), np.zeros(400, int))
    augmenter = Augmenter(TaskData(part, part, 2, ""), kinds, seed=0)
    padded = np.pad(image, [(0, 0), (1, 1), (2, 2)])
    shifted = [padded[:, y : y + 5, x : x + 16] for y in range(3) for x in range(5)]
    possible = shifted if "crop" in kinds else [image]
    possible += [each[..., ::-1] for each in possible] * ("flip" in kinds)

    images = augmenter.images(np.arange(400), epoch=0)
    assert {each.tobytes() for each in images} == {each.tobytes() for each in possible}
    assert len(possible) == variants
    assert not np.array_equal(augmenter.images(np.arange(400), epoch=1), images)
    np.testing.assert_array_equal(augmenter.images(np.array([7, 3]), epoch=0), images[[7, 3]])


@slow
def test_steps_end_a_run_and_evaluations_fall_where_they_are_asked(sweep):
    flags = "train_samples=300", "workers=2", "model.hidden=8", "validation=0.01"
    results = sweep(*flags, "steps=12", "evaluate_every=5", "target={metric: loss, value: 1.5}")
    assert_frameworks_agree(results.runs, "validation_loss", "validation_accuracy")
    assert results.runs["epochs"].isna().all()
    for run in results.runs.itertuples():
        rows, epochs = (x[x["run_id"] == run.run_id] for x in (results.evaluations, results.epochs))
        assert rows["step"].tolist() == [5, 10, 12]  # An epoch has five steps.
        assert rows["epoch"].tolist() == pytest.approx([1, 2, 2 + 128 / 300])
        assert rows["training_time_s"].tolist() == pytest.approx(epochs["epoch_time_s"].cumsum())
        assert rows["train_loss"].tolist() == pytest.approx(epochs["train_loss"].tolist())
        assert run.epoch_time_s == pytest.approx(epochs["epoch_time_s"][:2].mean())
        assert run.test_loss == rows["test_loss"].iloc[-1] != run.validation_loss
        assert run.steps_to_target == rows["step"][rows["test_loss"] <= 1.5].min() > 5
        assert run.allreduce_mb_per_epoch == pytest.approx(5 * 4 * 6370 / 1e6)


@slow
@pytest.mark.parametrize("strategy", ["ddp", "{name: local_sgd, period: 4}"])
def test_evaluations_change_no_bit(sweep, strategy):
    flags = "framework=impl", "workers=2", "model.hidden=8", f"strategy={strategy}", "steps=7"
    results = sweep(*flags, "evaluate_every=[epoch, 3]")
    assert results.evaluations["step"].tolist() == [7, 3, 6, 7]
    rarely, often = (Path("out/runs", x, "model.safetensors") for x in results.runs["run_id"])
    assert impl.compare_parameters(rarely, often) == {}
    sent = results.evaluations["sent_mb"]
    assert sent[0] == sent[3] > 0
    assert results.runs["sent_mb_per_epoch"][0] == pytest.approx(sent[0] * 16 / 7)


@slow
def test_a_resumed_run_has_the_evaluations_and_weights_of_an_unbroken_one(sweep):
    Path("failing.py").write_text(
        "from pathlib import Path\n"
        "import harness\n"
        "class Failing(harness.Classification):\n"
        "    calls = 0\n"
        "    def metrics(self, fw):\n"
        "        return {'count': self.count}\n"
        "    def count(self, output, targets):\n"
        "        self.calls += 1\n"
        f"        assert self.calls < 18 or not Path({str(Path('marker').resolve())!r}).exists()\n"
        "        return len(targets)\n"
    )
    flags = *ANY_TASK, "train_samples=300", "framework=impl", "task=failing.py:Failing"
    flags += "steps=14", "evaluate_every=3", "checkpoint_every=4", "augment=crop"
    Path("marker").touch()
    assert sweep(*flags).runs["status"].tolist() == ["failed"]
    Path("marker").unlink()
    resumed = sweep(*flags)
    assert resumed.runs[["status", "restarts"]].to_numpy().tolist() == [["ok", 1]]
    weights = weights_of(resumed.runs["run_id"][0])
    unbroken = sweep(*flags, fresh=True)
    assert resumed.evaluations["step"].tolist() == [3, 6, 9, 12, 14]
    figures = ["epoch", "sent_mb", "test_loss"]
    assert resumed.evaluations[figures].equals(unbroken.evaluations[figures])
    torch.testing.assert_close(weights, weights_of(unbroken.runs["run_id"][0]), rtol=0, atol=0)


@slow
def test_a_run_whose_last_step_ruins_the_model_has_diverged(sweep):
    runs = sweep("framework=impl", "workers=1", "steps=1", "optimizer.lr=1e30").runs
    assert runs["status"].tolist() == ["diverged"]


def test_the_validation_part_comes_out_of_the_training_part(read):
    Path("d.py").write_text("def f():\n    return ([[x] for x in range(50)], [0.5] * 50)")
    flags = "dataset: d.py:f\ntask: regression\nmodel: m.py:f\nsweep: {validation: [none, 0.25]}"
    Path("m.py").write_text(
        "def f(fw, shape, outputs):\n"
        "    return fw.nn.Sequential(fw.nn.Embedding(50, outputs), fw.nn.Flatten())"
    )
    experiment = read(flags)
    whole, split = experiment.datasets.values()
    assert whole.train.inputs.dtype == np.int64
    assert [cell.train_samples for cell in experiment.cells] == [40, 30] * 2
    assert sorted([*split.train.inputs, *split.validation.inputs]) == sorted(whole.train.inputs)
    np.testing.assert_array_equal(whole.test.inputs, split.test.inputs)

    plain, held = read("sweep: {validation: [none, 0.1]}", *LANGUAGE).datasets.values()
    np.testing.assert_array_equal(held.validation.inputs, plain.train.inputs[-20:])


def test_shakespeare_is_bundled(read):
    (data,) = read("dataset: Shakespeare\ntask: language_model\nmodel: gpt").datasets.values()
    assert (data.num_classes, data.input_shape) == (76, (64,))
    assert "The first 949598 characters are for training, and the last 105511" in data.description
    assert "HAMLET" in "".join(data.class_names[token] for token in data.train.inputs[:9].flat)
    np.testing.assert_array_equal(data.train.inputs[:, 1:], data.train.labels[:, :-1])


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: gzip.compress(text.replace("\n", "\r").encode()),
    ],
)
def test_a_text_is_the_same_however_it_was_saved(saved):
    Path("clean").write_bytes((text := f"{TEXT}é😀").encode())
    Path("other").write_bytes(saved(text))
    assert read_text(Path("other")).digest == read_text(Path("clean")).digest
    assert read_text(Path("clean")).class_names[-2:] == ("é", "😀")


@pytest.mark.parametrize(("start", "warnings"), [("<!-- -->", 0), ("<?xml", 0), ("<html>", 1)])
def test_a_text_may_be_markup_and_a_web_page_gets_a_warning(start, warnings, recwarn):
    Path("t.txt").write_text(start + TEXT)
    assert read_text(Path("t.txt")).class_names == tuple(sorted(set(start + TEXT)))
    assert sum("its download has failed" in str(x.message) for x in recwarn) == warnings


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "latin-1"])
def test_a_text_in_another_encoding_is_refused(encoding):
    Path("t.txt").write_bytes(f"{TEXT}é".encode(encoding))
    with pytest.raises(DataError, match="Save it as UTF-8"):
        read_text(Path("t.txt"))


@pytest.mark.parametrize(
    ("returned", "classes", "names"),
    [
        ("x, np.array([-1, 1] * 5)", 2, ("-1", "1")),
        ("x, np.array([[True], [False]] * 5)", 2, ()),
        ("x, np.eye(10)", 10, ()),
        ("torch.ones(10, 3), torch.arange(10.0) % 4", 4, ()),
        ("[torch.utils.data.TensorDataset(torch.ones(10, 3), torch.arange(10))] * 2", 10, ()),
        ("impl.data.TensorDataset(impl.ones(10, 3), impl.arange(10))", 10, ()),
        ("pd.DataFrame(x), pd.Series([0, 1] * 5)", 2, ()),
        (
            "pd.DataFrame({'a': x[:, 0], 'b': 1.5, 'c': 2.5, 'Label': ['u', 'v'] * 5})",
            2,
            ("u", "v"),
        ),
        ("[pd.DataFrame({'a': x[:, 0], 'label': ['u', 'v'] * 5})] * 2", 2, ("u", "v")),
    ],
)
def test_a_function_may_return_its_data_in_the_usual_forms(read, returned, classes, names):
    imports = "import impl, numpy as np, pandas as pd, torch\nx = np.eye(10, 3) / 2\n"
    Path("d.py").write_text(f"{imports}def f():\n    return {returned}")
    (data,) = read("dataset: d.py:f").datasets.values()
    assert (data.num_classes, data.class_names) == (classes, names)
    assert (data.train.labels.dtype, data.train.labels.ndim) == (np.int64, 1)
    assert data.standardise(data.train.inputs).dtype == np.float32


def task(body, base="Regression"):
    return f"import harness\nclass X(harness.{base}):\n    {body}"


def data(returned):
    names = "x = np.ones((9, 2))\ndf = pd.DataFrame(x, columns=['a', 'b'])"
    return f"import numpy as np, pandas as pd\n{names}\ndef X():\n    return {returned}"


def test_none_in_a_swept_list_shows_that_each_entry_is_a_value(read):
    cells = read("framework: impl\nsweep: {augment: [none, crop]}").cells
    assert {cell.augment for cell in cells} == {(), ("crop",)}


def test_a_function_as_an_option_is_refused(tmp_path):
    task = {"name": harness.Regression, "weigh": abs}
    with pytest.raises(InputError, match='"weigh" cannot be a function'):
        harness.run_experiment({"task": task}, out=tmp_path / "out")


def test_prices_that_are_taken_for_classes_get_a_warning(read, capsys):
    Path("x.py").write_text(data("x, 100 * np.arange(9)"))
    read("dataset: x.py:X")
    assert "only 7 of 801 classes have training samples" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "code", "message"),
    [
        ("dataset: shakespeare", "", "is a text. Give task: language_model"),
        ("dataset: t.txt", "", "To train on a text, give task: language_model"),
        ("task: language_model", "", "needs a text"),
        ("model: gpt", "", "gpt needs tokens"),
        ("dataset: x.py:X", data("x.astype('u1'), np.arange(9) % 2"), "Convert them to floats"),
        ("dataset: t.txt\ntask: language_model", "", "Give model: gpt"),
        ("dataset: t.txt\ntask: language_model\ntask.context: 500", "", "a shorter context"),
        ("label: x", "", "not read as a table"),
        ("steps: 5\nepochs: 2", "", "epochs is also set, at sweep.yaml:2"),
        ("target: {metric: loss, value: 1}\ntarget_accuracy: 0.5", "", "target is also set"),
        ("target: {metric: loss}", "", "target.value is missing"),
        ("target: 0.9", "", "such as {metric: loss, value: 2.0}"),
        ("target: {metric: accuracy, value: 95}", "", "a fraction"),
        ("task: regression\ntarget_accuracy: 0.5", "", 'no metric "accuracy", only rmse, loss'),
        ("augment: [rotate]", "", "crop, flip"),
        ("augment: flip\ndataset: own.py:prices\ntask: regression", "", "augment needs images"),
        ("validation: 1", "", "a share between 0 and 1"),
        ("tune: [optimizer.lr]", "", "has only one value"),
        ("tune: [lr]", "", "unknown setting"),
        ("tune: seed\nsweep: {seed: [0, 1]}", "", "seed cannot be tuned"),
        ("tune: optimizer.lr\nsweep: {optimizer.lr: [1, 2]}", "", "validation: 0.1"),
        ("baseline: {strategy: topk}", "", "no run of the sweep has the baseline"),
        ("baseline: ddp", "", "such as {strategy: ddp}"),
        ("task: x.py:X", "class X: pass", "subclass of harness.Task"),
        ("task: x.py:X", task("pass", "Task"), "does not say how to read"),
        ("task: x.py:X", task("reads = 'classes'", "Task"), "has no method loss"),
        ("task: {name: x.py:X, y: 1}", task("pass"), "takes no arguments"),
        ("task: x.py:X", task("loss = lambda _, fw: fw.sub"), r"not a tensor \(3, 1\)"),
        ("task: x.py:X", task("loss = lambda _, fw: lambda o, y: y.sum()"), "has a gradient"),
        ("task: x.py:X", task("loss = lambda _, fw: lambda o, y: 1 / 0"), "x.py:3: .*ZeroDiv"),
        ("task: x.py:X", task("metrics = lambda _, fw: {'a,b': len}"), "cannot be named"),
        ("task: x.py:X", task("better = {'rmse': 'low'}"), "better must map"),
        (
            "task: x.py:X\ntarget: {metric: m, value: 1}",
            task("metrics = lambda _, fw: {'m': len}"),
            "which way m improves",
        ),
        (
            "task: regression\nmodel: x.py:X",
            "X = lambda fw, *_: fw.nn.Sequential(fw.nn.Conv2d(1, 1, 28), fw.nn.Flatten(0))",
            r"predictions \(3, 1\), not \(3,\)",
        ),
        ("dataset: x.py", "", "names no function"),
        ("dataset: x.py:X", data("x, x, x, x"), r"it must return \(inputs, targets\)"),
        ("dataset: x.py:X", data("x, x[:5, 0]"), r"\[9, 5\] rows"),
        ("dataset: x.py:X", data("x, x[:, 0] / 2"), "give task: regression"),
        ("dataset: x.py:X", data("x * np.nan, x[:, 0]"), "sample 0 are NaN"),
        ("dataset: x.py:X", data("(x, x[:, 0]), (x.T, x[0])"), "the others"),
        ("dataset: x.py:X", data("x, -x"), "include -1. Mark padding with -100"),
        ("dataset: x.py:X\ntask: language_model", data("x, -x"), "Mark padding with -100"),
        ("dataset: x.py:X\ntask: language_model", data("x[:, 0], x[:, 1]"), "not in windows"),
        ("dataset: x.py:X\ntask: regression", data("df[:4], df[4:8]"), "the option label"),
        ("dataset: x.py:X", data("(df, df.a), (df[['b', 'a']], df.a)"), "in the same order"),
        ("dataset: x.py:X", data("'abc' * 99"), "Give task: language_model"),
    ],
    ids=lambda value: "",
)
def test_what_cannot_be_trained_is_refused_with_a_remedy(read, settings, code, message):
    Path("x.py").write_text(code)
    with pytest.raises(InputError, match=message):
        read(settings)


def test_a_flag_replaces_the_files_other_way_of_saying_it(read):
    def first(*arguments):
        return read(*arguments).cells[0]

    assert first("epochs: 2", "steps=7").total_steps == 7
    assert first("epochs: 2", "steps=none").total_steps == 2 * 938
    assert first("steps: 7", "epochs=1").total_steps == 938
    assert first("target: {metric: loss, value: 1}", "target_accuracy=0.5").target.name == "none"
    assert first("target: {metric: loss, value: 1}", "target.value=2").target.value == 2


def test_tune_and_baseline_name_columns_and_give_way_to_flags(read, capsys):
    study = (
        "validation: 0.1\ntune: optimizer.lr\nbaseline: {strategy: {name: TopK, ratio: 1e-1}}\n"
        "sweep: {optimizer.lr: [1, 2], strategy: [ddp, topk, {name: topk, ratio: 0.1}]}"
    )
    experiment = read(study)
    assert experiment.tune == ("optimizer.lr",)
    assert experiment.baseline == {"strategy": "topk", "strategy.ratio": 0.1}
    part = read(study, "optimizer.lr=1", "strategy=ddp")
    assert (part.tune, part.baseline) == ((), {})
    assert capsys.readouterr().err.count("It is ignored.") == 2


@slow
@pytest.mark.usefixtures("undrawn")
def test_a_dict_with_functions_and_classes_needs_no_file(threads):
    def settings(slope):
        class Absolute(harness.Regression):
            def loss(self, fw):
                return fw.nn.L1Loss()

        def line():
            x = np.linspace(-1, 1, 50)[:, None]
            return x, slope * x

        builders = [lambda fw, *_: fw.nn.Linear(1, 1), lambda fw, *_: fw.nn.Linear(1, 1, False)]
        return {
            "dataset": line,
            "task": Absolute,
            "sweep": {"framework": "impl", "model": builders},
        }

    def run(slope):
        return harness.run_experiment(settings(slope), {"steps": 3}, client=threads, quiet=True)

    first = run(2)
    assert first.runs["model"].tolist() == ["python:lambda", "python:lambda_2"]
    assert first.runs["status"].tolist() == ["ok", "ok"]
    assert first.evaluations["step"].tolist() == [1, 2, 3] * 2
    assert Path("results/experiment/report.html").exists()
    # The same code, defined again, finds its finished runs. Other values in it do not.
    assert run(2).runs.equals(first.runs)
    assert set(run(3).runs["run_id"]).isdisjoint(first.runs["run_id"])
    with pytest.raises(InputError, match='the experiment: unknown setting "epoch"'):
        harness.run_experiment({"epoch": 1})
    with pytest.raises(TypeError, match="a function that returns it"):
        harness.run_experiment({"model": impl.nn.Linear(1, 1)})


@slow
def test_batch_statistics_of_a_split_model_are_held_to_torchs_on_as_many_replicas(sweep):
    Path("m.py").write_text(
        "def build(fw, shape, classes):\n"
        "    nn = fw.nn\n"
        "    layers = nn.Conv2d(1, 4, 14, 14), nn.BatchNorm2d(4), nn.Conv2d(4, classes, 2)\n"
        "    return nn.Sequential(*layers, nn.Flatten())"
    )
    flags = "model=m.py:build", "workers=2", "steps=1", "train_samples=100", "compile=false"
    runs = sweep(*flags, "strategy=[tensor, pipeline]").runs
    assert runs["status"].eq("ok").all()
    runs = runs[runs["framework"] == "impl"].set_index("strategy")
    assert runs["why_plain_ddp"]["tensor"] == "torch's tensor parallelism cannot split Conv2d"
    assert runs["parity"]["tensor"] == "pass"
    assert runs["parity_detail"]["pipeline"].startswith("batch statistics are by micro-batch")
