import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import harness
import impl
import impl.distributed
import impl.parallel
import impl.train
from harness.experiment.reading import read_experiment
from harness.experiment.settings import Overall, Settings
from harness.results.records import EpochRecord, EvaluationRecord, RunRecord
from harness.run import main
from tests.released.surface import MODULES

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MANUAL = "\n".join(page.read_text() for page in PAGES)
TUTORIAL = (ROOT / "docs" / "tutorial.md").read_text()


def blocks(language, text=MANUAL):
    """Return the blocks of code that stand alone. One with a title is a file, and is left out."""
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def files(text):
    """Return the blocks that the reader is to save, such as ```python title="sign.py", by name."""
    return dict(re.findall(r'```\w+ title="(.+?)"\n(.*?)```', text, re.DOTALL))


@pytest.fixture
def tutorial(tmp_path, monkeypatch):
    """Save the tutorial's files in the current folder, and return its commands' arguments."""
    monkeypatch.chdir(tmp_path)
    for name, content in files(TUTORIAL).items():
        Path(name).write_text(content)
    commands = re.findall(r"^python -m harness\.run (.*)", TUTORIAL, re.MULTILINE)
    return [shlex.split(command, comments=True) for command in commands]


@pytest.mark.slow
@pytest.mark.parametrize("program", blocks("python"), ids=lambda text: text.splitlines()[-1][:30])
def test_an_example_prints_what_it_says(program, tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.splitlines() == re.findall(r"^print.*  # (.*)", program, re.MULTILINE)


def test_the_example_experiments_are_valid(tmp_path):
    sizes = []
    for example in blocks("yaml"):
        (tmp_path / "example.yaml").write_text(example)
        sizes.append(len(read_experiment(tmp_path / "example.yaml").cells))
    assert sorted(sizes) == [6, 8]


def test_only_the_tutorial_has_files():
    """Nothing would run a file on another page."""
    assert MANUAL.count('title="') == len(files(TUTORIAL))


@pytest.mark.slow
def test_the_tutorials_commands_are_valid_but_for_its_misspelt_one(tutorial, capsys):
    statuses = [main([*arguments, "--dry-run"]) for arguments in tutorial]
    assert sorted(statuses) == [0] * (len(tutorial) - 1) + [2]
    assert capsys.readouterr().err in TUTORIAL


@pytest.mark.slow
@pytest.mark.usefixtures("undrawn")
def test_the_tutorials_strategy_learns_with_a_thirtieth_of_the_traffic(tutorial):
    shorter = ["--set", "epochs=1", "train_samples=3200", "link=none"]
    assert main([*tutorial[-1], *shorter]) == 0
    ddp, sign = harness.load_results("results/sign").runs.itertuples()
    assert (ddp.strategy, sign.strategy) == ("ddp", "sign.py:Sign")
    assert min(ddp.test_accuracy, sign.test_accuracy) > 0.75
    assert 31 < ddp.sent_mb_per_epoch / sign.sent_mb_per_epoch < 32
    for figure in re.findall(r"`(figures/\w+\.png)`", TUTORIAL):
        assert Path("results/sign", figure).exists()


def test_the_api_reference_covers_every_public_module():
    reference = "\n".join(page.read_text() for page in ROOT.glob("docs/api/*.md"))
    rendered = re.findall(r"^::: (\S+)", reference, re.MULTILINE)
    aliases = {"impl.utils", "impl.utils.data", "impl.utils.data.distributed", "impl.nn.parallel"}
    assert set(MODULES) - set(rendered) == aliases


def test_every_public_name_setting_and_column_is_documented():
    modules = [impl, impl.autograd, impl.nn, impl.nn.functional, impl.optim, impl.data]
    modules += [impl.compiler, impl.cuda, impl.nn.init, impl.nn.utils, impl.optim.lr_scheduler]
    modules += [impl.nn.utils.rnn, impl.distributions, impl.utils.checkpoint]
    names = [
        name
        for each in (*modules, harness, impl.distributed, impl.parallel, impl.train)
        for name in each.__all__
    ]
    names += [
        name
        for kind in (impl.Tensor, impl.nn.Module, impl.train.Trainer, impl.train.Monitor)
        for name in dir(kind)
        if name[0] != "_"
    ]
    names += [*Settings.model_fields, *Overall.model_fields]
    names += [
        x for record in (RunRecord, EpochRecord, EvaluationRecord) for x in record.columns([])
    ]
    in_code_font = set(re.findall(r"\w+", " ".join(re.findall(r"`[^`\n]+`", MANUAL))))
    assert set(names) - in_code_font == set()
