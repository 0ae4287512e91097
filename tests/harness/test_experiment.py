import json
import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings, strategies as st

from harness.errors import InputError
from harness.experiment.plan import plan
from harness.experiment.reading import read_experiment

EXPERIMENTS = Path(__file__).parents[2] / "experiments"
SWEEP = (EXPERIMENTS / "dp_sweep.yaml").read_text()


def test_the_bundled_experiments_are_valid():
    cells = {path.stem: len(read_experiment(path).cells) for path in EXPERIMENTS.glob("*.yaml")}
    assert cells == {
        "cnn": 6,
        "resnet20": 6,
        "dp_sweep": 18,
        "quick": 4,
        "scaling": 40,
        "gpu": 24,
        "gpt": 4,
        "regression": 4,
        "transports": 26,
        "compression": 162,
        "federated": 96,
        "model_parallel": 36,
    }


@pytest.mark.parametrize(
    "variant",
    [
        SWEEP.replace("0.01", "1e-2"),
        SWEEP.replace("\n", "\r\n").encode("utf-8-sig"),
        SWEEP.encode("utf-16"),
        SWEEP.replace("sgd", "SGD").replace("epochs: 3", 'epochs: "3"'),
        SWEEP.replace("{name: sgd, lr: 0.01,", "{<<: {name: sgd, lr: 5}, lr: 0.01,"),
        SWEEP.replace("[1, 2, 4]", "[1, 2, 2, 4]"),
    ],
)
def test_other_spellings_mean_the_same(read, variant):
    assert read(variant) == read(SWEEP)


@pytest.mark.parametrize(
    ("typed", "clean"),
    [
        ("model: {name: MLP, hidden: 8}", "model: {name: mlp, hidden: [8]}"),
        ("sweep: {workers: 2, framework: Impl}", "sweep: {workers: [2], framework: [impl]}"),
        ("sweep: {seed: [1, 2]}\nexclude: {seed: '2'}", "seed: 1"),
        ("timeline: 'yes'\ncompile: off", "timeline: true\ncompile: false"),
        ("target_accuracy: None", "seed: 0"),
        ("seed: 1\nexclude:\n# - {seed: 1}", "seed: 1"),
        ("train_samples: '1e3'", "train_samples: 1000"),
        ("name: 007", "name: '007'"),
        ("name: 1.10", "name: '1.10'"),
        ("seed: &n 2\nworkers: *n", "seed: 2\nworkers: 2"),
    ],
)
def test_what_people_type_means_the_same_as_the_clean_form(read, typed, clean):
    assert read(typed) == read(clean)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("seed: 1\n" + "#" * 64_000, "larger than 64000 bytes"),
        (
            "a0: &a0 [1]\n"
            + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(9)),
            "aliases make",
        ),
        (f"name: &a {'x' * 30_000}\nseed: [{'*a, ' * 99}]", "aliases make"),
    ],
    ids=["size", "values", "characters"],
)
def test_a_file_beyond_the_limits_is_refused(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)


def test_a_borrowed_cluster_may_have_more_workers_than_this_machine():
    cells = read_experiment(Path("quick"), ["workers=1024"], connect=object).cells
    assert {cell.workers for cell in cells} == {1024}


def test_a_bundled_name_works_anywhere_unless_a_file_has_it(read):
    assert read_experiment(Path("dp_sweep")) == read(SWEEP)
    Path("dp_sweep").write_text("epochs: 9")
    assert read_experiment(Path("dp_sweep")).cells[0].epochs == 9


def test_an_exponent_is_a_number(read):
    assert read("optimizer: {name: sgd, lr: 1e-3}").cells[0].optimizer.lr == 0.001


