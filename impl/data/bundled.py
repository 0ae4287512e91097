"""Reading the copy of MNIST that ships inside the package."""

import functools
import gzip
import hashlib
import zlib
from importlib import resources

import numpy as np

from impl.data.labelled import DataError, LabelledData, Split

# The checksums of the decompressed files, which are byte for byte the original ones.
_MD5 = {
    "train-images-idx3-ubyte": "6bbc9ace898e44ae57da46a324031adb",
    "train-labels-idx1-ubyte": "a25bea736e30d166cdddb491f175f624",
    "t10k-images-idx3-ubyte": "2646ac647ad5339dbf082846283269ea",
    "t10k-labels-idx1-ubyte": "27ae3e4e09519cfbb04c329615203637",
}


@functools.cache
def load_mnist() -> LabelledData:
    """Return the bundled MNIST with its customary mean and deviation, read once per process."""
    train, test, digits = _split("train"), _split("t10k"), tuple("0123456789")
    return LabelledData(train, test, 10, 0.1307 * 255, 0.3081 * 255, class_names=digits)


def _split(prefix: str) -> Split:
    """Read the images and labels whose files start with `prefix`, "train" or "t10k"."""
    pixels = np.frombuffer(_read_verified(f"{prefix}-images-idx3-ubyte"), np.uint8, offset=16)
    labels = np.frombuffer(_read_verified(f"{prefix}-labels-idx1-ubyte"), np.uint8, offset=8)
    return Split(pixels.reshape(-1, 1, 28, 28), labels.astype(np.int64))


def _read_verified(name: str) -> bytes:
    """Decompress one bundled file, and check that it is the original by its MD5."""
    file = resources.files("impl.data") / "files" / "mnist" / f"{name}.gz"
    try:
        content = gzip.decompress(file.read_bytes())
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(file, f"it cannot be read: {error}. Reinstall rankwise.") from None
    if hashlib.md5(content, usedforsecurity=False).hexdigest() != _MD5[name]:
        raise DataError(file, "it is not the original MNIST file. Reinstall rankwise.")
    return content
