"""Counting the lines of code of rankwise and of the torch reference, in the installed source."""

import ast
import functools
import importlib.resources
from collections import Counter
from pathlib import Path

_PACKAGES = {"impl": "impl", "torch": "reference_torch"}
_COMMENT_STARTS = {".py": "#", ".cu": "//", ".cuh": "//"}


@functools.cache
def lines_of_code() -> dict[str, dict[str, int]]:
    """Return the lines of code by framework, and then by top-level module or subpackage."""
    return {framework: _by_module(package) for framework, package in _PACKAGES.items()}


def _by_module(package: str) -> dict[str, int]:
    """Count a package's lines of code by top-level module or subpackage, largest first."""
    root, counts = Path(str(importlib.resources.files(package))), Counter[str]()
    for file in sorted(root.rglob("*.*")):
        if file.suffix in _COMMENT_STARTS:
            counts[Path(file.relative_to(root).parts[0]).stem] += count_lines(file)
    return dict(counts.most_common())


def count_lines(file: Path) -> int:
    """Count the lines of a Python or CUDA file that are not blank, a comment or a docstring."""
    source = file.read_text("utf-8")
    lines = dict(enumerate(map(str.strip, source.split("\n")), 1))
    for node in ast.walk(ast.parse(source)) if file.suffix == ".py" else ():
        if isinstance(node, ast.Expr) and isinstance(getattr(node.value, "value", None), str):
            lines |= dict.fromkeys(range(node.lineno, (node.end_lineno or 0) + 1), "")
    return sum(bool(x) and not x.startswith(_COMMENT_STARTS[file.suffix]) for x in lines.values())
