"""Turning a file's labels into targets: class indices with their names, or measurements.

Each function takes the training split, followed by the test split if there is one.
"""

import re
import unicodedata
from collections.abc import Collection, Iterable
from dataclasses import replace

import numpy as np

from impl.backend import Array
from impl.data.labelled import DataError, RawSplit, listed, warn

MANY_CLASSES = 20  # Beyond this many, labels that hardly repeat are ids or measurements.
COMMENT_ADVICE = "A comment needs a line of its own, which starts with # and a space."
_RARE = 5  # A class is rare if the others have this many times its samples.
_MAX_TYPOS = 3
_REGRESSION = "To predict measurements, set task: regression (regression=True in data.load)."


def as_measurements(raws: list[RawSplit]) -> list[Array]:
    """Return each split's labels as float32 of shape (N, K), for regression."""
    targets: list[Array] = []
    for raw in raws:
        if raw.labels.dtype.kind not in "biuf" or raw.labels.ndim not in (1, 2):
            raise _wrong_array(raw, "For regression, give a number or a row of them per sample.")
        values = np.ascontiguousarray(raw.labels.reshape(len(raw.labels), -1), np.float32)
        if targets and values.shape[1] != targets[0].shape[1]:
            raise _wrong_array(raw, f"Give {targets[0].shape[1]} per sample, as for training.")
        if (faulty := ~np.isfinite(values).all(1)).any():
            where = raw.places.locate(raw.labels_file, int(faulty.argmax()))
            raise DataError(where, "its target is NaN or infinite. Fix or remove the sample.")
        targets.append(values)
    if len(targets[0]) < 2:
        raise DataError(raws[0].labels_file, "it has only one sample. Give more.")
    return targets


def as_classes(raws: list[RawSplit]) -> tuple[list[Array], tuple[str, ...]]:
    """Return each split's labels as int64 class indices, and the name of each class.

    The training split decides the classes. Labels that cannot be classes raise `DataError`.
    """
    raws = [replace(raw, labels=_one_per_sample(raw)) for raw in raws]
    if are_names := any(raw.labels.dtype.kind == "U" for raw in raws):
        raws = [replace(raw, labels=raw.labels.astype(str)) for raw in raws]
    train = raws[0]
    known, counts = np.unique(train.labels, return_counts=True)
    if len(known) < 2:
        raise _no_labels(train, f"all are {_spelling(train, known[0])}")
    classes = _named_classes(raws, known) if are_names else _numbered_classes(raws, known, counts)
    lone = known[counts == 1]
    if evidence := _scarcity(counts):
        warn(train.labels_file, f"{evidence}, so they may be no classes. {_REGRESSION}")
    elif lone.size and np.median(counts) >= _RARE:
        warn(
            train.places.locate(train.labels_file, int((train.labels == lone[0]).argmax())),
            "these classes have one sample each, so check that they are no mistakes: "
            f"{listed([_spelling(train, label)[:40] for label in lone])}.",
        )
    indices = [np.searchsorted(classes, raw.labels).astype(np.int64) for raw in raws]
    return indices, tuple(_spelling(train, label) for label in classes)


def respelling(names: Iterable[str]) -> tuple[str, str] | None:
    """Return two of `names` that differ only in case, Unicode form, or outer dots and spaces.

    They probably mean one thing. Single letters are exempt, since "a" and "A" may well be two.
    """
    seen: dict[str, str] = {}
    for name in names:
        plain = unicodedata.normalize("NFKC", name).casefold().strip(" .")
        if len(plain) > 1 and seen.setdefault(plain, name) != name:
            return seen[plain], name
    return None


def with_comment(names: Collection[str]) -> str | None:
    """Return one of `names` that is another followed by a comment, as `cat # unsure` is."""
    stems = {name: re.split(r"\s+#", name)[0] for name in names if "#" in name}
    known = set(names)
    return next((name for name, stem in stems.items() if stem != name and stem in known), None)


def one_class_each(labels: Array) -> Array:
    """Turn a column of classes, or one-hot rows, into a class for each sample."""
    if labels.shape[1:] == (1,):
        return labels[:, 0]
    is_one_hot = labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all()
    return labels.argmax(1) if is_one_hot else labels


def _one_per_sample(raw: RawSplit) -> Array:
    """Return the labels as a vector of numbers or texts. One-hot rows become class indices."""
    labels = one_class_each(raw.labels)
    if labels.ndim != 1 or labels.dtype.kind not in "biufSU":
        raise _wrong_array(raw, f"Give one class per sample. {_REGRESSION}")
    if labels.dtype.kind == "S":
        return np.strings.decode(labels, "utf-8", "backslashreplace")
    return labels


def _named_classes(raws: list[RawSplit], known: Array) -> Array:
    """Check the sorted names `known` of the training labels, and return them as the classes."""
    if len(known) == len(raws[0].labels) > MANY_CLASSES:
        raise _no_labels(raws[0], "no two samples share one")
    if pair := respelling(known.tolist()):
        _refuse(raws[0], raws[0].labels == pair[1], f"is also spelt {pair[0]!r}")
    if name := with_comment(known.tolist()):
        doubt = "is a class of its own, but may end in a comment"
        where, finding = _first_fault(raws[0], raws[0].labels == name, doubt)
        warn(where, f"{finding}. {COMMENT_ADVICE}")
    _refuse(raws[-1], ~np.isin(raws[-1].labels, known), "is not among the training labels")
    return known


