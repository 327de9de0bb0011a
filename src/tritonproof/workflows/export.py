"""Build a version in a repository of its own, and publish it when told to."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from importlib.metadata import version as library_version
from pathlib import Path
from typing import Any

from tritonproof.errors import InputError, did_you_mean
from tritonproof.exporters import exporter_for, preflight
from tritonproof.exporters.methods import USUAL_METHOD, load_for_tracing
from tritonproof.files import fingerprint, scratch_folder
from tritonproof.model_repository import config as configs
from tritonproof.model_repository.layout import ModelFolder, stage_owner, step_key
from tritonproof.model_repository.lint import lint
from tritonproof.model_repository.manifest import MANIFEST_NAME, Manifest, hash_files
from tritonproof.model_repository.origins import shown
from tritonproof.model_repository.storage import open_repository
from tritonproof.model_repository.upkeep import changed_files
from tritonproof.model_repository.writer import Writer, writing
from tritonproof.progress import log, waiting
from tritonproof.references.judges import Judge, is_model_file, open_judge
from tritonproof.spec import Spec
from tritonproof.spec.fields import STANDARD_KEYS, STORED_KEYS
from tritonproof.spec.loading import derived_name
from tritonproof.spec.locations import Location
from tritonproof.tasks import open_task
from tritonproof.tasks.model_task import ModelTask
from tritonproof.workflows.deployed_reference import names_deployment
from tritonproof.workflows.random_weights import protect_real_weights
from tritonproof.workflows.remedies import with_earlier_remedy

_UNVALIDATED = {"verdict": "unvalidated", "validation": None, "accepted_inconclusive": False}


@dataclass(frozen=True)
class Export:
    """A version that `export` wrote, or found already there."""

    name: str
    version: int
    # The version's folder, or its URL in a bucket.
    path: Location
    # Whether the files came from an earlier export of the same model.
    reused: bool
    # "unvalidated", unless an earlier `check` has judged this very version.
    verdict: str
    # "random weights" or "partly random weights", if the model has any.
    caveat: str | None = None
    # The version that was served before this export, and the verdict that it had then.
    previous_version: int | None = None
    previous_verdict: str | None = None
    # The exports of the spec's other layouts.
    layouts: tuple["Export", ...] = ()
    # False if this version was held back, so that `previous_version` is still the served one.
    served: bool = True


@dataclass(frozen=True)
class Candidate:
    """A version that is built in a repository of its own, and that is not published yet."""

    folder: ModelFolder
    manifest: Manifest
    reused: bool
    writer: Writer

    def publish(self, **record: Any) -> Export:
        """Serve this version. `record` holds what a validation adds to its manifest."""
        manifest = self.manifest.model_copy(update=record)
        result = self._result(manifest, served=True)
        if manifest.version in self.writer.folder.versions():
            self.writer.activate(manifest)
        else:
            self._move_in(manifest, serve=True)
        return result

    def offer(self, serve: bool) -> Export:
        """Write this version with no validation, and serve it if that undoes no `check`.

        With `serve`, it is served in any case.
        """
        if serve:
            return self.publish()
        target = self.writer.folder
        current = target.current_version()
        served = target.readable_manifest(current)
        stored = target.readable_manifest(self.manifest.version)
        candidate = self
        if stored and stored.verdict != self.manifest.verdict:
            log.warning(
                "Version %d of '%s' keeps its verdict (%s), and the limits, tolerances, margin and "
                "task options that gave it. To apply the new ones, run `check`, or add --serve.",
                stored.version,
                target.name,
                stored.verdict,
            )
            candidate = replace(self, manifest=stored)
        manifest = candidate.manifest
        undoes_check = manifest.verdict == "fail" or (served and served.is_approved)
        if current in (None, manifest.version) or not undoes_check:
            return candidate.publish()
        candidate.stage()
        log.warning(
            "Version %d of '%s' is not served. To serve it, run `check`, or add --serve.",
            manifest.version,
            target.name,
        )
        return self._result(manifest, served=False)

    def _result(self, manifest: Manifest, served: bool) -> Export:
        target = self.writer.folder
        previous_version = target.current_version()
        previous = target.readable_manifest(previous_version)
        return Export(
            name=target.name,
            version=manifest.version,
            path=shown(target.version_path(manifest.version)),
            reused=self.reused,
            verdict=manifest.verdict,
            caveat=manifest.source.get("caveat"),
            previous_version=previous_version,
            previous_verdict=previous.verdict if previous else None,
            served=served,
        )

    def record_failure(self, validation: dict[str, Any]) -> None:
        """Mark this version as failed, if it is one that the repository already holds."""
        if self.manifest.version in self.writer.folder.versions():
            failure = {"verdict": "fail", "accepted_inconclusive": False, "validation": validation}
            self.writer.record(self.manifest.model_copy(update=failure))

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
    """Build and lint a candidate, for callers that will not try it on a server first."""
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
    """Turns one spec into a candidate version, reusing an earlier export's files where it can."""

    def __init__(self, spec: Spec, given: Any = None) -> None:
        """Refuse what can be refused before any weights are fetched.

        `given` is a model that the caller has already loaded.
        """
        self.target = ModelFolder(open_repository(spec.repository), derived_name(spec))
        if not spec.model and given is None:
            what = "--reference" if spec.onnx_file else "'model:' in the spec"
            raise spec.mistake("name", f"there is no torch model to go by. Name it with {what}.")
        self.spec = _with_reference_apart(spec, self.target.name)
        if stage_owner(self.target.name):
            raise spec.mistake("name", "names like that are kept for stages. Choose another.")
        preflight(spec)
        self._overrides = configs.checked_overrides(spec)
        self._step_overrides = configs.step_overrides(spec)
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
        with waiting("Opening the model", about=self.target.name, announce=False):
            self.judge = _judge_of(self.spec, given)
        self.task = self.judge.task
        self.spec = with_earlier_remedy(self.spec, self.task, self.target)
        remedy = {key: getattr(self.spec, key) for key in ("fp32_layers", "export_method")}
        self.exporter = exporter_for(spec.model_copy(update=remedy), self.task)
        self._method: str | None = None
        self._libraries = {name: library_version(name) for name in self.exporter.libraries}

    @contextmanager
    def candidate(self) -> Iterator[Candidate]:
        """Yield the candidate under the model's lock, so that others wait and then reuse it."""
        task = self.task
        spec = self.spec
        facts = [task.identity, task.name, self.exporter.settings, self._libraries]
        key = task.identity and fingerprint(facts)
        is_new = not (key and self._same_export(key))
        if is_new and isinstance(task, ModelTask) and not self.judge.opaque:
            # Bad weights are refused here, while the repository is still untouched.
            with waiting("Loading the weights", about=self.target.name, announce=False):
                load_for_tracing(spec, task, self.exporter.precision)
        with (
            writing(self.target, spec.lock_timeout, spec.overwrite_config) as writer,
            scratch_folder() as root,
        ):
            protect_real_weights(task.checkpoint, spec, self.target)
            writer.require_no_hand_edits()
            candidate = self._build(key, writer, ModelFolder(root, self.target.name))
            if isinstance(task, ModelTask):
                task.drop_spare()
            yield candidate

    def _build(self, key: str | None, writer: Writer, folder: ModelFolder) -> Candidate:
        files = folder.path / "files"
        files.mkdir(parents=True)
        earlier = self._intact_export(key) if key else None
        if earlier:
            log.info("Reusing the export in version %d: the model is unchanged", earlier.version)
            for name in earlier.files:
                (files / name).parent.mkdir(parents=True, exist_ok=True)
                # A hard link would change the served file's ctime, and Triton would reload it.
                shutil.copyfile(earlier.path_of(self._path_of(earlier), name), files / name)
        else:
            with waiting(f"Exporting {self.spec.onnx_file or self.task.checkpoint.label}"):
                self.exporter.write(files)
        self._method = earlier.source.get("export_method") if earlier else self.exporter.method
        if self._method not in (None, USUAL_METHOD):
            self.task.checkpoint.warnings.append(f"It was exported with {self._method}.")
        if self.spec.fp32_layers and self.exporter.precision == "fp16":
            layers = ", ".join(self.spec.fp32_layers)
            self.task.checkpoint.warnings.append(f"These layers are kept in fp32: {layers}.")
        hashes = earlier.files if earlier else hash_files(files)
        if key is None:
            # Only its files can tell whether such a model has changed.
            key = fingerprint(hashes)
            earlier = self._intact_export(key)

        manifest = self._same_version(files, earlier) if earlier else None
        if manifest is None:
            manifest = self._manifest(files, writer.next_version(), key, hashes)
        _lay_out(files, folder, manifest)
        return Candidate(folder, manifest, earlier is not None, writer)

    def _same_version(self, files: Path, intact: Manifest) -> Manifest | None:
        """Return the updated manifest of a version with these files and this config, if any."""
        for stored in self._same_export(intact.export_key):
            wanted = self._manifest(files, stored.version, intact.export_key, intact.files)
            if stored.files != wanted.files or not _have_same_configs(stored, wanted):
                continue
            if stored != intact and changed_files(self.target, stored.version, stored):
                continue
            changed = any(wanted.spec.get(k) != stored.spec.get(k) for k in STANDARD_KEYS)
            # A pass under one standard says nothing of another.
            update = {"spec": wanted.spec, "source": wanted.source}
            return stored.model_copy(update=update | (_UNVALIDATED if changed else {}))
        return None

    def _manifest(self, files: Path, version: int, key: str, hashes: dict[str, str]) -> Manifest:
        source = self.task.checkpoint
        spec = self.spec
        serving = self.exporter.serving(files, self.target.name, version, self._overrides)
        stages = {step_key(stage["name"]): stage for stage in serving.stages}
        for step, changes in self._step_overrides.items():
            if step not in stages:
                problem = f"there is no step '{step}'. {did_you_mean(step, stages)}"
                raise spec.mistake(f"triton_config.steps.{step}", problem)
            stages[step] = configs.changed(stages[step], changes)
        stored = spec.model_dump(mode="json", include=set(STORED_KEYS), exclude_defaults=True)
        stored |= {} if self.judge.opaque else {"task": self.task.name}
        stored |= {"precision": self.exporter.precision}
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
                "export_method": self._method,
                # A given ONNX file has weights of its own.
                "caveat": None if spec.onnx_file else getattr(source, "caveat", None),
            },
            spec=stored,
            export_key=key,
            files=hashes,
            libraries=self._libraries | {"tritonproof": library_version("tritonproof")},
            config=configs.render(configs.pinned_to(serving.config, version)),
            stages={stage["name"]: configs.render(stage) for stage in stages.values()},
        )

    def _intact_export(self, key: str) -> Manifest | None:
        intact = (m for m in self._same_export(key) if not changed_files(self.target, m.version, m))
        return next(intact, None)

    def _same_export(self, key: str) -> list[Manifest]:
        """Return the manifests with this export key: the served one first, then the newest."""
        current = self.target.current_version()
        manifests = []
        for version in sorted(self.target.versions(), key=lambda v: (v != current, -v)):
            manifest = self.target.readable_manifest(version)
            if manifest and (manifest.export_key, manifest.version) == (key, version):
                manifests.append(manifest)
        return manifests

    def _path_of(self, manifest: Manifest) -> Path:
        return self.target.version_path(manifest.version)


def _with_reference_apart(spec: Spec, name: str) -> Spec:
    """Beside an ONNX file, `model` is the reference. No manifest may keep a server's login."""
    if spec.onnx_file and (names_deployment(name, spec.model) or is_model_file(spec.model)):
        return spec.model_copy(update={"model": None, "reference": spec.model})
    return spec


def _judge_of(spec: Spec, given: Any) -> Judge:
    # An ONNX file is published as it is, so its reference may be of any kind.
    return open_judge(spec, given) if spec.onnx_file else Judge(open_task(spec, given))


def _have_same_configs(one: Manifest, other: Manifest) -> bool:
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
