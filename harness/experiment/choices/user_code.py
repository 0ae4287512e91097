"""The choices that name a user's own function or class."""

import json
from typing import Any, ClassVar

from pydantic import Field, InstanceOf

from harness.experiment.choices.base import Choice
from harness.experiment.objects import UserObject
from impl.usercode import UserCode


class UserFile(Choice):
    """A user's function or class. Its `name` is "file.py:function", or "python:function"."""

    code: InstanceOf[UserCode] | InstanceOf[UserObject] = Field(exclude=True, repr=False)


class UserClass(UserFile):
    """A user's class, with the arguments to call it with."""

    unset: ClassVar[str] = "null"

    arguments: str = "{}"  # as JSON, so that the choice can be hashed

    def options(self) -> dict[str, Any]:
        """Return the arguments of the user's class."""
        return dict(json.loads(self.arguments))


class StrategyFile(UserClass):
    """A user's subclass of `Strategy`."""


class TaskFile(UserClass):
    """A user's subclass of `Task`."""


class DatasetFile(UserFile):
    """A user's function that returns the data."""


class ModelFile(UserFile):
    """A user's function that builds the model. `is_torch` says that it builds only torch's."""

    is_torch: bool = Field(False, exclude=True)


class AlgorithmFile(UserFile):
    """A user's all-reduce algorithm."""
