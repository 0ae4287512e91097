"""Pooling over the last two dimensions.

The geometry becomes a table of places, so the loops know nothing of strides, padding or edges.
"""

import functools
import math

import numpy as np

from impl.backend.cpu.jit import jit
from impl.backend.dispatch import Array
from impl.backend.windows import Pair, Regions


def sum_pool(images: Array, regions: Regions) -> Array:
    inputs, outputs = _pairs(regions)
    return _added(images, inputs, outputs, regions.output)


def sum_pool_gradient(grad: Array, regions: Regions) -> Array:
    inputs, outputs = _pairs(regions)
    return _added(grad, outputs, inputs, regions.image)


def max_pool(images: Array, regions: Regions) -> tuple[Array, Array]:
    """The peaks, and the place of each in its flattened image: -1 if it saw only padding."""
    shape = (*images.shape[:-2], *regions.output)
    peaks, places = np.full(shape, -np.inf, images.dtype), np.full(shape, -1, np.int32)
    _find_peaks(_planes(images), _taps(regions), _planes(peaks), _planes(places))
    return peaks, places


def max_pool_gradient(grad: Array, places: Array, regions: Regions) -> Array:
    out = np.zeros((*grad.shape[:-2], *regions.image), grad.dtype)
    _add_at_places(_planes(grad), _planes(places), _planes(out))
    return out


def _added(images: Array, sources: Array, targets: Array, size: Pair) -> Array:
    out = np.zeros((*images.shape[:-2], *size), images.dtype)
    _add_pairs(_planes(images), sources, targets, _planes(out))
    return out


def _planes(images: Array) -> Array:
    *leading, height, width = images.shape
    return np.ascontiguousarray(images).reshape(math.prod(leading), height * width)


@functools.lru_cache(256)
def _taps(regions: Regions) -> Array:
    """(tap, output): the place in the flattened image that the tap reads, or -1 outside it."""
    height, width = regions.image
    row, column = _covered(regions.rows)[:, None, :, None], _covered(regions.columns)[:, None]
    inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)  # (KH, KW, OH, OW)
    places = np.where(inside, row * width + column, -1).astype(np.int32, "C")
    return places.reshape(-1, math.prod(regions.output))


@functools.lru_cache(256)
def _pairs(regions: Regions) -> tuple[Array, Array]:
    """(input, output) for the taps inside. Neighbours have different outputs, so none waits."""
    taps = _taps(regions)
    return taps[taps >= 0].astype(np.uint32), np.nonzero(taps >= 0)[1].astype(np.uint32)


def _covered(spans: tuple[range, ...]) -> Array:
    """The same along one axis, with -1 past the end of a shorter span."""
    taps = max(map(len, spans))
    return np.array([[*span, *[-1] * (taps - len(span))] for span in spans]).T


@jit
def _add_pairs(planes: Array, sources: Array, targets: Array, out: Array) -> None:
    for p in range(len(planes)):
        for i in range(len(sources)):
            out[p, targets[i]] += planes[p, sources[i]]


@jit
def _find_peaks(planes: Array, taps: Array, peaks: Array, places: Array) -> None:
    """Gathering is a loop of its own, so that the choice vectorises and needs no branch."""
    values = np.empty(taps.shape[1], planes.dtype)
    for p in range(len(planes)):
        for k in range(len(taps)):
            for i in range(len(values)):
                values[i] = planes[p, np.uint32(max(taps[k, i], 0))]
            for i in range(len(values)):
                value, source, peak, place = values[i], taps[k, i], peaks[p, i], places[p, i]
                wins = (value > peak) | (value != value) | (place < 0)  # NaN wins, as in torch
                wins &= source >= 0
                peaks[p, i] = value if wins else peak
                places[p, i] = source if wins else place


@jit
def _add_at_places(grad: Array, places: Array, out: Array) -> None:
    for p in range(len(grad)):
        for i in range(grad.shape[1]):
            if places[p, i] >= 0:
                out[p, places[p, i]] += grad[p, i]
