"""Choosing the column of a table that holds the labels."""

import numpy as np

from impl.data.building import is_image_size
from impl.data.formats.tables.roles import (
    all_differ,
    are_alike,
    is_named_as_id,
    title_words,
    why_no_feature,
)
from impl.data.formats.tables.table import Column, Table
from impl.data.labelled import DataError, LabelColumn, listed, warn
from impl.data.targets import MANY_CLASSES

# The titles that mark the labels, in order of preference.
_LABEL_NAMES = ("label", "labels", "class", "target", "y")
_LABEL_IDS = ("class id", "label id")
_OPTION = "Choose with the option label, by a column's name or its position from 0"


def is_label_name(title: str, label: str | int | None) -> bool:
    """Say whether `title` is the user's `label`, or a usual name for the labels."""
    is_given = isinstance(label, str) and _folded(title) == _folded(label)
    return is_given or _label_name(title) in (*_LABEL_NAMES, *_LABEL_IDS)


def choose_labels(
    table: Table, label: str | int | None, regression: bool
) -> tuple[Column, LabelColumn]:
    """Return the column of labels, and how it was chosen.

    It is the user's `label`, or else a column with a known name, or else a guess for classes.
    """
    if label is not None:
        column = _given_column(table, label)
        return column, LabelColumn(str(column), is_given=True, keeps_numbers=False)
    if named := _named_columns(table):
        usual = [column for column in named if _label_name(column.title) in _LABEL_NAMES]
        if len(usual) > 1:
            _warn_of_rivals(table, usual)
        return named[0], LabelColumn(str(named[0]), is_given=False, keeps_numbers=bool(usual))
    usable = [column for column in table.columns if not why_no_feature(column, table)]
    if regression:
        numeric = [column for column in reversed(usable) if not column.is_text]
        raise _undecided(table, "no column is named as the target", numeric)
    column = _guess(table, usable)
    keeps_numbers = column is _leading(table)
    return column, LabelColumn(str(column), is_given=False, keeps_numbers=keeps_numbers)


def _given_column(table: Table, label: str | int) -> Column:
    """Return the column with the title or at the position `label`."""
    count = len(table.columns)
    if not isinstance(label, str):
        if not -count <= label < count:
            problem = f"label {label} is out of range: its {count} columns are 0 to {count - 1}."
            raise DataError(table.source, problem)
        return table.columns[label]
    alike = [x for x in table.columns if _folded(x.title) == _folded(label) != ""]
    found = [column for column in alike if column.title == label.strip()] or alike
    if len(found) == 1:
        return found[0]
    cause = f"its columns are {listed([repr(x.title[:40]) for x in table.columns])}"
    raise DataError(
        table.source,
        f"it has {len(found) or 'no'} columns named {label!r}: "
        f"{cause if table.has_header else 'it has no header'}. {_OPTION}.",
    )


def _named_columns(table: Table) -> list[Column]:
    """List the columns whose titles mark them as the labels, in order of preference."""
    titles = [_label_name(column.title) for column in table.columns]
    names = [name for name in (*_LABEL_NAMES, *_LABEL_IDS) if name in titles]
    if "x" in titles and "y" in names:  # Beside "x", "y" is a coordinate.
        names.remove("y")
    if names and titles.count(names[0]) > 1:
        raise DataError(table.source, f'it has two columns named "{names[0]}". Rename one.')
    return [table.columns[titles.index(name)] for name in names]


def _guess(table: Table, usable: list[Column]) -> Column:
    """Return a lone column of text at either end, or else the first if it can hold classes.

    It warns if another of the `usable` columns could be meant.
    """
    first, texts = _leading(table), [column for column in usable if column.is_text]
    ends = usable[:1] + usable[-1:]
    candidates = _candidates(table, usable, first)
    if len(texts) == 1 and texts[0] in ends:
        guess = texts[0]
    elif cause := _why_a_feature(table, first):
        raise _undecided(table, f"it has no labels: {cause}", candidates)
    elif not texts and (_passes_for_classes(first) or candidates == [first]):
        guess = first
    else:
        raise _undecided(table, "no column is named as the labels", candidates)
    rivals = [
        column
        for column in candidates
        if column is not guess and (column in ends or column.distinct <= guess.distinct)
    ]
    if rivals or guess not in usable:  # A first column of dates is a doubtful guess in any case.
        _warn_of_rivals(table, [guess, *rivals])
    return guess


