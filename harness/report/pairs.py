"""Pairing each series of ours with the one of torch that it is compared with."""

from functools import cached_property
from typing import NamedTuple

import pandas as pd

from harness.experiment.counterparts import ALONE, NAMES
from harness.report.series import Group, Series


class Pair(NamedTuple):
    """A series of ours and the one of torch that it is compared with. Either may be missing."""

    ours: Series | None
    theirs: Series | None

    @property
    def first(self) -> Series:
        """Ours, or else torch's."""
        return next(filter(None, self))

    @property
    def parity(self) -> str:
        """Our parity outcome, or "fail" if torch's strategy has failed a check of its own."""
        has_failed = self.theirs and self.theirs.has_own_parity and self.theirs.parity == "fail"
        return "fail" if has_failed else self.first.parity

    @property
    def is_unequal(self) -> bool:
        """Whether ours gives up the exact step to send less, while its reference is plain DDP."""
        return bool(self.ours and self.theirs and self.ours.is_lossy and self.theirs.is_plain)

    @property
    def failures(self) -> str:
        """The unfinished runs of both, or "". It names the frameworks if they differ in that."""
        by_side = {x.settings["framework"]: x.failures for x in self if x}
        if len(alike := set(by_side.values())) == 1:
            return alike.pop()
        return ", ".join(f"{side}: {failures}" for side, failures in by_side.items() if failures)

    @property
    def speed_ups(self) -> "pd.Series[float]":
        """Torch's epoch time over ours for each pair of runs, if there is any."""
        ours, theirs = self
        return ours.speed_ups(theirs) if ours and theirs else pd.Series(dtype=float)

    @property
    def has_runs_timed_apart(self) -> bool:
        """Whether two finished runs have no speed-up, because two commands timed them."""
        ours, theirs = (set(x.finished.index if x else ()) for x in self)
        return len(ours & theirs) > len(self.speed_ups)

    @property
    def against(self) -> str:
        """A text such as " against pipelining", or "" if the reference is torch's usual DDP."""
        means = self.theirs.means if self.theirs else NAMES["ddp"]
        return "" if means in (NAMES["ddp"], ALONE) else f" against {means}"


class Cell(Group):
    """Our series and those of torch that they are compared with, on one link.

    They differ only in the framework, and in how that does the work, such as its strategy.
    """

    def references(self, ours: Series) -> list[Series]:
        """List the series of torch that follow one of ours, the one to compare it with first.

        That is the counterpart of its strategy if torch ran one, and over gloo if torch ran so.
        """
        following = [theirs for theirs in self.theirs if theirs.is_reference_for(ours)]
        return sorted(following, key=lambda theirs: (theirs.is_plain, theirs.is_over_ours))

    @cached_property
    def pairs(self) -> list[Pair]:
        """Each series of ours with its reference, and then those of torch that follow none."""
        references = {ours: self.references(ours) for ours in self.ours}
        followers = {theirs for each in references.values() for theirs in each}
        paired = [Pair(ours, next(iter(each), None)) for ours, each in references.items()]
        return paired + [Pair(None, theirs) for theirs in self.theirs if theirs not in followers]

    def against_plain(self, pair: Pair) -> Pair:
        """Pair ours with plain DDP instead, if its reference is another strategy of torch's."""
        is_other = pair.ours and pair.theirs and not pair.theirs.is_plain
        plain = (x for x in self.references(pair.first) if is_other and x.is_plain)
        return Pair(pair.ours, next(plain, None))
