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
from tritonproof.exporters import exporter_for, preflight
from tritonproof.files import fingerprint, link_or_copy, scratch_folder
from tritonproof.model_repository import config as configs
from tritonproof.model_repository.layout import ModelFolder, stage_owner
from tritonproof.model_repository.lint import lint
from tritonproof.model_repository.manifest import MANIFEST_NAME, Manifest, altered_files, hash_files
from tritonproof.model_repository.writer import Writer, writing
from tritonproof.progress import log
from tritonproof.spec import Spec
from tritonproof.spec.fields import STANDARD_KEYS, STORED_KEYS
from tritonproof.spec.loading import derived_name
from tritonproof.tasks import open_task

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
def exported(spec: Spec, given: Any = None) -> Iterator[Candidate]:
    """For callers that will not start a server on it before it goes into the repository."""
    job = ExportJob(spec, given)
    with job.candidate() as candidate:
        for warning in job.task.checkpoint.warnings:
            log.warning("%s", warning)
        for folder in (candidate.folder, *candidate.folder.stages()):
            for finding in (finding for finding in lint(folder) if finding.severity == "error"):
                raise spec.mistake(
                    "triton_config", f"Triton would refuse this: {finding.problem}. {finding.fix}."
                )
        yield candidate


class ExportJob:
    def __init__(self, spec: Spec, given: Any = None) -> None:
        """Refuses what it can before any weights are fetched. `given` is the caller's own model."""
        self.spec = spec
        self.target = ModelFolder(spec.repository.absolute(), derived_name(spec))
        if not spec.model and given is None:
            what = "--reference" if spec.onnx_file else "'model:' in the spec"
            raise spec.mistake("name", f"there is no torch model to go by. Name it with {what}.")
        if stage_owner(self.target.name):
            raise spec.mistake("name", "names like that are kept for stages. Choose another.")
        preflight(spec)
        self._overrides = configs.checked_overrides(spec)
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
        self.task = open_task(spec, given)
        self.exporter = exporter_for(spec, self.task)
        self._libraries = {name: library_version(name) for name in self.exporter.libraries}

    @contextmanager
    def candidate(self) -> Iterator[Candidate]:
        """Holds the model's lock, so that others who want the same export wait and reuse it."""
        task, spec = self.task, self.spec
        facts = [task.identity, task.name, self.exporter.settings, self._libraries]
        key = task.identity and fingerprint(facts)
        if not (key and self._same_export(key)):
            # Bad weights are refused here, while the repository is still untouched.
            task.load()
        with (
            writing(self.target, spec.lock_timeout, spec.overwrite_config) as writer,
            scratch_folder() as root,
        ):
            writer.require_no_hand_edits()
            yield self._build(key, writer, ModelFolder(root, self.target.name))

    def _build(self, key: str | None, writer: Writer, folder: ModelFolder) -> Candidate:
        files = folder.path / "files"
        files.mkdir(parents=True)
        earlier = self._intact_export(key) if key else None
        if earlier:
            log.info("Reusing the export in version %d: the model is unchanged", earlier.version)
            for name in earlier.files:
                (files / name).parent.mkdir(parents=True, exist_ok=True)
                link_or_copy(earlier.path_of(self._path_of(earlier), name), files / name)
        else:
            log.info("Exporting %s", self.spec.onnx_file or self.task.checkpoint.label)
            self.exporter.write(files)
        hashes = earlier.files if earlier else hash_files(files)
        if key is None:
            # Only its files can tell whether such a model has changed.
            key = fingerprint(hashes)
            earlier = self._intact_export(key)

        manifest = earlier and self._manifest(files, earlier.version, key, hashes)
        if earlier and manifest and _served_alike(earlier, manifest):
            changed = any(manifest.spec.get(k) != earlier.spec.get(k) for k in STANDARD_KEYS)
            # A pass under one standard says nothing of another.
            update = {"spec": manifest.spec, "source": manifest.source}
            manifest = earlier.model_copy(update=update | (_UNVALIDATED if changed else {}))
        else:
            manifest = self._manifest(files, writer.next_version(), key, hashes)
        _lay_out(files, folder, manifest)
        return Candidate(folder, manifest, earlier is not None, writer)

    def _manifest(self, files: Path, version: int, key: str, hashes: dict[str, str]) -> Manifest:
        source, spec = self.task.checkpoint, self.spec
        serving = self.exporter.serving(files, self.target.name, version, self._overrides)
        stored = spec.model_dump(mode="json", include=set(STORED_KEYS), exclude_defaults=True)
        stored |= {"task": self.task.name, "precision": self.exporter.precision}
        stored |= {"spec_version": spec.spec_version}
        stored |= {"revision": source.revision} if source.revision else {}
        stored |= {"name_map": dict(serving.name_map)} if serving.name_map else {}
        return Manifest(
            name=self.target.name,
            version=version,
            created=datetime.now(UTC).isoformat(timespec="seconds"),
            source={
                "model": source.label,
                "revision": source.revision,
                "identity": source.identity,
            },
            spec=stored,
            export_key=key,
            files=hashes,
            libraries=self._libraries | {"tritonproof": library_version("tritonproof")},
            config=configs.render(configs.pinned_to(serving.config, version)),
            stages={stage["name"]: configs.render(stage) for stage in serving.stages},
        )

    def _intact_export(self, key: str) -> Manifest | None:
        intact = (m for m in self._same_export(key) if not altered_files(self._path_of(m), m))
        return next(intact, None)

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


def _served_alike(one: Manifest, other: Manifest) -> bool:
    ours, theirs = (
        [configs.parse(t) for t in (m.config, *m.stages.values())] for m in (one, other)
    )
    return ours == theirs


def _lay_out(files: Path, folder: ModelFolder, manifest: Manifest) -> None:
    for number, (name, config) in enumerate(manifest.stages.items(), 1):
        stage = ModelFolder(folder.root, name)
        stage.path.mkdir()
        (files / f"stage-{number}").rename(stage.version_path(1))
        (stage.path / configs.CONFIG_NAME).write_text(config, encoding="utf-8")
    (files / MANIFEST_NAME).write_text(manifest.to_json(), encoding="utf-8")
    files.rename(folder.version_path(manifest.version))
    (folder.path / configs.CONFIG_NAME).write_text(manifest.config, encoding="utf-8")
