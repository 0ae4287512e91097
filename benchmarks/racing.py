"""Timing steps in turn, and the arguments and tables of the commands that do so.

A machine's speed drifts, so only times from the same round are divided by each other.
"""

import argparse
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from benchmarks.workloads import WORKLOADS, Step
from impl.backend import Array

ROUNDS = 15
_TURN_S = 0.1
_CHECKED_STEPS = 3


def cell_parser(description: str | None, cells: Sequence[str]) -> argparse.ArgumentParser:
    """Return a parser whose result has `cells`, a list of workloads' names with batch sizes.

    `cells` are the default. A name without a batch size stands for all of its cells among them.
    """

    def parse(text: str) -> list[tuple[str, int]]:
        chosen = [cell for cell in cells if cell.startswith(f"{text}:")] or [text]
        pairs = [cell.partition(":")[::2] for cell in chosen]
        if not all(name in WORKLOADS and size.isdecimal() and int(size) for name, size in pairs):
            models = ", ".join(WORKLOADS)
            raise argparse.ArgumentTypeError(f"{text} is not MODEL:BATCH, with one of {models}")
        return [(name, int(size)) for name, size in pairs]

    class Join(argparse.Action):
        def __call__(self, parser, namespace, values, option_string=None) -> None:
            namespace.cells = [cell for group in values or map(parse, cells) for cell in group]

    parser = argparse.ArgumentParser(description=description)
    about = f"what to measure, by default {' '.join(cells)}"
    parser.add_argument(
        "cells", nargs="*", type=parse, action=Join, metavar="MODEL[:BATCH]", help=about
    )
    return parser


def positive(text: str) -> int:
    """Parse an argument that must be a whole number above zero."""
    if not (text.isdecimal() and int(text)):
        raise argparse.ArgumentTypeError(f"{text} is not a whole number above 0")
    return int(text)


def check_losses(steps: Mapping[str, Step], size: int, samples: int, limit: float = 1e-3) -> None:
    """Take each contender's first steps, and raise if its losses differ from those of "ours".

    This also warms the steps up.
    """
    batches = np.arange(_CHECKED_STEPS * size).reshape(-1, size) % samples
    losses = {peer: [float(step(rows)) for rows in batches] for peer, step in steps.items()}
    for peer, theirs in losses.items():
        if not np.allclose(theirs, losses["ours"], rtol=limit):
            raise RuntimeError(f"{peer} has the losses {theirs}, and we have {losses['ours']}")


def steps_per_turn(step: Step, size: int, samples: int) -> int:
    """Return how many such steps take about a tenth of a second, and at least two."""
    return max(2, round(_TURN_S / _seconds(step, np.arange(4 * size).reshape(4, size) % samples)))


def race(
    steps: Mapping[str, Step], size: int, samples: int, rounds: int, count: int
) -> Iterator[dict[str, float]]:
    """Time `count` steps of each contender in turn, and yield each round's seconds per step.

    All see the same batches of `size` indices below `samples`. Their order is reversed in every
    other round.
    """
    random, names = np.random.default_rng(0), list(steps)
    for _ in range(rounds):
        batches = random.integers(samples, size=(count + 1, size))
        yield {name: _seconds(steps[name], batches) for name in names}
        names.reverse()


def with_range(ratios: Sequence[float]) -> str:
    """Format ratios as their median and range, such as "1.50 (1.40-1.62)"."""
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"


def print_headings(*headings: str) -> None:
    """Start a Markdown table whose first columns are the model and the batch size."""
    print(f"\n| Model | Batch | {' | '.join(headings)} |\n|---{'|--:' * (1 + len(headings))}|")


def print_row(name: str, size: int, *texts: str) -> None:
    """Print a row of the table that `print_headings` started."""
    print(f"| `{name}` | {size} | {' | '.join(texts)} |", flush=True)


def print_duel(name: str, size: int, by_rank: Sequence[Sequence[Sequence[float]]]) -> None:
    """Print a row with our time, the other contender's and our speed-up.

    `by_rank` has both times for each rank and round. The slowest rank counts.
    """
    ours, theirs = np.max(by_rank, axis=0).T
    times = (f"{statistics.median(each) * 1e6:,.0f}" for each in (ours, theirs))
    print_row(name, size, *times, with_range(list(theirs / ours)))


def _seconds(step: Step, batches: Array) -> float:
    """Return the mean seconds of a step over the batches, leaving out the first."""
    first, *others = batches
    step(first)  # This brings the step's weights back into the cache.
    started = time.perf_counter()
    for rows in others:
        step(rows)
    return (time.perf_counter() - started) / len(others)
