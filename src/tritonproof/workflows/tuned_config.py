"""Serve the config that `tune` found: as a new version of our own export, or in place."""

from contextlib import ExitStack
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from tritonproof.benchmark.tuning.scratch import Changes, changed_configs, copy_changed
from tritonproof.core.results import Json
from tritonproof.errors import InputError
from tritonproof.files import scratch_folder, sha256_of
from tritonproof.model_repository import config as configs
from tritonproof.model_repository.dependencies import members, needed_paths
from tritonproof.model_repository.layout import ModelFolder, model_names, stage_name
from tritonproof.model_repository.manifest import MANIFEST_NAME, Manifest
from tritonproof.model_repository.storage import fetch
from tritonproof.model_repository.writer import Writer, writing
from tritonproof.reports.building import Draft
from tritonproof.spec import Spec
from tritonproof.spec.fields import STANDARD_KEYS
from tritonproof.triton.model import ensemble_steps
from tritonproof.workflows.check import validation_record
from tritonproof.workflows.export import Candidate


@dataclass(frozen=True)
class Served:
    """The model that is tuned, as its repository held it when the search began."""

    folder: ModelFolder
    hashes: dict[Path, str]
    # Whether it has no reference but itself, so that a pass proves only that nothing changed.
    is_own_reference: bool

    @classmethod
    def of(cls, folder: ModelFolder, is_own_reference: bool, spec: Spec) -> "Served":
        """Note what is served, and refuse a `publish` that could not work after the search."""
        if spec.publish and folder.manifest(folder.current_version()):
            with writing(folder, spec.lock_timeout, spec.overwrite_config) as writer:
                writer.require_no_hand_edits()
        return cls(folder, _hashes(folder) if spec.publish else {}, is_own_reference)

    def fixed_steps(self) -> set[str]:
        """Name the steps that are not its own to change: other ensembles', or exports of ours."""
        folder = self.folder
        own = {member.name for member, _ in members(folder, folder.current_version())}
        models = [ModelFolder(folder.root, name) for name in model_names(folder.root)]
        others = (model.config() for model in models if model.name not in own)
        fixed = {step.get("model_name", "") for each in others for step in ensemble_steps(each)}
        fixed |= {m.name for m in models if m.readable_manifest(m.current_version())}
        return fixed - {folder.name}

    def publish(
        self, source: ModelFolder, changes: Changes, best: Json, draft: Draft, spec: Spec
    ) -> int | None:
        """Serve `source` with the changes, and return its version."""
        served = self.folder
        with writing(served, spec.lock_timeout, spec.overwrite_config) as writer:
            if _hashes(served) != self.hashes:
                raise InputError(
                    f"'{served.name}' was changed during the search. Run `tune` again."
                )
            manifest = source.manifest(source.current_version())
            if manifest is None:
                _replace_configs(writer, changes, spec)
                return served.current_version()
            stored = {k: value for k, value in manifest.spec.items() if k not in STANDARD_KEYS}
            update: Json = {"spec": manifest.spec | {"triton_config": best["triton_config"]}}
            if not self.is_own_reference:
                keys = set(STANDARD_KEYS)
                stored |= spec.model_dump(mode="json", include=keys, exclude_defaults=True)
                update = {
                    "spec": stored | {"triton_config": best["triton_config"]},
                    "verdict": "pass",
                    "accepted_inconclusive": False,
                    "validation": validation_record(draft),
                }
            return _add_version(writer, source, changes, manifest.model_copy(update=update))


def _hashes(folder: ModelFolder) -> dict[Path, str]:
    paths = (each for path in needed_paths(fetch(folder)) for each in (path, *path.rglob("*")))
    return {
        path: sha256_of(path)
        for path in paths
        if path.is_file() and path.name != MANIFEST_NAME and path.suffix != ".pyc"
    }


def _replace_configs(writer: Writer, changes: Changes, spec: Spec) -> None:
    """Someone else's model has no versions of its config, so each old one is kept beside it."""
    served = writer.folder
    before = changed_configs(served, {})
    after = {n: own for n, own in changed_configs(served, changes).items() if own != before[n]}
    # Every lock comes first, so that a wait that fails leaves no mix of old and new.
    with ExitStack() as locks:
        writers = {served.name: writer}
        for name in sorted(after.keys() - writers.keys()):
            step = ModelFolder(served.root, name)
            writers[name] = locks.enter_context(writing(step, spec.lock_timeout, False))
        for name, config in after.items():
            writers[name].replace_config(configs.render(config))


def _add_version(writer: Writer, source: ModelFolder, changes: Changes, manifest: Manifest) -> int:
    version = writer.next_version()
    names = {old: stage_name(source.name, version, n) for n, old in enumerate(manifest.stages, 1)}
    with scratch_folder() as root:
        folder = copy_changed(source, root, changes, lambda name: names.get(name, name))
        config = configs.pinned_to(folder.config(), version)
        for output in config.get("output", []):
            old, _, rest = output.get("label_filename", "").partition("/")
            output |= (
                {"label_filename": f"{version}/{rest}"} if old == str(manifest.version) else {}
            )
        folder.version_path(manifest.version).rename(folder.version_path(version))
        (folder.path / configs.CONFIG_NAME).write_text(configs.render(config), encoding="utf-8")
        update = {
            "version": version,
            "created": datetime.now(UTC).isoformat(timespec="seconds"),
            "config": configs.render(config),
            "stages": {name: configs.read_text(root / name) for name in names.values()},
            "released": True,
        }
        candidate = Candidate(folder, manifest.model_copy(update=update), True, writer)
        return candidate.publish().version
