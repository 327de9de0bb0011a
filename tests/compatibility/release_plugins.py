"""Another package's checks, references and task, with every member that the docs of 0.1.0 show.

Never adapt this file to a later release: its users cannot adapt theirs.
"""

import math
from collections import defaultdict

import torch

import tritonproof

# What tritonproof gave these classes, for the tests to look at.
SEEN = defaultdict(list)


class Asks(tritonproof.Check):
    def run(self, context):
        [request] = context.requests_for(context.examples[:1])
        answer = context.infer(request)
        SEEN["asked"].append((context.spec, len(context.examples), request, answer))
        return tritonproof.CheckResult(self.name, "pass", "it answered", 1)


class Compares(tritonproof.Check):
    def run(self, context):
        requests = context.requests_for(context.examples)
        result = context.compare(name=self.name, about="once more", requests=requests)
        SEEN["compared"].append((result.name, result.status, result.detail, result.compared))
        return result


class SendsUnknownIds(tritonproof.Check):
    needs = ("tensors",)

    def run(self, context):
        [request] = context.requests_for(context.examples[:1])
        context.infer(request | {"input_ids": request["input_ids"] + 100_000})
        return tritonproof.CheckResult(self.name, "pass", "it answered", compared=1)


class Idle(tritonproof.Check):
    def run(self, context):
        return tritonproof.CheckResult(name=self.name, status="pass", detail="idle", compared=0)


class Passes(tritonproof.Check):
    def run(self, context):
        return tritonproof.CheckResult(self.name, "pass", "its needs are met", compared=1)


class NeedsReference(Passes):
    needs = ("reference",)


class NeedsTensors(Passes):
    needs = ("tensors",)


class NeedsGeneration(Passes):
    needs = ("generation",)


class NeedsManifest(Passes):
    needs = ("manifest",)


class NeedsManagedServer(Passes):
    needs = ("managed-server",)


class NeedsNoFailure(Passes):
    needs = ("no-failure",)


def logits_of(model, inputs):
    with torch.no_grad():
        logits = model(**{name: torch.tensor(array) for name, array in inputs.items()}).logits
    return {"logits": logits.numpy()}


class Plain(tritonproof.Reference):
    """It has only what is required."""

    def run(self, inputs):
        SEEN["attributes"].append((self.spec, self.files))
        if not hasattr(self, "model"):
            self.model = self.task.load()
        return logits_of(self.model, inputs)


class Full(tritonproof.Reference):
    """It has all that is optional."""

    def __init__(self, task, spec, files):
        super().__init__(task, spec, files)
        SEEN["arguments"].append((spec, files))
        self.models = {"fp32": task.load(), "fp64": task.load().double()}
        self.cache_key = {"folder": str(files)}

    def run(self, inputs):
        return self.run_at(inputs, "fp32", 0)

    def run_at(self, inputs, precision, draw):
        SEEN["runs"].append((precision, draw))
        return logits_of(self.models[precision], inputs)

    def release(self, keep=None):
        SEEN["kept"].append(keep)


class Rating(tritonproof.TextTask):
    auto_class = "AutoModelForSequenceClassification"
    output_axes = {"logits": ("labels",)}  # noqa: RUF012 (as the docs write it)
    quality_metric = "closeness"

    def predict(self, outputs):
        negative, positive = outputs["logits"]
        return round(1 / (1 + math.exp(negative - positive)), 2)

    def measure(self, label, prediction):
        return {"closeness": 1 - abs(float(label) - prediction)}


class TokenCount(tritonproof.TextTask):
    auto_class = "AutoModelForMaskedLM"
    architecture_suffixes = ("ForCounting",)
    output_axes = {"logits": ("length", "words")}  # noqa: RUF012
    quality_metric = "counted"

    def predict(self, outputs):
        return len(outputs["logits"])

    def measure(self, label, prediction):
        return {"counted": float(int(label) == prediction)}