BAD_FILES = {
    "epochs: 1\nbatchsize: 8": '2: unknown setting "batchsize". Did you mean "batch_size"?',
    "sweep:\n  seed: [1]\n  worker: [1]": '3: unknown setting "worker". Did you mean "workers"?',
    "lr: 0.1": '1: unknown setting "lr". Did you mean "optimizer.lr"?',
    "quantise: true": '1: unknown setting "quantise". Use one of algorithm, augment,',
    "transport: nccl": "1: transport nccl needs the device cuda.",
    "sweep: {seed: [1, 2]}\nexclude: [{seed: 3}]": '2: the sweep has no "seed" of 3 to exclude.',
    "seed: 1\nexclude: [{seed: 1}]": "2: exclude leaves no run.",
    "exclude: seed": '1: exclude cannot be "seed". Give a list such as',
    "sweep:\n  model.hidden: [8, 4]": "2: model.hidden under sweep could be one value or 2. Write",
    "compile: often": "1: compile",
    "optimizer:\n  name: sgd\n  momentun: 1": '3: unknown sgd option "momentun". Did you mean',
    "optimizer: adam\noptimizer.momentum: 1": '2: unknown adam option "momentum". Use one of',
    "seed: 1\nepochs: 1\nseed: 2": '3: "seed" is given twice, first at sweep.yaml:1. Keep one',
    "optimizer: {name: sgd, lr: 1, lr: 2}": '1: "lr" is given twice',
    "seed: 1\nsweep:\n  seed: [2]": '3: "seed" is also set at sweep.yaml:1. Keep one',
    "seed: 1\nepochs: three": '2: epochs cannot be "three". Give a whole number, 1 or more.',
    "optimizer: {name: sgd, lr: 1}\noptimizer.lr: 2": '2: "optimizer.lr" is also set at',
    "optimizer.lr: 2\nsweep: {optimizer: [{name: sgd, lr: 1}]}": '1: "optimizer.lr" is also set',
    "sweep:\n  optimizer: [{name: sgd, lr: 1}]\n  optimizer.lr: [2]": '3: "optimizer.lr" is also',
    "epochs\xa0: 1": '1: unknown setting "epochs\\u00a0". Did you mean "epochs"?',
    "dataset: 010": '1: "010" does not exist.',
    "optimizer.name: adam": '1: optimizer.name cannot be set alone. Set or sweep "optimizer".',
    "sweep:\n  sweep: {seed: [1]}": "2: sweep cannot be swept.",
    "optimizer: {name: sgd, lr: [1]}": "1: optimizer.lr cannot be [1]. Give a number, 0 or more,",
    "epochs: true": "1: epochs cannot be true. Give a whole number",
    "epochs: 2.5": "1: epochs cannot be 2.5. Give a whole number",
    "epochs:": "1: epochs cannot be empty. Give a whole number",
    "sweep:\n  workers:\n  - 1\n  - 0": "4: workers cannot be 0. Give a whole number, 1 to",
    "workers: [1, 2]": "1: workers cannot be a list here. Move it under sweep.",
    "sweep: {workers: []}": "1: workers has nothing to sweep.",
    "sweep: {repeats: [1, 2]}": "1: repeats cannot be swept.",
    "sweep: [workers]": '1: sweep cannot be ["workers"]. Give lines such as',
    "optimizer:\n  name: sgd\n  lr: .nan": "3: optimizer.lr cannot be NaN. Give a number",
    "optimizer: {name: sgd, nesterov: true}": "1: nesterov needs momentum. Give",
    "optimizer: {lr: 1}": "1: optimizer has no name. Give sgd, adam, adamw, rmsprop",
    "optimizer: lbfgs": '1: optimizer cannot be "lbfgs". Give sgd, adam, adamw, rmsprop',
    "model: {name: mlp, hidden: [0]}": "1: model.hidden cannot be [0]. Give a list of widths",
    "model: {name: cnn, hidden: [8]}": '1: unknown cnn option "hidden". It has none.',
    "model: lenet": '1: model cannot be "lenet". Give mlp, cnn, resnet20, gpt or FILE.py:build.',
    "model: m.py": '1: model "m.py" names no function. Write FILE.py:build.',
    "model: m.py:build": '1: "m.py" does not exist. A path starts from',
    "seed: 1\ndataset: cifar": '2: "cifar" does not exist. A path starts from',
    "dataset:": "1: dataset cannot be empty. Give mnist, shakespeare, a path",
    "lr_schedule: {name: step, gamma: 2}": "1: lr_schedule.gamma cannot be 2. Give a factor",
    "lr_schedule.warmup_steps: 3": '1: "warmup_steps" needs a schedule. Give lr_schedule too',
    "target_accuracy: 95": "1: target_accuracy cannot be 95. Give none, or a fraction",
    "train_samples: 60001": "1: train_samples cannot be 60001. Give all, or",
    "torch_backend: mpi": '1: torch_backend cannot be "mpi". Give gloo or rankwise.',
    "transport: udp": '1: transport cannot be "udp". Give auto, shm, tcp, dask, nccl or',
    "algorithm: star": '1: algorithm cannot be "star". Give auto, direct, ring, tree, hub,',
    "algorithm: mine.py": '1: algorithm "mine.py" names no function. Write FILE.py:function.',
    "transport: tcp\nalgorithm: direct": "2: algorithm direct needs the transport shm, not tcp.",
    "name: ../elsewhere": '1: name cannot be "../elsewhere". Give a folder name',
    "repeats: 6000": " that is 12000 runs. Sweep 10000 or fewer",
    "": "1: the file cannot be empty. Give lines such as",
    "seed: 1\n\tepochs: 1": "2: not valid YAML",
    "sweep: {workers: [1, 2}\n": "1: not valid YAML",
    "seed: !!python/object/apply:os.getpid []": "1: the tag",
    "seed: &a [*a]": "1: nested more than 20 deep",
    "seed: 1\nepochs: " + "[" * 30: "2: nested more than 20 deep",
    "sweep: {workers: [1, 1024]}": "1: workers cannot be 1024. Give a whole number, 1 to",
    "\x00": "1: not readable as YAML",
    b"seed: 1\n# caf\xe9\n": "2: not readable as YAML. Save it as plain UTF-8",
}


