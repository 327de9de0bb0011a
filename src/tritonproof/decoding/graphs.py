"""Run the ONNX graphs of a model, and keep the KV cache of one batch."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

ENCODER_FILE = "encoder.onnx"
PAST = "past."
PRESENT = "present."
# A prompt goes through in pieces of this many tokens, which bounds attention and logits.
_PREFILL_TOKENS = 512


def decoder_file(stage: int) -> str:
    """Return the file name of a decoder stage. Stages count from 1."""
    return f"decoder-{stage}.onnx"


class Graph:
    """One ONNX Runtime session, which takes the inputs that it needs by name."""

    def __init__(
        self, path: Path, device: str, threads: int, shares_cores: bool, tf32: bool
    ) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = 3
        # Shapes change at every step, so a memory pattern is never used twice.
        options.enable_mem_pattern = False
        if shares_cores:
            options.add_session_config_entry("session.force_spinning_stop", "1")
        providers: list[Any] = ["CPUExecutionProvider"]
        if device != "cpu":
            if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
                raise RuntimeError(f"no GPUs are available to ONNX Runtime for '{device}'")
            settings = {"device_id": int(device.partition(":")[2] or 0), "use_tf32": int(tf32)}
            providers.insert(0, ("CUDAExecutionProvider", settings))
        self._session = onnxruntime.InferenceSession(str(path), options, providers=providers)
        self.inputs = self._session.get_inputs()
        self._names = [each.name for each in self.inputs]
        self._outputs = [each.name for each in self._session.get_outputs()]

    def run(self, known: Mapping[str, Any]) -> dict[str, Any]:
        """Run the graph on the tensors that it takes from `known`, and return its outputs."""
        values = self._session.run(self._outputs, {name: known[name] for name in self._names})
        return dict(zip(self._outputs, values, strict=True))


class Graphs:
    """The decoder's stages in order, and the encoder if the model has one."""

    def __init__(self, folder: Path, devices: Sequence[str], threads: int, tf32: bool) -> None:
        count = len(list(folder.glob(decoder_file(0).replace("0", "*"))))
        devices = list(devices) * count if len(devices) == 1 else devices
        self.stages = [
            Graph(folder / decoder_file(number), device, threads, shares_cores=count > 1, tf32=tf32)
            for number, device in enumerate(devices or ["cpu"], 1)
        ]
        encoder = folder / ENCODER_FILE
        self.encoder = Graph(encoder, devices[0], threads, True, tf32) if encoder.exists() else None


def _padded(prompts: Sequence[Any], on_the_left: bool) -> tuple[Any, Any]:
    """Return the ids as one array, and a mask of those that are not padding."""
    width = max(map(len, prompts))
    ids, real = np.zeros((2, len(prompts), width), np.int64)
    for row, prompt in enumerate(prompts):
        place = slice(width - len(prompt), width) if on_the_left else slice(len(prompt))
        ids[row, place] = prompt
        real[row, place] = 1
    return ids, real


def _encoded(encoder: Graph, prompts: Sequence[Any]) -> dict[str, Any]:
    """Run the encoder on token ids or on the features of sounds, for the decoder to attend to."""
    first = encoder.inputs[0]
    if first.name == "input_ids":
        ids, real = _padded(prompts, on_the_left=False)
        return encoder.run({"input_ids": ids, "attention_mask": real}) | {"encoder_mask": real}
    kind = np.float16 if first.type == "tensor(float16)" else np.float32
    made = encoder.run({first.name: np.stack(prompts).astype(kind)})
    frames = next(iter(made.values())).shape[2]
    return made | {"encoder_mask": np.ones((len(prompts), frames), np.int64)}


class Batch:
    """Rows that are decoded in step. Causal prompts are padded on the left."""

    def __init__(
        self,
        graphs: Graphs,
        prompts: Sequence[Any],
        start: int | None,
        rope_switch: int | None = None,
    ) -> None:
        self._graphs = graphs
        self._rope_switch = rope_switch
        rows = len(prompts)
        self._fixed: dict[str, Any] = {}
        if graphs.encoder:
            self._fixed = _encoded(graphs.encoder, prompts)
            prompts = [[start]] * rows
        ids, real = _padded(prompts, on_the_left=True)
        self._prompts, self._real = ids, real
        self._mask = np.zeros((rows, 0), np.int64)
        self._cache = {
            each.name: np.zeros(
                (rows, each.shape[1], 0, each.shape[3]),
                np.float16 if each.type == "tensor(float16)" else np.float32,
            )
            for stage in graphs.stages
            for each in stage.inputs
            if each.name.startswith(PAST)
        }

    def prefill(self, every_position: bool) -> Iterator[tuple[Any, Any]]:
        """Run the prompts in pieces. Yield each piece's logits, and which are not padding."""
        step = max(_PREFILL_TOKENS // len(self._prompts), 32)
        for start in range(0, self._prompts.shape[1], step):
            ids, real = (array[:, start : start + step] for array in (self._prompts, self._real))
            keep = np.arange(0 if every_position else ids.shape[1] - 1, ids.shape[1])
            yield self._forward(ids, real, keep), real[:, keep] == 1

    def step(self, tokens: Sequence[int]) -> Any:
        """Add one token to each row, and return the logits that follow."""
        ids = np.array(tokens, np.int64)[:, None]
        self._prompts = np.concatenate([self._prompts, ids], axis=1)
        self._real = np.concatenate([self._real, np.ones_like(ids)], axis=1)
        if self._rope_switch and self._rope_switch + 1 in self._real.sum(axis=1):
            # A row has just passed the switch, so the keys in its cache are stale.
            self._mask = self._mask[:, :0]
            self._cache = {name: array[:, :, :0] for name, array in self._cache.items()}
            *_, (logits, _) = self.prefill(every_position=False)
            return logits[:, -1]
        return self._forward(ids, np.ones_like(ids), np.zeros(1, np.int64))[:, -1]

    def take(self, rows: Sequence[int], same_prompt: bool = False) -> None:
        """Go on with these rows. Among beams of one prompt, the encoder's part is all alike."""
        if list(rows) == list(range(len(self._mask))):
            return
        if not (same_prompt and len(rows) == len(self._mask)):
            self._fixed = {name: array[rows] for name, array in self._fixed.items()}
        self._cache = {name: array[rows] for name, array in self._cache.items()}
        self._mask = self._mask[list(rows)]
        self._prompts = self._prompts[list(rows)]
        self._real = self._real[list(rows)]

    def _forward(self, ids: Any, real: Any, keep: Any) -> Any:
        self._mask = np.concatenate([self._mask, real], axis=1)
        positions = np.maximum(self._mask.cumsum(axis=1) - 1, 0)[:, -ids.shape[1] :]
        known = {"input_ids": ids, "attention_mask": self._mask, "position_ids": positions}
        known |= {"logit_positions": keep, "sequence_lengths": self._real.sum(axis=1)}
        known |= {**self._fixed, **self._cache}
        for stage in self._graphs.stages:
            known |= stage.run(known)
        self._cache = {name: known[name.replace(PAST, PRESENT)] for name in self._cache}
        return known["logits"]
