"""Pooling over the last two dimensions.

The geometry becomes a table of places, so the loops know nothing of strides, padding or edges.
"""

import functools

import numpy as np

from impl.backend.cpu.jit import jit
from impl.backend.cpu.lanes import as_rows, from_lanes, to_lanes
from impl.backend.cpu.layers import keep_where_positive
from impl.backend.cpu.vectors import LANES, add, divide, lanes, load, spread, store
from impl.backend.dispatch import Array
from impl.backend.launching import launch
from impl.backend.windows import Pair, Regions, taps_of


def avg_pool(images: Array, regions: Regions, divisors: Array, out: Array | None) -> Array:
    """`divisors` has one for each output of an image."""
    out = _room(images, regions.output, images.dtype) if out is None else out
    launch(_average, _planes(images), *_pairs(regions), divisors, _planes(out))
    return out


def avg_pool_gradient(
    grad: Array, regions: Regions, divisors: Array, gate: Array | None, out: Array | None
) -> Array:
    """With the result of a ReLU as `gate`, it goes on through that ReLU."""
    out = _room(grad, regions.image, grad.dtype) if out is None else out
    gate = gate if gate is None else _planes(gate)
    launch(_share_out, _planes(grad), *_pairs(regions), divisors, gate, _planes(out))
    return out


def max_pool(
    images: Array, regions: Regions, out: tuple[Array, Array] | None
) -> tuple[Array, Array]:
    """The peaks, and the place of each in its flattened image: -1 if it saw only padding."""
    peaks, places = out or (_room(images, regions.output, each) for each in (images.dtype, "int32"))
    launch(_find_peaks, _planes(images), taps_of(regions), _planes(peaks), _planes(places))
    return peaks, places


def max_pool_gradient(grad: Array, places: Array, regions: Regions, out: Array | None) -> Array:
    out = _room(grad, regions.image, grad.dtype) if out is None else out
    launch(_add_at_places, _planes(grad), _planes(places), _planes(out))
    return out


def _room(images: Array, size: Pair, dtype: np.typing.DTypeLike) -> Array:
    return np.empty((*images.shape[:-2], *size), dtype)


def _planes(images: Array) -> Array:
    return as_rows(images, -2)


@functools.lru_cache(256)
def _pairs(regions: Regions) -> tuple[Array, Array]:
    """The inputs that the outputs cover, output by output, and where each output's end."""
    taps = taps_of(regions).T
    return taps[taps >= 0].astype(np.intp) * LANES, (taps >= 0).sum(1).cumsum()


@jit
def _average(planes: Array, inputs: Array, ends: Array, divisors: Array, out: Array) -> None:
    """Eight planes at a time, as is the gradient."""
    image = np.empty((planes.shape[1], LANES), planes.dtype)
    means, places = np.empty((len(ends), LANES), planes.dtype), np.arange(len(image))
    for first in range(0, len(planes), LANES):
        to_lanes(planes, first, places, image)
        tap = 0
        for i in range(len(ends)):
            total = lanes(image)
            while tap < ends[i]:
                total = add(total, load(total, image, 0, inputs[np.uintp(tap)]))
                tap += 1
            store(divide(total, spread(total, divisors, 0, i)), means, 0, i * LANES)
        from_lanes(means, out, first)


@jit
def _share_out(
    grads: Array, inputs: Array, ends: Array, divisors: Array, gate: Array | None, out: Array
) -> None:
    image = np.empty((out.shape[1], LANES), grads.dtype)
    grad, places = np.empty((len(ends), LANES), grads.dtype), np.arange(len(ends))
    zero = lanes(image)
    for first in range(0, len(grads), LANES):
        to_lanes(grads, first, places, grad)
        image.fill(0)
        tap = 0
        for i in range(len(ends)):
            part = divide(load(zero, grad, 0, i * LANES), spread(zero, divisors, 0, i))
            while tap < ends[i]:
                place = inputs[np.uintp(tap)]
                store(add(load(zero, image, 0, place), part), image, 0, place)
                tap += 1
        from_lanes(image, out, first)
        if gate is not None:
            keep_where_positive(gate[first : first + LANES], out[first : first + LANES])


@jit
def _find_peaks(planes: Array, taps: Array, peaks: Array, places: Array) -> None:
    """Gathering is a loop of its own, so that the choice vectorises and needs no branch."""
    values = np.empty(taps.shape[1], planes.dtype)
    for p in range(len(planes)):
        peaks[p].fill(-np.inf)
        places[p].fill(-1)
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
        out[p].fill(0)
        for i in range(grad.shape[1]):
            if places[p, i] >= 0:
                out[p, places[p, i]] += grad[p, i]
