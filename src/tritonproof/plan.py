"""Resolve a spec and a repository into the frozen values that the engine is given."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial

from tritonproof.core.deployment import WithCodec
from tritonproof.core.reference import NoReference
from tritonproof.core.reference_cache import CachedReference
from tritonproof.core.standard import Standard
from tritonproof.deployments.coded import CodedConnection
from tritonproof.deployments.user_codec import UserCodec
from tritonproof.formats.version import RepositoryVersion
from tritonproof.modalities import MODALITIES, load_part
from tritonproof.model_repository.dependencies import all_that_runs
from tritonproof.model_repository.layout import ModelFolder
from tritonproof.references.judges import Judge
from tritonproof.references.recorded import has_recorded_outputs, recorded_answers
from tritonproof.spec import Spec
from tritonproof.spec.resolution import standard_of
from tritonproof.tasks.base import Example
from tritonproof.tasks.recorded import parameter_names
from tritonproof.tasks.signature import made_up
from tritonproof.validation.modality import Modality
from tritonproof.validation.run import Run


@dataclass(frozen=True)
class Plan:
    """A model's name on the server, with all that it is judged by. No reference is loaded yet."""

    name: str
    # As a manifest has completed it. Its `model` names the reference.
    spec: Spec
    judge: Judge
    examples: Sequence[Example]
    # None for a server whose repository is not at hand.
    folder: ModelFolder | None
    # Whether an ensemble's steps may be called too, to see the scores behind its labels.
    looks_inside: bool = True

    @cached_property
    def standard(self) -> Standard:
        """The precision, tolerances, margin, limits and seeds."""
        return standard_of(self.spec)

    @property
    def reference_first(self) -> bool:
        """Whether the reference must finish before the server starts."""
        is_wanted = self.judge.needs_server_devices(self.spec) or self.spec.reference_first
        return is_wanted and not self.spec.golden_only

    @contextmanager
    def opened(self, asked_again: bool = False) -> Iterator[Modality]:
        """Open the reference, and yield the run's modality.

        If the reference will be `asked_again`, as for several replicas, its outputs are all kept.
        """
        spec = self.spec
        files = RepositoryVersion.of(self.folder, spec) if self.folder else None
        keep_all = asked_again or self.reference_first
        with self.judge.reference(spec, files.path if files else None, keep_all) as reference:
            modality = load_part(MODALITIES[self.judge.task.modality].validation)
            yield modality(self._run(reference, files))

    def without_reference(self) -> Run:
        """Return a run that can speak to the model, and compares nothing."""
        return self._run(CachedReference(NoReference(), ()), None)

    def _run(self, reference: CachedReference, files: RepositoryVersion | None) -> Run:
        spec = self.spec
        has_outputs = has_recorded_outputs(self.examples)
        return Run(
            name=self.name,
            task=self.judge.task,
            examples=self.examples,
            standard=self.standard,
            reference=reference,
            recorded_answers=partial(recorded_answers, self.examples) if has_outputs else None,
            recorded_parameters=parameter_names(self.examples),
            files=files,
            name_map=spec.name_map,
            golden_only=spec.golden_only,
            reference_first=self.reference_first,
            looks_inside=self.looks_inside,
            most_sequences=spec.concurrency,
            has_made_up_examples=isinstance(self.examples[0], made_up.MadeUpRequest),
            with_codec=self._codec(),
            input_form=spec.input_form,
            caveat=self._caveat(),
        )

    def _codec(self) -> WithCodec | None:
        if self.spec.codec is None:
            return None
        task = self.judge.task
        if not task.raw_inputs or self.judge.opaque:
            raise self.spec.mistake(
                "codec",
                "it needs a transformers model as the reference, with a task that takes text, "
                "pictures or sound. Put those lines into the reference.",
            )
        if self.spec.ray:
            raise self.spec.mistake("codec", "Ray's workers do not have its file. Leave out --ray.")
        codec = UserCodec.load(self.spec.codec)
        return partial(CodedConnection, codec, raw_inputs=task.raw_inputs)

    def _caveat(self) -> str | None:
        caveats = []
        if self.folder and self.spec.server.stand_in:
            used = {each.name for each in all_that_runs(self.folder)}
            for name, file in self.spec.server.stand_in.items():
                if name in used:
                    caveats.append(f"'{name}' was not run: {file.name} stood in for it")
        if isinstance(self.examples[0], made_up.MadeUpRequest):
            caveats.append(made_up.CAVEAT)
        elif caveat := getattr(self.judge.task.checkpoint, "caveat", None):
            caveats.append(caveat)
        return "; ".join(caveats) or None
