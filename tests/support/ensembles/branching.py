"""Correct ensembles whose scripts have the branches that real ones have.

Three are held to a transformers model. The others have rules of their own, so their reference is
a factory that runs the same steps in process, and that has a few plain examples.
"""

import json
import shutil
import warnings

import numpy as np

from tests.support.ensembles import correct
from tests.support.ensembles.networks import network
from tests.support.ensembles.repository import SCRIPTS, Member, Wire, chain
from tritonproof.tasks.sample_text import random_texts

LETTERS = ["<pad>", "<unk>", "|", *"ETAOINSHR"]

_FACTORY = """
from pathlib import Path

import numpy as np
import onnxruntime
import {before}
import {after}
from step import as_bytes

HERE = Path(__file__).parent


def build():
    session = onnxruntime.InferenceSession(str(HERE / "model.onnx"))

    def predict(**inputs):
        [given] = inputs.values()
        given = as_bytes(given) if given.dtype.kind == "U" else given
        made = {before}.TritonPythonModel().answer(given)
        name = session.get_inputs()[0].name
        [raw] = session.run(None, {{name: made.pop(name)}})
        return {after}.TritonPythonModel().answer(raw, **made)

    return predict, dict(np.load(HERE / "examples.npz"))
"""


def inbox(workshop):
    """One text gives a label and its score."""
    folder = network(workshop, "moods")
    ensemble = correct.reviews(folder)
    files = {"tokenizer.json": folder / "reference/tokenizer.json"}
    [text] = ensemble.steps[0].inputs
    first = Member("inbox_tokenise", (text,), correct.TOKENS, "bucket_texts", files=files)
    steps = (first, *ensemble.steps[1:])
    return chain("inbox", [text], ensemble.outputs, *steps), folder / "reference"


def gallery(workshop):
    """An image file gives the best three labels with their scores."""
    ensemble, reference = correct.build(workshop, "photos")
    first = Member("gallery_prepare", ensemble.inputs, (correct.PLANES,), "prepare_uploads")
    steps = (first, *ensemble.steps[1:])
    return chain("gallery", ensemble.inputs, ensemble.outputs, *steps), reference


def dictation(workshop):
    """A sound's file gives its transcript."""
    folder = workshop.once("network-dictation", _save_speech_model)
    recording, transcript = (Wire(name, "STRING", (1,)) for name in ("recording", "transcript"))
    samples = Wire("samples", "FP32", (-1,))
    raw = Wire("raw", "FP32", (-1, len(LETTERS)))
    one = {"max_batch_size": 1}
    graph = {"model.onnx": folder / "model.onnx"}
    steps = (
        Member("dictation_prepare", (recording,), (samples,), "prepare_speech", **one),
        Member("dictation_net", (samples,), (raw,), files=graph, **one),
        Member(
            "dictation_spell", (raw,), (transcript,), "spell_frames", {"letters": LETTERS}, **one
        ),
    )
    return chain("dictation", [recording], [transcript], *steps), folder / "reference"


def forum(workshop):
    """A post gives its risk and an action."""
    posts = np.array(random_texts(24, np.random.default_rng(0), 40))[:, None]
    return _with_factory(
        workshop,
        "forum",
        (Wire("first", "STRING", (1,), "post"), posts),
        ("clean_posts", Wire("counts", "FP32", (64,)), Wire("banned", "BOOL", (1,))),
        (lambda: _perceptron(64, 12), Wire("raw", "FP32", (2,))),
        ("judge_posts", Wire("risk", "FP32", (1,)), Wire("action", "STRING", (1,))),
    )


