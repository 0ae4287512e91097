"""`impl.compile`, and the choice to replay a call, to record it or to run it eagerly.

A call is replayed if a recording has its signature and that recording's guards hold. Otherwise the
step runs eagerly, and is recorded as it runs unless it has been recorded too often lately.
"""

import functools
import threading
import types
import warnings
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar, overload

from impl.autograd.tensor import Tensor
from impl.backend.arrays import Array
from impl.backend.dispatch import is_taping
from impl.compiler.guards.builder import UnguardableError
from impl.compiler.kept import Key
from impl.compiler.recording import Candidate, Fallback, Recorder, Recording, Stretch
from impl.compiler.signature import Signature, signature_of
from impl.devices import device
from impl.nn.module import Module

P = ParamSpec("P")
R = TypeVar("R")
M = TypeVar("M", bound=Module)
_Outcome = Recording | Candidate | Fallback  # What an attempt to record a step gives.

_MAX_RECORDINGS = 12  # How many are kept, and how many may be made in a row.
_CALLS_PER_RECORDING = 100  # The long-run limit, so that a step that keeps changing loses little.
_WARM_UP_CALLS = 2  # This many may set something up and fall back to eager without a warning.
# The options of `torch.compile`, each with those of its values that describe a replay.
_TORCH_OPTIONS: dict[str, tuple[Any, ...]] = {
    "backend": ("inductor",),
    "dynamic": (None, False),
    "fullgraph": (False,),
    "mode": (None, "default", "reduce-overhead"),
    "options": (None,),
}


class EagerWarning(UserWarning):
    """A warning that a compiled step runs eagerly, and why. Its results are still right."""


class CompiledStep(Generic[P, R]):
    """A function that replays a recording of a step where it can. `impl.compile` returns one.

    Call it as you would call the step. It also works as a method. Each thread has its own
    recordings, and the properties describe those of the calling thread. A pickled copy starts with
    none.

    Args:
        step: The function to record and replay. It stays available as `__wrapped__`.

    Examples:
        >>> step = impl.compile(lambda x: x * 2)
        >>> [step(impl.ones(size)).sum().item() for size in (1, 1, 1, 3)]
        [2.0, 2.0, 2.0, 6.0]
        >>> step.replays  # The first call with each shape was recorded.
        2
        >>> print(step.source.splitlines()[0])
        def replay(x1):
    """

    _is_on_a_rank = False

    def __init__(self, step: Callable[P, R]) -> None:
        functools.update_wrapper(self, step, updated=())
        self.__wrapped__, self._thread = step, _PerThread(self._is_on_a_rank)

    @property
    def replays(self) -> int:
        """The number of calls that were replayed."""
        return self._thread.replayer.replays

    @property
    def reason(self) -> str | None:
        """Why the step last fell back to running eagerly, or None if it never has."""
        return self._thread.replayer.reason

    @property
    def source(self) -> str | None:
        """The Python source that replays the most recently used recording, or None."""
        recordings = self._thread.replayer.recordings
        return recordings[0].program.source if recordings else None

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        """Replay the step if a recording fits the arguments, and otherwise run it eagerly."""
        replayer = self._thread.replayer
        if replayer.is_running or is_taping():  # This call is part of an enclosing step.
            return self.__wrapped__(*args, **kwargs)
        replayer.is_running = True
        try:
            return replayer.call(self.__wrapped__, args, kwargs)
        finally:
            replayer.is_running = False

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.__wrapped__,)


class RankStep(CompiledStep[P, R]):
    """A compiled step for a rank, which is replayed only after two recordings of it agree.

    A rank has no terminal, so this class does not warn. The rank sends `reason` to the driver
    instead.
    """

    _is_on_a_rank = True

    @property
    def may_repeat(self) -> bool:
        """Whether the last call was a replay that ran no Python of its own. See `repeat`."""
        last = self._thread.replayer.last
        return last is not None and last.is_repeatable

    def repeat(self, args: tuple[Any, ...], moving: Tensor, series: Array) -> Stretch | None:
        """Repeat the call that has just been made, many times in one native call.

        The guards and the optimiser's settings are read only once. So before each of these steps,
        the caller would have had to do just what it has done since that call, such as dropping the
        gradients. The stretch ends after some milliseconds, even if rows are left.

        Args:
            args: The arguments of the first step.
            moving: The tensor among them that differs from step to step.
            series: That tensor's values, with one row for each step. `moving` holds the first.

        Returns:
            None if the recording does not fit, and nothing was done. Otherwise a `Stretch`, whose
            result has the form of the step's, but each tensor has one element for each step.
        """
        replayer = self._thread.replayer
        if not (self.may_repeat and (last := replayer.last)) or replayer.is_running or is_taping():
            return None
        signature, inputs = signature_of(args)
        if last.signature != signature or not last.guards.hold():
            return None
        stretch = last.repeat(inputs, list(map(id, inputs)).index(id(moving)), series)
        replayer.replays += stretch.steps
        return stretch


