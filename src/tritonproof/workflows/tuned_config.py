"""Serve the config that `tune` found: as a new version of our own export, or in place."""

from datetime import UTC, datetime

from tritonproof.benchmark.tuning.scratch import Changes, changed_configs, copy_changed
from tritonproof.errors import InputError
from tritonproof.files import scratch_folder
from tritonproof.model_repository import config as configs
from tritonproof.model_repository.layout import ModelFolder, stage_name
from tritonproof.model_repository.manifest import Manifest
from tritonproof.model_repository.writer import Writer, writing
from tritonproof.reports.report import Report
from tritonproof.reports.results import Json
from tritonproof.spec import Spec
from tritonproof.spec.fields import STANDARD_KEYS
from tritonproof.workflows.check import validation_record
from tritonproof.workflows.export import Candidate


def publish_tuned(
    served: ModelFolder,
    today: ModelFolder,
    source: ModelFolder,
    changes: Changes,
    best: Json,
    report: Report,
    spec: Spec,
) -> int | None:
    """Serve `source` with the changes, and return its version. `today` is what was measured."""
    with writing(served, spec.lock_timeout, spec.overwrite_config) as writer:
        is_same = served.current_version() == today.current_version()
        if not is_same or changed_configs(served, {}) != changed_configs(today, {}):
            raise InputError(f"'{served.name}' was changed during the search. Run `tune` again.")
        manifest = source.manifest(source.current_version())
        if manifest is None:
            _replace_configs(writer, changes, spec)
            return served.current_version()
        stored = {key: value for key, value in manifest.spec.items() if key not in STANDARD_KEYS}
        stored |= spec.model_dump(mode="json", include=set(STANDARD_KEYS), exclude_defaults=True)
        update = {"spec": stored | {"triton_config": best["triton_config"]}}
        return _add_version(writer, source, changes, manifest.model_copy(update=update), report)


def _replace_configs(writer: Writer, changes: Changes, spec: Spec) -> None:
    """Someone else's model has no versions of its config, so each old one is kept beside it."""
    served = writer.folder
    before = changed_configs(served, {})
    for name, config in changed_configs(served, changes).items():
        if config != before[name] and name == served.name:
            writer.replace_config(configs.render(config))
        elif config != before[name]:
            with writing(ModelFolder(served.root, name), spec.lock_timeout, False) as step:
                step.replace_config(configs.render(config))


def _add_version(
    writer: Writer, source: ModelFolder, changes: Changes, manifest: Manifest, report: Report
) -> int:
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
        record = {"accepted_inconclusive": False, "validation": validation_record(report)}
        return candidate.publish(verdict="pass", **record).version
