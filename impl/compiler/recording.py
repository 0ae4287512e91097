"""One recorded call of a step, and all that a replay does besides its kernels.

An array that the step was given, or that one of its calls made, is a variable. Any other is state,
such as a weight, and is used where it lies.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from impl.autograd import engine
from impl.autograd.graph import Leaf, Version
from impl.autograd.methods.inplace import begin
from impl.autograd.tensor import Tensor, wrap
from impl.backend.dispatch import Array, Tape, modes, taping
from impl.backend.memory import empty
from impl.compiler.buffers import Arena
from impl.compiler.nesting import Outline, classes, is_plain, leaves, outline, rebuilder
from impl.compiler.program import Program
from impl.compiler.reach import Reach, UnwatchableError
from impl.compiler.surroundings import Fact, Surroundings, fact, first_change
from impl.optim.lr_scheduler import LRScheduler

R = TypeVar("R")

_PLACE = "None if {0}.grad is None else {0}.grad is {0}.slot"


class Obstacle(NamedTuple):
    action: str  # what the step does that a replay would get wrong
    is_lasting: bool = True  # or may the next call do better, as after setting something up?


class _Output(NamedTuple):
    """How to make one leaf of the step's result."""

    fixed: Any = None  # a plain value, or a tensor that was there before
    input: int | None = None  # or the input that it is, or else is a view of
    array: int | None = None  # or which of the program's results it holds
    version: Version | None = None  # if it is a view of state

    def make(self, inputs: Sequence[Tensor], arrays: Sequence[Array]) -> Any:
        if self.array is None:
            return self.fixed if self.input is None else inputs[self.input]
        version = self.version if self.input is None else inputs[self.input]._version
        return wrap(arrays[self.array], version)


@dataclass(frozen=True)
class Recording:
    form: Outline  # of the arguments
    surroundings: Surroundings
    program: Program
    gradients: list[tuple[Leaf, int | None]]  # the new ones: which result each is, if any
    changed_state: list[Version]
    changed_inputs: list[int]
    changed_gradients: list[Leaf]
    outputs: list[_Output]
    rebuild: Callable[[Iterator[Any]], Any]

    def replay(self, inputs: Sequence[Tensor]) -> Any:
        for version in self.changed_state:
            version.count += 1
        for number in self.changed_inputs:
            begin(inputs[number])
        for leaf in self.changed_gradients:
            leaf.version.count += 1
        arrays = self.program.run(*[each._array for each in inputs])
        for leaf, result in self.gradients:
            leaf.grad = None if result is None else arrays[result]
            if leaf.grad is not leaf.slot:
                leaf.version = Version()
        if self.rebuild is next:  # the usual case, by the short way
            return self.outputs[0].make(inputs, arrays)
        return self.rebuild(each.make(inputs, arrays) for each in self.outputs)


def record(
    step: Callable[..., R], args: tuple[Any, ...], kwargs: dict[str, Any], arena: Arena
) -> tuple[R, Recording | Obstacle]:
    """Run the step eagerly. Return its result, and a recording or what prevents one."""
    try:
        recorder = _Recorder(step, (args, kwargs) if kwargs else args)
    except UnwatchableError as error:
        obstacle = Obstacle(str(error))
    except Exception as error:  # looking at a user's objects may run any code
        obstacle = Obstacle(f"uses an object that raises {error!r} when it is looked at")
    else:
        with _own_arrays(recorder.inputs) as arrays, taping(recorder.tape):
            result = step(*args, **kwargs)
            return result, recorder.obstacle(result) or recorder.finish(arrays, result, arena)
    return step(*args, **kwargs), obstacle


