"""Compiles for IPUs and runs the result, under the Poplar SDK's Python 3.8.

It imports nothing of tritonproof. Each line of standard input is a command in JSON, and gets one
line of JSON in reply. Arrays go through .npz files.
"""

from __future__ import annotations

import json
import os
import sys
import traceback
from typing import Any

import numpy as np
import poptorch
import torch
import transformers


class SerialisedEmbedding(torch.nn.Module):  # type: ignore[misc]
    """One table as several smaller ones, so that no single lookup needs much memory."""

    def __init__(self, table: Any, factor: int) -> None:
        super().__init__()
        self.size = table.num_embeddings // factor
        self.parts = torch.nn.ModuleList(
            torch.nn.Embedding.from_pretrained(part.clone())
            for part in table.weight.detach().split(self.size)
        )

    def forward(self, ids: Any) -> Any:
        total = None
        for number, part in enumerate(self.parts):
            local = ids - number * self.size
            inside = (local >= 0) & (local < self.size)
            found = part(local * inside.to(local.dtype))
            found = found * inside.unsqueeze(-1).to(found.dtype)
            total = found if total is None else total + found
        return total


class Anchor(torch.nn.Module):  # type: ignore[misc]
    """An output is named after the module of its last op, so this gives it a name to find."""

    def forward(self, tensor: Any) -> Any:
        return tensor.reshape(tensor.shape)


class Wrapped(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, model: Any, inputs: list[str], outputs: list[str]) -> None:
        super().__init__()
        self.model = model
        self.inputs = inputs
        self.outputs = outputs
        for number in range(len(outputs)):
            self.add_module(f"output_{number}", Anchor())

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
        result = self.model(**{self.inputs[n]: t for n, t in enumerate(tensors)}, return_dict=True)
        return tuple(
            getattr(self, f"output_{number}")(result[name])
            for number, name in enumerate(self.outputs)
        )


def load_model(job: dict[str, Any], folder: str) -> Any:
    loader = getattr(transformers, job["auto_class"])
    model, report = loader.from_pretrained(folder, output_loading_info=True)
    # An old transformers saves a buffer of positions that a new one leaves out.
    missing = [key for key in report["missing_keys"] if not key.endswith("position_ids")]
    if missing:
        raise ValueError(
            f"transformers {transformers.__version__} finds no weights for {missing[0]}"
        )
    if job["embedding_serialization"] > 1:
        table = SerialisedEmbedding(model.get_input_embeddings(), job["embedding_serialization"])
        model.set_input_embeddings(table)
    place_blocks(model, job)
    wrapped = Wrapped(model, [each["name"] for each in job["inputs"]], job["outputs"]).eval()
    return wrapped.half() if job["precision"] == "fp16" else wrapped.float()


def place_blocks(model: Any, job: dict[str, Any]) -> None:
    owners = [ipu for ipu, count in enumerate(job["layers"]) for _ in range(count)]
    # Module paths differ between releases of transformers, so the length decides if one is gone.
    lists = {n: m for n, m in model.named_modules() if isinstance(m, torch.nn.ModuleList)}
    alike = [m for n, m in lists.items() if len(m) == len(owners) and not n.endswith(".parts")]
    stack = lists[job["stack"]] if job["stack"] in lists else alike[0]
    poptorch.BeginBlock(model, "Embeddings", ipu_id=0)
    for number, layer in enumerate(stack):
        poptorch.BeginBlock(layer, f"Layer{number}", ipu_id=owners[number])
    # Whatever follows the last layer stays on its IPU, unless the head has a stage of its own.
    head = [module for module in model.children() if list(module.parameters())][-1]
    poptorch.BeginBlock(head, "Head", ipu_id=len(job["layers"]) - 1)


def make_options(job: dict[str, Any], offline: bool) -> Any:
    options = poptorch.Options()
    options.deviceIterations(job["device_iterations"])
    options.replicationFactor(job["replication"])
    options.outputMode(poptorch.OutputMode.All)
    options.autoRoundNumIPUs(True)
    options.setExecutionStrategy(poptorch.PipelinedExecution(poptorch.AutoStage.AutoIncrement))
    options.Precision.setPartialsType(torch.float16 if job["partials"] == "fp16" else torch.float32)
    # Its random state would be an input that an offline export has no data for.
    options.Precision.enableStochasticRounding(False)
    if job["memory_proportions"]:
        options.setAvailableMemoryProportion(
            {f"IPU{ipu}": share for ipu, share in enumerate(job["memory_proportions"])}
        )
    if offline:
        options.useOfflineIpuTarget(job["ipu_version"])
    return options


def anchor_names(path: str, job: dict[str, Any]) -> dict[str, str]:
    """From the file's own anchors to Triton's names."""
    import popef

    reader = popef.Reader()
    reader.parseFile(path)
    anchors = {anchor.name() for anchor in reader.metadata()[0].anchors()}
    names = {}
    for number in range(len(job["inputs"])):
        names[f"input_{number}"] = anchors & {f"input/{number}" if number else "input"}
    for number in range(len(job["outputs"])):
        names[f"output_{number}"] = {a for a in anchors if f"output_{number}" in a.split("/")}
    for name, matches in names.items():
        if len(matches) != 1:
            raise ValueError(f"the executable has {len(matches)} anchors that could be {name}")
    return {min(matches): name for name, matches in names.items()}


class Worker:
    def versions(self) -> dict[str, str]:
        return {m.__name__: str(m.__version__) for m in (poptorch, torch, transformers)}

    def compile(self, job: dict[str, Any], weights: str, executable: str, cache: str) -> Any:
        options = make_options(job, offline=True)
        options.enableExecutableCaching(cache)
        model = poptorch.inferenceModel(load_model(job, weights), options)
        examples = [
            torch.from_numpy(np.ones([job["rows"], *each["shape"]], each["type"]))
            for each in job["inputs"]
        ]
        model.compileAndExport(executable, *examples, export_model=False)
        model.destroy()
        return anchor_names(executable, job)

    def load(self, job: dict[str, Any], weights: str, executable: str) -> None:
        if not poptorch.ipuHardwareIsAvailable():
            raise OSError("there is no IPU to run the poptorch reference on")
        self._job = job
        self._model = poptorch.inferenceModel(load_model(job, weights), make_options(job, False))
        self._model.loadExecutable(executable)

    def run(self, path: str) -> None:
        with np.load(path) as arrays:
            inputs = [arrays[each["name"]].astype(each["type"]) for each in self._job["inputs"]]
        results = self._model(*map(torch.from_numpy, inputs))
        np.savez(
            path, **{self._job["outputs"][n]: r.float().numpy() for n, r in enumerate(results)}
        )


def main() -> None:
    # The SDK's libraries print too, so replies get a descriptor of their own.
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    worker = Worker()
    for line in sys.stdin:
        command, arguments = json.loads(line)
        try:
            reply = {"result": getattr(worker, command)(**arguments)}
        except Exception as error:
            traceback.print_exc()
            reply = {"error": str(error), "of_machine": isinstance(error, (OSError, ImportError))}
        replies.write(json.dumps(reply) + "\n")


if __name__ == "__main__":
    main()
