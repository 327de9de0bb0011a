"""Find the scripts behind a served model, and the constants in them and in their settings."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path

from tritonproof.constants import settings
from tritonproof.constants.python_source import constants_in, parsed_file
from tritonproof.core.constants import Constant
from tritonproof.model_repository.backends import chosen_backend
from tritonproof.model_repository.config import CONFIG_NAME
from tritonproof.model_repository.dependencies import called_from, members
from tritonproof.model_repository.layout import ModelFolder
from tritonproof.triton.config_fields import parameters_of

# A model's folder may hold a whole environment.
_MOST_ENTRIES = 5000
_MOST_SCRIPTS = 64
# Probes cover a vocabulary in any case.
_VOCABULARIES = ("tokenizer", "vocab", "merges", "special_tokens", "added_tokens")


@dataclass(frozen=True)
class ScriptModel:
    """One version of a model on the Python backend."""

    folder: ModelFolder
    version: int

    def constants(self) -> list[Constant]:
        """Return those in its script, in what that imports and reads there, and in its config."""
        trees = self._sources()
        found = constants_in({self._label(path): tree for path, tree in trees.items()})
        nodes = (node for tree in trees.values() for node in ast.walk(tree))
        parameters = parameters_of(self.folder.config())
        texts = [str(node.value) for node in nodes if isinstance(node, ast.Constant)]
        named = {text.rpartition("/")[2] for text in (*texts, *parameters.values())}
        for path in self._files:
            is_settings = path.suffix in settings.SUFFIXES and path.name in named
            if is_settings and not path.name.startswith(_VOCABULARIES):
                found += settings.constants_in_file(path, self._label(path))
        config_label = self._label(self.folder.path / CONFIG_NAME)
        return found + settings.constants_in_parameters(parameters, config_label)

    def _label(self, path: Path) -> str:
        return path.relative_to(self.folder.root).as_posix()

    @cached_property
    def _files(self) -> list[Path]:
        others = {str(each) for each in self.folder.versions() if each != self.version}
        tops = (path for path in sorted(self.folder.path.glob("*")) if path.name not in others)
        below = (each for top in tops for each in (top, *islice(top.rglob("*"), _MOST_ENTRIES)))
        return sorted(islice(below, _MOST_ENTRIES))

    def _sources(self) -> dict[Path, ast.Module]:
        """Follow imports by name from the script. A client or a converter beside it is left out."""
        name = self.folder.config().get("default_model_filename") or "model.py"
        candidates = [path for path in self._files if path.suffix == ".py"]
        waiting = [self.folder.version_path(self.version) / name]
        trees = {}
        for path in islice(waiting, _MOST_SCRIPTS):
            if tree := parsed_file(path):
                trees[path] = tree
                imported = set(_imported_names(tree))
                waiting += [
                    each
                    for each in candidates
                    if each not in waiting and _module_name(each) in imported
                ]
        return trees


def script_models(folder: ModelFolder, version: int | None) -> Iterator[ScriptModel]:
    """Yield each Python model among the model, its steps, and what their scripts may call."""
    called = (ModelFolder(folder.root, name) for name in called_from(folder))
    starts = [(folder, version), *((each, each.current_version()) for each in called)]
    for member, number in dict(each for start in starts for each in members(*start)).items():
        if number and chosen_backend(member.config(), member) == "python":
            yield ScriptModel(member, number)


def _module_name(path: Path) -> str:
    return path.parent.name if path.stem == "__init__" else path.stem


def _imported_names(tree: ast.Module) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for dotted in (getattr(node, "module", None), *(each.name for each in node.names)):
                yield from (dotted or "").split(".")
