"""Turning a table's columns into a model's inputs: filling in gaps, and encoding categories.

Fill values and categories come from the training samples alone.
"""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from impl.backend import Array
from impl.data.building import is_image_size
from impl.data.formats.tables import roles
from impl.data.formats.tables.table import Column, Table
from impl.data.labelled import DataError, hold_out, listed, warn
from impl.data.targets import COMMENT_ADVICE, MANY_CLASSES, respelling, with_comment

_MAX_CATEGORIES = 100  # A column with more keeps the most common, so that the inputs stay narrow.
_MIN_REPEATS = 3  # A word among numbers that occurs less often is a typo.
_MANY_GAPS = 0.1  # Beyond this share, gaps may well mean something, as "NA" does for North America.


@dataclass(frozen=True)
class _Feature:
    """A column of the training table with its counterpart for testing, and how to encode them."""

    columns: tuple[Column, ...]  # one for each table
    fill: float  # what replaces a missing value, if there is one: a number, or a category's index
    categories: tuple[str, ...] = ()  # those that get an input each, in sorted order

    def encode(self, column: Column, table: Table) -> list[Array]:
        """Return the inputs that one of the columns gives, each with a value for every row."""
        gaps = column.missing
        if self.categories:
            known = pa.array(self.categories, pa.large_string())
            # A category that training did not see is 0 in all the inputs.
            found = np.asarray(pc.index_in(column.strings(), known).fill_null(-1))
            indices = np.where(gaps, self.fill, found)
            return [indices == index for index in range(len(known))]
        table.check_numbers(column)
        return [np.where(gaps, self.fill, column.numbers) if gaps.any() else column.numbers]


def as_inputs(tables: list[Table], columns: list[list[Column]]) -> tuple[list[Array], bool]:
    """Return each table's inputs, made of its `columns`, and whether they cannot be pixels.

    The first table is for training. If it is alone, its hold-out is not learnt from.
    """
    features = _fit(tables, list(zip(*columns, strict=True)))
    firsts = [feature.columns[0] for feature in features]
    is_square, has_categories = is_image_size(len(firsts)), any(x.categories for x in features)
    is_mixed = has_categories or (is_square and not roles.are_alike(firsts))
    if not is_mixed and (is_square or all("pixel" in x.title.lower() for x in firsts)):
        _refuse_missing_pixels(tables, features)
    _record(tables[0], features)
    inputs = []
    for part, table in enumerate(tables):
        values = [x for each in features for x in each.encode(each.columns[part], table)]
        are_bytes = not is_mixed and all(each.dtype == np.uint8 for each in values)
        inputs.append(np.stack(values, 1, dtype=np.uint8 if are_bytes else np.float32))
    return inputs, is_mixed


def _fit(tables: list[Table], counterparts: list[tuple[Column, ...]]) -> list[_Feature]:
    """Fit a feature to each training column that can be one, and warn of those that cannot."""
    train, features, left_out = tables[0], [], defaultdict[str, list[str]](list)
    training = np.ones(len(train), bool)
    if len(tables) == 1:
        training[hold_out(len(train))[1]] = False
    for columns in counterparts:
        column = columns[0]
        rows = training & ~column.missing
        if reason := roles.why_no_feature(column, train) or (not rows.any() and "empty"):
            left_out[reason].append(str(column))
        elif _holds_categories(column, train):
            features.append(_Feature(columns, *_fit_categories(column, rows, train)))
        else:
            has_gaps = any(each.filled < len(each) for each in columns)
            mean = column.numbers[rows].mean(dtype=float) if has_gaps else np.nan
            features.append(_Feature(columns, mean))
            if roles.may_identify(column, train):
                doubt = f'{column} may hold identifiers. To leave it out, name it "id".'
                warn(train.source, doubt)
    for reason, names in left_out.items():
        train.note(f"Left out as {reason}", names)
        warn(train.source, f"left out as {reason}: {listed(names)}.")
    if not features:
        problem = "it has no features. Give numbers or categories that are not named as ids."
        raise DataError(train.source, problem)
    return features


def _holds_categories(column: Column, table: Table) -> bool:
    """Say whether a column holds text, or a few whole numbers and recurring words like "5+"."""
    if column.is_text or not column.words.any():
        return column.is_text
    is_typo = min(column.word_counts.values()) < _MIN_REPEATS
    if is_typo or column.has_fractions or column.distinct > MANY_CLASSES:
        return False
    row = int(column.words.argmax())
    warn(
        table.locate(row),
        f"{column} has {column.cell(row)[:40]!r} among its numbers, so its values are read as "
        "categories. If that stands for a missing value, leave its cells empty.",
    )
    return True


def _fit_categories(column: Column, rows: Array, table: Table) -> tuple[int, tuple[str, ...]]:
    """Find the categories in the masked `rows`. Return the most common one's index, and all."""
    counted = pc.value_counts(column.strings().filter(rows)).to_pylist()
    names = [x["values"] for x in sorted(counted, key=lambda x: (-x["counts"], x["values"]))]
    if len(names) > _MAX_CATEGORIES:
        kept = f"Only the {_MAX_CATEGORIES} most common are told apart."
        warn(table.source, f"{column} has {len(names)} categories. {kept}")
    if pair := respelling(names):
        doubt = f"has both {pair[0][:40]!r} and {pair[1][:40]!r}, which are read as two categories"
        warn(table.source, f"{column} {doubt}. If they are one, spell them alike.")
    if name := with_comment(names):
        doubt = f"has {name[:40]!r} as a category of its own, but that may end in a comment"
        warn(table.source, f"{column} {doubt}. {COMMENT_ADVICE}")
    categories = sorted(names[:_MAX_CATEGORIES])
    return categories.index(names[0]), tuple(categories)


def _refuse_missing_pixels(tables: list[Table], features: list[_Feature]) -> None:
    """Raise a `DataError` for a missing value, since a gap in an image is damage."""
    for feature in features:
        for table, column in zip(tables, feature.columns, strict=True):
            if (gaps := column.missing).any():
                raise DataError(
                    table.locate(int(gaps.argmax())),
                    f"a value is NaN or missing, in {column}. Fix or remove the sample. If the "
                    "columns are no pixels, give them names that say what they are.",
                )


def _record(table: Table, features: list[_Feature]) -> None:
    """Note in `table` which columns are encoded or filled in, and warn of those with many gaps."""
    done, sparse = defaultdict[str, list[str]](list), []
    for feature in features:
        column = feature.columns[0]
        if feature.categories:
            done["One-hot encoded"].append(f"{len(feature.categories)} categories in {column}")
        if gaps := sum(len(each) - each.filled for each in feature.columns):
            fill = "most common training category" if feature.categories else "training mean"
            done[f"Missing values filled with the {fill}"].append(f"{gaps} in {column}")
            if gaps > _MANY_GAPS * sum(map(len, feature.columns)):
                sparse.append(f"{gaps} in {column}")
    for heading, items in done.items():
        table.note(heading, items)
    if sparse:
        advice = "If a gap, NA or None means something there, write another value for it."
        warn(table.source, f"many missing values were filled in: {listed(sparse)}. {advice}")
