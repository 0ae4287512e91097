"""Reading the text of a table's cells: missing values, and numbers with either decimal mark."""

import re
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from impl.data.formats.tables.table import AMOUNT, Column, Table
from impl.data.labelled import DataError, warn

ERRORS = ("#n/a", "#div/0!", "#value!", "#ref!", "#num!", "#name?")  # of spreadsheets
MISSING = ("", "?", "na", "n/a", "n.a.", "<na>", "nan", "null", *ERRORS)  # in lower case
# These are missing values beside numbers or names, but are values beside signs such as "+".
_DASHES = ("-", "--", "\N{EN DASH}", "\N{EM DASH}", ".")
GAPS = (*_DASHES, "none")  # These are missing values in a column of numbers.
_NUMBER = "(?i)^[-+]?(inf|infinity|([0-9]+[.,]?[0-9]*|[.,][0-9]+)(e[-+]?[0-9]+)?)$"
_MAYBE_GROUPED = "^[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}$"


def is_number(cell: str) -> bool:
    """Say whether one cell is a number, even one with a unit or grouped digits."""
    return bool(re.match(_NUMBER, cell) or re.match(AMOUNT, cell))


def is_word(cell: str) -> bool:
    """Say whether one cell is neither a number nor a missing value."""
    return cell.lower() not in MISSING and not is_number(cell)


def text_column(position: int, title: str, cells: pa.Array) -> Column:
    """Make a column of cells that came as text. A comma in a number is taken as a decimal mark."""
    text = _without(pc.utf8_trim_whitespace(cells), MISSING)
    valid = pc.if_else(pc.match_substring_regex(text, _NUMBER), text, None)
    numbers = pc.replace_substring(valid, ",", ".").cast(pa.float64())
    without_gaps = _without(text, GAPS)
    column = Column(position, title, numbers.to_numpy(zero_copy_only=False), without_gaps)
    if column.filled and not column.is_text:
        return column
    has_names = pc.any(pc.match_substring_regex(text, r"\pL\pL")).as_py()
    return replace(column, text=_without(text, _DASHES) if has_names else text)


def check_decimal_marks(table: Table, usual_mark: str = ".") -> None:
    """Refuse a table in which "1,234" may be over a thousand, and warn if "1.234" may be.

    `usual_mark` is the decimal mark that the file's format suggests. A comma is also accepted if
    some number, such as 1,5, shows that it does not group thousands.
    """
    (points, is_point_proven), (commas, is_comma_proven) = (_marked(x, table) for x in ".,")
    doubt = (
        "a mark may group thousands or begin a fraction. Save numbers without grouping, and with a "
        "decimal point."
    )
    if commas:
        has_points = points or any(x.text is None and x.has_fractions for x in table.columns)
        if has_points or not (usual_mark == "," or is_comma_proven):
            examples = " and ".join(text for _, text in commas[:1] + points[:1])
            raise DataError(table.locate(commas[0][0]), f"in {examples}, {doubt}")
    elif points and usual_mark == "," and not is_point_proven:
        warn(table.locate(points[0][0]), f"{points[0][1]} was read as a fraction, but {doubt}")


def _marked(mark: str, table: Table) -> tuple[list[tuple[int, str]], bool]:
    """Find the numbers that are written with `mark`.

    Return the row and the text of each column's first, and whether any of the numbers has the mark
    in a place where it cannot group thousands.
    """
    firsts, is_decimal = [], False
    for column in (x for x in table.columns if x.text is not None and not x.is_text):
        rows = column.matches(re.escape(mark)) & ~column.words
        if rows.any():
            firsts.append((row := int(rows.argmax()), column.cell(row)))
            is_decimal |= bool((rows & ~column.matches(_MAYBE_GROUPED)).any())
    return firsts, is_decimal


def _without(text: pa.Array, values: tuple[str, ...]) -> pa.Array:
    """Return `text` with null in place of each of `values`, in any letter case."""
    return pc.if_else(pc.is_in(pc.ascii_lower(text), pa.array(values)), None, text)
