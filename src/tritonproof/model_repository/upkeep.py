"""List, verify, roll back and prune."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from tritonproof.errors import InputError
from tritonproof.model_repository import config as configs
from tritonproof.model_repository.layout import ModelFolder, model_names, top_models
from tritonproof.model_repository.manifest import Manifest, altered_files
from tritonproof.model_repository.writer import hand_edits, read_ledger, writing

Json = dict[str, Any]


def folders(root: Path, name: str | None, stages: bool = False) -> list[ModelFolder]:
    if name is not None:
        folder = ModelFolder.existing(root, name)
        return [folder, *(folder.stages() if stages else ())]
    return [ModelFolder(root, each) for each in (model_names if stages else top_models)(root)]


def describe(folder: ModelFolder) -> Json:
    versions = []
    for version in folder.versions():
        entry: Json = {"version": version, "verdict": None}
        try:
            if manifest := folder.manifest(version):
                entry |= {
                    "verdict": manifest.verdict,
                    "created": manifest.created,
                    "source": manifest.source.get("model"),
                    "revision": manifest.source.get("revision"),
                    "precision": manifest.spec.get("precision"),
                    "stages": list(manifest.stages),
                }
        except InputError:
            entry["verdict"] = "damaged"
        versions.append(entry)
    return {"name": folder.name, "current": folder.current_version(), "versions": versions}


def verify(folder: ModelFolder) -> Json:
    """Problems are damage. Notes are what could not be verified, or was changed on purpose."""
    problems, notes, verified = [], [], []
    for version in folder.versions():
        try:
            manifest = folder.manifest(version)
        except InputError as error:
            problems.append(str(error))
            continue
        if manifest is None and version in read_ledger(folder).issued:
            problems.append(f"version {version}: its manifest is missing")
            continue
        if manifest is None:
            notes.append(f"version {version} has no manifest, so it has no hashes to check")
            continue
        verified.append(version)
        altered = altered_files(folder.version_path(version), manifest)
        problems += [f"version {version}: {problem}" for problem in altered]
    problems += _config_problems(folder, ours=bool(verified))
    if verified and hand_edits(folder):
        notes.append("config.pbtxt was edited by hand")
    return {"name": folder.name, "verified": verified, "problems": problems, "notes": notes}


def _config_problems(folder: ModelFolder, ours: bool) -> list[str]:
    text = configs.read_text(folder.path)
    if text is None and ours:
        return ["config.pbtxt is missing"]
    try:
        served = configs.served_versions(configs.parse(text or ""), folder.versions())
    except configs.ConfigSyntaxError as error:
        return [str(error)]
    missing = sorted(set(served) - set(folder.versions()))
    problems = [f"config.pbtxt serves version {version}, which is missing" for version in missing]
    return problems if served else ["no version is served"]


def roll_back(folder: ModelFolder, to: int | None, lock_timeout: float, overwrite: bool) -> Json:
    with writing(folder, lock_timeout, overwrite) as writer:
        current = folder.current_version()
        target = to if to is not None else _previous(folder, current)
        folder.require_version(target)
        manifest = folder.manifest(target)
        if manifest is None:
            raise InputError(
                f"Version {target} of '{folder.name}' has no manifest, so its config is unknown. "
                "Pin it by hand, with version_policy in config.pbtxt."
            )
        if altered := altered_files(folder.version_path(target), manifest):
            raise InputError(
                f"Version {target} is damaged: {altered[0]}. Choose another with --to."
            )
        writer.activate(manifest)
    return {"name": folder.name, "from": current, "to": target, "verdict": manifest.verdict}


def _previous(folder: ModelFolder, current: int | None) -> int:
    for version in reversed(folder.versions()):
        manifest = _readable_manifest(folder, version)
        if manifest and manifest.released and version < (current or version + 1):
            return version
    raise InputError(
        f"'{folder.name}' has no earlier version to go back to. "
        "See `tritonproof repo list`, and name one with --to."
    )


def prune(folder: ModelFolder, keep: int, lock_timeout: float) -> Json:
    """Keep the newest `keep`, whatever is served or pinned, and whatever someone else made."""
    removed = []
    if any(_readable_manifest(folder, version) for version in folder.versions()):
        with writing(folder, lock_timeout, overwrite_config=False) as writer:
            try:
                configs.parse(configs.read_text(folder.path) or "")
            except configs.ConfigSyntaxError as error:
                raise InputError(
                    f"Cannot tell which version of '{folder.name}' is served: {error}. Mend it."
                ) from error
            pinned = folder.ensemble_pins()
            kept = {*folder.versions()[::-1][:keep], *folder.served_versions(), *pinned}
            for version in folder.versions():
                if version not in kept and _readable_manifest(folder, version):
                    writer.remove(version)
                    removed.append(version)
    return {"name": folder.name, "removed": removed, "kept": folder.versions()}


def _readable_manifest(folder: ModelFolder, version: int) -> Manifest | None:
    with suppress(InputError):
        return folder.manifest(version)
    return None
