"""One call of `Trainer.fit`, as the driver sees it: what happens whenever the ranks pause."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from impl.distributed.launcher.packing import PackingError, pack
from impl.parallel.arguments import whole
from impl.parallel.parts import Part, assemble
from impl.train import handover
from impl.train.callbacks import Callback
from impl.train.checkpoints import Checkpoints
from impl.train.state import TrainState, modes_kept

if TYPE_CHECKING:
    from impl.train.trainer import Trainer


class Fit:
    """The ranks run one leg after another. A leg ends with a loss, a resize or a callback's change,
    and the next starts from the state of the last pause.
    """

    def __init__(
        self,
        trainer: Trainer,
        state: TrainState,
        callbacks: Sequence[Callback],
        checkpoint_every: int | None,
        batch_size: int,
    ) -> None:
        for each in callbacks:
            if not isinstance(each, Callback):
                raise TypeError(f"a callback must be an instance of Callback, not {each!r}")
        self._trainer, self._state, self._callbacks = trainer, state, callbacks
        self._by_step = [x for x in callbacks if type(x).on_step is not Callback.on_step]
        self._checkpoints = trainer.checkpoints and Checkpoints(trainer.checkpoints)
        self._checkpoint_every, self.batch_size = checkpoint_every, batch_size
        self.pauses = [whole("a callback's every", each.every) for each in self._by_step]
        self.pauses += [checkpoint_every] if checkpoint_every else []
        self.data_versions: dict[str, str] = {}  # found by the first leg, for the others
        self.is_stopped = self.is_leg_over = False
        self.remember()

    def remember(self) -> None:
        self._last = self._state.state_dict()

    def adopt_last_pause(self) -> None:
        """The caller's objects may be behind it, or ahead if a rank works on them directly."""
        self._state.load_state_dict(self._last)
        self._state.model.zero_grad()
        self._trainer.monitor._follow(self._state)

    @property
    def steps(self) -> int:
        """At the last pause."""
        return int(self._last["steps"])

    def call(self, method: str) -> None:
        for each in self._callbacks:
            getattr(each, method)(self._trainer)

    def answer(self, by_rank: list[Any]) -> Any:
        if not isinstance(by_rank[0], handover.Request):
            return self._at_pause(by_rank)
        # A rank's question clears its summons.
        self._trainer._supervisor.summons |= self.is_stopped or self.is_leg_over
        return handover.answer(by_rank, self._last)

    def _at_pause(self, parts: list[Part]) -> bool:
        """Whether these ranks go on."""
        self._last = assemble(parts)
        self.adopt_last_pause()
        state = self._state
        due = [each for each in self._by_step if state.steps % each.every == 0]
        before = self._fingerprint() if due or (self._callbacks and not state.step) else None
        for each in due:
            each.on_step(self._trainer)
        if not state.step:
            self.call("on_epoch_end")
        if before:
            self.is_leg_over |= self._fingerprint() != before
            self.remember()
        is_due = bool(self._checkpoint_every and state.steps % self._checkpoint_every == 0)
        if self._checkpoints and (is_due or not state.step or self.is_stopped):
            self._checkpoints.save(self._last)
        return not (self.is_stopped or self.is_leg_over)

    def _fingerprint(self) -> bytes:
        """Of all that a callback might change. Modes are left out, since the loop sets them."""
        with modes_kept(self._state.model), suppress(PackingError):
            for module in self._state.model.modules():
                module.training = True
            return hashlib.sha256(pack((self._state, self._trainer.loss_fn))).digest()
        return b"in this process, where the rank sees every change"
