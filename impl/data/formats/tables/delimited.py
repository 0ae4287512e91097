"""Reading CSV files, as programs and spreadsheets save them. pyarrow parses, in chunks of rows."""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from impl.backend import Array
from impl.data.building import narrowed
from impl.data.formats.tables.cells import MISSING, check_decimal_marks, is_word, text_column
from impl.data.formats.tables.labels import is_label_name
from impl.data.formats.tables.layout import Layout, split, trimmed
from impl.data.formats.tables.lines import Lines, NumberedLine
from impl.data.formats.tables.table import Column, Table
from impl.data.labelled import DataError, Places, warn
from impl.data.targets import COMMENT_ADVICE

_CHUNK_VALUES = 2**20  # About this many values are parsed at once.
_ROW_COST = 16  # A line in a chunk takes about as much memory as this many values.
_MAX_EXACT = 2**24  # float32 cannot tell larger whole numbers apart.
_NULLS = [*{spell(x) for x in MISSING for spell in (str.lower, str.upper)}, "NaN"]
_PLAIN_NUMBER = re.compile(r"[-+]?[0-9.]*[0-9][0-9.]*([eE][-+]?[0-9]+)?")


def read(file: Path, label: str | int | None) -> Table:
    """Read a CSV file. `label` is the user's choice of a column, which helps to find the header."""
    try:
        lines = Lines(file, label)
        layout = lines.layout
        table = _parse_compactly(lines, _plain_columns(layout, label))
    except (csv.Error, pa.ArrowInvalid) as error:
        cause = repr(str(error)[:80])
        raise DataError(file, f"it is not a CSV file ({cause}). Save it as one.") from None
    lines.report(table)
    first = [column.cell(0) for column in table.columns]
    if not layout.header and first == list(map(str, range(len(first)))):
        doubt = "it was read as a sample, but may be a header of column numbers. If so, remove it."
        warn(table.locate(0), doubt)
    # Semicolons separate values in the locales that write a decimal comma.
    check_decimal_marks(table, "," if layout.delimiter == ";" else ".")
    return table


def _plain_columns(layout: Layout, label: str | int | None) -> list[int]:
    """List the columns that pyarrow can convert as it parses, so that their text is never held.

    Their first cells are plain numbers. A column that may hold classes is not among them, so that
    the classes can be named as the file spells them.
    """
    columns = list(itertools.zip_longest(*layout.samples, fillvalue=""))[: layout.width]
    if any(re.fullmatch(r"[-+\d.]*\d,\d+", cell) for cells in columns for cell in cells):
        return []  # With commas in some numbers, a point in others may group thousands.

    def is_plain(position: int, cells: tuple[str, ...]) -> bool:
        is_named = layout.header and is_label_name(layout.header[position], label)
        is_likely = is_named or position == 0 or label in (position, position - layout.width)
        is_grouped = layout.delimiter == ";" and any("." in cell for cell in cells)
        is_numeric = all(x.lower() in MISSING or _PLAIN_NUMBER.fullmatch(x) for x in cells)
        return is_numeric and not (is_likely or is_grouped)

    return [position for position, cells in enumerate(columns) if is_plain(position, cells)]


def _parse_compactly(lines: Lines, plain: list[int]) -> Table:
    """Parse the columns `plain` as bytes, or else as numbers, or else as text like the others."""
    # Between semicolons, a point may group thousands, so its number is kept as text.
    for number in (pa.uint8(), pa.int64() if lines.layout.delimiter == ";" else pa.float64()):
        with suppress(pa.ArrowInvalid):
            return _parse(lines, dict.fromkeys(plain, number))
    return _parse(lines, {})