@overload
def compile(step: M, **options: Any) -> M: ...
@overload
def compile(step: Callable[P, R], **options: Any) -> CompiledStep[P, R]: ...
@overload
def compile(
    step: None = None, **options: Any
) -> Callable[[Callable[P, R]], CompiledStep[P, R]]: ...
def compile(step: Any = None, *, disable: bool = False, **options: Any) -> Any:
    """Wrap a training or evaluation step so that it gives the same bits in less time.

    The first call with each signature (the arguments' shapes, dtypes and plain values) runs `step`
    and records its work on tensors. Later calls replay that work and run none of the step's Python.
    A change to a global or an attribute that the step uses leads to a new recording. Where a replay
    could give another result, `step` runs eagerly and one `EagerWarning` says why.

    Unlike `torch.compile`, this speeds up a whole step and not a model: `backward` must be inside
    it. A `Module` is returned as it is, with an `EagerWarning` that says so.

    Args:
        step: A function that takes and returns tensors and plain values, which may be nested in
            tuples, lists and dicts. Without it, the result is a decorator.
        disable: Whether to return `step` as it is.
        **options: Those of `torch.compile`. For a function, they may have their default values, or
            be `dynamic=False` or `mode="reduce-overhead"`.

    Returns:
        A `CompiledStep`, which is called like `step`.

    Raises:
        TypeError: If `step` cannot be called, or an option is not supported.

    Examples:
        >>> weight = impl.zeros(2, requires_grad=True)
        >>> optimizer = impl.optim.SGD([weight], lr=0.5)
        >>> @impl.compile
        ... def step(x):
        ...     (weight * x).sum().backward()
        ...     optimizer.step()
        ...     optimizer.zero_grad()
        >>> for _ in range(4):
        ...     step(impl.tensor([1.0, 2.0]))
        >>> weight.tolist(), step.replays, step.reason
        ([-2.0, -4.0], 3, None)
    """
    for name in options.keys() - _TORCH_OPTIONS.keys():
        raise TypeError(f"compile has no option {name}")
    if step is None:
        return functools.partial(compile, disable=disable, **options)
    if not callable(step):
        raise TypeError(f"compile takes a function, not {type(step).__name__}")
    if disable:
        return step
    if isinstance(step, Module):
        warnings.warn(
            f"{type(step).__name__} runs eagerly, since compile speeds up a whole step and not a "
            "model. Write a function that calls the model, backward and the optimiser, and compile "
            "that.",
            EagerWarning,
            stacklevel=2,
        )
        return step
    for name, value in options.items():
        if value not in _TORCH_OPTIONS[name]:
            raise TypeError(f"compile does not support {name}={value!r}. Leave it out.")
    return CompiledStep(step)


