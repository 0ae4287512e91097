"""Loops for layers and losses. At a small batch, NumPy's set-up would cost more than the work.

The loops check no bounds: `nn.functional` has checked the shapes. `array.flat[i]` suits any layout,
and compiles to a plain vectorised access when the array is contiguous.
"""

import math

import numpy as np

from impl.backend.cpu.jit import jit
from impl.backend.dispatch import Array


def relu(a: Array, out: Array | None = None) -> Array:
    out = np.empty(a.shape, a.dtype) if out is None else out
    _where_positive(a, a, out)
    return out


def relu_gradient(grad: Array, result: Array, out: Array | None = None) -> Array:
    out = np.empty(grad.shape, grad.dtype) if out is None else out
    _where_positive(result, grad, out)
    return out


@jit
def _where_positive(gate: Array, values: Array, out: Array) -> None:
    zero = out.dtype.type(0)
    for i in range(out.size):
        value = values.flat[i]  # read first: a select vectorises, a conditional load does not
        out.flat[i] = zero if gate.flat[i] <= zero else value  # NaN passes, as in torch


def erf(a: Array) -> Array:
    out = np.empty(a.shape, a.dtype)
    _erf(a.ravel(), out.ravel())
    return out


@jit
def _erf(a: Array, out: Array) -> None:
    for i in range(a.size):
        out[i] = math.erf(a[i])


@jit
def add_rows_at(table: Array, rows: Array, values: Array) -> None:
    """table[rows] += values (N, D), counting a repeated row each time."""
    for i in range(len(rows)):
        if not -len(table) <= rows[i] < len(table):  # NumPy can change them behind our back
            raise IndexError("an index has gone out of bounds since the forward pass")
        row = table[rows[i]]
        for j in range(len(row)):
            row[j] += values[i, j]


@jit
def add_to_rows(a: Array, row: Array) -> None:
    for i in range(a.shape[0]):
        for j in range(a.shape[1]):
            a[i, j] += row[j]


def sum_rows(a: Array, out: Array | None = None) -> Array:
    out = np.empty(a.shape[1], a.dtype) if out is None else out
    _sum_rows(a, out)
    return out


@jit
def _sum_rows(a: Array, out: Array) -> None:
    totals = np.zeros(a.shape[1], np.float64)  # float32 would drift over many rows
    for i in range(a.shape[0]):
        for j in range(a.shape[1]):
            totals[j] += a[i, j]
    for j in range(a.shape[1]):
        out[j] = totals[j]


def cross_entropy(
    logits: Array, target: Array, ignore_index: int, reduction: str
) -> tuple[Array, Array]:
    """For logits (N, C) and classes (N,): the loss, and its derivative (N, C)."""
    losses = np.empty(len(logits), logits.dtype)
    slope = np.empty(logits.shape, logits.dtype)
    loss, bad_row = _cross_entropy(logits, target, ignore_index, reduction == "mean", losses, slope)
    if bad_row >= 0:
        raise IndexError(
            f"cross_entropy: target {target[bad_row]} is out of bounds "
            f"for {logits.shape[1]} classes"
        )
    return losses if reduction == "none" else np.array(loss, logits.dtype), slope


@jit
def _cross_entropy(
    logits: Array, target: Array, ignore_index: int, mean: bool, losses: Array, slope: Array
) -> tuple[float, int]:
    rows, classes = logits.shape
    real = logits.dtype.type
    counted = 0
    for row in range(rows):
        if target[row] != ignore_index:
            if not 0 <= target[row] < classes:
                return 0.0, row
            counted += 1
    weight = real(1 / counted if mean else 1)

    loss = 0.0
    for row in range(rows):
        label = target[row]
        if label == ignore_index:
            losses[row] = 0
            slope[row] = 0
            continue
        peak = logits[row, 0]
        for c in range(classes):
            peak = max(peak, logits[row, c])
        total = real(0)
        for c in range(classes):
            slope[row, c] = np.exp(logits[row, c] - peak)
            total += slope[row, c]
        for c in range(classes):
            slope[row, c] = (slope[row, c] / total - real(c == label)) * weight
        losses[row] = np.log(total) - (logits[row, label] - peak)
        loss += losses[row]
    return loss / counted if mean else loss, -1  # the mean of no rows is NaN
