"""Run optimum-onnx and Polygraphy at their defaults, under a Python of their own.

It reads jobs as JSON on standard input, and writes whether each peer raised an alarm. A crash on
the model counts as an alarm, and so does optimum's mismatch, which its exporter only warns of.

A job has `onnx` and `reference`, and may have `training` and `task`. The task is question answering
unless it is given. A null task marks a plain torch module, whose reference is `module:factory`.
optimum-onnx does not take those, so its verdict on them is null.
"""

import json
import pkgutil
import sys
from pathlib import Path

import onnx
import torch
import transformers
from optimum.exporters.onnx import model_configs, validate_model_outputs
from polygraphy.backend.onnxrt import OnnxrtRunner, SessionFromOnnx
from polygraphy.comparator import Comparator, DataLoader, IterationResult
from polygraphy.logger import G_LOGGER

# The class that loads a model of each task, and the names of its outputs.
TASKS = {
    "question-answering": ("AutoModelForQuestionAnswering", ["start_logits", "end_logits"]),
    "text-classification": ("AutoModelForSequenceClassification", ["logits"]),
    "image-classification": ("AutoModelForImageClassification", ["logits"]),
}
OPTIMUM_CONFIGS = {
    "bert": model_configs.BertOnnxConfig,
    "distilbert": model_configs.BertOnnxConfig,
    "roberta": model_configs.RobertaOnnxConfig,
    "resnet": model_configs.ResNetOnnxConfig,
}


def load_reference(reference, task):
    """Return the torch model that a job names."""
    if task:
        return getattr(transformers, TASKS[task][0]).from_pretrained(reference)
    module, _ = pkgutil.resolve_name(reference)()
    return module


def save_with_optimum_axes(path, copy):
    """Copy a graph with optimum's names for dynamic axes, since it refuses any others."""
    graph = onnx.load(path, load_external_data=False)
    for value in [*graph.graph.input, *graph.graph.output]:
        names = ("batch_size", "sequence_length")
        for axis, name in zip(value.type.tensor_type.shape.dim, names, strict=False):
            if not axis.dim_value:
                axis.dim_param = name
    del graph.graph.value_info[:]
    onnx.save(graph, copy)


def optimum_accepts(model, path, task):
    """Run the check that optimum's exporter runs. It raises an error on a mismatch."""
    config = OPTIMUM_CONFIGS[model.config.model_type](model.config, task=task)
    # The copy lies beside the file, so that it finds the same external weights.
    copy = path.with_name("renamed.onnx")
    try:
        save_with_optimum_axes(path, copy)
        validate_model_outputs(config, model, copy, TASKS[task][1], use_subprocess=False)
    finally:
        copy.unlink(missing_ok=True)
    return True


def polygraphy_accepts(model, path, task):
    """Compare the file with torch, on Polygraphy's own input and at its own tolerance."""
    loader = DataLoader()
    results = Comparator.run([OnnxrtRunner(SessionFromOnnx(str(path)))], data_loader=loader)
    feed = {name: torch.tensor(array) for name, array in loader[0].items()}
    with torch.no_grad():
        outputs = model(
            **{n: t.float() if t.is_floating_point() else t.long() for n, t in feed.items()}
        )
    named = {name: outputs[name] for name in TASKS[task][1]} if task else {"output": outputs}
    results["torch"] = [IterationResult({name: tensor.numpy() for name, tensor in named.items()})]
    return bool(Comparator.compare_accuracy(results))


def alarms(name, job):
    """Return whether each peer raises an alarm on one job."""
    torch.manual_seed(0)
    task = job.get("task", "question-answering")
    model = load_reference(job["reference"], task)

    def alarmed(accepts):
        try:
            return not accepts(model.train(job.get("training", False)), Path(job["onnx"]), task)
        except Exception as error:
            print(accepts.__name__, name, repr(error)[:150], file=sys.stderr)
            return True

    return {
        "optimum": alarmed(optimum_accepts) if task else None,
        "polygraphy": alarmed(polygraphy_accepts),
    }


def main():
    G_LOGGER.module_severity = G_LOGGER.CRITICAL
    verdicts = {name: alarms(name, job) for name, job in json.load(sys.stdin).items()}
    Path(sys.argv[1]).write_text(json.dumps(verdicts))


if __name__ == "__main__":
    main()
