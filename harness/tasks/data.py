"""A data set as the ranks get it: split into parts, and prepared by a task."""

import functools
import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from impl.data.labelled import HOLD_OUT_SEED, LabelledData, Scale, Split
from impl.launcher.keeping import SharedRows
from impl.train.sources.windows import Windows

Array = NDArray[Any]

IGNORED = -100  # a class number that marks padding, as in torch's losses


@dataclass(frozen=True)
class TaskData:
    """The samples of a task, which a `Task` finds in its attribute `data`.

    Each part has the NumPy arrays `inputs` and `labels`, with one row for each sample.

    Attributes:
        train: The samples to train on.
        test: The samples that a run's results are measured on.
        num_classes: The last argument of a model's `build`. It is the number of classes, the size
            of the vocabulary, or the number of values to predict.
        description: A few sentences about the data, for the report.
        validation: The samples that were held out of `train`, if the experiment asks for that.
        class_names: What the file calls each class, or the character that each token stands for.
        held_out: Whether the test samples were taken from a data set that had only one part.
        is_sequential: Whether the samples follow each other, as in a text. A hold-out is then taken
            from the end.
        input_scale: What `standardise` applies to the inputs, or None if they are used as they are.
        target_scale: What has been applied to the labels, or None if they have their own units.
        on_cluster: The batch source of each part, if the data stays on the cluster. `train` and
            `test` then have only a few of the training samples.
        checksums: Those of the partitions on the cluster.
    """

    train: Split
    test: Split
    num_classes: int
    description: str
    validation: Split | None = None
    class_names: tuple[str, ...] = ()
    held_out: bool = False
    is_sequential: bool = False
    input_scale: Scale | None = None
    target_scale: Scale | None = None
    on_cluster: Mapping[str, Windows] = field(default_factory=dict)
    checksums: tuple[int, ...] = ()
    _rooms: ClassVar[Sequence[tuple[Split, SharedRows]]] = ()  # Unpickling sets this.

    @classmethod
    def from_files(cls, data: LabelledData) -> Self:
        """Convert what one of `impl.data`'s readers has found."""
        return cls(
            data.train,
            data.test,
            data.num_classes,
            data.describe(),
            class_names=data.class_names,
            held_out=data.held_out,
            input_scale=Scale(data.mean, data.std),
        )

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one sample's input."""
        return self.train.inputs.shape[1:]

    @property
    def train_samples(self) -> int:
        """The number of samples to train on."""
        return self.on_cluster["train"].count if self.on_cluster else len(self.train.labels)

    @property
    def scored(self) -> dict[str, Split]:
        """The parts that an evaluation scores, by name."""
        return {"test": self.test} | ({"validation": self.validation} if self.validation else {})

    @functools.cached_property
    def digest(self) -> str:
        """A SHA-256 that identifies the content."""
        facts = self.num_classes, self.class_names, self.checksums
        descriptions = [source.description for source in self.on_cluster.values()]
        digest = hashlib.sha256(repr((facts, descriptions)).encode())
        columns = [x for part in (self.train, *self.scored.values()) for x in vars(part).values()]
        for values in (*columns, *(self.input_scale or ()), *(self.target_scale or ())):
            array = np.ascontiguousarray(values)
            digest.update(f"{array.dtype}{array.shape}".encode())
            digest.update(array.data)
        return digest.hexdigest()

    def nbytes(self, ranks: int = 1) -> int:
        """Estimate the memory that the samples take in a process which has that many ranks.

        Of data on the cluster, each rank has its own windows, for at most two epochs.
        """
        if self.on_cluster:
            row = 4 * math.prod(self.input_shape)
            sources = self.on_cluster.values()
            return sum(min(ranks * x.nbytes, x.nbytes + 2 * x.count * row) for x in sources)
        inputs = [part.inputs for part in (self.train, *self.scored.values())]
        return sum(each.nbytes + 4 * each.size for each in inputs)  # stored, and as float32

    def standardise(self, inputs: Array) -> Array:
        """Return stored inputs as the model gets them, in a new array.

        Images and tables are stored as they were read, since bytes are quicker to send than floats.
        """
        return self.input_scale.apply(inputs) if self.input_scale else inputs.copy()

    def model_inputs(self, part: Split, count: int | None = None) -> Array:
        """Return a part's first `count` inputs as the model gets them, and as it may change them.

        The ranks of a host share the memory, until one of them writes to it.
        """
        stored = part.inputs[:count]
        if not (self.input_scale and stored.size):
            return np.require(stored, requirements=("C", "W"))
        rows = next((rows for each, rows in self._rooms if each is part), _room_for(part))
        content = rows.first(
            len(stored), lambda some: np.ascontiguousarray(self.standardise(part.inputs[some])).data
        )
        return np.frombuffer(content, np.float32).reshape(stored.shape)

    def __getstate__(self) -> dict[str, Any]:
        """Add room for each part's standardised inputs to a pickle, for workers to share."""
        parts = (self.train, *self.scored.values()) if self.input_scale else ()
        return vars(self) | {"_rooms": [(part, _room_for(part)) for part in parts]}

    def with_validation(self, share: float) -> Self:
        """Return the data with a share of its training samples held out for validation."""
        train, validation = hold_out(self.train, share, from_end=self.is_sequential)
        which = "The last" if self.is_sequential else "A random"
        remark = f"{which} {len(validation.labels)} of the training samples are the validation part"
        description = f"{self.description} {remark}, and {len(train.labels)} remain."
        return replace(self, train=train, validation=validation, description=description)


def _room_for(part: Split) -> SharedRows:
    """Return room for a part's inputs as float32."""
    return SharedRows(len(part.inputs), 4 * math.prod(part.inputs.shape[1:]))


def hold_out(full: Split, share: float, *, from_end: bool = False) -> tuple[Split, Split]:
    """Split samples into those that remain and those that are held out, at least one of each.

    Unless `from_end` is set, the samples are first shuffled with a fixed seed, since data is often
    sorted by class.
    """
    count = len(full.labels)
    order = np.arange(count)
    if not from_end:
        np.random.default_rng(HOLD_OUT_SEED).shuffle(order)
    remaining = count - min(max(1, round(count * share)), count - 1)
    kept, held = np.split(order, [remaining])
    return Split(full.inputs[kept], full.labels[kept]), Split(full.inputs[held], full.labels[held])