def _parse(lines: Lines, plain: dict[int, pa.DataType]) -> Table:
    """Parse the samples, with numbers of the given types in the columns `plain`, and else text."""
    file, layout = lines.file, lines.layout
    types = {str(i): plain.get(i, pa.large_string()) for i in range(layout.width)}
    options = (
        pyarrow.csv.ReadOptions(column_names=list(types), use_threads=False, block_size=2**30),
        pyarrow.csv.ParseOptions(delimiter=layout.delimiter, newlines_in_values=True),
        pyarrow.csv.ConvertOptions(column_types=types, null_values=_NULLS),
    )
    texts: dict[int, list[pa.Array]] = {i: [] for i in {*range(layout.width)} - {*plain}}
    blocks, places, rows = [], [], 1 + _CHUNK_VALUES // (layout.width + _ROW_COST)
    with closing(iter(lines)) as filled:
        records = _records(filled, layout, file)
        while chunk := list(itertools.islice(records, rows)):
            content = "".join(text for _, text in chunk).encode()
            parsed = pyarrow.csv.read_csv(pa.BufferReader(content), *options)
            places.append(np.array([line for line, _ in chunk]))
            blocks.append(_as_block(parsed.select(list(plain))))
            for position, pieces in texts.items():
                pieces += parsed[position].chunks
    if not places:
        raise lines.no_samples()
    numbers = dict(zip(plain, np.concatenate(blocks, axis=1), strict=True))
    blocks.clear()
    pa.default_memory_pool().release_unused()
    columns = [
        Column(i, title, numbers[i])
        if i in numbers
        else text_column(i, title, pa.concat_arrays(texts.pop(i)))
        for i, title in enumerate(layout.header or [""] * layout.width)
    ]
    return Table(file, columns, Places("{}:{}", np.concatenate(places)))


def _as_block(numbers: pa.Table) -> Array:
    """Return columns of numbers as the rows of one array, in as small a type as suits them."""
    if not numbers.num_columns:
        return np.empty((0, 0))
    (batch,) = numbers.combine_chunks().to_batches()
    has_gaps = any(column.null_count for column in batch.columns)
    block = batch.to_tensor(null_to_nan=has_gaps, row_major=False).to_numpy().T
    return block if np.fmax.reduce(block, None) > _MAX_EXACT else narrowed(block)


def _records(lines: Iterator[NumberedLine], layout: Layout, file: Path) -> Iterator[NumberedLine]:
    """Yield each sample's first line number, and its text with exactly `layout.width` cells.

    Repeats of the header, as in files that were joined, are skipped.
    """
    delimiter, header = layout.delimiter, None
    # If no quotes enclose a delimiter or a line break, counting the delimiters counts the cells.
    simply_quoted = re.compile(f'[^"]*+(?:(?<! )"[^"{delimiter}]*+"[^"]*+)*+')
    for index, (number, line) in enumerate(lines):
        if index < layout.start:
            header = line if layout.header else None
        elif line.lstrip("\ufeff") != header:
            is_even = line.count(delimiter) + 1 == layout.width
            if not is_even or ('"' in line and not simply_quoted.fullmatch(line)):
                line = _evened(line, (text for _, text in lines), layout, f"{file}:{number}")
            yield number, line


def _evened(first: str, rest: Iterator[str], layout: Layout, where: str) -> str:
    """Write the record that begins with the line `first` again, with `layout.width` cells.

    If a quoted cell has line breaks, the record's other lines are taken from `rest`.
    """
    is_open = first.count('"') % 2 == 1
    hint = f" {COMMENT_ADVICE}" if re.search(r"(^|\s)#", first) else ""
    try:
        cells = next(split(itertools.chain([first], rest), layout.delimiter, strict=is_open))
    except csv.Error:
        raise DataError(where, f"a quote is not closed. Close it, or remove it.{hint}") from None
    filled = trimmed(cells)
    is_remark = len(filled) == 1 and is_word(filled[0])  # It is left out later.
    if len(filled) > layout.width or (len(cells) < layout.width and not is_remark):
        cause = "Remove the extra ones, or quote the text that has a delimiter"
        if len(cells) < layout.width:
            filled, cause = cells, "The file is truncated, or a value is missing"
        raise DataError(where, f"it has {len(filled)} values, not {layout.width}. {cause}.{hint}")
    writer = csv.writer(record := io.StringIO(), delimiter=layout.delimiter, lineterminator="\n")
    writer.writerow(filled + [""] * (layout.width - len(filled)))
    return record.getvalue()
