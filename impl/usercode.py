"""Sends a user's Python files to workers as text, so that workers need no shared disk.

The driver reads a file and the user's modules that it imports. A worker then imports them from that
text, through an import hook. The files are read once, so every run gets the same code even if they
are edited meanwhile.
"""

import ast
import functools
import hashlib
import importlib
import importlib.abc
import importlib.util
import sys
import sysconfig
import threading
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from typing import Any, NamedTuple, Self

_MAIN = "rankwise_user_file"  # The file's own name might clash with an installed module.

# These packages are never sent, even if they run from a checkout beside the user's files.
_RANKWISE = ("impl", "harness", "reference_torch")
_DASK = ("dask", "distributed", "cloudpickle", "tornado")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")

_import_lock = threading.RLock()
# During `imports_restored`, this has one entry: the modules to put back when it ends.
_displaced: list[dict[str, types.ModuleType]] = []


class Source(NamedTuple):
    """One module's name, the path that it was read from, and its text."""

    module: str
    path: str
    text: bytes | None  # None for a folder that has no __init__.py

    @property
    def is_package(self) -> bool:
        """Whether the module is a package, with or without an `__init__.py`."""
        return self.text is None or Path(self.path).name == "__init__.py"


@dataclass(frozen=True)
class UserCode:
    """The text of a user's file and of their modules that it imports, ready to be pickled.

    `function` is the name of the function or class in the file that `load` returns.
    """

    function: str
    sources: tuple[Source, ...]

    @classmethod
    def read(cls, file: Path, function: str = "") -> Self:
        """Read `file`, and the modules that it imports from its folder or the working directory."""
        file = file.resolve()
        sources = {_MAIN: Source(_MAIN, str(file), file.read_bytes())}
        _add_imports(sources, _MAIN, [file.parent, Path.cwd()])
        return cls(function, tuple(sources[name] for name in sorted(sources)))

    @property
    def digest(self) -> str:
        """The SHA-256 of the modules' names and texts. It does not depend on their paths."""
        texts = [(source.module, source.text) for source in self.sources]
        return hashlib.sha256(repr(texts).encode()).hexdigest()

    @property
    def files(self) -> list[str]:
        """The paths under which tracebacks show the modules."""
        return [source.path for source in self.sources]

    def load(self) -> Callable[..., Any]:
        """Run the file afresh as a module, and return its function or class."""
        with _import_lock:
            make_importable(self.sources)
            sys.modules.pop(_MAIN, None)
            function = getattr(importlib.import_module(_MAIN), self.function, None)
        if not callable(function):
            raise AttributeError(f"the file has no function {self.function}, nor such a class")
        return function

    def run_as_main(self, arguments: list[str]) -> None:
        """Run the file as `python FILE ARGUMENTS` would, but in this process.

        An exit with a status other than 0 raises `SystemExit`.
        """
        (main,) = (source for source in self.sources if source.module == _MAIN)
        make_importable(self.sources)
        module, before = types.ModuleType("__main__"), (sys.modules["__main__"], sys.argv, sys.path)
        module.__loader__ = loader = _Importer((main._replace(module="__main__"),))
        sys.modules["__main__"], sys.argv = module, [main.path, *arguments]
        sys.path = [str(Path(main.path).parent), *sys.path]
        try:
            loader.exec_module(module)
        except SystemExit as exit:
            if exit.code not in (None, 0):
                raise exit from None
        finally:
            sys.modules["__main__"], sys.argv, sys.path = before
        # Clear the globals as Python does at exit, which flushes files that the script left open.
        for loaded in (module, *(sys.modules.get(source.module) for source in self.sources)):
            if isinstance(getattr(loaded, "__loader__", None), _Importer):
                vars(loaded).update({key: None for key in vars(loaded) if not key.startswith("__")})


def user_modules() -> tuple[Source, ...]:
    """Return the sources of this program's modules that are not installed, except `__main__`.

    That includes modules which are not loaded yet, but which a loaded one has an import statement
    for.
    """
    loaded = {name: getattr(module, "__dict__", {}) for name, module in list(sys.modules.items())}
    files = {name: Path(file) for name in loaded if (file := loaded[name].get("__file__"))}
    libraries = {name.partition(".")[0] for name, file in files.items() if is_library(file)}
    sources = {}
    for name, file in files.items():
        is_text = isinstance(loaded[name].get("__loader__"), SourceFileLoader)
        if is_text and name.partition(".")[0] not in (*libraries, *_RANKWISE, *_DASK):
            with suppress(OSError):
                sources[name] = Source(name, str(file), file.read_bytes())
    folders = [files["__main__"].parent, Path.cwd()] if "__main__" in files else [Path.cwd()]
    for name in list(sources):
        with suppress(SyntaxError, ValueError, ImportError, OSError):  # The file has changed.
            _add_imports(sources, name, folders)
        while name := name.rpartition(".")[0]:
            sources.setdefault(name, Source(name, name, None))
    return tuple(source for name, source in sources.items() if not name.endswith("_main__"))


