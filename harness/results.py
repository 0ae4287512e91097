"""The results folder. Its tables are rewritten whole after every run, so a stop loses none."""

import csv
import io
import json
import tempfile
import time
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import pandas as pd

import impl
from harness.errors import InputError
from harness.experiment.plan import Run
from harness.experiment.reading import Experiment
from harness.provenance import run_id
from harness.ranks.trainee import Arrays
from harness.records import EpochRecord, RunRecord
from impl.files import write_atomically

FORMAT_VERSION = 1
_MANIFEST = "settings.json"
_WRITTEN = ("runs.csv", "epochs.csv", "report.html", "report.md", "figures", _MANIFEST)


@dataclass(frozen=True)
class Results:
    """A results folder as read back."""

    manifest: dict[str, Any]
    runs: pd.DataFrame
    epochs: pd.DataFrame

    @property
    def setting_columns(self) -> list[str]:
        columns = list(self.runs.columns)
        return columns[1 : columns.index("repeat")]


def read_results(folder: Path) -> Results:
    manifest = json.loads((folder / _MANIFEST).read_bytes())
    # A data set may be named 2024 or NA.
    runs = pd.read_csv(
        folder / "runs.csv", dtype={"dataset": str}, keep_default_na=False, na_values=["", "nan"]
    )
    return Results(manifest, runs, pd.read_csv(folder / "epochs.csv"))


class ResultsWriter:
    def __init__(
        self, folder: Path, experiment: Experiment, environment: dict[str, Any], command: str
    ) -> None:
        claim(folder)
        self.folder = folder
        self.records: dict[Run, RunRecord] = {}
        self._epochs: dict[Run, list[EpochRecord]] = {}
        self._ids: dict[Run, str] = {}
        self._environment = environment
        cells = [cell.columns() for cell in experiment.cells]
        names = list(dict.fromkeys(name for cell in cells for name in cell))
        # Options follow their setting, whichever cell first had them.
        self._setting_columns = sorted(names, key=lambda name: names.index(name.split(".")[0]))
        self._manifest = {
            "format_version": FORMAT_VERSION,
            "name": experiment.name,
            "command": command,
            "started": time.strftime("%Y-%m-%dT%H:%M:%S%z"),
            **environment,
            "repeats": experiment.repeats,
            "settings": cells,
        }

    def add(
        self, run: Run, record: RunRecord, epochs: list[EpochRecord], weights: Arrays | None
    ) -> None:
        if not self.records:
            _set_aside(self.folder)
            write_atomically(self.folder / _MANIFEST, json.dumps(self._manifest, indent=2).encode())
        self._ids[run] = run_id(run, self._environment)
        if weights is not None:
            run_folder = self.folder / "runs" / self._ids[run]
            run_folder.mkdir(parents=True, exist_ok=True)
            tensors = {name: impl.from_numpy(array) for name, array in weights.items()}
            impl.save(tensors, run_folder / "model.safetensors")
        self.records[run], self._epochs[run] = record, epochs
        self.write_tables()

    def write_tables(self) -> None:
        _write_csv(
            self.folder / "epochs.csv",
            ["run_id", *(field.name for field in fields(EpochRecord))],
            (
                {"run_id": self._ids[run], **asdict(epoch)}
                for run, epochs in self._epochs.items()
                for epoch in epochs
            ),
        )
        _write_csv(
            self.folder / "runs.csv",
            ["run_id", *self._setting_columns, "repeat", *(f.name for f in fields(RunRecord))],
            (
                {"run_id": self._ids[run], **run.settings.columns(), "repeat": run.repeat}
                | asdict(record)
                for run, record in self.records.items()
            ),
        )


def claim(folder: Path) -> None:
    """Make sure that the folder can be written, and that doing so touches nobody else's files."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(str(folder), f"{error.strerror}. Give --out a writable folder.") from None
    present = [name for name in _WRITTEN if (folder / name).exists()]
    if present and not _is_ours(folder):
        raise InputError(
            str(folder), f"its {present[0]} was not written by rankwise. Give --out another folder."
        )


def _is_ours(folder: Path) -> bool:
    try:
        return "rankwise" in json.loads((folder / _MANIFEST).read_bytes())["versions"]
    except (OSError, ValueError, LookupError, TypeError):
        return False


def _set_aside(folder: Path) -> None:
    """Move an earlier sweep's tables and report to earlier/<when it ended>/."""
    if not (folder / _MANIFEST).exists():
        return
    present = [folder / name for name in _WRITTEN if (folder / name).exists()]
    ended = time.localtime(max(path.stat().st_mtime for path in present))
    target = folder / "earlier" / time.strftime("%Y-%m-%d-%H%M%S", ended)
    while target.exists():
        target = target.with_name(f"{target.name}+")
    target.mkdir(parents=True)
    for path in present:  # the manifest last, so that the folder stays ours throughout
        path.rename(target / path.name)


def _write_csv(path: Path, columns: Sequence[str], rows: Iterable[dict[str, Any]]) -> None:
    text = io.StringIO()
    writer = csv.DictWriter(text, columns, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    write_atomically(path, text.getvalue().encode(errors="replace"))
