"""The workers' side of a Parquet data set in parts: listing, reading and encoding the parts."""

import math
import re
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, NamedTuple

import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from harness.tasks.data import Array
from impl.data.formats.files import VALIDATION
from impl.data.labelled import DataError, Scale, Split

MOST_CLASSES = 1000
_PART_BYTES = 64e6  # Row groups are read together up to this size, as float32.
_TEST = re.compile(r"(?<![a-z])test(ing|set)?(?![a-z])", re.IGNORECASE)
_FOLDER_COLUMN = re.compile(r"([^/=]+)=(?=[^/]*/)")  # Spark and pandas name folders like year=2020.


class Part(NamedTuple):
    """Row groups of one file, which are one partition."""

    file: str
    row_groups: tuple[int, ...]
    is_test: bool  # whether its path within the data set has the word "test"


class Listing(NamedTuple):
    """What a worker finds in a data set's folder."""

    parts: list[Part]
    rows: int  # of all parts
    head: pd.DataFrame  # the first rows, of a training file if there is one
    folder_columns: list[str]  # the titles of the columns that are only in folder names
    validation_files: list[str]  # These are left out.


@dataclass(frozen=True)
class Layout:
    """Which columns are read, and how the rows are divided into training, test and validation."""

    features: tuple[str, ...]
    label: str
    has_numeric_labels: bool
    test_share: float  # of each training part, if no file is for testing
    validation_share: float

    def read(self, part: Part) -> dict[str, Split]:
        """Return a part's rows that have a label, by their purpose. Gaps in the inputs are NaN."""
        table = self._columns(part)
        inputs = np.empty((len(table), len(self.features)), np.float32, order="F")
        for index, name in enumerate(self.features):
            inputs[:, index] = table[name].cast("float32", safe=False).to_numpy()
        has_label = ~table[self.label].is_null(nan_is_null=True).to_numpy()
        # Gaps are dropped first, since they would turn whole numbers into floats.
        labels = np.asarray(table[self.label].filter(has_label).to_pandas())
        if np.isinf(inputs).any() or (labels.dtype.kind == "f" and np.isinf(labels).any()):
            raise DataError(part.file, "a value is infinite, or too large for float32. Fix it.")
        # A row's purpose depends only on its file's name and its place there.
        random = np.random.default_rng(
            [zlib.crc32(PurePath(part.file).name.encode()), part.row_groups[0]]
        )
        limits = self.test_share, self.test_share + (1 - self.test_share) * self.validation_share
        purposes = np.digitize(random.random(len(table)), (1, 1) if part.is_test else limits)
        return {
            name: Split(inputs[has_label & (purposes == i)], labels[purposes[has_label] == i])
            for i, name in enumerate(("test", "validation", "train"))
        }

    def _columns(self, part: Part) -> pa.Table:
        """Read a part's features and labels, or raise if they are not like the first file's."""
        names = [*self.features, self.label]
        with fsspec.open(part.file) as stream:
            table = _with_floats(pq.ParquetFile(stream).read_row_groups(part.row_groups, names))
        if absent := set(names).difference(table.column_names):
            raise DataError(
                part.file, f"it lacks the column {min(absent)!r}. Give all files the same."
            )
        for name in names:
            column, is_numeric = table[name], name != self.label or self.has_numeric_labels
            has_values = column.null_count < len(column)
            if has_values and _holds_numbers(column.type) != is_numeric:
                problem = f"its column {name!r} holds {column.type}, unlike that of other files"
                raise DataError(part.file, f"{problem}. Give all files the same.")
        return table


class Statistics(NamedTuple):
    """What the driver learns of one part."""

    checksum: int
    sizes: Counter[str]  # the rows for each purpose
    classes: list[Any]  # those that occur, up to one more than are allowed, or none for regression
    moments: Array  # the count, mean and squared deviations of each feature, and of any target
    samples: Split


@dataclass(frozen=True)
class Encoding:
    """How a part's rows become a model's inputs and targets."""

    layout: Layout
    input_scale: Scale
    input_shape: tuple[int, ...]
    classes: tuple[Any, ...]  # none for regression
    target_scale: Scale | None

    def stored(self, rows: Split) -> Split:
        """Return the rows as `TaskData` holds them. A gap gets the training mean."""
        inputs = np.where(np.isnan(rows.inputs), np.float32(self.input_scale.mean), rows.inputs)
        if self.target_scale:
            mean, std = self.target_scale
            labels = ((rows.labels[:, None] - mean) / std).astype(np.float32)
        else:
            labels = np.searchsorted(
                np.array(self.classes, object if rows.labels.dtype == object else None), rows.labels
            )
        return Split(inputs.reshape(-1, *self.input_shape), labels)

    def columns(self, purpose: str, part: Part) -> tuple[Array, Array]:
        """Return the standardised inputs and the targets of a part's rows for one purpose."""
        rows = self.stored(self.layout.read(part)[purpose])
        return self.input_scale.apply(rows.inputs), rows.labels


