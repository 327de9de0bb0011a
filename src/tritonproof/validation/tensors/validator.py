"""Opens the deployment and the session of a model that takes and gives tensors."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import cast

import numpy as np

from tritonproof import progress
from tritonproof.errors import LoadRefused, SignatureMismatch, TritonproofError
from tritonproof.model_repository import config as configs
from tritonproof.references.cache import CachedReference
from tritonproof.reports.results import Diagnosis, Json
from tritonproof.serving.launchers import OpenServer
from tritonproof.serving.server import Server
from tritonproof.tasks.base import Example, TensorTask
from tritonproof.tasks.codec import Prediction
from tritonproof.tensors import Signature, is_text
from tritonproof.triton.model import TritonModel, signature_of
from tritonproof.validation import golden
from tritonproof.validation.comparison import ReferenceFailed
from tritonproof.validation.diagnosis import refusals
from tritonproof.validation.target import ValidationTarget
from tritonproof.validation.tensors import stages
from tritonproof.validation.tensors.data import batches_of, predict_alone
from tritonproof.validation.tensors.deployment import TensorDeployment
from tritonproof.validation.tensors.session import TensorSession
from tritonproof.validation.tensors.setup import TensorSetup, set_up
from tritonproof.validation.validator import Validator, chunks_of


class TensorValidator(Validator):
    """The validator for every task whose `kind` is "tensors"."""

    def __init__(self, target: ValidationTarget, reference: CachedReference) -> None:
        super().__init__(target, reference)
        self._task = cast(TensorTask, target.task)
        self._setups: dict[Signature, TensorSetup] = {}

    def prepare(self) -> None:
        manifest = self.target.manifest
        # Only for a single graph of ours is it certain which signature the server will give.
        if manifest and not (manifest.stages or self._task.black_box):
            with suppress(TritonproofError, ReferenceFailed):
                self._set_up(signature_of(configs.parse(manifest.config)))

    def run_reference_first(self, start_server: OpenServer) -> None:
        if self._task.black_box:
            return
        with suppress(LoadRefused, SignatureMismatch, ReferenceFailed):
            config = self._config_ahead(start_server)
            setup = self._set_up(signature_of(config))
            comparator = setup.comparator
            precision = comparator.tolerances.precision
            if (names := stages.boundaries_of(config)) and not precision.quantised:
                stages.tap_reference(self.reference, precision, names, setup.plan.together)
            for inputs in setup.plan.requests():
                comparator.accepts(inputs)
            examples = self.target.examples
            with progress.counting("Running the reference", len(examples), "examples") as advance:
                for chunk in chunks_of(examples):
                    for batch in batches_of(comparator.codec, chunk):
                        comparator.expect(batch.inputs)
                    advance(len(chunk))
        self.reference.source.release()

    def predict_in_process(self, examples: Sequence[Example]) -> list[Prediction]:
        codec = self._task.own_codec(self.target.examples)
        runner = self.reference.uncached.runner([port.name for port in self._task.outputs])
        return [predict_alone(codec, runner, example)[0] for example in examples]

    def connect(self, server: Server) -> TensorDeployment:
        target = self.target
        reference = None if target.spec.golden_only else self.reference
        settings = (target.spec, self._task, target.examples, reference, target.looks_inside)
        return TensorDeployment(server, target.name, *settings)

    def changes_in(self, deployment: TensorDeployment) -> Json:
        box = self._task.black_box
        return box.changes_in(deployment.model.config, deployment.description) if box else {}

    def open_session(self, server: Server, deployment: TensorDeployment) -> TensorSession:
        setup = self._set_up(deployment.signature)
        mixes_rows = not (setup.comparator.tight_merged or self._task.black_box)
        if mixes_rows and refusals.batching_was_guessed(self.target, deployment.model):
            raise SignatureMismatch(
                "the reference mixes its first axis, which is served as the batch", "config"
            )
        return TensorSession(self.target, self._task, self.reference, server, deployment, setup)

    def golden_answer(
        self, deployment: TensorDeployment, example: Example, tie: float
    ) -> golden.Answer:
        prediction, rows = predict_alone(deployment.codec, deployment, example)
        # A run with no reference does not look inside an ensemble.
        own = (
            n
            for n, info in deployment.binding.outputs.items()
            if info.name not in deployment.tapped
        )
        numeric = (name for name in own if name in rows[0] and not is_text(rows[0][name]))
        values = {name: np.concatenate([np.ravel(row[name]) for row in rows]) for name in numeric}
        return golden.Answer(example, str(prediction), values)

    def declared_precision(self, deployment: TensorDeployment) -> str:
        return deployment.binding.precision

    def explain_signature(
        self, error: SignatureMismatch, deployment: TensorDeployment
    ) -> Diagnosis:
        found = (
            None if self._task.black_box else refusals.explain_signature(self.target, self._task)
        )
        found = found or super().explain_signature(error, deployment)
        if refusals.batching_was_guessed(self.target, deployment.model):
            return replace(found, stage="config", reason=refusals.AUTO_COMPLETION)
        return found

    def _config_ahead(self, start_server: OpenServer) -> configs.Config:
        """From the repository if it is complete there. Otherwise only the server can tell."""
        target = self.target
        version = target.spec.model_version
        if target.folder and not target.spec.url:
            manifest = target.folder.manifest(version)
            config = configs.parse(manifest.config) if manifest else target.folder.config()
            if config.get("input") and config.get("output"):
                return config
        with start_server() as server:
            server.load(target.name, version)
            return TritonModel(server.client, target.name, version).config

    def _set_up(self, signature: Signature) -> TensorSetup:
        """Remembered, so that what ran before the server started is not run beside it."""
        if signature not in self._setups:
            self._setups[signature] = set_up(signature, self.target, self._task, self.reference)
        return self._setups[signature]
