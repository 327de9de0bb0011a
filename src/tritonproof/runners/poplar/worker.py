"""Compile for IPUs and run the result, under the Poplar SDK's Python 3.8.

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

_BERT_FAMILY = ("bert", "roberta")


class SerialisedEmbedding(torch.nn.Module):  # type: ignore[misc]
    """Splits an embedding table into smaller ones, so that no one lookup needs much memory."""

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


class FusedSelfAttention(torch.nn.Module):  # type: ignore[misc]
    """Does a BERT layer's self-attention with one product for the queries, keys and values."""

    def __init__(self, plain: Any) -> None:
        super().__init__()
        parts = (plain.query, plain.key, plain.value)
        self.heads = plain.num_attention_heads
        self.head_size = plain.attention_head_size
        self.weight = torch.nn.Parameter(torch.cat([part.weight.detach() for part in parts]))
        self.bias = torch.nn.Parameter(torch.cat([part.bias.detach() for part in parts]))

    def forward(self, hidden_states: Any, attention_mask: Any = None, *_: Any, **__: Any) -> Any:
        rows, length = hidden_states.shape[:2]
        fused = torch.nn.functional.linear(hidden_states, self.weight, self.bias)
        by_head = fused.reshape(rows, length, 3 * self.heads, self.head_size).transpose(1, 2)
        queries, keys, values = by_head.split(self.heads, dim=1)
        # An IPU multiplies faster than it divides.
        scores = (queries @ keys.transpose(2, 3)) * self.head_size**-0.5
        weights = (scores if attention_mask is None else scores + attention_mask).softmax(-1)
        return (weights @ values).transpose(1, 2).reshape(rows, length, -1), None


class Anchor(torch.nn.Module):  # type: ignore[misc]
    """Gives an output a name that can be found, since it is named after its last op's module."""

    def forward(self, tensor: Any) -> Any:
        return tensor.reshape(tensor.shape)


class Wrapped(torch.nn.Module):  # type: ignore[misc]
    """Calls a transformers model with tensors in order, and returns its outputs in order."""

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
    """Read the weights in `folder`, and return the module that poptorch is to compile."""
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
    # An executable of format 1 was compiled from the plain model, and takes only its weights.
    if job["format_version"] > 1 and is_plain_bert(model.config):
        adapt_bert(model)
    place_blocks(model, job)
    wrapped = Wrapped(model, [each["name"] for each in job["inputs"]], job["outputs"]).eval()
    return wrapped.half() if job["precision"] == "fp16" else wrapped.float()


def is_plain_bert(config: Any) -> bool:
    """Return whether the model's attention is what `FusedSelfAttention` computes."""
    return (
        config.model_type in _BERT_FAMILY
        and not getattr(config, "is_decoder", False)
        and getattr(config, "position_embedding_type", "absolute") == "absolute"
    )


def adapt_bert(model: Any) -> None:
    """Make the changes with which Graphcore runs BERT on IPUs. None alters what it computes."""
    # Later releases of transformers would otherwise give the layers a mask of booleans.
    model.config._attn_implementation = "eager"
    layers = model.base_model.encoder.layer
    for layer in layers:
        layer.attention.self = FusedSelfAttention(layer.attention.self)
    for layer in layers[:-1]:
        layer.register_forward_hook(_checkpointed)

    # The mark keeps the compiler from sharing this norm's code with those inside the layers.
    norm = model.base_model.embeddings.LayerNorm
    unmarked = norm.forward

    def marked(hidden: Any) -> Any:
        with poptorch.Attribute(__outline={"layer": "embedding"}):
            return unmarked(hidden)

    norm.forward = marked


def _checkpointed(_layer: Any, _inputs: Any, output: Any) -> Any:
    if isinstance(output, tuple):
        return (poptorch.recomputationCheckpoint(output[0]), *output[1:])
    return poptorch.recomputationCheckpoint(output)


def place_blocks(model: Any, job: dict[str, Any]) -> None:
    """Assign the embeddings, each layer and the head to the IPUs of the job's stages."""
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
    """Return the job's poptorch options, for this machine's IPUs or for an offline target."""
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
    """Return the map from the names of the file's anchors to Triton's names."""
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
    """Each public method is a command that the toolkit can send."""

    def versions(self) -> dict[str, str]:
        """Return the versions of the libraries that decide what an executable holds."""
        return {m.__name__: str(m.__version__) for m in (poptorch, torch, transformers)}

    def has_ipus(self, count: int, version: int) -> bool:
        """Return whether this machine has so many IPUs of that version, free or not."""
        return poptorch.ipuHardwareIsAvailable(count) and poptorch.ipuHardwareVersion() == version

    def compile(self, job: dict[str, Any], weights: str, executable: str, cache: str) -> Any:
        """Write the executable, and return its name map. It uses IPUs where some are free."""
        module = load_model(job, weights)
        # Only on real IPUs does poptorch round their number up to one that a device can have.
        fits_offline = job["reserved_ipus"] == len(job["layers"]) * job["replication"]
        on_ipus = not fits_offline or self.has_ipus(job["reserved_ipus"], job["ipu_version"])
        try:
            self._export(module, job, executable, cache, offline=not on_ipus)
        except poptorch.Error as error:
            if "Failed to acquire" not in str(error):
                raise
            if not fits_offline:
                raise OSError(f"{error}. Free the IPUs, and export again.") from error
            self._export(module, job, executable, cache, offline=True)
        return anchor_names(executable, job)

    def _export(
        self, module: Any, job: dict[str, Any], executable: str, cache: str, offline: bool
    ) -> None:
        options = make_options(job, offline)
        options.enableExecutableCaching(cache)
        model = poptorch.inferenceModel(module, options)
        examples = [
            torch.from_numpy(np.ones([job["rows"], *each["shape"]], each["type"]))
            for each in job["inputs"]
        ]
        model.compileAndExport(executable, *examples, export_model=False)
        model.destroy()

    def load(self, job: dict[str, Any], weights: str, executable: str) -> None:
        """Put an executable on the IPUs, for `run`."""
        if not poptorch.ipuHardwareIsAvailable():
            raise OSError("there is no IPU to run the poptorch reference on")
        self._job = job
        self._model = poptorch.inferenceModel(load_model(job, weights), make_options(job, False))
        self._model.loadExecutable(executable)

    def run(self, path: str) -> None:
        """Run the loaded executable on the arrays in a file, and write its outputs over them."""
        with np.load(path) as arrays:
            inputs = [arrays[each["name"]].astype(each["type"]) for each in self._job["inputs"]]
        results = self._model(*map(torch.from_numpy, inputs))
        np.savez(
            path, **{self._job["outputs"][n]: r.float().numpy() for n, r in enumerate(results)}
        )


def main() -> None:
    """Answer commands until standard input ends."""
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
