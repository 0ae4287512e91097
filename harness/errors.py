"""The error for bad input, which ends a command with status 2."""


class InputError(Exception):
    """A file, flag or folder that the user must fix. The message is one line, with the remedy."""

    def __init__(self, where: str, problem: str) -> None:
        super().__init__(f"{where}: {problem}")
