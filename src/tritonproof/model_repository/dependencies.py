"""Work out which files of a repository a server needs, to load one version of a model."""

import re
from collections.abc import Iterator
from pathlib import Path

from tritonproof.model_repository import config as configs
from tritonproof.model_repository.layout import ModelFolder, model_names
from tritonproof.triton.model import ensemble_steps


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
    """List the neighbours that a Python model names, and so may call. Triton tracks none."""
    scripts = [path for v in folder.versions() for path in folder.version_path(v).glob("*.py")]
    text = "".join(path.read_text(errors="replace") for path in scripts if path.is_file())
    if "InferenceRequest" not in text:
        return []
    quoted = set(
        re.findall(r"""(?=["']([\w.+@-]+)["'])""", text + (configs.read_text(folder.path) or ""))
    )
    return sorted((quoted & set(model_names(folder.root))) - {folder.name})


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