def traffic(workshop):
    """A frame of any size gives up to ten boxes, each with its score and class."""
    random = np.random.default_rng(0)
    frames = random.integers(10, 60, (12, 96, 128, 3), dtype=np.uint8)
    for frame in frames:
        for place in random.choice(4, random.integers(1, 3), replace=False):
            top, left = 10 + 48 * (place // 2), 20 + 64 * (place % 2)
            patch = random.integers(200, 256, (26, 26))
            frame[top : top + 26, left : left + 26, random.integers(3)] = patch
    return _with_factory(
        workshop,
        "traffic",
        (Wire("frame", "UINT8", (-1, -1, 3)), frames),
        ("letterbox", Wire("planes", "FP32", (3, 64, 64)), Wire("placing", "FP32", (5,))),
        (_detector, Wire("raw", "FP32", (64, -1))),
        ("suppress_boxes", Wire("found", "FP32", (10, 6)), Wire("count", "INT32", (1,))),
        max_batch_size=1,
    )


def loans(workshop):
    """A row of a table gives its risk and a grade."""
    random = np.random.default_rng(0)
    columns = [
        random.integers(22, 65, 32),
        random.uniform(20_000, 90_000, 32),
        random.uniform(2000, 30_000, 32),
        random.choice([12, 24, 36, 48], 32),
        random.integers(5, size=32),
        random.integers(3, size=32),
    ]
    return _with_factory(
        workshop,
        "loans",
        (Wire("application", "FP32", (6,)), np.stack(columns, axis=1).astype(np.float32)),
        ("loan_features", Wire("features", "FP32", (14,)), Wire("rows", "FP32", (6,))),
        (lambda: _perceptron(14, 3), Wire("raw", "FP32", (2,))),
        ("grade_loans", Wire("risk", "FP32", (1,)), Wire("grade", "STRING", (1,))),
    )


BRANCHING = {each.__name__: each for each in (inbox, forum, gallery, traffic, dictation, loans)}


def _with_factory(workshop, name, given, before, net, after, max_batch_size=8):
    """Each of the three steps is a script or the maker of a module, and then its outputs."""
    first, examples = given
    script, fed, passed_on = before
    make_module, raw = net
    last_script, *outputs = after

    def save(folder):
        folder.mkdir()
        _export(make_module(), (1, *fed.dims), fed.name, folder / "model.onnx")
        np.savez(folder / "examples.npz", **{first.exposed.name: examples})
        for each in ("step", script, last_script):
            shutil.copy(SCRIPTS / f"{each}.py", folder)
        (folder / "triton_python_backend_utils.py").touch()
        (folder / "reference.py").write_text(_FACTORY.format(before=script, after=last_script))

    folder = workshop.once(f"network-{name}", save)
    size = {"max_batch_size": max_batch_size}
    steps = (
        Member(f"{name}_before", (first,), (fed, passed_on), script, **size),
        Member(f"{name}_net", (fed,), (raw,), files={"model.onnx": folder / "model.onnx"}, **size),
        Member(f"{name}_after", (raw, passed_on), tuple(outputs), last_script, **size),
    )
    return chain(name, [first], outputs, *steps), f"{folder / 'reference.py'}:build"


def _perceptron(width, gain):
    import torch

    torch.manual_seed(0)
    layers = (torch.nn.Linear(width, 16), torch.nn.Tanh(), torch.nn.Linear(16, 2, bias=False))
    with torch.no_grad():
        layers[0].bias.zero_()
        layers[0].weight *= 2
        layers[2].weight *= gain / 2
    return torch.nn.Sequential(*layers)


def _detector():
    """Each cell of 8 by 8 pixels proposes a box, whose class is the cell's brightest colour."""
    import torch

    class Detector(torch.nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.shape = torch.nn.Conv2d(3, 4, 8, 8)
            middles = torch.arange(4.0, 64, 8)
            self.register_buffer("middles", torch.cartesian_prod(middles, middles).flip(1))

        def forward(self, planes):
            shifts = (3 * self.shape(planes)).tanh().flatten(2).transpose(1, 2)
            levels = torch.nn.functional.avg_pool2d(planes, 8).flatten(2).transpose(1, 2)
            boxes = (self.middles + 3 * shifts[..., :2], 17 + 5 * shifts[..., 2:])
            return torch.cat([*boxes, (9 * levels - 5).sigmoid()], 2)

    return Detector()


def _save_speech_model(folder):
    import torch
    import transformers

    reference = folder / "reference"
    reference.mkdir(parents=True)
    vocabulary = reference / "vocab.json"
    vocabulary.write_text(json.dumps({letter: number for number, letter in enumerate(LETTERS)}))
    tokenizer = transformers.Wav2Vec2CTCTokenizer(str(vocabulary), bos_token=None, eos_token=None)
    extractor = transformers.Wav2Vec2FeatureExtractor()
    transformers.Wav2Vec2Processor(extractor, tokenizer).save_pretrained(reference)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    sizes |= {"intermediate_size": 16, "num_conv_pos_embeddings": 4}
    sizes |= {"conv_dim": [8, 8], "conv_kernel": [20, 20], "conv_stride": [20, 64]}
    config = transformers.Wav2Vec2Config(
        vocab_size=len(LETTERS), feat_extract_norm="layer", initializer_range=0.3, **sizes
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCTC.from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        model.lm_head.bias[1] = -30
    model.save_pretrained(reference)
    _export(model, (1, 8000), "samples", folder / "model.onnx", {1: "length"})


def _export(module, shape, name, path, free=None):
    import torch

    axes = {
        name: {0: "batch", **(free or {})},
        "raw": {0: "batch", **({1: "frames"} if free else {})},
    }
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module.eval(),
            (torch.rand(shape),),
            path,
            input_names=[name],
            output_names=["raw"],
            dynamic_axes=axes,
            opset_version=17,
            dynamo=False,
        )
