"""Write a suite for a repository, with a marked gap for whatever cannot be worked out."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path

from tritonproof.errors import InputError
from tritonproof.files import write_text
from tritonproof.model_repository.backends import chosen_backend
from tritonproof.model_repository.dependencies import members
from tritonproof.model_repository.layout import ModelFolder
from tritonproof.model_repository.storage import open_repository
from tritonproof.spec import Spec
from tritonproof.spec.locations import BucketUrl
from tritonproof.workflows.gate.listing import ensembles_of_steps, models_in

_OPENING = """\
# Run it with `tritonproof validate --all --spec` and this file's path. Paths are relative to it.
# Each TODO is a gap. Without a reference, a model passes only against the base (--reference).
defaults:
  repository: {repository}

# A model that is not to be run, with the reason.
# excused:
#   NAME: REASON

models:
"""
_PRETRAINED = re.compile(r"""from_pretrained\(\s*["']([\w.-]+(?:/[\w.-]+)?)["']""")
_NEEDS_OTHER_SERVER = ("tensorrt", "tensorrtllm", "vllm", "dali", "tensorflow")


def write_suite(spec: Spec, path: Path | None) -> Path:
    """Write a new suite to `path`, or to suite.yaml, and return its path."""
    path = path or Path("suite.yaml")
    if path.exists():
        raise InputError(f"{path} exists already. Remove it, or choose another with --output.")
    root = open_repository(spec.repository)
    steps = ensembles_of_steps(root, ())
    names = [name for name in models_in(root) if name not in steps]
    if not names:
        raise InputError(f"{spec.repository} holds no model. Check --repository.")
    is_bucket = isinstance(spec.repository, BucketUrl)
    place = str(spec.repository) if is_bucket else os.path.relpath(root, path.absolute().parent)
    entries = ("\n".join(_entry(ModelFolder(root, name))) for name in names)
    try:
        write_text(
            path, _OPENING.format(repository=json.dumps(place)) + "\n\n".join(entries) + "\n"
        )
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror}. Choose another --output."
        ) from error
    return path


def _entry(folder: ModelFolder) -> Iterator[str]:
    yield f"  - name: {json.dumps(folder.name)}"
    yield from (f"    # {' '.join(line.split())}" for line in _remarks(folder))


def _remarks(folder: ModelFolder) -> Iterator[str]:
    parts = [each for each, _ in members(folder, None)]
    if parts[1:]:
        yield f"Its steps are {', '.join(each.name for each in parts[1:])}."
    inputs = (
        f"{each.get('name')} {each.get('data_type', '').removeprefix('TYPE_')}"
        for each in folder.config().get("input", ())
    )
    if listed := ", ".join(inputs):
        yield f"It takes {listed}."
    backends = {chosen_backend(each.config(), each) for each in parts}
    for backend in (each for each in _NEEDS_OTHER_SERVER if each in backends):
        yield f"TODO: {backend} needs NVIDIA's image. Set 'server.launcher', or excuse it."
    manifest = folder.readable_manifest(folder.current_version())
    scripts = (path for each in parts for path in sorted(each.path.rglob("*.py")) if path.is_file())
    loaded = (
        name for path in scripts for name in _PRETRAINED.findall(path.read_text(errors="replace"))
    )
    if manifest and manifest.spec.get("model"):
        yield f"Its manifest names the reference: {manifest.spec['model']}"
    elif guess := next(loaded, None):
        yield "TODO: a script of it loads this model. If that is its source, uncomment the line."
        yield f"reference: {json.dumps(guess)}"
    else:
        yield "TODO: name what it must equal: a torch model, file.py:factory or an ONNX file."
        yield "reference:"
    yield "TODO: real inputs prove more than made-up ones."
    yield "data:"
