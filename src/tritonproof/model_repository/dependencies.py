"""Work out which files of a repository a server needs, to load one version of a model."""

import re
from collections.abc import Iterator
from pathlib import Path

from tritonproof.model_repository import config as configs
from tritonproof.model_repository.layout import ModelFolder, model_names
from tritonproof.triton.model import ensemble_steps

_CALL = re.compile(r"\bInferenceRequest\s*\(")
_QUOTED = re.compile(r"""(?=["']([\w.+@-]+)["'])""")
# As in f"ocr_{language}", "ocr_%s" or "ocr_" + language.
_START_OF_NAME = re.compile(r"""["']([\w.+@-]{2,})(?=\{|%s|["']\s*\+)""")


def needed_paths(folder: ModelFolder, version: int | None = None) -> Iterator[Path]:
    """Yield the files and folders that this version needs, or else the served ones do.

    Those of an ensemble's steps, and of the models that a script calls, are included. A script is
    read only after its folder was yielded, so the caller may fetch each path as it comes.
    """
    waiting = [(folder, version)]
    for model, number in waiting:
        wanted = [number] if number else model.served_versions()
        others = {model.version_path(each) for each in model.versions() if each not in wanted}
        yield from sorted(set(model.path.glob("*")) - others)
        manifest = model.readable_manifest(number)
        stages = manifest.stages if manifest else {}
        steps = {(name, -1) for name in (*called_models(model), *stages)}
        steps |= {
            (step.get("model_name", ""), int(step.get("model_version", -1)))
            for step in ensemble_steps(model.config())
        }
        for name, pinned in sorted(steps):
            if name in model_names(folder.root):
                step = (ModelFolder(folder.root, name), pinned if pinned > 0 else None)
                if step not in waiting:
                    waiting.append(step)


def called_models(folder: ModelFolder) -> list[str]:
    """List the neighbours that a Python model may call. Triton tracks none.

    They are those whose name it holds, whole or as the start of one that it builds. If it holds
    none, the name comes from elsewhere, such as a request, and any neighbour may be meant.
    """
    scripts = [path for path in folder.path.rglob("*.py") if path.is_file()]
    text = "".join(path.read_text(errors="replace") for path in scripts)
    if not _CALL.search(text):
        return []
    text += configs.read_text(folder.path) or ""
    others = set(model_names(folder.root)) - {folder.name}
    starts = tuple(_START_OF_NAME.findall(text))
    named = others & set(_QUOTED.findall(text))
    named |= {name for name in others if name.startswith(starts)}
    return sorted(named or others)


def called_from(folder: ModelFolder) -> list[str]:
    """List all that the scripts of a model, of its steps and of what they call may call."""
    own = [member for member, _ in members(folder, None)]
    waiting = list(own)
    called: list[str] = []
    for caller in waiting:
        for name in called_models(caller):
            inner = [member for member, _ in members(ModelFolder(folder.root, name), None)]
            # An ensemble around the model would load it in the wrong version.
            if name not in called and folder not in inner:
                called.append(name)
                waiting += inner
    # A script may call a neighbour as soon as it is loaded itself.
    return called[::-1]


def all_that_runs(folder: ModelFolder) -> list[ModelFolder]:
    """Return a model, its steps, and whatever their scripts may call."""
    starts = [folder, *(ModelFolder(folder.root, name) for name in called_from(folder))]
    return [member for start in starts for member, _ in members(start, None)]


def members(folder: ModelFolder, version: int | None) -> Iterator[tuple[ModelFolder, int | None]]:
    """Yield the model and, for an ensemble, each of its steps that is in the repository."""
    seen = {folder.name}
    pending = [(folder, version)]
    while pending:
        member, version = pending.pop(0)
        yield member, version
        for step in ensemble_steps(member.config()):
            name, pinned = step.get("model_name"), int(step.get("model_version", -1))
            if name in set(model_names(folder.root)) - seen:
                seen.add(name)
                inner = ModelFolder(folder.root, name)
                pending.append((inner, pinned if pinned > 0 else inner.current_version()))
