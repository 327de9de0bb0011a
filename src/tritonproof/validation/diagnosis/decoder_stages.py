"""Finds the first wrong stage of a decoder that was cut into several graphs."""

from itertools import count, takewhile
from pathlib import Path

import numpy as np

from tritonproof.decoding.graphs import PAST, PRESENT, decoder_file
from tritonproof.precisions import Precision
from tritonproof.references.cache import CachedReference
from tritonproof.runners.generation import Generation
from tritonproof.runners.onnx_runner import OnnxRunner
from tritonproof.tensors import AFTER, BEFORE, Array, Arrays, numpy_type
from tritonproof.validation.tensors.stages import tap_reference


def first_wrong_stage(
    files: Path, reference: CachedReference, precision: Precision, wrong: Generation
) -> tuple[int, str] | None:
    """Return the number and file of the first stage that is wrong on this generation's tokens.

    Each stage is given the reference's hidden state, so an error in one does not spread. The
    logprobs are known to be wrong, so if every boundary is right, the last stage is at fault.
    """
    paths = list(takewhile(Path.is_file, (files / decoder_file(number) for number in count(1))))
    if len(paths) < 2 or precision.quantised or not wrong.prompt_ids:
        return None
    stages = [OnnxRunner(path) for path in paths[:-1]]
    outputs = (info.name for stage in stages for info in stage.signature.outputs)
    names = [name for name in outputs if name.startswith((AFTER, BEFORE))]
    ids = np.array([[*wrong.prompt_ids, *(wrong.tokens or [])[:-1]]])
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    hidden = tap_reference(reference, precision, names, inputs)
    if hidden is None:
        return None
    known = {"input_ids": ids, "position_ids": np.arange(ids.size)[None], **hidden.values}
    for number, (stage, name) in enumerate(zip(stages, names, strict=True), 1):
        given = _run_with_cache(stage, known, len(wrong.prompt_ids), name)
        if not hidden.compare(name, {name: given}).passed:
            return number, decoder_file(number)
    return len(paths), paths[-1].name


def _run_with_cache(stage: OnnxRunner, known: Arrays, prompt: int, output: str) -> Array:
    """Run the prompt and then the rest, so that the stage's cache is exercised too."""
    inputs = stage.signature.inputs
    cache = {i.name: np.zeros((1, i.shape[1], 0, i.shape[3])) for i in inputs if PAST in i.name}
    length = known["input_ids"].size
    pieces = []
    for start, stop in ((0, prompt), (prompt, length))[: 1 + (length > prompt)]:
        values = {name: array[:, start:stop] for name, array in known.items()}
        values |= {"attention_mask": np.ones((1, stop)), "sequence_lengths": np.array([length])}
        values |= cache
        made = stage.run({i.name: values[i.name].astype(numpy_type(i.datatype)) for i in inputs})
        cache = {name: made[name.replace(PAST, PRESENT)] for name in cache}
        pieces.append(made[output])
    return np.concatenate(pieces, axis=1)
