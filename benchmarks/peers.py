"""Runs optimum-onnx and Polygraphy at their defaults, under a Python of their own.

Reads jobs as JSON on standard input, and writes whether each peer raised an alarm. A crash on the
model counts as an alarm, and so does optimum's mismatch, which its exporter only warns of.
"""

import json
import sys
from pathlib import Path

import onnx
import torch
from optimum.exporters.onnx import validate_model_outputs
from optimum.exporters.onnx.model_configs import BertOnnxConfig, RobertaOnnxConfig
from polygraphy.backend.onnxrt import OnnxrtRunner, SessionFromOnnx
from polygraphy.comparator import Comparator, DataLoader, IterationResult
from polygraphy.logger import G_LOGGER
from transformers import AutoModelForQuestionAnswering

OUTPUTS = ["start_logits", "end_logits"]


def with_its_axis_names(path):
    """optimum refuses any other names for dynamic axes, which says nothing of the model."""
    graph = onnx.load(path, load_external_data=False)
    for value in [*graph.graph.input, *graph.graph.output]:
        names = ("batch_size", "sequence_length")
        for axis, name in zip(value.type.tensor_type.shape.dim, names, strict=False):
            if not axis.dim_value:
                axis.dim_param = name
    del graph.graph.value_info[:]
    onnx.save(graph, path.with_name("renamed.onnx"))
    return path.with_name("renamed.onnx")


def optimum_accepts(model, path):
    kind = RobertaOnnxConfig if model.config.model_type == "roberta" else BertOnnxConfig
    config = kind(model.config, task="question-answering")
    validate_model_outputs(
        config, model, with_its_axis_names(Path(path)), OUTPUTS, use_subprocess=False
    )
    return True


def polygraphy_accepts(model, path):
    loader = DataLoader()
    results = Comparator.run([OnnxrtRunner(SessionFromOnnx(path))], data_loader=loader)
    with torch.no_grad():
        outputs = model(**{name: torch.tensor(array).long() for name, array in loader[0].items()})
    results["torch"] = [IterationResult({name: outputs[name].numpy() for name in OUTPUTS})]
    return bool(Comparator.compare_accuracy(results))


def alarmed(accepts, model, path):
    try:
        return not accepts(model, path)
    except Exception as error:
        print(accepts.__name__, Path(path).parts[-4], repr(error)[:150], file=sys.stderr)
        return True


def main():
    G_LOGGER.module_severity = G_LOGGER.CRITICAL
    verdicts = {}
    for name, job in json.load(sys.stdin).items():
        torch.manual_seed(0)
        model = AutoModelForQuestionAnswering.from_pretrained(job["reference"])
        verdicts[name] = {
            "optimum": alarmed(optimum_accepts, model.train(job["training"]), job["onnx"]),
            "polygraphy": alarmed(polygraphy_accepts, model.train(job["training"]), job["onnx"]),
        }
    Path(sys.argv[1]).write_text(json.dumps(verdicts))


if __name__ == "__main__":
    main()