class _Recorder:
    """Notes how things stand before the step, to tell afterwards what it has changed."""

    def __init__(self, step: Callable[..., Any], arguments: Any) -> None:
        self.tape = Tape(before_reading=self._note_passing_change)
        self._arguments = arguments
        self._form, self.inputs = outline(arguments)
        given = set(map(id, self.inputs))
        objects = [each for each in leaves(arguments) if id(each) not in given]
        self._reach = Reach.of(step, [*objects, *classes(arguments)])
        state = self._reach.tensors
        for each in state:
            if each._requires_grad and (leaf := each._as_leaf()).slot is None:
                leaf.slot = empty(each.shape, each._array.dtype, each.device)
        self._leaves = [each._leaf for each in state if each._leaf]
        self._facts = [
            *(fact(name, "{0}.value", mode) for name, mode in modes.items()),
            *(fact("where a gradient lies", "{0}.slot", leaf) for leaf in self._leaves),
            *self._reach.facts,
        ]
        self._places = [fact("which parameters have a gradient", _PLACE, x) for x in self._leaves]
        self._gradients = [(x.grad, x.version, x.version.count) for x in self._leaves]
        self._counts = {x._version: x._version.count for x in (*state, *self.inputs)}
        self._passing_change: str | None = None

    def _note_passing_change(self, owners: Sequence[Any] | None) -> None:
        """Though the step may undo it, a replay would show such a call the state of before."""
        facts = self._reach.facts
        read = facts if owners is None else [x for x in facts if any(x.owner is o for o in owners)]
        self._passing_change = self._passing_change or first_change(read)

    def obstacle(self, result: Any) -> Obstacle | None:
        if action := self.tape.obstacle or self._misuse() or self._unfit_result(result):
            return Obstacle(action)
        if any(map(self._reach.includes, self.inputs)):
            return Obstacle("gets a tensor as an argument that it also reaches otherwise", False)
        if change := first_change(self._facts) or self._passing_change:
            return Obstacle(f"changes {change}", False)
        for each in self.tape.captured:
            if not (is_plain(each) or self._reach.includes(each) or _is_global(each)):
                return Obstacle(f"makes a hook or an object for one as it runs: {each!r:.80}")
        return None

    def _misuse(self) -> str | None:
        form, inputs = outline(self._arguments)
        if (form, list(map(id, inputs))) != (self._form, list(map(id, self.inputs))):
            return "changes its arguments in Python"
        callees = (getattr(call.kernel, "__self__", None) for call in self.tape.calls)
        if "param_groups" in self._reach.names and any(isinstance(x, LRScheduler) for x in callees):
            return "uses param_groups, which its schedule changes"
        return None

    def _unfit_result(self, result: Any) -> str | None:
        for each in leaves(result):
            if not isinstance(each, Tensor):
                if not is_plain(each):
                    return f"returns a {type(each).__name__}"
            elif each.requires_grad and not (
                self._reach.includes(each) or engine.is_spent(each._edge)
            ):
                return "returns a tensor that backward may still run through"
        return None

    def finish(self, inputs: list[Array], result: Any, arena: Arena) -> Recording:
        kept: list[Array] = []

        def keep(array: Array) -> int:
            kept.append(array)
            return len(kept) - 1

        outputs = [self._output(each, keep) for each in leaves(result)]
        gradients, changed_gradients = [], []
        for leaf, (grad, version, count) in zip(self._leaves, self._gradients, strict=True):
            if leaf.grad is not grad or leaf.version is not version:
                gradients.append((leaf, None if leaf.grad is None else keep(leaf.grad)))
            if version.count != count:
                changed_gradients.append(leaf)
        used = {id(arg) for call in self.tape.calls for arg in call.args} | set(map(id, kept))
        facts = [*self._places, *self._facts]
        for leaf, (grad, _, _) in zip(self._leaves, self._gradients, strict=True):
            if grad is not None and id(grad) in used:
                facts.append(Fact("a .grad that is used outside it", "{0}.grad", leaf, None, grad))

        changed = {version for version, count in self._counts.items() if version.count != count}
        return Recording(
            self._form,
            Surroundings(facts),
            Program(self.tape.calls, inputs, kept, arena),
            gradients,
            list(changed & {each._version for each in self._reach.tensors}),
            [number for number, each in enumerate(self.inputs) if each._version in changed],
            changed_gradients,
            outputs,
            rebuilder(result),
        )

    def _output(self, value: Any, keep: Callable[[Array], int]) -> _Output:
        if not isinstance(value, Tensor) or self._reach.includes(value):
            return _Output(fixed=value)
        for number, each in enumerate(self.inputs):
            if value is each:
                return _Output(input=number)
        array = keep(value._array)
        for number, each in enumerate(self.inputs):
            if value._version is each._version:
                return _Output(input=number, array=array)
        return _Output(
            array=array, version=value._version if value._version in self._counts else None
        )


@contextmanager
def _own_arrays(inputs: Sequence[Tensor]) -> Iterator[list[Array]]:
    """For the block, no input shares its array object with state or with another input."""
    originals = [each._array for each in inputs]
    views = [array.view() for array in originals]
    for each, view in zip(inputs, views, strict=True):
        each._array = view
    try:
        yield views
    finally:
        for each, view, array in zip(inputs, views, originals, strict=True):
            if each._array is view:
                each._array = array


def _is_global(value: Any) -> bool:
    """Whether it is a class or a function that no call of the step can have made."""
    return "<locals>" not in getattr(value, "__qualname__", "<locals>") and not hasattr(
        value, "__self__"
    )
