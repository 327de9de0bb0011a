"""List, verify, roll back and prune the versions in a repository."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tritonproof.errors import InputError
from tritonproof.model_repository import config as configs
from tritonproof.model_repository.layout import ModelFolder, model_names, top_models
from tritonproof.model_repository.manifest import Manifest, altered_files
from tritonproof.model_repository.storage import fetch
from tritonproof.model_repository.writer import (
    hand_edits,
    manifest_damage,
    served_manifest_damage,
    writing,
)

Json = dict[str, Any]


def folders(root: Path, name: str | None, stages: bool = False) -> list[ModelFolder]:
    """Return the folder of the model `name`, or of every model, with its stages if asked."""
    if name is not None:
        folder = ModelFolder.existing(root, name)
        return [folder, *(folder.stages() if stages else ())]
    return [ModelFolder(root, each) for each in (model_names if stages else top_models)(root)]


def describe(folder: ModelFolder) -> Json:
    """Return the model's versions with their verdicts and sources, and which one is served."""
    versions = []
    for version in folder.versions():
        entry: Json = {"version": version, "verdict": None}
        if manifest := folder.readable_manifest(version):
            entry |= {
                "verdict": manifest.verdict,
                "created": manifest.created,
                "source": manifest.source.get("model"),
                "revision": manifest.source.get("revision"),
                "caveat": manifest.source.get("caveat"),
                "released": manifest.released,
                "precision": manifest.spec.get("precision"),
                "stages": list(manifest.stages),
            }
        elif manifest_damage(folder, version):
            entry["verdict"] = "damaged"
        versions.append(entry)
    return {"name": folder.name, "current": folder.current_version(), "versions": versions}


def served_state(folder: ModelFolder) -> Json:
    """Return the version that the repository serves, its verdict, and a sentence that says so."""
    version = folder.current_version()
    if version not in folder.versions():
        detail = f"No version of '{folder.name}' is served."
        return {"version": None, "verdict": None, "detail": detail}
    manifest = folder.readable_manifest(version)
    verdict = manifest.verdict if manifest else None
    standing = manifest.standing if manifest else "no readable manifest"
    detail = f"Version {version} ({standing}) is still served."
    if verdict == "fail":
        earlier = next(iter(_rollback_targets(folder)), None)
        detail += (
            f" `tritonproof repo rollback {folder.name}` goes back to version {earlier.version}."
            if earlier
            else " There is no earlier version to go back to."
        )
    return {"version": version, "verdict": verdict, "detail": detail}


def verify(folder: ModelFolder) -> Json:
    """Check the model's files against its manifests.

    The result's problems are damage. Its notes are what could not be verified, or was changed on
    purpose.
    """
    problems = []
    notes = []
    verified = []
    for version in folder.versions():
        if damage := manifest_damage(folder, version):
            problems.append(damage)
            continue
        manifest = folder.manifest(version)
        if manifest is None:
            notes.append(f"version {version} has no manifest, so it has no hashes to check")
            continue
        verified.append(version)
        altered = changed_files(folder, version, manifest)
        problems += [f"version {version}: {problem}" for problem in altered]
    problems += _config_problems(folder, ours=bool(verified))
    if verified and hand_edits(folder) and not served_manifest_damage(folder):
        notes.append("config.pbtxt was edited by hand")
    return {"name": folder.name, "verified": verified, "problems": problems, "notes": notes}


def changed_files(folder: ModelFolder, version: int, manifest: Manifest) -> list[str]:
    """Return a sentence for each file of a version that no longer matches its manifest."""
    return altered_files(fetch(folder, version).version_path(version), manifest)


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
    """Serve the version `to`, or else the best one before the version that is served."""
    with writing(folder, lock_timeout, overwrite) as writer:
        current = folder.current_version()
        target = to if to is not None else _previous(folder)
        folder.require_version(target)
        if damage := manifest_damage(folder, target):
            raise InputError(f"{damage} Or choose another version with --to.")
        manifest = folder.manifest(target)
        if manifest is None:
            raise InputError(
                f"Version {target} of '{folder.name}' has no manifest, so its config is unknown. "
                "Pin it by hand, with version_policy in config.pbtxt."
            )
        if altered := changed_files(folder, target, manifest):
            raise InputError(
                f"Version {target} is damaged: {altered[0]}. Choose another with --to."
            )
        writer.activate(manifest)
    return {"name": folder.name, "from": current, "to": target, "verdict": manifest.verdict}


def _previous(folder: ModelFolder) -> int:
    for manifest in _rollback_targets(folder):
        return manifest.version
    raise InputError(
        f"'{folder.name}' has no earlier version to go back to. "
        "See `tritonproof repo list`, and name one with --to."
    )


def _rollback_targets(folder: ModelFolder) -> list[Manifest]:
    """Return the earlier versions that a rollback may choose: passes first, then the newest."""
    current = folder.current_version()
    earlier = [each for each in _manifests(folder) if current is None or each.version < current]
    targets = [each for each in earlier if each.is_rollback_target]
    return sorted(targets, key=lambda each: each.verdict != "pass")


def _manifests(folder: ModelFolder) -> list[Manifest]:
    """Return the readable manifests, newest first, each under the number of its folder."""
    return [
        manifest.model_copy(update={"version": version})
        for version in reversed(folder.versions())
        if (manifest := folder.readable_manifest(version))
    ]


def prune(folder: ModelFolder, keep: int, lock_timeout: float) -> Json:
    """Delete our own old versions, and return which were removed and which are kept."""
    removed = []
    if any(folder.readable_manifest(version) for version in folder.versions()):
        with writing(folder, lock_timeout, overwrite_config=False) as writer:
            try:
                configs.parse(configs.read_text(folder.path) or "")
            except configs.ConfigSyntaxError as error:
                raise InputError(
                    f"Cannot tell which version of '{folder.name}' is served: {error}. Mend it."
                ) from error
            kept = {*folder.served_versions(), *folder.ensemble_pins(), *_spares(folder, keep)}
            for version in folder.versions():
                if version not in kept and folder.readable_manifest(version):
                    writer.remove(version)
                    removed.append(version)
    return {"name": folder.name, "removed": removed, "kept": folder.versions()}


def _spares(folder: ModelFolder, keep: int) -> list[int]:
    """Return the versions that are worth keeping although nothing may be serving them."""
    manifests = _manifests(folder)
    passes = [each for each in manifests if each.verdict == "pass"]
    spares = [*passes[:1], *_first_intact(folder, passes)]
    if keep:
        releases = [each for each in manifests if each.is_rollback_target]
        spares += releases[:keep] + _first_intact(folder, _rollback_targets(folder))
        # A pytest session may still be using the newest version, and `check` will reuse its files.
        spares += manifests[:1]
    return [each.version for each in spares]


def _first_intact(folder: ModelFolder, manifests: Iterable[Manifest]) -> list[Manifest]:
    for manifest in manifests:
        if not changed_files(folder, manifest.version, manifest):
            return [manifest]
    return []
