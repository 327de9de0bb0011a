"""Export a model as one ONNX graph with dynamic axes, or as an ensemble of one for each stage."""

from functools import partial
from pathlib import Path
from typing import Any

from tritonproof.exporters import Serving
from tritonproof.exporters.onnx_config import onnx_config
from tritonproof.exporters.onnx_cutting import cut
from tritonproof.exporters.onnx_tracing import LIBRARIES, Tracer
from tritonproof.exporters.pipeline import plan_for
from tritonproof.model_repository import config as configs
from tritonproof.model_repository.layout import stage_name
from tritonproof.model_repository.onnx_graph import DEFAULT_FILE, read_signature
from tritonproof.spec import Spec
from tritonproof.tasks.base import TensorTask
from tritonproof.tensors import Signature

# Of `triton_config`, these describe an ensemble itself, and the rest its stages.
_OF_THE_ENSEMBLE = ("input", "output", "response_cache")


class OnnxExporter:
    """Traces a tensor model to ONNX, and cuts it into stages if the spec has a pipeline."""

    libraries: tuple[str, ...] = LIBRARIES

    def __init__(self, spec: Spec, task: TensorTask) -> None:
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

    @staticmethod
    def preflight(spec: Spec) -> None:
        Tracer(spec)

    def write(self, files: Path) -> None:
        task = self._task
        outputs = [port.name for port in task.outputs]

        def call(module: Any, tensors: dict[str, Any]) -> list[Any]:
            result = module(**tensors)
            return [result[name] for name in outputs]

        # The eager graph is plain matrix products, which ONNX Runtime runs fastest.
        module = task.load("eager", self.precision)
        axes = {port.name: port.axes for port in task.inputs}
        model = self._tracer.trace(module, call, task.export_example(), axes, outputs)
        if not self._plan.is_staged:
            self._tracer.save(model, files / DEFAULT_FILE)
            return
        for number, stage in enumerate(cut(model, self._plan), 1):
            self._tracer.save(stage, files / f"stage-{number}" / DEFAULT_FILE)

    def serving(self, files: Path, name: str, version: int, overrides: configs.Config) -> Serving:
        derive = partial(onnx_config, self._spec, self.precision)
        if not self._plan.is_staged:
            signature = read_signature(files / DEFAULT_FILE)
            return Serving(derive(name, signature, overrides, self._plan.devices[0]))
        shared = {key: value for key, value in overrides.items() if key not in _OF_THE_ENSEMBLE}
        signatures = []
        stages = []
        for number, device in enumerate(self._plan.devices, 1):
            signatures.append(read_signature(files / f"stage-{number}" / DEFAULT_FILE))
            # A stage's device goes before an instance group that was given for all the stages.
            own = {k: v for k, v in shared.items() if not (device and k == "instance_group")}
            stage = derive(stage_name(name, version, number), signatures[-1], own, device)
            stages.append(configs.pinned_to(stage, 1))
        steps = [
            {
                "model_name": stage["name"],
                "model_version": 1,
                **{
                    f"{s}_map": {t["name"]: t["name"] for t in stage[s]}
                    for s in ("input", "output")
                },
            }
            for stage in stages
        ]
        taken = {info.name: info for signature in signatures for info in signature.inputs}
        inputs = tuple(taken[port.name] for port in self._task.inputs if port.name in taken)
        own = {k: v for k, v in overrides.items() if k in (*_OF_THE_ENSEMBLE, "max_batch_size")}
        own |= {"ensemble_scheduling": {"step": steps}, "instance_group": None}
        signature = Signature(inputs, signatures[-1].outputs)
        return Serving(configs.derive(name, {"platform": "ensemble"}, signature, own), stages)