class _Replayer:
    """One thread's recordings of a compiled step, and its policy for making more.

    Recording is slow, so it is rate-limited: each recording is a debt that takes
    `_CALLS_PER_RECORDING` calls to pay off, and at most `_MAX_RECORDINGS` of them may be unpaid.
    """

    def __init__(self, is_on_a_rank: bool) -> None:
        self.recordings: list[Recording] = []  # The most recently used comes first.
        self.last: Recording | None = None  # What the last call replayed, if anything.
        self.replays, self.is_running = 0, False
        self.reason: str | None = None
        self._arena: dict[device, Array] = {}  # The scratch memory that all recordings share.
        self._eager_signatures: set[Signature] = set()  # These have met a permanent fallback.
        self._calls = 0
        self._debt_ends = 0  # The call by which the recordings made so far are paid for.
        self._warns, self._records_twice = not is_on_a_rank, is_on_a_rank
        self._candidates: list[Candidate] = []  # The newest comes first.
        self._implicit_methods: set[str] = set()  # See `Recorder`.
        self._kept_attributes: set[Key] = set()  # Likewise.
        self._fallbacks: list[Fallback] = []  # Those since the last attempt that succeeded.

    def call(self, step: Callable[..., R], args: tuple[Any, ...], kwargs: dict[str, Any]) -> R:
        """Replay the step if possible. Otherwise run it eagerly, recording it if allowed."""
        self._calls += 1
        signature, inputs = signature_of((args, kwargs) if kwargs else args)
        for index, recording in enumerate(self.recordings):
            if recording.signature == signature and recording.guards.hold():
                if index:
                    self.recordings.insert(0, self.recordings.pop(index))
                self.replays, self.last = self.replays + 1, recording
                return recording.replay(inputs)
        self.last = None
        if signature in self._eager_signatures:
            return step(*args, **kwargs)
        matching = (old for old in self._candidates if old.signature == signature)
        candidate = next((old for old in matching if old.guards.first_change() is None), None)
        if candidate is None:
            self._debt_ends = max(self._debt_ends, self._calls)
            if self._debt_ends - self._calls > (_MAX_RECORDINGS - 1) * _CALLS_PER_RECORDING:
                self._warn(step, self._why_rate_limited(signature))
                return step(*args, **kwargs)
            self._debt_ends += _CALLS_PER_RECORDING
        self._candidates = [old for old in self._candidates if old is not candidate]

        result, outcome = self._record(step, args, kwargs, candidate)
        self._fallbacks = [*self._fallbacks, outcome] if isinstance(outcome, Fallback) else []
        del self._fallbacks[:-_MAX_RECORDINGS]
        if isinstance(outcome, Recording):
            self.recordings = [outcome, *self.recordings][:_MAX_RECORDINGS]
        elif isinstance(outcome, Candidate):
            self._candidates = [outcome, *self._candidates][:_MAX_RECORDINGS]
        elif outcome.is_permanent or self._fallbacks.count(outcome) > _WARM_UP_CALLS:
            if outcome.is_permanent:
                self._eager_signatures.add(signature)
            self._warn(step, outcome.action)
        return result

    def _record(
        self, step: Callable[..., R], args: Any, kwargs: Any, candidate: Candidate | None
    ) -> tuple[R, _Outcome]:
        """Run the step eagerly on a tape. Return its result, and the outcome of recording it."""
        try:
            arguments = (args, kwargs) if kwargs else args
            recorder = Recorder(step, arguments, self._implicit_methods, self._kept_attributes)
        except UnguardableError as error:
            fallback = Fallback(str(error))
        except Exception as error:  # Inspecting a user's objects may run any code.
            fallback = Fallback(f"uses an object that raises {error!r} when it is looked at")
        else:
            with recorder.taping():
                with recorder.tracer.tracing():
                    result = step(*args, **kwargs)
                outcome = recorder.find_fallback(result) or self._keep(recorder, result, candidate)
                return result, outcome
        return step(*args, **kwargs), fallback

    def _keep(self, recorder: Recorder, result: Any, candidate: Candidate | None) -> _Outcome:
        """Turn a replayable tape into a recording. On a rank, it must first match `candidate`."""
        if self._records_twice:
            latest = recorder.candidate()
            if candidate is None:
                return latest
            if kernel := candidate.transcript.first_difference(latest.transcript):
                return Fallback(f"did other work when it was recorded again, first in {kernel}")
        return recorder.finish(result, self._arena)

    def _why_rate_limited(self, signature: Signature) -> str:
        """Explain what keeps a step from reusing its recordings, to complete "it ..."."""
        if self._fallbacks:
            return self._fallbacks[-1].action
        attempts: list[Recording | Candidate] = [*self._candidates, *self.recordings]
        for attempt in attempts:
            if attempt.signature == signature:
                return f"depends on {attempt.guards.first_change()}, which keeps changing"
        return "keeps getting other shapes, numbers or objects. Pass a number as a tensor"

    def _warn(self, step: Callable[..., Any], action: str) -> None:
        """Set `reason`, and issue an `EagerWarning` if this is the first time and not on a rank."""
        self.reason = f"it {action}"
        if self._warns:
            self._warns = False
            name = getattr(step, "__name__", "the step")
            warnings.warn(f"{name} runs eagerly, since {self.reason}.", EagerWarning, stacklevel=4)


class _PerThread(threading.local):
    """Gives each thread its own `_Replayer`, because ranks can be threads of one process."""

    def __init__(self, is_on_a_rank: bool) -> None:
        self.replayer = _Replayer(is_on_a_rank)
