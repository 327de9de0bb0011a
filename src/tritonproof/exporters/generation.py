"""A Python-backend model that decodes with ONNX graphs, so that the cache stays in the server."""

import json
import shutil
from pathlib import Path

from tritonproof import decoding
from tritonproof.decoding.graphs import ENCODER_FILE, decoder_file
from tritonproof.decoding.settings import DEFAULTS_PARAMETER, TOKENIZER_FILE, Settings
from tritonproof.exporters import Serving, cached_graphs
from tritonproof.exporters.onnx_cutting import cut
from tritonproof.exporters.onnx_tracing import LIBRARIES, Tracer
from tritonproof.exporters.pipeline import plan_for
from tritonproof.files import fingerprint, sha256_of
from tritonproof.model_repository import config as configs
from tritonproof.runners.triton_generator import SIGNATURE
from tritonproof.spec import Spec
from tritonproof.tasks.generation.task import GenerationTask

_SOURCES = sorted(Path(decoding.__file__).parent.glob("*.py"))
_PACKAGES = ("numpy", "onnxruntime", "tokenizers")
_MODEL_FILE = "from decoding.backend import TritonPythonModel  # noqa: F401\n"


class GenerationExporter:
    libraries: tuple[str, ...] = (*LIBRARIES, "tokenizers")

    def __init__(self, spec: Spec, task: GenerationTask) -> None:
        if task.facts.has_encoder and spec.pipeline.is_staged:
            raise spec.mistake(
                "pipeline", "a model with an encoder is not cut. Leave out --stages."
            )
        self._task = task
        self._tracer = Tracer(spec)
        self._plan = plan_for(spec, task)
        self._tokenizer = task.tokenizer.backend_tokenizer.to_str()
        self.precision = self._tracer.precision
        files = [vars(task.facts), self._tokenizer, [sha256_of(path) for path in _SOURCES]]
        self.settings = (
            self._tracer.settings | self._plan.cut_settings | {"files": fingerprint(files)}
        )

    @staticmethod
    def preflight(spec: Spec) -> None:
        Tracer(spec)

    def write(self, files: Path) -> None:
        tracer, module = self._tracer, self._task.load("eager", self.precision)
        if self._task.facts.has_encoder:
            tracer.save(cached_graphs.encoder(tracer, module), files / ENCODER_FILE)
            decoder = cached_graphs.decoder(tracer, module)
        else:
            decoder = cached_graphs.causal(tracer, module)
        for number, stage in enumerate(
            cut(decoder, self._plan) if self._plan.is_staged else [decoder], 1
        ):
            tracer.save(stage, files / decoder_file(number))
        self._task.facts.write(files)
        (files / TOKENIZER_FILE).write_text(self._tokenizer, encoding="utf-8")
        (files / "model.py").write_text(_MODEL_FILE)
        (files / "requirements.txt").write_text("".join(f"{name}\n" for name in _PACKAGES))
        (files / "decoding").mkdir()
        for path in _SOURCES:
            shutil.copyfile(path, files / "decoding" / path.name)

    def serving(self, files: Path, name: str, version: int, overrides: configs.Config) -> Serving:
        plain = vars(Settings())
        defaults = {
            key: value for key, value in vars(self._task.settings).items() if value != plain[key]
        }
        parameters = {
            DEFAULTS_PARAMETER: json.dumps(defaults),
            "devices": ",".join(device or "cpu" for device in self._plan.devices),
            "python_packages": " ".join(_PACKAGES),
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
        return Serving(configs.derive(name, base, SIGNATURE, overrides))