def _warn_of_rivals(table: Table, columns: list[Column]) -> None:
    """Warn that the labels are from the first of `columns`, and say how to choose another."""
    doubt = f"the labels were taken from {columns[0]}, but another column could be meant"
    warn(table.source, f"{doubt}. {_OPTION}: {_choices(table, columns)}.")


def _candidates(table: Table, usable: list[Column], first: Column) -> list[Column]:
    """List the columns that could hold classes: those at the ends first, then the least varied."""
    rest = [column for column in usable if column is not first and not column.is_text]
    pixels: set[Column] = set()
    if table.has_header and len(rest) > 1 and are_alike(rest):
        pixels = set(rest)
    elif not table.has_header and is_image_size(len(rest)):
        pixels = set(rest[:-1] if rest[-1].distinct <= MANY_CLASSES else rest)
    found = [column for column in usable if column not in pixels and _could_be_classes(column)]
    return sorted(found, key=lambda x: (x not in (usable[0], usable[-1]), x.distinct))


def _leading(table: Table) -> Column:
    """Return the first column after any index and any column named "id"."""
    skipped = is_named_as_id(table.columns[0], table)
    rest = [x for x in table.columns[skipped:] if x.title.lower() not in ("id", "unnamed: 0")]
    return (rest or table.columns)[0]


def _why_a_feature(table: Table, first: Column) -> str | None:
    """Return the reason why the `first` column is one more feature, if there is one."""
    columns = table.columns[table.columns.index(first) :]
    is_named = bool(first.title) and not first.title.isdecimal()
    if is_named and len(columns) > 1 and are_alike(columns[:2]):
        return "its first column is named like the features after it"
    if not is_named and is_image_size(len(columns)):
        return f"its {len(columns)} columns are just those of a square image"
    return None


def _passes_for_classes(column: Column) -> bool:
    """Say whether a column holds repeated words, or mostly whole numbers that count from 0."""
    numbers = column.numbers[~np.isnan(column.numbers)]
    small = (numbers >= 0) & (numbers < max(10, 2 * column.distinct)) & (numbers % 1 == 0)
    is_plausible = column.words.mean() > 0.5 or 10 * small.sum() > 9 * len(numbers)
    return is_plausible and not all_differ(column)


def _could_be_classes(column: Column) -> bool:
    """Say whether a column holds words or whole numbers, which repeat as classes do."""
    is_discrete = column.is_text or not column.has_fractions
    return is_discrete and 2 <= column.distinct <= len(column) / 2


def _undecided(table: Table, cause: str, candidates: list[Column]) -> DataError:
    """Make the error for a table whose labels cannot be found, which lists the `candidates`."""
    if candidates:
        return DataError(table.source, f"{cause}. {_OPTION}: {_choices(table, candidates)}.")
    return DataError(
        table.source,
        f"{cause}, and no column looks like classes. {_OPTION}, and set task: regression if it "
        "holds measurements. If this is a test file without labels, give the path of the training "
        "file to hold out a part of it.",
    )


def _choices(table: Table, columns: list[Column]) -> str:
    """List the value of `label` that chooses each of `columns`, with its number of values."""

    def choice(column: Column) -> str:
        position = -1 if column is table.columns[-1] else table.columns.index(column)
        return f"label={column.title[:40] or position!r} ({column.distinct} values)"

    return listed([choice(column) for column in columns], most=5)


def _label_name(title: str) -> str:
    """Return a title in the form in which it is compared with the usual names for labels."""
    if title_words(title) in _LABEL_IDS:
        return title_words(title)
    return title.lower()


def _folded(name: str) -> str:
    """Return a name without case or a leading #, which a header that is a comment has lost."""
    return (name.strip().lstrip("# ") or name.strip()).casefold()
