"""Build a version in a repository of its own, and publish it when told to."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.metadata import version as library_version
from pathlib import Path
from typing import Any

from tritonproof.errors import InputError
from tritonproof.exporters import Exporter, exporter_for
from tritonproof.files import fingerprint, link_or_copy, scratch_folder
from tritonproof.model_repository import config as configs
from tritonproof.model_repository.layout import ModelFolder
from tritonproof.model_repository.lint import lint
from tritonproof.model_repository.manifest import MANIFEST_NAME, Manifest, altered_files, hash_files
from tritonproof.model_repository.writer import Writer, writing
from tritonproof.progress import log
from tritonproof.spec import Spec
from tritonproof.spec.fields import STANDARD_KEYS, STORED_KEYS
from tritonproof.spec.loading import derived_name
from tritonproof.tasks import open_task
from tritonproof.tasks.base import Task

_UNVALIDATED = {"verdict": "unvalidated", "validation": None, "accepted_inconclusive": False}


@dataclass(frozen=True)
class Export:
    """A version that `export` published, or found already there."""

    name: str
    version: int
    path: Path
    # Whether the files came from an earlier export of the same model.
    reused: bool
    # "unvalidated", unless an earlier `check` passed this very version.
    verdict: str


@dataclass(frozen=True)
class Candidate:
    folder: ModelFolder
    manifest: Manifest
    reused: bool
    writer: Writer

    def publish(self, **record: Any) -> Export:
        """`record` holds what a validation adds to the manifest."""
        manifest, target = self.manifest.model_copy(update=record), self.writer.folder
        if manifest.version in target.versions():
            self.writer.activate(manifest)
        else:
            self._move_in(manifest, serve=True)
        path = target.version_path(manifest.version)
        return Export(target.name, manifest.version, path, self.reused, manifest.verdict)

    def stage(self) -> int:
        """Put the version in the repository, but leave what is served as it is."""
        target = self.writer.folder
        if self.manifest.version not in target.versions():
            first = target.current_version() is None
            self._move_in(self.manifest.model_copy(update={"released": first}), serve=first)
        return self.manifest.version

    def _move_in(self, manifest: Manifest, serve: bool) -> None:
        path = self.folder.version_path(manifest.version) / MANIFEST_NAME
        path.write_text(manifest.to_json(), encoding="utf-8")
        self.writer.publish(self.folder, manifest.version, serve)


@contextmanager
def exported(spec: Spec) -> Iterator[Candidate]:
    """For callers that will not start a server on it before it goes into the repository."""
    job = ExportJob(spec)
    task = open_task(spec)
    with job.candidate(task) as candidate:
        for warning in task.checkpoint.warnings:
            log.warning("%s", warning)
        for finding in lint(candidate.folder):
            if finding.severity == "error":
                raise spec.mistake(
                    "triton_config", f"Triton would refuse this: {finding.problem}. {finding.fix}."
                )
        yield candidate


class ExportJob:
    def __init__(self, spec: Spec) -> None:
        """Refuses what it can before any model is fetched."""
        self.spec = spec
        self.target = ModelFolder(spec.repository.absolute(), derived_name(spec))
        if not spec.model:
            raise spec.mistake("name", "there is nothing to export. Add 'model:' to the spec.")
        self._exporter: Exporter = exporter_for(spec)
        self._overrides = configs.checked_overrides(spec)
        self._libraries = {name: library_version(name) for name in self._exporter.libraries}
        nearest = next(
            path
            for path in (self.target.path, *self.target.path.parents)
            if os.access(path, os.F_OK)
        )
        if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
            raise InputError(
                f"Cannot write to the repository {self.target.root}: {nearest} is not a writable "
                "folder. Mend its permissions, or choose another with --repository."
            )

    @contextmanager
    def candidate(self, task: Task) -> Iterator[Candidate]:
        """Holds the model's lock, so that others who want the same export wait and reuse it."""
        inputs = [port.name for port in task.inputs if not port.filler]
        facts = [task.checkpoint.identity, task.name, inputs, self._exporter.settings]
        key = fingerprint([*facts, self._libraries])
        if not self._same_export(key):
            # Bad weights are refused here, while the repository is still untouched.
            task.checkpoint.load(task.auto_class)
        spec = self.spec
        with (
            writing(self.target, spec.lock_timeout, spec.overwrite_config) as writer,
            scratch_folder() as root,
        ):
            writer.require_no_hand_edits()
            yield self._build(task, key, writer, ModelFolder(root, self.target.name))

    def _build(self, task: Task, key: str, writer: Writer, folder: ModelFolder) -> Candidate:
        intact = (m for m in self._same_export(key) if not altered_files(self._path_of(m), m))
        earlier = next(intact, None)
        files = folder.path / "files"
        files.mkdir(parents=True)
        if earlier:
            log.info("Reusing the export in version %d: the model is unchanged", earlier.version)
            for name in earlier.files:
                link_or_copy(self._path_of(earlier) / name, files / name)
        else:
            log.info("Exporting %s", task.checkpoint.label)
            self._exporter.write(task, files)

        config = configs.derive(folder.name, *self._exporter.describe(files), self._overrides)
        stored = self.spec.model_dump(mode="json", include=set(STORED_KEYS), exclude_defaults=True)
        stored |= {"task": task.name, "precision": self.spec.precision or "fp32"}
        stored |= {"spec_version": self.spec.spec_version}
        stored |= {"revision": task.checkpoint.revision} if task.checkpoint.revision else {}
        source = {
            "model": task.checkpoint.label,
            "revision": task.checkpoint.revision,
            "identity": task.checkpoint.identity,
        }
        if earlier and configs.parse(earlier.config) == configs.parse(
            _text(config, earlier.version)
        ):
            manifest = earlier.model_copy(update={"spec": stored, "source": source})
            # A pass under one standard says nothing of another.
            if any(stored.get(key) != earlier.spec.get(key) for key in STANDARD_KEYS):
                manifest = manifest.model_copy(update=_UNVALIDATED)
        else:
            version = writer.next_version()
            manifest = Manifest(
                name=folder.name,
                version=version,
                created=datetime.now(UTC).isoformat(timespec="seconds"),
                source=source,
                spec=stored,
                export_key=key,
                files=earlier.files if earlier else hash_files(files),
                libraries=self._libraries | {"tritonproof": library_version("tritonproof")},
                config=_text(config, version),
            )
        (files / MANIFEST_NAME).write_text(manifest.to_json(), encoding="utf-8")
        files.rename(folder.version_path(manifest.version))
        (folder.path / configs.CONFIG_NAME).write_text(manifest.config, encoding="utf-8")
        return Candidate(folder, manifest, earlier is not None, writer)

    def _same_export(self, key: str) -> list[Manifest]:
        """The served version first, then the newest."""
        current, manifests = self.target.current_version(), []
        for version in sorted(self.target.versions(), key=lambda v: (v != current, -v)):
            with suppress(InputError):
                manifest = self.target.manifest(version)
                if manifest and (manifest.export_key, manifest.version) == (key, version):
                    manifests.append(manifest)
        return manifests

    def _path_of(self, manifest: Manifest) -> Path:
        return self.target.version_path(manifest.version)


def _text(config: configs.Config, version: int) -> str:
    return configs.render(configs.pinned_to(config, version))
