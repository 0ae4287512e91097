"""Reading the lines of a CSV file without its comments. No other module decides what a comment is.

Most comments are known by their text alone. But a value such as a colour may start with # too, so
a line such as `#ff0000,1,2` is compared with the file's other lines, which costs one more pass.
"""

import codecs
import io
import itertools
import re
import unicodedata
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from statistics import mode

from impl.data.formats.files import opened, peek
from impl.data.formats.tables.cells import ERRORS, GAPS, is_number, is_word
from impl.data.formats.tables.layout import (
    DELIMITERS,
    find_delimiter,
    find_layout,
    is_header,
    split,
    trimmed,
)
from impl.data.formats.tables.table import Table
from impl.data.labelled import DataError, warn

_HEAD_LINES = 30  # The layout is inferred from this many lines.
_FEW_LINES = 5  # Fewer lines than this may be only titles, a header and totals.
_CHECKED_COLUMNS = 8  # A comment's words are looked for in this many columns of numbers.
_MARK = re.compile(rf"(?i)[\s\ufeff]*+(?!(?:{'|'.join(map(re.escape, ERRORS))}) *[,;|\t])#+ *")
_PLAIN_COMMENT = re.compile(
    r"""[\s\ufeff]*+ \#++ (?:
        [^\S\t]  # A space follows the mark.
        | \t (?! [-+.\d] ) [^\t]*+ $  # A tab does, and it is not the first of a row's delimiters.
        | [^,;|\t]*+ $  # No delimiter follows.
        | [^\W\d] [^ ,;|\t]*+ [ ] [^,;|\t]*+ ,[ ]  # A sentence follows, with a comma.
        | [^"]*+ (?: "[^"]*+" [^"]*+ )*+ (?<= [,;][ ] ) "  # A quotation is left open.
    ) | "\#+ [ ] (?: [^"] | "" )*+ " [,;|\s]* $  # A spreadsheet has saved it as one quoted cell.
    """,
    re.VERBOSE,
)
_DELIMITER = re.compile(f"[{DELIMITERS}]")

NumberedLine = tuple[int, str]


class Lines:
    """The lines of a CSV file that hold values, each with its number. Iterating reads the file."""

    def __init__(self, file: Path, label: str | int | None) -> None:
        self.file, self._label = file, label
        self._delimiters = DELIMITERS  # A quoted value may follow any, until the layout is known.
        self._header = ""  # the comment that names the columns, if one does
        self._comments: dict[int, str] = {}  # by line number, as far as the latest pass has read
        self._doubts: list[int] = []  # the lines that start with #, but were kept
        guessed = self._head()
        self.layout = find_layout([line for _, line in guessed], file, label)
        self._delimiters = self.layout.delimiter
        if (head := self._head()) != guessed:
            self.layout = find_layout([line for _, line in head], file, label)
        self._titles = self.layout.start - bool(self.layout.header)
        self._top = head[self._titles][0]  # the number of the header's line, or the first sample's
        if not self.layout.header:
            self._take_header([line for _, line in head[self._titles :]])

    def __iter__(self) -> Generator[NumberedLine, None, None]:
        self._comments, self._doubts, is_leading = {}, [], True
        for number, line, is_first in self._scan():
            if "#" in line and is_first:
                if line.lstrip("\ufeff") == self._header:
                    continue
                if _PLAIN_COMMENT.match(line) or self._is_unlike_samples(line, is_leading):
                    self._comments[number] = line
                    continue
                if _MARK.match(line) and not self._samples.start_with_mark:
                    self._doubts.append(number)
            is_leading = False
            yield number, line

    def report(self, table: Table) -> None:
        """Note in the file's `table` what was left out, and warn of the doubtful lines."""
        layout = self.layout
        if doubts := [number for number in self._doubts if number > self._top or not layout.header]:
            doubt = "it starts with #, but was read as a sample. If it is a comment, put a space"
            warn(f"{self.file}:{doubts[0]}", f"{doubt} after the #.")
        among_samples = [
            number
            for number, line in self._comments.items()
            if number > self._top
            or (not layout.header and line.count(layout.delimiter) + 1 == layout.width)
        ]
        if among_samples:
            where = f"{self.file}:{among_samples[0]}"
            warn(where, f"left out {_rows(len(among_samples))}, starting here.")
        titles = [f"{self._titles} line{'s' * (self._titles > 1)} of titles"] * bool(self._titles)
        comments = [_rows(len(self._comments))] * bool(self._comments)
        table.note(f"Left out of {self.file.name}", titles + comments)

    def no_samples(self) -> DataError:
        """Make the error for a file in which no line is a sample."""
        if not self._comments:
            return DataError(
                self.file, "it has no samples. Give one on each line below the header."
            )
        problem = f"it has no samples, only {_rows(len(self._comments))}."
        return DataError(self.file, f"{problem} If a value starts with #, put it in quotes.")

    def _head(self) -> list[NumberedLine]:
        """Return the first lines."""
        with closing(iter(self)) as lines:
            head = list(itertools.islice(lines, _HEAD_LINES))
        if self._comments and not head:
            raise self.no_samples()
        return head

    def _take_header(self, samples: list[str]) -> None:
        """Make the header of the last comment above the `samples` that names their columns."""
        layout = self.layout
        most = len(next(split(samples, layout.delimiter)))
        for number, line in reversed(self._comments.items()):
            if number < self._top and not self._ends_in_quotes(text := _uncommented(line)):
                row = trimmed(next(split([text], layout.delimiter)))
                if layout.width <= len(row) <= most and is_header(row, layout.samples, self._label):
                    self.layout = replace(layout, header=row, width=len(row))
                    self._header, self._top = line.lstrip("\ufeff"), number
                    return

    def _is_unlike_samples(self, line: str, is_leading: bool) -> bool:
        """Say whether `line` starts with a # that is no part of a sample's first value."""
        if not _MARK.match(line) or self._ends_in_quotes(line):
            return False
        samples = self._samples
        return samples.rule_out(line) or (is_leading and samples.are_named_by(line, self._label))

    @cached_property
    def _samples(self) -> "_Samples":
        return _Samples(self._scan(), self.file)

    def _scan(self) -> Iterator[tuple[int, str, bool]]:
        """Yield each filled line's number and text, and whether it begins outside of quotes."""
        with opened(self.file) as stream:
            is_utf16 = peek(stream).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            encoding, is_quoted = "utf-16" if is_utf16 else "utf-8-sig", False
            # Bytes of another encoding are escaped, which keeps the names with them distinct.
            with io.TextIOWrapper(stream, encoding, "backslashreplace") as text:
                for number, raw in enumerate(text, 1):
                    if raw.strip(' \t\n,;|"\x1a') or raw.count('"') % 2:
                        line = unicodedata.normalize("NFC", raw.rstrip("\n\x1a")) + "\n"
                        yield number, line, not is_quoted
                        if is_quoted:
                            is_quoted = self._ends_in_quotes('"' + line)
                        elif '"' in line and self._ends_in_quotes(line):
                            is_quoted = not _PLAIN_COMMENT.match(line)

    def _ends_in_quotes(self, line: str) -> bool:
        """Say whether `line` opens a quoted value that it does not close."""
        if line.count('"') % 2 == 0:
            return False
        return "" in re.findall(f'(?<![^{self._delimiters}]) *"(?:[^"]|"")*+("?)', line)


