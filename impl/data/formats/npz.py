"""NumPy's archives, with Keras's names for the arrays."""

import re
import zipfile
from pathlib import Path
from tokenize import TokenError

import numpy as np

from impl.backend import Array
from impl.data.formats.files import opened, read_array, refuse_unread_part
from impl.data.labelled import DataError, Part

NAME = re.compile(r"\.npz(\.gz)?$", re.IGNORECASE)


def read(file: Path) -> tuple[Part, Part | None]:
    with opened(file) as stream, zipfile.ZipFile(stream) as archive:
        members = {name.lower().removesuffix(".npy"): name for name in archive.namelist()}

        def part(suffix: str) -> Part:
            keys = (f"x{suffix}", f"y{suffix}")
            if missing := [key for key in keys if key not in members]:
                raise DataError(
                    file,
                    f"it has no {missing[0]}, only {list(members)[:6]}. Save x_train, y_train, "
                    "x_test and y_test with numpy.savez, or unpack it if it is a zip of files.",
                )
            places = [Path(f"{file} ({key})") for key in keys]
            inputs, labels = map(_array, [archive] * 2, map(members.__getitem__, keys), places)
            return Part(inputs, labels, places[0], places[1])

        train = part("" if "x" in members and "x_train" not in members else "_train")
        if members.keys() & {"x_test", "y_test"}:
            return train, part("_test")
        refuse_unread_part(members, file, "Name the arrays x_test and y_test, or leave them out.")
        return train, None


def _array(archive: zipfile.ZipFile, member: str, where: Path) -> Array:
    """Not by `np.load`, which takes the memory that a header asks for before it reads."""
    try:
        stream = archive.open(member)
        is_first_version = np.lib.format.read_magic(stream) == (1, 0)
        formats = np.lib.format
        header = (
            formats.read_array_header_1_0 if is_first_version else formats.read_array_header_2_0
        )
        shape, fortran_order, dtype = header(stream)
    except (ValueError, RuntimeError, SyntaxError, TokenError) as error:
        raise DataError(where, f"it is not a readable array ({error}). Save it again.") from None
    with stream:
        if dtype.kind not in "biufSU" or not dtype.itemsize:
            remedy = "They would have to be unpickled. " if dtype.hasobject else ""
            raise DataError(where, f"it holds {dtype} values. {remedy}Save arrays of numbers.")
        if fortran_order:
            return read_array(stream, shape[::-1], dtype, where).T
        return read_array(stream, shape, dtype, where)
