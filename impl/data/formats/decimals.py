"""Making sure that a comma in a CSV file's numbers is a decimal mark, as it is read."""

import re
from pathlib import Path

from impl.data.labelled import DataError

_WITH_COMMA, _WITH_POINT = re.compile(r"\d+,\d+"), re.compile(r"\d+\.\d+")
_NOT_THOUSANDS = re.compile(r"\d,(?!\d{3}(?!\d))\d|\d{4},\d|(?<!\d)0,\d")


class DecimalMarks:
    def __init__(self, delimiter: str) -> None:
        self._comma: re.Match[str] | None = None
        self._point: re.Match[str] | None = None
        self._is_decimal = delimiter == ";"  # which is used where the comma is the decimal mark

    def see_points(self, text: str) -> None:
        if not self._point and "." in text:
            self._point = _WITH_POINT.search(text)

    def see_commas(self, text: str) -> None:
        """`text` has no commas between its values."""
        if "," in text:
            self._comma = self._comma or _WITH_COMMA.search(text)
            self._is_decimal = self._is_decimal or bool(_NOT_THOUSANDS.search(text))

    def check(self, file: Path) -> None:
        if self._comma and (self._point or not self._is_decimal):
            examples = " and ".join(each[0] for each in (self._comma, self._point) if each)
            raise DataError(
                file,
                f"in {examples}, a mark may group thousands or begin a fraction. Save numbers "
                "without grouping, and with a decimal point.",
            )
