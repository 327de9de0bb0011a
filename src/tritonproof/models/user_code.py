"""Give each of a user's programs its own imports, as if it had a Python process to itself.

Python keeps one module of each name. Two factories that each `import net` would get the same one,
and a model would be compared with itself. So a program's own modules are in `sys.modules`, and its
folders on `sys.path`, only while it runs. Installed libraries are shared.
"""

import importlib
import inspect
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec, spec_from_file_location
from itertools import takewhile
from pathlib import Path
from types import ModuleType
from typing import Any

from tritonproof.files import sha256_of

# There is one `sys.modules` for all threads.
_LOCK = threading.RLock()
_KNOWN: dict[tuple[str, tuple[Path, ...]], "UserCode"] = {}


class UserCode:
    """The modules that one factory or pickle imports from the user's own folders."""

    def __init__(self, folders: Sequence[Path]) -> None:
        self.folders = tuple(folders)
        # What goes before and after the caller's path. The program may add to both.
        self._first = [str(folder) for folder in folders]
        self._last: list[str] = []
        # The place of each name that an import would find there.
        self._offered: dict[str, Path] = {}
        self._modules: dict[str, ModuleType] = {}
        self._hashes: dict[Path, str | None] = {}
        self._is_running = False

    @classmethod
    def of(cls, name: str, folders: Sequence[Path]) -> "UserCode":
        """Return the code of the named program, which is imported anew only if it was edited.

        A module that registers an operator or a model may not be able to do so twice.
        """
        key = (name, tuple(folders))
        with _LOCK:
            if key not in _KNOWN or _KNOWN[key]._is_edited():
                _KNOWN[key] = cls(folders)
            importlib.invalidate_caches()
            _KNOWN[key]._list_folders()
            return _KNOWN[key]

    def __deepcopy__(self, memo: Any) -> "UserCode":
        """A copy of a model still runs the same code."""
        return self

    @contextmanager
    def running(self) -> Iterator[None]:
        """Let imports find this program's modules, and none of another's by the same name."""
        with _LOCK:
            if self._is_running:
                yield
                return
            outer_path = list(sys.path)
            wrote_no_bytecode = sys.dont_write_bytecode
            hidden = self._hide_namesakes()
            shared = set(sys.modules)
            sys.modules.update(self._modules)
            sys.path[:] = [*self._first, *outer_path, *self._last]
            # Bytecode can outlive a quick edit of its source.
            sys.dont_write_bytecode = True
            self._is_running = True
            try:
                yield
            finally:
                self._is_running = False
                sys.dont_write_bytecode = wrote_no_bytecode
                new = sys.modules.keys() - shared
                # The place of a package with no __init__.py follows the path, so it is read first.
                places = {name: _place_of(_spec_of(name)) for name in new - self._modules.keys()}
                self._take_back_path(outer_path)
                self._take_back_modules(new, places)
                sys.modules.update(hidden)

    def execute(self, path: Path) -> ModuleType:
        """Run a file as a module of this program. Call it while the program is running."""
        found = spec_from_file_location(f"tritonproof_factory_{path.stem}", path)
        assert found
        module = sys.modules[found.name] = self._modules[found.name] = module_from_spec(found)
        self._hashes[path.resolve()] = _hash_of(path)
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
        return module

    def files(self) -> set[Path]:
        """Return the source of what it has imported from the user's folders, in whole packages."""
        with _LOCK:
            files = set(self._hashes)
            for name, place in self._offered.items():
                if name in self._modules or _place_of(_spec_of(name)) == place:
                    files.update(place.rglob("*.py") if place.is_dir() else [place])
            return files

    def imported_files(self) -> set[Path]:
        """Return only the files that it has imported itself, and none that it shares with us."""
        with _LOCK:
            return set(self._hashes)

    def _is_edited(self) -> bool:
        return any(_hash_of(path) != known for path, known in self._hashes.items())

    def _own_folders(self) -> set[Path]:
        return {Path(each).resolve() for each in (*self._first, *self._last)}

    def _list_folders(self) -> None:
        folders = self._own_folders()
        names = {entry.partition(".")[0] for folder in folders for entry in _entries_of(folder)}
        names -= {*sys.stdlib_module_names, "__main__"}
        path = [*self._first, *sys.path, *self._last]
        places = {name: _place_of(PathFinder.find_spec(name, path)) for name in names if name}
        self._offered = {
            n: place for n, place in places.items() if place and place.parent in folders
        }

    def _hide_namesakes(self) -> dict[str, ModuleType]:
        """Take out the caller's modules in whose place this program has its own."""
        names = {name for name in self._modules if name in sys.modules}
        for name, place in self._offered.items():
            if name in sys.modules and _place_of(_spec_of(name)) != place:
                names.add(name)
        if not names:
            return {}
        hidden = [name for name in list(sys.modules) if name.partition(".")[0] in names]
        return {name: sys.modules.pop(name) for name in hidden}

    def _take_back_path(self, outer: list[str]) -> None:
        inner = list(sys.path)
        sys.path[:] = outer
        if inner == [*self._first, *outer, *self._last]:
            return
        added = [each for each in inner if each not in outer]
        # A library may put a folder of its own on the path, for everyone.
        sys.path += [each for each in added if _is_installed(Path(each))]
        own = [each for each in inner if each not in sys.path or each in self._first]
        ahead = list(takewhile(lambda each: each in added or each in self._first, inner))
        self._first = list(dict.fromkeys(each for each in own if each in ahead))
        self._last = list(dict.fromkeys(each for each in own if each not in ahead))
        self._list_folders()

    def _take_back_modules(self, new: set[str], places: dict[str, Path | None]) -> None:
        own = {name.partition(".")[0] for name in self._modules}
        own.update(name for name, place in places.items() if place and self._owns(name, place))
        self._modules = {n: sys.modules.pop(n) for n in new if n.partition(".")[0] in own}
        for name, place in places.items():
            if place and name in self._modules:
                file = place / "__init__.py" if place.is_dir() else place
                self._hashes[file] = _hash_of(file)

    def _owns(self, name: str, place: Path) -> bool:
        """Say whether a module that has just been imported is the program's, and no library."""
        spec = _spec_of(name)
        if "." in name or spec is None or spec.name != name or _is_installed(place):
            return False
        if place.parent in self._own_folders():
            return True
        # The program may have taken the folder off the path again, or loaded the file by hand.
        found = (finder.find_spec(name, None) for finder in sys.meta_path)
        return _place_of(next(filter(None, found), None)) != place


def running(code: UserCode | None) -> AbstractContextManager[None]:
    """Run with the imports of that code. An object that the caller gave has the caller's."""
    return code.running() if code else nullcontext()


def _entries_of(folder: Path) -> list[str]:
    try:
        return [entry.name for entry in folder.iterdir()]
    except OSError:
        return []


def _is_installed(path: Path) -> bool:
    return "site-packages" in path.parts or "dist-packages" in path.parts


def _spec_of(name: str) -> ModuleSpec | None:
    # Some entries are no plain modules, and import or warn when an attribute is read.
    return inspect.getattr_static(sys.modules.get(name), "__spec__", None)


def _place_of(spec: ModuleSpec | None) -> Path | None:
    """Return the file of a module, or the folder of a package."""
    if not isinstance(spec, ModuleSpec):
        return None
    folders = [Path(each) for each in spec.submodule_search_locations or ()]
    if not (folders or spec.has_location):
        return None
    # A folder that is merely named like an installed namespace, such as `google`, is no package.
    place = max(folders, key=_is_installed) if folders else Path(str(spec.origin))
    # The last part may be a link to a file that several folders share.
    return place.parent.resolve() / place.name


def _hash_of(path: Path) -> str | None:
    return sha256_of(path) if path.is_file() else None