@pytest.mark.parametrize("content", BAD_FILES)
def test_a_bad_file_gets_one_line_with_its_place_and_remedy(read, content):
    with pytest.raises(InputError) as caught:
        read(content)
    assert str(caught.value).startswith(f"sweep.yaml:{BAD_FILES[content]}")
    assert "\n" not in str(caught.value)


@pytest.mark.slow
@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.integers(0, len(SWEEP)), st.integers(0, 8), st.text("\n :-[]{},&*!?'\"#%<a1.", max_size=4)
)
def test_any_edit_is_read_or_refused_in_one_line(read, start, length, inserted):
    try:
        outcome = [read(SWEEP[:start] + inserted + SWEEP[start + length :]).name]
    except InputError as error:
        outcome = str(error).splitlines()
    assert len(outcome) == 1


def test_set_replaces_values_lists_and_options(read):
    experiment = read(
        SWEEP, "framework=impl", "workers=3", "sweep.batch_size=[8]", "optimizer.lr=[1e-3, 1]",
        "model.hidden=[5, 6]", "repeats=2",
    )  # fmt: skip
    assert experiment.repeats == 2
    assert [
        (c.workers, c.batch_size, c.optimizer.lr, c.optimizer.momentum, c.model.hidden)
        for c in experiment.cells
    ] == [(3, 8, 0.001, 0.9, (5, 6)), (3, 8, 1, 0.9, (5, 6))]


def test_set_outranks_a_swept_option(read):
    cells = read("sweep: {optimizer.lr: [1, 2]}", "optimizer={name: adam, lr: 3}").cells
    assert {cell.optimizer.lr for cell in cells} == {3}