def make_importable(sources: tuple[Source, ...]) -> None:
    """Let `import` load these modules from their text, before it looks anywhere else.

    They replace any earlier texts that were given under the same names.
    """
    added = {source.module: source for source in sources}
    with _import_lock:
        importer = next(iter(_importers()), None)
        if importer is None:
            sys.meta_path.insert(0, importer := _Importer(()))
        if any(importer.sources.get(name, source) != source for name, source in added.items()):
            for name in added:  # All of them, since one may hold a reference to another.
                _unload(name)
        for displaced in _displaced:  # A loaded module may be another user's, or stale.
            for name in added.keys() - importer.sources.keys():
                if name in sys.modules:
                    displaced[name] = sys.modules.pop(name)
        importer.sources |= added


@contextmanager
def imports_restored() -> Iterator[None]:
    """Undo the effects of `make_importable` when the block ends.

    Within the block, its modules also displace any of the same name that this process had loaded.
    Those are put back at the end.
    """
    _displaced.append({})
    try:
        yield
    finally:
        with _import_lock:
            for importer in _importers():
                sys.meta_path.remove(importer)
                for name in importer.sources:
                    _unload(name)
            sys.modules.update(_displaced.pop())


class _Importer(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """An import hook that finds and runs modules from their `Source`."""

    def __init__(self, sources: tuple[Source, ...]) -> None:
        self.sources = {source.module: source for source in sources}

    def find_spec(self, fullname: str, path: Any, target: Any = None) -> ModuleSpec | None:
        """Return the spec of a module that we have the text of, and None for any other."""
        if source := self.sources.get(fullname):
            return ModuleSpec(fullname, self, origin=source.path, is_package=source.is_package)
        return None

    def exec_module(self, module: Any) -> None:
        """Run the module's text under its original path, which tracebacks then show."""
        _, module.__file__, text = self.sources[module.__name__]
        exec(compile(text or b"", module.__file__, "exec", dont_inherit=True), vars(module))

    def get_source(self, fullname: str) -> str:
        """Return a module's text, so that tracebacks show lines of a file that is not here."""
        return importlib.util.decode_source(self.sources[fullname].text or b"")


def _importers() -> list[_Importer]:
    """Return our import hooks that are installed in `sys.meta_path`."""
    return [finder for finder in sys.meta_path if isinstance(finder, _Importer)]


def _unload(name: str) -> None:
    """Remove a module from `sys.modules`, if it was imported from a `Source`."""
    if isinstance(getattr(sys.modules.get(name), "__loader__", None), _Importer):
        del sys.modules[name]


def _add_imports(sources: dict[str, Source], first: str, folders: list[Path]) -> None:
    """Add to `sources` the user's modules that `first` imports, directly or through others."""
    unread = [first]
    while unread:
        for name in _imported_names(sources[unread.pop()]) - sources.keys():
            if found := _find_source(name, folders):
                sources[name] = found
                unread.append(name)


@functools.cache
def _imported_names(source: Source) -> set[str]:
    """Return every name that the import statements in `source` could mean as a module.

    `from a.b import c` gives `a`, `a.b` and `a.b.c`, since `c` may be a module too.
    """
    package = source.module if source.is_package else source.module.rpartition(".")[0]
    names = []
    for node in ast.walk(ast.parse(source.text or b"", source.path)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names += [f"{base}.{alias.name}" for alias in node.names]
    return {name.rsplit(".", cut)[0] for name in names for cut in range(name.count(".") + 1)}


def _find_source(module: str, folders: list[Path]) -> Source | None:
    """Read a module from one of `folders`. Return None if it is not there, or is installed."""
    stems = [folder.joinpath(*module.split(".")) for folder in folders]
    files = [x for stem in stems for x in (stem / "__init__.py", stem.with_name(f"{stem.name}.py"))]
    path = next((path for path in (*files, *stems) if path.exists()), None)
    if path is None or _is_installed(module.partition(".")[0], folders):
        return None
    return Source(module, str(path), None if path in stems else path.read_bytes())


def _is_installed(name: str, folders: list[Path]) -> bool:
    """Return whether a top-level module is rankwise's, Python's, or importable from elsewhere.

    Elsewhere means neither `folders` nor the root of a rankwise checkout. A checkout may be on the
    path, but that does not make its `experiments` or `examples` a library.
    """
    this_file = Path(__file__).resolve()
    ignored = folders if is_library(this_file) else [*folders, this_file.parents[1]]
    elsewhere = [entry for entry in sys.path if Path(entry).resolve() not in ignored]
    is_known = name in (*_RANKWISE, *sys.stdlib_module_names)
    return is_known or bool(PathFinder.find_spec(name, elsewhere))


def is_library(file: Path) -> bool:
    """Return whether a module's file is installed, or is compiled and so cannot be sent as text."""
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(file.parts)
    return is_installed or file.suffix != ".py" or file.is_relative_to(_STANDARD_LIBRARY)
