"""Softmax cross-entropy, with its derivative from the same pass."""

import numpy as np

from impl.backend.cuda.checks import watching_for
from impl.backend.cuda.source import Source, room
from impl.backend.dispatch import Array
from impl.backend.faults import STRAY_CLASS

_SOURCE = Source("losses")
_MOST_BLOCKS = 128  # that each count the targets, which saves a launch
_BLOCK_ELEMENTS = 4096


def cross_entropy(
    logits: Array, target: Array, ignore_index: int, reduction: str, out: tuple[Array, Array] | None
) -> tuple[Array, Array]:
    """For logits (N, C) and classes (N,): the loss, and its derivative (N, C)."""
    (rows, classes), dtype, (loss, slope) = logits.shape, logits.dtype, out or (None, None)
    slope = room(slope, logits.shape, dtype)
    each = room(loss if reduction == "none" else None, (rows,), dtype)
    batch = rows, classes, target.astype(np.int64, copy=False), int(ignore_index), each, slope
    _SOURCE.in_blocks(
        "row_losses", dtype, rows, classes, *batch, logits, *watching_for(STRAY_CLASS)
    )
    if reduction == "none":
        return each, slope
    loss, is_mean = room(loss, (), dtype), reduction == "mean"
    blocks = 1 + is_mean * min(_MOST_BLOCKS, slope.size // _BLOCK_ELEMENTS)
    _SOURCE.in_blocks("total_loss", dtype, blocks, slope.size, *batch, is_mean, loss)
    return loss, slope


def scale_rows(a: Array, factors: Array, out: Array | None) -> Array:
    """`factors` has one for each row, or no dimension."""
    out, share = room(out, a.shape, a.dtype), a.size // max(1, factors.size)
    _SOURCE.for_each("scale_runs", a.dtype, a.size, share, a, factors, out)
    return out
