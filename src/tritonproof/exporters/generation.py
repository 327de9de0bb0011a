"""Export a generating model as a Python-backend model that decodes with ONNX graphs.

The loop runs in the server, so the KV cache never crosses the network. The version carries the
wheels of what the loop imports, since NVIDIA's image has only NumPy.
"""

import json
import shutil
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from tritonproof import decoding
from tritonproof.decoding.graphs import ENCODER_FILE, decoder_file
from tritonproof.decoding.settings import DEFAULTS_PARAMETER, FILTERS_FILE, TOKENIZER_FILE, Settings
from tritonproof.decoding.wheels import CARRIED, CARRIED_FOR_SOUND, WHEELS_FOLDER
from tritonproof.errors import EnvironmentProblem
from tritonproof.exporters import Serving, cached_graphs
from tritonproof.exporters.methods import traced
from tritonproof.exporters.onnx_config import USE_TF32
from tritonproof.exporters.onnx_cutting import cut
from tritonproof.exporters.onnx_tracing import LIBRARIES, Tracer
from tritonproof.exporters.pipeline import plan_for
from tritonproof.files import fingerprint, sha256_of
from tritonproof.model_repository import config as configs
from tritonproof.model_repository import releases
from tritonproof.progress import log
from tritonproof.runners.triton_generator import signature_for
from tritonproof.serving.wheels import fetch_wheels
from tritonproof.spec import Spec
from tritonproof.tasks.generation.task import GenerationTask

_SOURCES = sorted(Path(decoding.__file__).parent.glob("*.py"))
_REQUIREMENTS = "numpy\nonnxruntime\ntokenizers<1\n"
_MODEL_FILE = """\
from pathlib import Path

from decoding.wheels import import_carried

import_carried(Path(__file__).parent)

from decoding.backend import TritonPythonModel  # noqa: E402, F401
"""
# Earlier containers have Python 3.10 or older, for which the pinned ONNX Runtime has no wheel.
_FIRST_THAT_FITS_THE_WHEELS = "24.11"


class GenerationExporter:
    """Writes a model's graphs, its tokenizer, the decode loop and the wheels that it needs."""

    libraries: tuple[str, ...] = (*LIBRARIES, "tokenizers")

    def __init__(self, spec: Spec, task: GenerationTask) -> None:
        if task.facts.has_encoder and spec.pipeline.is_staged:
            raise spec.mistake(
                "pipeline", "a model with an encoder is not cut. Leave out --stages."
            )
        self._task = task
        self._tracer = Tracer(spec)
        self._plan = plan_for(spec, task)
        self._tokenizer = task.served_tokenizer.to_str()
        self.precision = self._tracer.precision
        self.method: str | None = None
        self._packages = (*CARRIED, *(CARRIED_FOR_SOUND if task.facts.audio else ()))
        self._wheels = _wheels_to_carry(spec, self._packages)
        files = [asdict(task.facts), self._tokenizer, [sha256_of(path) for path in _SOURCES]]
        files += [wheel.name for wheel in self._wheels]
        self.settings = (
            self._tracer.settings | self._plan.cut_settings | {"files": fingerprint(files)}
        )

    @staticmethod
    def preflight(spec: Spec) -> None:
        Tracer(spec)

    def write(self, files: Path) -> None:
        tracer = self._tracer
        task = self._task

        def trace(tracer: Tracer, module: Any) -> tuple[Any, Any]:
            if not task.facts.has_encoder:
                return None, cached_graphs.causal(tracer, module)
            source = task.source_inputs([1] * cached_graphs.SOURCE_LENGTH)
            return cached_graphs.encoder_and_decoder(tracer, module, source)

        (encoder, decoder), self.method = traced(self._plan.spec, task, tracer, trace)
        if encoder:
            tracer.save(encoder, files / ENCODER_FILE)
        if task.facts.audio:
            np.save(files / FILTERS_FILE, task.mel_filters)  # type: ignore[attr-defined]
        for number, stage in enumerate(
            cut(decoder, self._plan) if self._plan.is_staged else [decoder], 1
        ):
            tracer.save(stage, files / decoder_file(number))
        self._task.facts.write(files)
        (files / TOKENIZER_FILE).write_text(self._tokenizer, encoding="utf-8")
        (files / "model.py").write_text(_MODEL_FILE)
        (files / "requirements.txt").write_text(
            _REQUIREMENTS + "".join(f"{name}\n" for name in self._packages[len(CARRIED) :])
        )
        for folder, paths in (("decoding", _SOURCES), (WHEELS_FOLDER, self._wheels)):
            for path in paths:
                (files / folder).mkdir(exist_ok=True)
                shutil.copyfile(path, files / folder / path.name)

    def serving(self, files: Path, name: str, version: int, overrides: configs.Config) -> Serving:
        plain = vars(Settings())
        defaults = {
            key: value
            for key, value in vars(self._task.served_settings).items()
            if value != plain[key]
        }
        parameters = {
            DEFAULTS_PARAMETER: json.dumps(defaults),
            "devices": ",".join(device or "cpu" for device in self._plan.devices),
            "python_packages": " ".join(["numpy", *self._packages]),
            "use_tf32": USE_TF32.get(self.precision, "0"),
        }
        base = {
            "backend": "python",
            "model_transaction_policy": {"decoupled": True},
            "instance_group": [{"count": 1, "kind": "KIND_CPU"}],
            "parameters": {key: {"string_value": value} for key, value in parameters.items()},
        }
        if overrides.get("max_batch_size") == 0:
            raise self._plan.spec.mistake(
                "triton_config.max_batch_size", "it must be 1 or more here."
            )
        return Serving(configs.derive(name, base, signature_for(self._task.facts), overrides))


def _wheels_to_carry(spec: Spec, packages: Sequence[str]) -> list[Path]:
    """Return the wheels, or none with a warning, since the model still runs where they are."""
    advice = f"Install {' and '.join(packages)} in the Python of the server that is to load it."
    release = releases.release(spec.triton_release or releases.DEFAULT_RELEASE).name
    if release < _FIRST_THAT_FITS_THE_WHEELS:
        log.warning("The model's wheels do not fit the Python of Triton %s. %s", release, advice)
    try:
        return fetch_wheels(packages)
    except EnvironmentProblem as error:
        log.warning("The model will carry no wheels, because pip failed:\n%s\n%s", error, advice)
        return []
