"""Export a model as one ONNX graph with dynamic axes, or as an ensemble of one for each stage."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tritonproof.exporters import Serving
from tritonproof.exporters.ensembles import OF_THE_ENSEMBLE, ensemble_config
from tritonproof.exporters.methods import traced
from tritonproof.exporters.onnx_config import onnx_config
from tritonproof.exporters.onnx_cutting import cut
from tritonproof.exporters.onnx_tracing import LIBRARIES, Tracer
from tritonproof.exporters.pipeline import plan_for
from tritonproof.model_repository import config as configs
from tritonproof.model_repository.layout import stage_name
from tritonproof.model_repository.onnx_graph import DEFAULT_FILE, read_signature
from tritonproof.spec import Spec
from tritonproof.tasks.model_task import ExportableTask
from tritonproof.tensors import Signature

_LABELS_FILE = "labels.txt"


class OnnxExporter:
    """Traces a tensor model to ONNX, and cuts it into stages if the spec has a pipeline."""

    libraries: tuple[str, ...] = LIBRARIES

    def __init__(self, spec: Spec, task: ExportableTask) -> None:
        self._spec = spec
        task.require_exportable()
        self._task = task
        self._tracer = Tracer(spec)
        self._plan = plan_for(spec, task)
        self.precision = self._tracer.precision
        ports = [
            (port.name, port.axes) for port in (*task.inputs, *task.outputs) if not port.filler
        ]
        self.settings = self._tracer.settings | self._plan.cut_settings | {"ports": ports}
        if self._labels:
            self.settings["labels"] = self._labels
        self.method: str | None = None
        self.stage_count = self._plan.count

    @staticmethod
    def preflight(spec: Spec) -> None:
        Tracer(spec)

    def write(self, files: Path) -> None:
        stages = [files / f"stage-{n + 1}" for n in range(self.stage_count)]
        self.write_stages(stages if self._plan.is_staged else [files])
        if self._labels:
            (files / _LABELS_FILE).write_text(self._labels, encoding="utf-8")

    def write_stages(self, folders: Sequence[Path]) -> None:
        """Trace the model, and write the graph of each stage in its folder."""
        task = self._task
        outputs = [port.name for port in task.outputs]
        axes = {port.name: port.axes for port in task.inputs}

        def call(module: Any, tensors: dict[str, Any]) -> list[Any]:
            result = module(**tensors)
            return [result[name] for name in outputs]

        def trace(tracer: Tracer, module: Any) -> Any:
            return tracer.trace(module, call, task.export_example(), axes, outputs)

        model, self.method = traced(self._spec, task, self._tracer, trace)
        graphs = cut(model, self._plan) if self._plan.is_staged else [model]
        for graph, folder in zip(graphs, folders, strict=True):
            self._tracer.save(graph, folder / DEFAULT_FILE)

    def serving(self, files: Path, name: str, version: int, overrides: configs.Config) -> Serving:
        if not self._plan.is_staged:
            signature = read_signature(files / DEFAULT_FILE)
            device = self._plan.devices[0]
            config = onnx_config(self._spec, self.precision, name, signature, overrides, device)
            return Serving(self._labelled(config, version, overrides))
        numbers = range(1, self.stage_count + 1)
        stages, signature = self.stage_configs(
            [files / f"stage-{number}" for number in numbers],
            [stage_name(name, version, number) for number in numbers],
            {key: value for key, value in overrides.items() if key not in OF_THE_ENSEMBLE},
        )
        config = ensemble_config(name, signature, stages, overrides, {})
        return Serving(self._labelled(config, version, overrides), stages)

    def stage_configs(
        self, folders: Sequence[Path], names: Sequence[str], overrides: configs.Config
    ) -> tuple[list[configs.Config], Signature]:
        """Return the config of each stage, and the signature that they have together."""
        signatures = [read_signature(folder / DEFAULT_FILE) for folder in folders]
        stages = []
        for name, signature, device in zip(names, signatures, self._plan.devices, strict=True):
            # A stage's device goes before an instance group that was given for all the stages.
            own = {k: v for k, v in overrides.items() if not (device and k == "instance_group")}
            stage = onnx_config(self._spec, self.precision, name, signature, own, device)
            stages.append(configs.pinned_to(stage, 1))
        taken = {info.name: info for signature in signatures for info in signature.inputs}
        inputs = tuple(taken[port.name] for port in self._task.inputs if port.name in taken)
        return stages, Signature(inputs, signatures[-1].outputs)

    @property
    def _labels(self) -> str | None:
        """The text of the label file. Triton cannot classify FP16, or a score for each token."""
        classes = self._task.classes
        if not classes or classes.per_token or len(classes.names) < 2 or self.precision == "fp16":
            return None
        return "".join(" ".join(name.splitlines()) + "\n" for name in classes.names)

    def _labelled(
        self, config: configs.Config, version: int, overrides: configs.Config
    ) -> configs.Config:
        """The file is in the version's folder, so that a rollback brings back its own labels."""
        is_stated = any("label_filename" in each for each in overrides.get("output") or ())
        if is_stated or not self._labels:
            return config
        first, *others = config["output"]
        own = {"label_filename": f"{version}/{_LABELS_FILE}"}
        return config | {"output": [first | own, *others]}
