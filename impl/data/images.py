"""Labelled images, and the MNIST that ships inside the package."""

import gzip
import hashlib
import zlib
from dataclasses import dataclass
from importlib import resources

import numpy as np

from impl.backend import Array

MNIST_TRAIN_SAMPLES = 60_000

# Of the decompressed files, which equal the originals.
_MD5 = {
    "train-images-idx3-ubyte": "6bbc9ace898e44ae57da46a324031adb",
    "train-labels-idx1-ubyte": "a25bea736e30d166cdddb491f175f624",
    "t10k-images-idx3-ubyte": "2646ac647ad5339dbf082846283269ea",
    "t10k-labels-idx1-ubyte": "27ae3e4e09519cfbb04c329615203637",
}


class DataError(Exception):
    """A data file is missing or damaged."""


@dataclass(frozen=True)
class Split:
    pixels: Array  # uint8 (N, C, H, W): a quarter of the size of float32 to send to a worker
    labels: Array  # int64 (N,)


@dataclass(frozen=True)
class Images:
    train: Split
    test: Split
    num_classes: int
    mean: float  # of pixels scaled to [0, 1]
    std: float
    digest: str  # identifies the content

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.train.pixels.shape[1:]

    def standardise(self, pixels: Array) -> Array:
        """Pixels as the float32 inputs of a model."""
        inputs = pixels.astype(np.float32)
        inputs /= 255
        inputs -= self.mean
        inputs /= self.std
        return inputs


def load_mnist() -> Images:
    digest = hashlib.sha256("".join(_MD5.values()).encode()).hexdigest()
    return Images(_split("train"), _split("t10k"), 10, 0.1307, 0.3081, digest)


def _split(prefix: str) -> Split:
    pixels = np.frombuffer(_read(f"{prefix}-images-idx3-ubyte"), np.uint8, offset=16)
    labels = np.frombuffer(_read(f"{prefix}-labels-idx1-ubyte"), np.uint8, offset=8)
    return Split(pixels.reshape(-1, 1, 28, 28), labels.astype(np.int64))


def _read(name: str) -> bytes:
    file = resources.files("impl.data") / "files" / "mnist" / f"{name}.gz"
    try:
        content = gzip.decompress(file.read_bytes())
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"{file} cannot be read: {error}. Reinstall rankwise.") from None
    if hashlib.md5(content, usedforsecurity=False).hexdigest() != _MD5[name]:
        raise DataError(f"{file} is not the original MNIST file. Reinstall rankwise.")
    return content
