"""Export a model as an ensemble that takes text or files: a script, the network, and a script."""

import json
import shutil
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from tritonproof import decoding, processing
from tritonproof.errors import InputError
from tritonproof.exporters import Serving
from tritonproof.exporters.ensembles import OF_THE_ENSEMBLE, ensemble_config
from tritonproof.exporters.onnx import OnnxExporter
from tritonproof.exporters.raw import pictures, sounds, text
from tritonproof.exporters.raw.steps import RawSteps
from tritonproof.files import fingerprint, sha256_of
from tritonproof.model_repository import config as configs
from tritonproof.model_repository.layout import stage_name
from tritonproof.processing.script import FORMAT_VERSION, SETTINGS_FILE
from tritonproof.spec import Spec
from tritonproof.tasks.audio.audio_task import AudioTask
from tritonproof.tasks.model_task import ExportableTask
from tritonproof.tasks.text.token_task import TokenTask
from tritonproof.tasks.vision.image_task import ImageTask
from tritonproof.tensors import Signature, TensorInfo

_PACKAGE = Path(processing.__file__).parents[1]
_SOURCES = [
    *sorted(Path(processing.__file__).parent.glob("*.py")),
    *(Path(decoding.__file__).with_name(name) for name in ("__init__.py", "audio.py")),
]
_MODEL_FILE = "from steps.processing.backend import TritonPythonModel  # noqa: F401\n"


class RawExporter:
    """Writes the network's stages between a step that prepares and a step that finishes."""

    def __init__(self, spec: Spec, task: ExportableTask) -> None:
        self._spec = spec
        self._network = OnnxExporter(spec, task)
        self._before, self._after = _steps_for(task)
        self.libraries = self._network.libraries
        self.precision = self._network.precision
        self.method: str | None = None
        scripts = [_settings(step.script) for step in (self._before, self._after)]
        files = fingerprint([scripts, [sha256_of(path) for path in _SOURCES]])
        self.settings = self._network.settings | {"scripts": files}
        packages = sorted({"numpy", *self._before.packages, *self._after.packages})
        task.checkpoint.warnings.append(
            f"Its scripts need {', '.join(packages)} in the Python of the server that loads it."
        )

    @staticmethod
    def preflight(spec: Spec) -> None:
        OnnxExporter.preflight(spec)

    def write(self, files: Path) -> None:
        count = self._network.stage_count
        self._network.write_stages([files / f"stage-{n + 2}" for n in range(count)])
        self.method = self._network.method
        for number, step in ((1, self._before), (count + 2, self._after)):
            _write_script(files / f"stage-{number}", step.script, step.packages)

    def serving(self, files: Path, name: str, version: int, overrides: configs.Config) -> Serving:
        before = self._before
        rows = overrides.get("max_batch_size", before.max_rows or configs.DEFAULT_MAX_BATCH_SIZE)
        if not 0 < rows <= (before.max_rows or rows):
            allowed = (
                "1, since padding would change its answers" if before.max_rows else "1 or more"
            )
            raise self._spec.mistake("triton_config.max_batch_size", f"it must be {allowed}.")
        count = self._network.stage_count
        inner_rows = rows + before.further_rows
        shared = {key: value for key, value in overrides.items() if key not in OF_THE_ENSEMBLE}
        networks, network = self._network.stage_configs(
            [files / f"stage-{n + 2}" for n in range(count)],
            [stage_name(name, version, n + 2) for n in range(count)],
            shared | {"max_batch_size": inner_rows},
        )
        known = {info.name: info for info in (*before.inputs, *network.inputs)}
        taken = (*network.outputs, *before.extras, *(known[n] for n in self._after.also_takes))
        first = Signature(tuple(before.inputs), (*network.inputs, *before.extras))
        last = Signature(taken, tuple(self._after.outputs))
        stages = [
            _script_config(stage_name(name, version, 1), first, before.packages, inner_rows),
            *networks,
            _script_config(
                stage_name(name, version, count + 2), last, self._after.packages, inner_rows
            ),
        ]
        # A validation compares the network's outputs too, where they go by the task's names.
        hidden = [] if self._after.hides_errors else network.outputs
        whole = replace(first, outputs=last.outputs)
        own = overrides | {"max_batch_size": rows}
        return Serving(ensemble_config(name, whole, stages, own, _inner_names(hidden)), stages)


def _steps_for(task: ExportableTask) -> RawSteps:
    if isinstance(task, TokenTask):
        return text.steps_for(task)
    if isinstance(task, ImageTask):
        return pictures.steps_for(task)
    if isinstance(task, AudioTask):
        return sounds.steps_for(task)
    raise InputError(f"The task '{task.name}' has no raw input. Leave out --interface raw.")


def _inner_names(tensors: Sequence[TensorInfo]) -> dict[str, str]:
    return {info.name: f"network.{info.name}" for info in tensors}


def _settings(script: Any) -> dict[str, Any]:
    kind = type(script)
    return {
        "format_version": FORMAT_VERSION,
        "script": f"{kind.__module__.rpartition('.')[2]}:{kind.__name__}",
        "settings": asdict(script),
    }


def _write_script(folder: Path, script: Any, packages: Sequence[str]) -> None:
    for source in _SOURCES:
        copy = folder / "steps" / source.relative_to(_PACKAGE)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, copy)
    (folder / "model.py").write_text(_MODEL_FILE)
    (folder / SETTINGS_FILE).write_text(json.dumps(_settings(script)))
    (folder / "requirements.txt").write_text("".join(f"{n}\n" for n in ("numpy", *packages)))


def _script_config(
    name: str, signature: Signature, packages: Sequence[str], rows: int
) -> configs.Config:
    base = {
        "backend": "python",
        "instance_group": [{"count": 1, "kind": "KIND_CPU"}],
        "parameters": {"python_packages": {"string_value": " ".join(["numpy", *packages])}},
    }
    return configs.pinned_to(configs.derive(name, base, signature, {"max_batch_size": rows}), 1)
