"""What the readers have in common: opening files, reading arrays, and finding the two splits."""

import gzip
import math
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from impl.backend import Array
from impl.data.labelled import DataError

_TEST = re.compile(r"(?i:(?<![a-z])test|mnisttest|t10k)|Test")  # It does not match "latest".
VALIDATION = re.compile(r"(?i)(?<![a-z])val(id|idation)?(?![a-z])")
_BLOCK = 2**20
_MAX_LAYERS = 2  # A server or a browser may have added a second layer of gzip.
_MARKUP = rb"(\xef\xbb\xbf)?\s*<(?i:!doctype|html|head|body|\?xml|!--)"
# How files begin that are mistaken for data, and what to tell the user about each.
_WRONG_CONTENT = {
    _MARKUP: "it is an HTML page, not data. The download failed; fetch the file again.",
    rb"version https://git-lfs": "it is a Git LFS pointer, not data. Run git lfs pull.",
    rb"\x80[\x02-\x05]": "it is a pickle, which could run code. Save the data with numpy.savez.",
    rb"\x93NUMPY": "it is a single array. Save samples and labels together with numpy.savez.",
    rb"\Z": "it is empty. Fetch or save it again.",
}


@contextmanager
def opened(file: Path, *, allow_markup: bool = False) -> Iterator[Any]:
    """Open `file` as a stream of bytes, decompressed if it is gzip.

    A file that is plainly not data, such as an HTML error page, raises `DataError`. So does any
    truncation or corruption that the block runs into while it reads. `allow_markup` is for a text,
    which may well be HTML or XML.
    """
    if file.exists() and not file.is_file():
        raise DataError(file, "it is not a regular file.")
    try:
        with ExitStack() as stack:
            stream: Any = stack.enter_context(file.open("rb"))
            for _ in range(_MAX_LAYERS):
                if peek(stream).startswith(b"\x1f\x8b"):
                    stream = stack.enter_context(gzip.GzipFile(mode="rb", fileobj=stream))
            start = peek(stream)
            for pattern, problem in _WRONG_CONTENT.items():
                if re.match(pattern, start) and not (allow_markup and pattern is _MARKUP):
                    raise DataError(file, problem)
            yield stream
    except EOFError:
        raise DataError(file, "it is truncated. Fetch or copy it again.") from None
    except (gzip.BadGzipFile, zipfile.BadZipFile, zlib.error) as error:
        raise DataError(file, f"it is truncated or damaged ({error}). Fetch it again.") from None


def read_array(stream: Any, shape: tuple[int, ...], dtype: np.dtype[Any], where: object) -> Array:
    """Read the rest of `stream` as an array with the shape and type that its header claimed.

    The stream is measured before the array is allocated, so a false header cannot exhaust the
    memory. `where` names the file in errors.
    """
    start, claimed, size = stream.tell(), math.prod(shape) * dtype.itemsize, 0
    while size <= claimed and (block := stream.read(_BLOCK)):
        size += len(block)
    if size != claimed or min(shape, default=0) < 1:
        amount = f"only {size}. It is truncated" if size < claimed else "more. It is damaged"
        cause = f", but it holds {amount}; fetch it again." if size != claimed else ": no samples."
        raise DataError(where, f"its header claims {claimed} bytes for shape {shape}{cause}")
    stream.seek(start)
    content = np.empty(claimed, np.uint8)
    for first in range(0, claimed, _BLOCK):
        content[first : first + _BLOCK] = np.frombuffer(stream.read(_BLOCK), np.uint8)
    return content.view(dtype).reshape(shape)


def train_and_test(files: list[Path]) -> tuple[Path, Path | None]:
    """Pick the training file and the test file, if any, by name from `files` of one format."""
    distinct = without_copies(files)
    train = [file for file in distinct if re.search("train", file.name, re.IGNORECASE)]
    test = [file for file in distinct if _TEST.search(file.name) and file not in train]
    if len(distinct) == 1 and not test:
        return distinct[0], None
    if len(train) != 1 or len(test) > 1:
        raise DataError(
            files[0].parent,
            f'it needs one file with "train" in its name and at most one with "test", but has '
            f"{', '.join(file.name for file in distinct[:8])}. Rename or move some, or give the "
            "path of one file.",
        )
    return train[0], test[0] if test else None


def refuse_unused_split(names: Iterable[str], where: Path, remedy: str) -> None:
    """Raise if any of `names` looks like test or validation data, although none was read.

    Otherwise a hold-out would silently replace the test samples that the user meant to give.
    """
    for name in names:
        if (_TEST.search(name) or VALIDATION.search(name)) and "train" not in name.lower():
            raise DataError(
                where, f"{name} looks like a test part, but cannot be used as one. {remedy}"
            )


def without_copies(files: list[Path]) -> list[Path]:
    """Drop the files whose `plain_name` repeats another's, keeping the one with the shortest name.

    An archive often lies beside the file that was unpacked from it.
    """
    by_name: dict[str, Path] = {}
    for file in sorted(files, key=lambda file: len(file.name)):
        by_name.setdefault(plain_name(file), file)
    return list(by_name.values())


def plain_name(file: Path) -> str:
    """Return a file's name in lower case, without `.gz`, and with `-` for each `.` and `_`."""
    return re.sub(r"[._]", "-", file.name.lower().removesuffix(".gz"))


def peek(stream: Any) -> bytes:
    """Return the first 256 bytes of a stream that is at its start, and rewind it."""
    start = stream.read(256)
    stream.seek(0)
    return start