def is_data(relative: PurePath) -> bool:
    """Say whether a file in a data set's folder is not hidden, a marker or a description."""
    is_hidden = any(name.startswith((".", "_")) for name in relative.parts)
    return not is_hidden and relative.suffix not in (".md", ".txt", ".json", ".crc")


def list_parts(path: str) -> Listing:
    """Find the parts of the data set, and read its first rows."""
    system, root = fsspec.core.url_to_fs(path)
    parts, rows, heads = list[Part](), 0, dict[bool, pd.DataFrame]()
    titles, left_out = dict[str, None](), list[str]()
    for file, relative in _files(system, root).items():
        titles |= dict.fromkeys(_FOLDER_COLUMN.findall(relative))
        words = _FOLDER_COLUMN.sub("", relative)
        is_test = bool(_TEST.search(words))
        if VALIDATION.search(words) and not is_test and "train" not in words.lower():
            left_out.append(relative)
            continue
        with system.open(file) as stream:
            try:
                reader = pq.ParquetFile(stream)
            except ValueError:
                raise DataError(
                    file, "it is no Parquet file, or is damaged. Move it away."
                ) from None
            if not (values := reader.metadata.num_rows * len(reader.schema)):
                continue
            if is_test not in heads:
                head = _with_floats(pa.Table.from_batches([next(reader.iter_batches(1000))]))
                heads[is_test] = head.to_pandas(types_mapper={pa.bool_(): pd.BooleanDtype()}.get)
        groups, rows = reader.num_row_groups, rows + reader.metadata.num_rows
        chunks = np.array_split(range(groups), min(groups, math.ceil(4 * values / _PART_BYTES)))
        parts += [Part(system.unstrip_protocol(file), tuple(x.tolist()), is_test) for x in chunks]
    if not parts:
        found = "only validation files" if left_out else "no Parquet file with samples"
        raise DataError(path, f"the workers find {found} there. Check the path.")
    head = heads[min(heads)]
    return Listing(parts, rows, head, [x for x in titles if x not in head.columns], left_out)


def _files(system: Any, root: str) -> dict[str, str]:
    """Return the data files in a folder or pattern, each with its path within the data set."""
    if system.exists(root) or not fsspec.core.has_magic(root):
        top, matches = PurePath(root), [root]
    else:
        top, matches = PurePath(re.split(r"[*?[]", root)[0] + "_").parent, system.glob(root)
    if system.exists(f"{top}/_delta_log"):
        raise DataError(
            top, "it is a Delta table, whose files may hold deleted rows. Export it as Parquet."
        )
    relatives = {file: PurePath(file).relative_to(top) for file in sorted(_below(system, matches))}
    return {file: x.as_posix() for file, x in relatives.items() if is_data(x)}


def _below(system: Any, paths: list[str]) -> Iterator[str]:
    """Yield the files among `paths`, and those in the folders among them. Links are followed."""
    for path in paths:
        if system.isdir(path):
            yield from _below(system, system.find(path))
        elif system.isfile(path):
            yield path


def _with_floats(table: pa.Table) -> pa.Table:
    """Return the table with floats in its columns of decimals, and in those that have only gaps."""
    for index, field in enumerate(table.schema):
        if pa.types.is_decimal(field.type) or pa.types.is_null(field.type):
            table = table.set_column(index, field.name, table[index].cast(pa.float64()))
    return table


def _holds_numbers(kind: pa.DataType) -> bool:
    """Say whether a column of this type holds numbers or truth values."""
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)


def statistics(layout: Layout, regression: bool, samples: int, part: Part) -> Statistics:
    """Read a part, and return its statistics with that many of its training rows."""
    by_purpose, checksum, classes = layout.read(part), 0, set[Any]()
    for rows in by_purpose.values():
        checksum = zlib.crc32(np.ascontiguousarray(rows.inputs).data, checksum)
        checksum = zlib.crc32(repr(rows.labels.tolist()).encode(), checksum)
        classes.update([] if regression else rows.labels.tolist())
    train = by_purpose["train"]
    columns = [*train.inputs.T, *[train.labels] * regression]
    filled = (values[~np.isnan(values)].astype(float) for values in columns)
    moments = [(len(x), x.mean(), x.var() * len(x)) if len(x) else (0, 0, 0) for x in filled]
    return Statistics(
        checksum,
        Counter({name: len(rows.labels) for name, rows in by_purpose.items()}),
        list(classes)[: MOST_CLASSES + 1],
        np.array(moments, float).T,
        Split(train.inputs[:samples].copy(), train.labels[:samples].copy()),
    )