class _Samples:
    """What a file's samples are like, judged by the lines without a # if there are enough."""

    def __init__(self, lines: Iterator[tuple[int, str, bool]], file: Path) -> None:
        bare: list[str] = []
        marked: list[str] = []
        self._first_cells, head = set[str](), bare
        for _, line, is_first in lines:
            if is_first and line[0] == "#" and len(marked) == _HEAD_LINES:
                head = marked  # It is full, so the line needs no closer look.
            elif is_first:
                is_one_value = not _DELIMITER.search(line.rstrip(DELIMITERS + "\n"))
                if is_one_value or _PLAIN_COMMENT.match(line):
                    head = []  # Such a line tells nothing.
                elif (head := marked if _MARK.match(line) else bare) is bare:
                    self._first_cells.add(_first_cell(line))
            if len(head) < _HEAD_LINES:
                head.append(line)
        self._first_cells.discard("")
        self.start_with_mark = len(bare) < min(_FEW_LINES, len(marked))
        head = bare + marked if self.start_with_mark or not bare else bare
        self._delimiter = find_delimiter(head, file)
        cells = list(split(head, self._delimiter))
        self._rows = [trimmed(row) for row in cells]
        # Rows whose last values are missing are shorter once they are trimmed.
        self._least, self._most = mode(map(len, self._rows)), mode(map(len, cells))
        columns = enumerate(itertools.zip_longest(*self._rows, fillvalue=""))
        numeric = (i for i, x in columns if sum(map(is_number, x)) > sum(map(is_word, x)))
        self._numeric = list(itertools.islice(numeric, _CHECKED_COLUMNS))

    def rule_out(self, line: str) -> bool:
        """Say whether `line`, which starts with #, is no further sample."""
        first, delimiter, _ = line.partition(self._delimiter)
        if not delimiter or _first_cell(_uncommented(line)) in self._first_cells:
            return True  # It is one value, or a sample or a header that is commented out.
        if self.start_with_mark and len(first.split()) == 1 and first != "#":
            return False  # Even if it has too few values, it is more likely a damaged sample.
        cells = next(split([line], self._delimiter))
        row = trimmed(cells)
        fits = len(cells) >= self._least and 1 < sum(map(bool, row)) <= len(row) <= self._most
        numbers = (row[i] for i in self._numeric if i < len(row))
        return not fits or any(is_word(x) and x.lower() not in (*GAPS, "#") for x in numbers)

    def are_named_by(self, line: str, label: str | int | None) -> bool:
        """Say whether `line` could be the header."""
        row = trimmed(next(split([line], self._delimiter)))
        return is_header(row, [each for each in self._rows[1:] if each != row], label)


def _uncommented(line: str) -> str:
    """Return `line` without the mark that begins it, unless that is all of its first cell."""
    rest = line.lstrip("\ufeff# ")
    return line.lstrip("\ufeff") if _DELIMITER.match(rest) else rest


def _first_cell(line: str) -> str:
    """Return the text of `line` up to the first character that may be a delimiter."""
    return _DELIMITER.split(line, 1)[0].strip('\ufeff" \n')


def _rows(count: int) -> str:
    """Name a number of comments for a message."""
    return f"{count} row{'s' * (count > 1)} with a comment after #"
