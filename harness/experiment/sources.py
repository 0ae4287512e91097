"""Finding the paths that an experiment names, and reading the Python code that it names."""

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from harness.errors import InputError
from harness.experiment.choices.base import Choice
from harness.experiment.choices.user_code import UserClass, UserFile
from harness.experiment.located import Located, quoted
from harness.experiment.objects import PREFIX, Objects, UserObject
from harness.experiment.settings import USER_CODE
from impl.data.labelled import DataError
from impl.usercode import UserCode

_PYTHON_FILE = re.compile(r"\.py\w*(:[^/]*)?$", re.IGNORECASE)  # with or without a name after it


def names_code(value: object) -> bool:
    """Say whether a setting's value stands for a user's function or class, or tries to."""
    return isinstance(value, str) and bool(_PYTHON_FILE.search(value) or value.startswith(PREFIX))


@contextmanager
def trying(setting: str, choice: Choice, where: str) -> Iterator[None]:
    """Turn whatever the block raises into an InputError of one line, which blames `choice`.

    It points at the innermost line of the user's code that the exception passed, or at `where`.
    """
    try:
        yield
    except InputError:
        raise
    except DataError as error:
        raise InputError(*error.args) from None
    except (Exception, SystemExit) as error:
        files = choice.code.files if isinstance(choice, UserFile) else []
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename in files]
        location = f"{frames[-1].filename}:{frames[-1].lineno}" if frames else where
        cause = " ".join(f"{type(error).__name__}: {error}".split()).rstrip(".")
        raise InputError(
            location, f"{setting} {quoted(choice.name)} failed with {cause}."
        ) from error


class Sources:
    """Reads each file of code only once. Every method raises InputError for a fault.

    Args:
        folder: Where the experiment file is, which relative paths start from. Without a file, they
            start from the current folder.
        objects: The functions and classes that were given in place of files.
    """

    def __init__(self, folder: Path | None, objects: Objects) -> None:
        self._folder, self._objects = folder, objects
        self._code: dict[str, UserCode | UserObject] = {}

    def user_code(self, setting: str, given: Located) -> UserFile:
        """Read the code that "FILE.py:name" refers to, and return it as the setting's choice."""
        kind, example = USER_CODE[setting]
        if (name := given.value) not in self._code:
            file, _, function = name.rpartition(":")
            if name in self._objects and setting == "dataset":  # It runs here, and is not sent.
                self._code[name] = UserObject(self._objects[name], digest="")
            elif name in self._objects:
                self._code[name] = self._object(given)
            elif function.isidentifier() and _PYTHON_FILE.search(file):
                self._code[name] = self._file(file, function, given)
            else:
                noun = "class" if issubclass(kind, UserClass) else "function"
                problem = f"{setting} {given.shown()} names no {noun}"
                raise given.error(f"{problem}. Write FILE.py:{example}.")
        return kind(name=name, code=self._code[name])

    def stands_for_object(self, value: object) -> bool:
        """Say whether a setting's value is the name of a function or class that Python gave."""
        return isinstance(value, str) and value in self._objects

    def path(self, text: str, given: Located) -> Path:
        """Return what `find` finds, or raise InputError."""
        if not (path := self.find(text, given)):
            hint = f"A path starts from {', or from '.join(self._starts(given))}."
            raise given.error(f"{quoted(text)} does not exist. {hint}")
        return path

    def find(self, text: str, given: Located) -> Path | None:
        """Return the existing path that `text` means, or None."""
        try:
            path = Path(text).expanduser()
            return next(
                start / path for start in self._starts(given).values() if (start / path).exists()
            )
        except (StopIteration, OSError, RuntimeError, ValueError):
            return None

    def _starts(self, given: Located) -> dict[str, Path]:
        """Return the folders that a path may start from, each under its description.

        That is the experiment file's folder. A path in a flag is first looked for in the current
        folder, since a shell completes it from there.
        """
        starts = {"the current folder": Path()} if given.is_from_flag or not self._folder else {}
        if self._folder:
            starts[f"{self._folder.resolve()}, where the experiment file is"] = self._folder
        return starts

    def _object(self, given: Located) -> UserObject:
        """Wrap a function or a class, which must be fit to be sent to the workers."""
        try:
            return UserObject.of(self._objects[given.value])
        except Exception as error:
            raise given.error(f"{given.value} cannot be sent to the workers: {error}.") from None

    def _file(self, file: str, function: str, given: Located) -> UserCode:
        """Read a Python file, and the user's modules that it imports."""
        try:
            return UserCode.read(self.path(file, given), function)
        except SyntaxError as error:
            where = f"{error.filename or file}:{error.lineno or 1}"
            raise InputError(where, f"{error.msg}. Fix the file.") from None
        except (OSError, ValueError, ImportError) as error:
            raise given.error(f"{file} cannot be read: {error}.") from None
