"""Parquet data sets that stay on the cluster: a folder of parts, or a pattern of files.

Only the workers open the files. The driver gets their statistics, and a few samples on which it
tries the model and checks parity.
"""

import functools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import dask.bag
import numpy as np

from harness.tasks.data import Array, TaskData
from harness.tasks.parquet_parts import (
    MOST_CLASSES,
    Encoding,
    Layout,
    Listing,
    Statistics,
    is_data,
    list_parts,
    statistics,
)
from impl.data.building import is_image_size
from impl.data.formats.tables import frames, roles
from impl.data.formats.tables.labels import choose_labels, is_label_name
from impl.data.labelled import HELD_OUT, DataError, Scale, Split, listed, warn
from impl.data.targets import MANY_CLASSES
from impl.train.cluster_data.collection import Collection
from impl.train.cluster_data.feeder import Feeder
from impl.train.sources.windows import WINDOW_MB

R = TypeVar("R")

_SAMPLES = 4096  # about how many rows the driver gets


def is_partitioned(folder: Path) -> bool:
    """Say whether a folder holds one Parquet data set in parts, and not a table or two."""
    files = [x for x in folder.rglob("*") if x.is_file() and is_data(x.relative_to(folder))]
    is_pair = len(files) == 2 and any("train" in file.name.lower() for file in files)
    return (
        len(files) > 1
        and not is_pair
        and all(x.suffix in (".parquet", ".parq", ".pq") for x in files)
    )