def _numbered_classes(raws: list[RawSplit], known: Array, counts: Array) -> Array:
    """Check the sorted numbers `known` of the training labels, and return each class's number.

    `counts` says how often each occurs. Whole numbers that fill more than half of the range from 0
    are their own class indices, so some classes may be empty.
    """
    train, test = raws[0], raws[-1]
    _refuse(train, ~np.isfinite(train.labels), "is not a whole number, so it is no class")
    _refuse_measurements(train, known, counts)
    _check_for_strays(train, known.astype(float), counts)
    fills_a_gap = (test.labels % 1 == 0) & (test.labels >= 0) & (test.labels <= known[-1])
    _refuse(
        test,
        ~(np.isin(test.labels, known) | fills_a_gap),
        f"is out of range: it is not among the training labels, which go up to {known[-1]:g}",
    )
    used = np.union1d(known, test.labels)
    is_dense = not (used % 1).any() and used[0] >= 0 and 2 * len(used) > int(used[-1]) + 1
    if is_dense and (train.column is None or train.column.keeps_numbers):
        return np.arange(int(used[-1]) + 1).astype(used.dtype)
    return used


def _refuse_measurements(raw: RawSplit, known: Array, counts: Array) -> None:
    """Raise if the labels are plainly measurements or ids: fractions, or far apart and scarce."""
    is_many = len(known) > MANY_CLASSES
    if is_many or (counts[known % 1 != 0] == 1).any():
        _refuse(raw, raw.labels % 1 != 0, "is not a whole number, so it is no class", _REGRESSION)
    if is_many and len(known) == len(raw.labels):
        raise _no_labels(raw, "no two samples share one", _REGRESSION)
    if (evidence := _scarcity(counts)) and float(known[-1]) - float(known[0]) >= 2 * len(known):
        raise _no_labels(raw, evidence, _REGRESSION)


def _scarcity(counts: Array) -> str | None:
    """Return a clause that says so if there are many labels, and over a fifth occur only once."""
    lone = np.count_nonzero(counts == 1)
    if len(counts) > MANY_CLASSES and _RARE * lone > len(counts):
        return f"{lone} of the {len(counts)} different labels occur only once"
    return None


def _check_for_strays(raw: RawSplit, known: Array, counts: Array) -> None:
    """Look for rare labels outside a run of consecutive ones, such as a 255 among digits.

    A few are refused as typos. More, or those in a column that the user chose, get a warning.
    """
    runs = np.cumsum((np.diff(known, prepend=known[0]) != 1) | (known == 0))
    usual = runs == runs[counts.argmax()]
    first, last = known[usual][[0, -1]]
    strays = (known > last) | (known < min(first, 0))
    total = counts[strays].sum()
    if first == last or not 0 < _RARE * total <= min(counts[usual].min(), np.median(counts)):
        return
    faulty = np.isin(raw.labels, known[strays])
    problem = f"is out of range: most training labels go from {first:g} to {last:g}"
    if total <= _MAX_TYPOS and not (raw.column and raw.column.is_given):
        _refuse(raw, faulty, problem)
    where, finding = _first_fault(raw, faulty, problem)
    warn(where, f"{finding}. It is a class of its own.")


def _spelling(raw: RawSplit, label: np.generic) -> str:
    """Return a label as its file spells it. If that is not known, 3.0 is spelt 3."""
    if isinstance(label, str):
        return str(label)
    spellings = raw.column.spellings if raw.column else {}
    return spellings.get(label.item(), str(label).removesuffix(".0"))


def _first_fault(raw: RawSplit, faulty: Array, problem: str) -> tuple[str, str]:
    """Return the place of the first sample that `faulty` marks, and a clause on its label."""
    sample = int(faulty.argmax())
    text = _spelling(raw, label := raw.labels[sample])[:40]
    shown = repr(text) if isinstance(label, str) else text
    return raw.places.locate(raw.labels_file, sample), f"the label {shown} {problem}"


def _refuse(raw: RawSplit, faulty: Array, problem: str, *advice: str) -> None:
    """Raise a `DataError` for the first sample that the mask `faulty` marks, if there is one."""
    if faulty.any():
        where, finding = _first_fault(raw, faulty, problem)
        raise DataError(where, " ".join([f"{finding}.", _remedy(raw), *advice]))


def _no_labels(raw: RawSplit, evidence: str, *advice: str) -> DataError:
    """Make the error for labels that are probably something else."""
    problem = f"it seems to have no labels: {evidence}."
    return DataError(raw.labels_file, " ".join([problem, _remedy(raw), *advice]))


def _wrong_array(raw: RawSplit, remedy: str) -> DataError:
    """Make the error for an array of labels with the wrong type or shape."""
    found = f"{raw.labels.dtype} of shape {raw.labels.shape}"
    return DataError(raw.labels_file, f"its labels are {found}. {remedy}")


def _remedy(raw: RawSplit) -> str:
    """Return the advice in an error about labels. For a table, it names their column."""
    if raw.column is None:
        return "Fix the labels."
    return f"Fix {raw.column.name}, or choose the column of labels with the option label."
