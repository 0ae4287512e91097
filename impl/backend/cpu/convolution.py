"""Convolution and its gradients, for eight samples at a time: one in each lane of a vector.

For one group, with o an output channel, p an output position and k a tap of the kernel:

    result[o, p]           = sum over k of  weight[o, k] * x[tap[k] + spot[p]]
    d x[tap[k] + spot[p]] += sum over o of  weight[o, k] * grad[o, p]
    d weight[o, k]         = sum over p of  grad[o, p]   * x[tap[k] + spot[p]]

Each is a matrix product whose operands lie at offsets from two tables, so `_product` does all
three. Stride, dilation and padding are only in the tables, and nothing is unfolded in memory.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from impl.backend.cpu.jit import inline, jit
from impl.backend.cpu.lanes import LANES, add_to, load, multiply_add, zeros
from impl.backend.dispatch import Array
from impl.backend.windows import Window

Shape = tuple[int, ...]
Offsets = tuple[Array, Array]  # element (i, j) of a matrix lies at offsets[0][i] + offsets[1][j]


class _Plan(NamedTuple):
    """Where everything lies. The matrices are those of the first group."""

    groups: int
    padded_size: int  # of one sample
    inside: Array  # the place of each of a sample's elements among those
    outputs: Array  # and of each of its outputs, which simply follow each other
    x: Offsets  # (k, p)
    weight: Offsets  # (o, k)
    result: Offsets  # (o, p)


def conv2d(x: Array, weight: Array, bias: Array | None, window: Window, groups: int) -> Array:
    result = np.empty((len(x), len(weight), *window.positions(x.shape)), x.dtype)
    start = np.zeros(len(weight), x.dtype) if bias is None else np.ascontiguousarray(bias)
    plan = _plan(x.shape[1:], weight.shape, window, groups)
    _forward(_samples(x), weight.ravel(), start, plan, _samples(result))
    return result


def conv2d_input_gradient(
    grad: Array, x_shape: Shape, weight: Array, window: Window, groups: int
) -> Array:
    out = np.empty(x_shape, grad.dtype)
    plan = _plan(x_shape[1:], weight.shape, window, groups)
    _input_gradient(_samples(grad), weight.ravel(), plan, _samples(out))
    return out


def conv2d_weight_gradient(
    grad: Array, x: Array, weight_shape: Shape, window: Window, groups: int, out: Array | None
) -> Array:
    out = np.empty(weight_shape, grad.dtype) if out is None else out
    plan = _plan(x.shape[1:], weight_shape, window, groups)
    _weight_gradient(_samples(grad), _samples(x), plan, out.reshape(-1, copy=False))
    return out


def _samples(images: Array) -> Array:
    return np.ascontiguousarray(images).reshape(len(images), math.prod(images.shape[1:]))


@functools.lru_cache(64)
def _plan(image: Shape, weight_shape: Shape, window: Window, groups: int) -> _Plan:
    (channels, height, width), (top, left) = image, window.padding
    padded = (channels, height + 2 * top, width + 2 * left)
    places = np.arange(math.prod(padded)).reshape(padded)
    rows, columns = window.positions(image)
    taps = places[: weight_shape[1], :: window.dilation[0], :: window.dilation[1]]
    taps = taps[:, : window.size[0], : window.size[1]].ravel()
    spots = places[0, :: window.stride[0], :: window.stride[1]][:rows, :columns].ravel()
    filters = np.arange(weight_shape[0] // groups)
    return _Plan(
        groups,
        places.size,
        places[:, top : top + height, left : left + width].ravel().astype(np.uint64),
        np.arange(weight_shape[0] * len(spots), dtype=np.uint64),
        x=(taps, spots),
        weight=(filters * len(taps), np.arange(len(taps))),
        result=(filters * len(spots), np.arange(len(spots))),
    )


@jit
def _forward(images: Array, weight: Array, bias: Array, plan: _Plan, results: Array) -> None:
    x = np.zeros((plan.padded_size, LANES), images.dtype)
    result = np.empty((len(plan.outputs), LANES), images.dtype)
    planes = result.reshape(len(bias), -1)
    for first in range(0, len(images), LANES):
        _to_lanes(images[first : first + LANES], plan.inside, x)
        for channel in range(len(bias)):
            planes[channel] = bias[channel]
        _product(weight, plan.weight, x, plan.x, result, plan.result, plan.groups)
        _from_lanes(result, plan.outputs, results[first : first + LANES])


@jit
def _input_gradient(grads: Array, weight: Array, plan: _Plan, out: Array) -> None:
    grad = np.empty((len(plan.outputs), LANES), grads.dtype)
    of_x = np.empty((plan.padded_size, LANES), grads.dtype)
    for first in range(0, len(grads), LANES):
        _to_lanes(grads[first : first + LANES], plan.outputs, grad)
        of_x.fill(0)
        _product(weight, plan.weight[::-1], grad, plan.result, of_x, plan.x, plan.groups)
        _from_lanes(of_x, plan.inside, out[first : first + LANES])


@jit
def _weight_gradient(grads: Array, images: Array, plan: _Plan, out: Array) -> None:
    x = np.zeros((plan.padded_size, LANES), images.dtype)
    grad = np.empty((len(plan.outputs), LANES), grads.dtype)
    out.fill(0)
    for first in range(0, len(images), LANES):
        _to_lanes(images[first : first + LANES], plan.inside, x)
        _to_lanes(grads[first : first + LANES], plan.outputs, grad)
        _product(grad, plan.result, x, plan.x[::-1], out, plan.weight, plan.groups)


@jit
def _to_lanes(samples: Array, places: Array, vectors: Array) -> None:
    """Lanes that have no sample get zeros."""
    if len(samples) < LANES:
        samples = np.concatenate((samples, np.zeros((LANES, len(places)), samples.dtype)))
    for i in range(len(places)):
        vector = vectors[places[i]]
        for lane in range(LANES):
            vector[lane] = samples[lane, i]


@jit
def _from_lanes(vectors: Array, places: Array, samples: Array) -> None:
    for i in range(len(places)):
        for lane in range(len(samples)):
            samples[lane, i] = vectors[places[i], lane]


@jit
def _product(
    a: Array, a_at: Offsets, b: Array, b_at: Offsets, out: Array, out_at: Offsets, groups: int
) -> None:
    """out += a @ b for each group, in tiles of 4 x 3 vectors: as many as the registers hold."""
    rows, columns = len(a_at[0]), len(b_at[1])
    for group in range(groups):
        a_start, b_start = group * (len(a) // groups), group * (len(b) // groups)
        for j in range(0, columns, 3):
            b0, b1, b2, _ = _next_four(b_at[1], j, b_start)
            for i in range(0, rows, 4):
                a0, a1, a2, a3 = _next_four(a_at[0], i, a_start)
                t0 = t1 = t2 = t3 = (zeros(b), zeros(b), zeros(b))
                for k in range(len(a_at[1])):
                    ak, bk = a_at[1][k], b_at[0][k]
                    row = (load(b, b0, bk), load(b, b1, bk), load(b, b2, bk))
                    t0 = _add_multiple(t0, load(a, a0, ak), row)
                    t1 = _add_multiple(t1, load(a, a1, ak), row)
                    t2 = _add_multiple(t2, load(a, a2, ak), row)
                    t3 = _add_multiple(t3, load(a, a3, ak), row)
                start = group * (len(out) // groups)
                _add_row(out, out_at, start, i, j, t0)
                _add_row(out, out_at, start, i + 1, j, t1)
                _add_row(out, out_at, start, i + 2, j, t2)
                _add_row(out, out_at, start, i + 3, j, t3)


@inline
def _next_four(offsets: Array, i: int, start: int) -> tuple[int, int, int, int]:
    """Past the end the last one repeats, and `_add_row` drops what comes of it."""
    last = len(offsets) - 1
    return (
        start + offsets[i],
        start + offsets[min(i + 1, last)],
        start + offsets[min(i + 2, last)],
        start + offsets[min(i + 3, last)],
    )


@inline
def _add_multiple(sums: Any, factor: Any, row: Any) -> Any:
    return (
        multiply_add(factor, row[0], sums[0]),
        multiply_add(factor, row[1], sums[1]),
        multiply_add(factor, row[2], sums[2]),
    )


@inline
def _add_row(out: Array, at: Offsets, start: int, i: int, j: int, sums: Any) -> None:
    if i < len(at[0]):
        for column in range(3):
            if j + column < len(at[1]):
                add_to(out, start + at[0][i], at[1][j + column], sums[column])