@pytest.mark.parametrize(
    ("content", "override", "clean"),
    [
        ("model.hidden: [8]", "model=cnn", "model: cnn"),
        (
            "optimizer.lr: 2\noptimizer.momentum: 0",
            "optimizer=adam",
            "optimizer: {name: adam, lr: 2}",
        ),
        ("link.mbit_per_s: 5", "link=none", "seed: 0"),
    ],
)
def test_a_set_choice_keeps_only_the_options_that_it_has(read, content, override, clean):
    assert read(content, override) == read(clean)


@pytest.mark.parametrize(
    ("override", "message"),
    [("epochs", "KEY=VALUE"), ("epoch=1", 'mean "epochs"'), ("seed=-1", "seed cannot be -1")],
)
def test_a_bad_set_names_the_flag(read, override, message):
    with pytest.raises(InputError, match=f'^--set "{override}": .*{message}'):
        read(SWEEP, override)


def test_the_reference_runs_once_between_its_partners_and_the_order_turns(read):
    groups = plan(read("repeats: 2\nsweep: {workers: [2, 3], transport: [shm, dask]}"))
    names = [[run.settings.columns()["transport"] or "torch" for run in group] for group in groups]
    assert names == [["shm", "torch", "dask"]] * 2 + [["dask", "torch", "shm"]] * 2
    cells = [{(run.settings.workers, run.repeat) for run in group} for group in groups]
    assert cells == [{(2, 0)}, {(3, 0)}, {(2, 1)}, {(3, 1)}]


def test_no_emulated_run_comes_between_a_pair(read):
    (group,) = plan(read("sweep: {link: [{mbit_per_s: 1}, {mbit_per_s: 2}, none]}"))
    order = [
        (run.settings.framework, run.settings.columns().get("link.mbit_per_s")) for run in group
    ]
    assert order == [(x, link) for link in (None, 1, 2) for x in ("impl", "torch")]


def folder_of_data(name, samples):
    Path(name).mkdir()
    np.savez(Path(name, "d.npz"), x=np.eye(samples, 3), y=np.arange(samples) % 2)


@pytest.mark.parametrize(
    "name",
    [
        *("run #3", "#run", "&old run", "! run", "!!str run", "--- run", "- run", "? run"),
        *("*run", "@run", "%run", "|", ">", "---", "-", "007", "1e3", "true", "it's", "a,b"),
    ],
)
def test_set_takes_a_path_as_it_is_written(read, name):
    folder_of_data("run", 50)
    folder_of_data(name, 100)
    for value in (name, json.dumps(name), json.dumps([name])):
        (cell,) = read("framework: impl", f"dataset={value}").cells
        assert (cell.dataset, cell.train_samples) == (name, 80)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("dataset=[run] #3", 'YAML would drop "#3". Put quotes around the text.'),
        ("dataset='run' #3", 'YAML would drop "#3".'),
        ("dataset=[&old run]", 'YAML would drop "&old".'),
        ("dataset=[! run]", 'YAML would drop "!".'),
        ("model=name: mlp #2", 'YAML would drop "#2".'),
        ("dataset=[run #3]", "not valid YAML"),
        ("epochs=3 #0", 'epochs cannot be "3 #0".'),
    ],
)
def test_set_drops_no_part_of_a_value(read, override, message):
    with pytest.raises(InputError, match=re.escape(f'--set "{override}": {message}')):
        read("seed: 0", override)


@pytest.mark.parametrize(
    ("override", "clean"),
    [
        ("epochs = 2 ", "epochs: 2"),
        ("optimizer=name: adam", "optimizer: adam"),
        ("optimizer=name: adam  # why\nlr: 1e-2", "optimizer: {name: adam, lr: 0.01}"),
        ("model.hidden=[&width 8, *width]", "model.hidden: [8, 8]"),
        ("target_accuracy=+.5", "target_accuracy: 0.5"),
        ("link=~", "link: none"),
        ("link=", "link: none"),
        ("name=run #3", "name: 'run #3'"),
    ],
)
def test_set_means_the_same_as_the_file(read, override, clean):
    assert read("seed: 0", override) == read(clean)
