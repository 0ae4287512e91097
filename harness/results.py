"""The results folder. Its tables are rewritten whole after every run, so a stop loses none."""

import csv
import io
import json
import os
import secrets
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

import pandas as pd

from harness.errors import InputError
from harness.experiment.plan import Run, plan
from harness.experiment.reading import Experiment
from harness.experiment.settings import UNSET
from harness.provenance import run_id
from harness.ranks.trainee import Arrays
from harness.records import EpochRecord, RunRecord
from harness.run_folder import RunFolder
from impl.files import FolderInUseError, held, write_atomically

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
    def settings(self) -> list[dict[str, Any]]:
        """Of each row of `runs`, with the types that a CSV file does not keep."""
        return [
            self.manifest["settings"][self.manifest["runs"][each]] for each in self.runs["run_id"]
        ]

    @property
    def setting_columns(self) -> list[str]:
        columns = list(self.runs.columns)
        return columns[1 : columns.index("repeat")]


def read_results(folder: Path) -> Results:
    manifest = json.loads((folder / _MANIFEST).read_bytes())
    # A data set may be named 2024 or NA.
    texts = dict.fromkeys(("dataset", *UNSET), str)
    runs = pd.read_csv(
        folder / "runs.csv",
        dtype=texts,
        keep_default_na=False,
        na_values=["", "nan"],
    )
    return Results(manifest, runs, pd.read_csv(folder / "epochs.csv"))


class ResultsWriter:
    """It starts with the runs of the plan that an earlier command has finished, unless `fresh`."""

    def __init__(
        self,
        folder: Path,
        experiment: Experiment,
        environment: dict[str, Any],
        command: str,
        *,
        fresh: bool = False,
    ) -> None:
        self.folder = folder
        self.records: dict[Run, RunRecord] = {}
        self._epochs: dict[Run, list[EpochRecord]] = {}
        self._ids = {run: run_id(run, environment) for group in plan(experiment) for run in group}
        cells = [cell.columns() for cell in experiment.cells]
        names = list(dict.fromkeys(name for cell in cells for name in cell))
        # Options follow their setting, whichever cell first had them.
        self._setting_columns = sorted(names, key=lambda name: names.index(name.split(".")[0]))
        numbers = {cell: number for number, cell in enumerate(experiment.cells)}
        started = time.strftime("%Y-%m-%dT%H:%M:%S%z")
        self._invocation = f"{started} {secrets.token_hex(3)}"
        self._manifest = {
            "format_version": FORMAT_VERSION,
            "name": experiment.name,
            "command": command,
            "started": started,
            "invocation": self._invocation,
            **environment,
            "repeats": experiment.repeats,
            "settings": cells,
            "runs": {name: numbers[run.settings] for run, name in self._ids.items()},
        }
        self._has_begun = False
        if fresh:
            _set_aside(folder)
        for run in self._ids:
            if fresh:
                self.run_folder(run).forget()
            elif finished := self.run_folder(run).read():
                self.records[run], self._epochs[run] = finished
        self._written = {run: replace(record) for run, record in self.records.items()}
        if self.records:
            self.write_tables()

    def run_folder(self, run: Run) -> RunFolder:
        return RunFolder.of(self.folder, self._ids[run])

    def add(
        self,
        run: Run,
        record: RunRecord,
        epochs: list[EpochRecord],
        weights: Arrays | None,
        *,
        is_resumed: bool = False,
    ) -> None:
        record.invocation = self._invocation + " and earlier" * is_resumed
        if weights is not None:
            self.run_folder(run).write_weights(weights)
        self.records[run], self._epochs[run] = record, epochs
        self.update([run])

    def update(self, runs: Iterable[Run]) -> None:
        """Write those of their records that have changed."""
        changed = [run for run in runs if self.records[run] != self._written.get(run)]
        for run in changed:
            self._written[run] = replace(self.records[run])
            if self.records[run].is_final:
                self.run_folder(run).finish(self.records[run], self._epochs[run])
        if changed:
            self.write_tables()

    def write_tables(self) -> None:
        if not self._has_begun:
            if not _listed_ids(self.folder) <= set(self._ids.values()):
                _set_aside(self.folder)
            write_atomically(self.folder / _MANIFEST, json.dumps(self._manifest, indent=2).encode())
            self._has_begun = True
        runs = [run for run in self._ids if run in self.records]
        _write_csv(
            self.folder / "epochs.csv",
            ["run_id", *(field.name for field in fields(EpochRecord))],
            ({"run_id": self._ids[run], **asdict(x)} for run in runs for x in self._epochs[run]),
        )
        _write_csv(
            self.folder / "runs.csv",
            ["run_id", *self._setting_columns, "repeat", *(f.name for f in fields(RunRecord))],
            (
                {"run_id": self._ids[run], **run.settings.columns(), "repeat": run.repeat}
                | asdict(self.records[run])
                for run in runs
            ),
        )


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Hold a folder that can be written without touching anybody else's files."""
    present = [name for name in _WRITTEN if os.path.lexists(folder / name)]
    if present and not _is_ours(folder):
        raise InputError(
            str(folder), f"its {present[0]} was not written by rankwise. Give --out another folder."
        )
    with ExitStack() as hold:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
            hold.enter_context(held(folder))
        except FolderInUseError as error:
            remedy = "Wait for it, or give --out another folder."
            raise InputError(str(folder), f"{error.holder} is writing there. {remedy}") from None
        except OSError as error:
            raise InputError(
                str(folder), f"{error.strerror}. Give --out a writable folder."
            ) from None
        yield


def _listed_ids(folder: Path) -> set[str]:
    try:
        lines = io.StringIO((folder / "runs.csv").read_text("utf-8", "replace"))
        return {row[0] for row in csv.reader(lines) if row} - {"run_id"}
    except FileNotFoundError:
        return set()
    except csv.Error:
        return {"unknown"}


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
