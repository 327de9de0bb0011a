"""Export a model as a PopEF executable for IPUs, compiled by the Poplar SDK's own Python."""

import json
from pathlib import Path
from typing import Any

from tritonproof.core.binding import LENGTH, Port
from tritonproof.exporters import Serving
from tritonproof.exporters.pipeline import StagePlan, plan_for
from tritonproof.files import cache_folder, scratch_folder
from tritonproof.model_repository import config as configs
from tritonproof.models.skeleton import usable_length
from tritonproof.runners.poplar.sdk import EXECUTABLE, JOB_FILE, find_python, running_worker
from tritonproof.spec import Spec
from tritonproof.spec.resolution import standard_of
from tritonproof.tasks.model_task import ExportableTask, PretrainedTask
from tritonproof.tensors import Signature, TensorInfo

# Raise this when a change here or in the worker should make stored exports out of date.
REVISION = 2
USUAL_LENGTH = 384
_CONFIG = {
    "backend": "poplar",
    "instance_group": [{"count": 1, "kind": "KIND_CPU"}],
    "parameters": {
        "synchronous_execution": {"string_value": "1"},
        "timeout_ns": {"string_value": "500000"},
    },
}


class PopefExporter:
    """Compiles a transformers model for a fixed batch, and configures the Poplar backend."""

    libraries: tuple[str, ...] = ("transformers",)
    method: str | None = None

    def __init__(self, spec: Spec, task: ExportableTask) -> None:
        if not isinstance(task, PretrainedTask) or not hasattr(task.skeleton(), "save_pretrained"):
            raise spec.mistake(
                "format",
                f"PopEF is for plain transformers models, and {task.name} has none. Export ONNX.",
            )
        self._spec = spec
        self._task = task
        self._ports = [port for port in task.inputs if not port.filler], task.outputs
        self._python, sdk = find_python(spec.poplar_python)
        self.precision: str = standard_of(spec).precision().name
        plan = plan_for(spec, task, always=True)
        pipeline = spec.pipeline
        self._require_target(plan)
        longest = usable_length(task.skeleton())
        self._length = pipeline.sequence_length or min(USUAL_LENGTH, longest)
        if self._length > longest:
            raise spec.mistake(
                "pipeline.sequence_length", f"the model takes at most {longest} tokens. Lower it."
            )
        if spec.triton_config.get("max_batch_size", plan.rows_per_call) != plan.rows_per_call:
            raise spec.mistake(
                "triton_config.max_batch_size",
                f"a call takes {pipeline.micro_batch} × {plan.device_iterations} × "
                f"{pipeline.replication} = {plan.rows_per_call} rows. Change the pipeline instead.",
            )
        shares = pipeline.memory_proportions
        self._job: dict[str, Any] = {
            "format_version": 2,
            "auto_class": task.auto_class,
            "precision": self.precision,
            "inputs": [
                {
                    "name": p.name,
                    "shape": self._dims(p),
                    "type": self._type(p).replace("FP", "float").lower(),
                }
                for p in self._ports[0]
            ],
            "outputs": [port.name for port in self._ports[1]],
            "rows": plan.rows_per_call,
            "reserved_ipus": plan.reserved_ipus,
            "stack": plan.stack,
            "layers": plan.layers,
            "device_iterations": plan.device_iterations,
            "memory_proportions": shares * plan.count if len(shares) == 1 else shares,
            **pipeline.model_dump(
                include={"replication", "embedding_serialization", "partials", "ipu_version"}
            ),
            "sdk": sdk,
        }
        self.settings = {"revision": REVISION, **self._job}

    @staticmethod
    def preflight(spec: Spec) -> None:
        if standard_of(spec).precision().name not in ("fp32", "fp16"):
            raise spec.mistake("precision", "PopEF is compiled as fp32 or fp16. Choose one.")
        find_python(spec.poplar_python)

    def write(self, files: Path) -> None:
        with scratch_folder() as weights, running_worker(self._python) as worker:
            self._task.save(weights)
            names = worker.call(
                "compile",
                job=self._job,
                weights=weights,
                executable=files / EXECUTABLE,
                cache=self._spec.pipeline.executable_cache or cache_folder("poplar"),
            )
        (files / "name_map.json").write_text(json.dumps(names, indent=2) + "\n")
        (files / JOB_FILE).write_text(json.dumps(self._job, indent=2) + "\n")

    def serving(self, files: Path, name: str, version: int, overrides: configs.Config) -> Serving:
        name_map: dict[str, str] = {}
        sides = []
        for side, ports in zip(("input", "output"), self._ports, strict=True):
            name_map |= {port.name: f"{side}_{number}" for number, port in enumerate(ports)}
            sides.append(
                tuple(
                    TensorInfo(name_map[p.name], self._type(p), (-1, *self._dims(p))) for p in ports
                )
            )
        fixed = {"max_batch_size": self._job["rows"], "dynamic_batching": None}
        config = configs.derive(name, _CONFIG, Signature(sides[0], sides[1]), fixed | overrides)
        return Serving(config, name_map=name_map)

    def _require_target(self, plan: StagePlan) -> None:
        """Refuse a plan that only real IPUs can compile, on a machine that has none."""
        if plan.ipus == plan.reserved_ipus:
            return
        pipeline = self._spec.pipeline
        with running_worker(self._python) as worker:
            if worker.call("has_ipus", count=plan.reserved_ipus, version=pipeline.ipu_version):
                return
        raise self._spec.mistake(
            "pipeline.stages",
            f"stages × replicas = {plan.count} × {pipeline.replication} = {plan.ipus} IPUs, and "
            "a device has a power of two. PopTorch rounds that up only on real IPUs, and this "
            f"machine does not have {plan.reserved_ipus} of version {pipeline.ipu_version}. "
            f"Plan for {plan.reserved_ipus // 2} or {plan.reserved_ipus} IPUs, or export on a "
            "machine that has them.",
        )

    def _dims(self, port: Port) -> list[int]:
        return [
            self._length if axis == LENGTH else axis if isinstance(axis, int) else -1
            for axis in port.axes[1:]
        ]

    def _type(self, port: Port) -> str:
        return self.precision.upper() if port.kind == "float" else "INT32"
