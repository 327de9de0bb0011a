"""Resolve a spec and a repository into the frozen values that the engine is given."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial

from tritonproof.core.reference import NoReference
from tritonproof.core.reference_cache import CachedReference
from tritonproof.core.standard import Standard
from tritonproof.formats.version import RepositoryVersion
from tritonproof.modalities import MODALITIES, load_part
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
            caveat=self._caveat(),
        )

    def _caveat(self) -> str | None:
        if isinstance(self.examples[0], made_up.MadeUpRequest):
            return made_up.CAVEAT
        return getattr(self.judge.task.checkpoint, "caveat", None)