def read_parquet(
    feeder: Feeder, path: str, label: str | int | None, regression: bool, validation: float | None
) -> TaskData:
    """Survey a Parquet data set with the feeder's workers, and offer its parts to the ranks."""

    def on_workers(function: Callable[[Any], R], items: Sequence[Any]) -> list[R]:
        return feeder.map(lambda result: result, _collection(path, items, function))

    (listing,) = on_workers(list_parts, [path])
    parts, has_test = listing.parts, any(part.is_test for part in listing.parts)
    _check_what_is_left_out(listing, path, label, has_test)
    features, target, is_image = _choose_columns(listing.head, path, label, regression)
    is_numeric = listing.head.rename(columns=str)[target].dtype.kind in "biuf"
    layout = Layout(features, target, is_numeric, 0 if has_test else HELD_OUT, validation or 0)
    rows_each = -(-_SAMPLES // len(parts))
    found = on_workers(functools.partial(statistics, layout, regression, rows_each), parts)
    sizes = sum((each.sizes for each in found), Counter[str]())
    purposes = ["train", "test", *["validation"] * bool(validation)]
    if empty := [purpose for purpose in purposes if not sizes[purpose]]:
        raise DataError(path, f"it has no samples for its {empty[0]} part. Give more of them.")
    encoding = _fit_encoding(layout, found, is_image, regression)
    if not regression:
        _check_classes(encoding.classes, path, target)

    sources = {}
    for purpose in purposes:
        own = [part for part in parts if part.is_test == (has_test and purpose == "test")]
        survey = feeder.offer(_collection(path, own, functools.partial(encoding.columns, purpose)))
        sources[purpose] = survey.source(WINDOW_MB)
        if purpose == "train" and survey.is_sorted(sources[purpose], replicas=1):
            warn(path, "it is sorted by its labels, which can cost accuracy. Shuffle its rows.")
    inputs, labels = zip(*((x.samples.inputs, x.samples.labels) for x in found), strict=True)
    samples = encoding.stored(Split(np.concatenate(inputs), np.concatenate(labels)))
    counted = sum(each.moments[0, : len(features)].sum() for each in found)
    gaps = int(sizes["train"] * len(features) - counted)
    unlabelled = listing.rows - sizes.total()
    sentences = [
        f"{listed([f'{sizes[x]} {x}' for x in purposes])} samples of shape {encoding.input_shape}.",
        f"They stay on the workers, in {len(parts)} Parquet parts. The labels are in {target!r}.",
        f"No file is for testing, so {HELD_OUT:.0%} of the rows are a hold-out." * (not has_test),
        f"Missing values filled with the training mean: {gaps} for training." * bool(gaps),
        f"Rows left out for want of a label: {unlabelled}." * bool(unlabelled),
    ]
    return TaskData(
        samples,
        samples,
        len(encoding.classes) or 1,
        " ".join(filter(None, sentences)),
        class_names=tuple(map(str, encoding.classes)),
        held_out=not has_test,
        input_scale=encoding.input_scale,
        target_scale=encoding.target_scale,
        on_cluster=sources,
        checksums=tuple(each.checksum for each in found),
    )


def _check_what_is_left_out(
    listing: Listing, path: str, label: str | int | None, has_test: bool
) -> None:
    """Warn of the columns and files that are not read, or raise if they are needed."""
    if titles := listing.folder_columns:
        for title in titles:
            is_given = title.casefold() == str(label).casefold()
            if is_given or (label is None and is_label_name(title, None)):
                problem = f"{title!r} is only in the names of its folders, which are not read"
                raise DataError(path, f"{problem}. Write the files with the labels in a column.")
        warn(path, f"left out as columns in folder names: {listed(list(map(repr, titles)))}.")
    if files := listing.validation_files:
        if not has_test:  # A hold-out would silently take their place.
            problem = f"{files[0]} looks like a test part, but cannot be used as one"
            raise DataError(path, f'{problem}. Put "test" in its name, or move it away.')
        warn(path, f"left out as validation files: {listed(files, most=3)}.")


def _check_classes(classes: Sequence[Any], path: str, title: str) -> None:
    """Raise unless the values in the column of labels can be classes."""
    if not 1 < len(classes) <= MOST_CLASSES:
        problem = f"does not have 2 to {MOST_CLASSES} classes"
    elif len(classes) > MANY_CLASSES and any(isinstance(x, float) and x % 1 for x in classes):
        problem = "holds measurements, which are no classes"
    else:
        return
    raise DataError(path, f"{title!r} {problem}. Give another label, or task: regression.")


def _fit_encoding(
    layout: Layout, found: Sequence[Statistics], is_image: bool, regression: bool
) -> Encoding:
    """Pool the parts' statistics. The pixels of an image share one mean and one deviation."""
    width = len(layout.features)
    inputs, targets = np.split(np.stack([each.moments for each in found], 1), [width], axis=2)
    return Encoding(
        layout,
        _pooled(inputs.reshape(3, -1) if is_image else inputs),
        (1, math.isqrt(width), math.isqrt(width)) if is_image else (width,),
        tuple(sorted(set().union(*(each.classes for each in found)))),
        _pooled(targets) if regression else None,
    )


def _collection(path: str, items: Sequence[Any], convert: Callable[[Any], Any]) -> Collection:
    """Return a collection with a partition for each item, which a worker makes by `convert`."""
    bag = dask.bag.from_sequence(items, partition_size=1)
    return Collection(path, [bag], functools.partial(_of_only_item, convert))


def _of_only_item(convert: Callable[[Any], R], values: Sequence[Any]) -> R:
    """Convert the one item in a partition of a bag."""
    return convert(values[0][0])


def _choose_columns(
    head: Any, path: str, label: str | int | None, regression: bool
) -> tuple[tuple[str, ...], str, bool]:
    """Return the titles of the features and of the labels, and whether the features are pixels."""
    table = frames.from_frame(head, path)
    target, _ = choose_labels(table, label, regression)
    others = [column for column in table.columns if column is not target]
    if unused := [x for x in others if roles.is_named_as_id(x, table) or roles.holds_dates(x)]:
        warn(path, f"left out as identifiers or dates: {listed(list(map(str, unused)))}.")
    features = [column for column in others if column not in unused]
    for column in (*features, *[target] * regression):
        if head.dtypes.iloc[column.position].kind not in "biuf":
            problem = f"{column} holds text, but a data set in parts must have numbers"
            raise DataError(path, f"{problem}. Encode that column, or drop it.")
    if not features:
        raise DataError(path, "it has no features. Give them beside the labels.")
    titles = tuple(str(head.columns[column.position]) for column in (*features, target))
    return titles[:-1], titles[-1], is_image_size(len(features)) and roles.are_alike(features)


def _pooled(moments: Array) -> Scale:
    """Combine the parts' counts, means and squared deviations. A deviation of zero becomes 1."""
    counts, means, squares = moments
    total = np.maximum(counts.sum(0), 1)
    mean = (counts * means).sum(0) / total
    std = np.sqrt((squares + counts * (means - mean) ** 2).sum(0) / total)
    return Scale(mean, np.where(std > np.finfo(np.float32).tiny, std, 1))
