"""Make every change to a model's folder. Replacing config.pbtxt is the one commit point."""

import difflib
import itertools
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tritonproof.buckets.failures import AccessDenied
from tritonproof.errors import EnvironmentProblem, InputError
from tritonproof.model_repository import config as configs
from tritonproof.model_repository.config import CONFIG_NAME
from tritonproof.model_repository.layout import ModelFolder
from tritonproof.model_repository.ledger import read_ledger
from tritonproof.model_repository.manifest import MANIFEST_NAME, Manifest
from tritonproof.model_repository.origins import shown
from tritonproof.model_repository.storage import Storage, fetch, storage_of
from tritonproof.progress import log

_MAX_DIFF_LINES = 12


@contextmanager
def writing(folder: ModelFolder, lock_timeout: float, overwrite_config: bool) -> Iterator["Writer"]:
    """Lock the model, undo what an earlier writer left unfinished, and yield a Writer for it."""
    storage = storage_of(folder)
    with storage.locked(lock_timeout):
        writer = Writer(folder, storage, overwrite_config)
        with writer.changing():
            writer.recover()
        yield writer


class Writer:
    """Publishes, activates and removes versions. Get one from `writing`, which holds the lock."""

    def __init__(self, folder: ModelFolder, storage: Storage, overwrite_config: bool) -> None:
        self.folder = folder
        self._storage = storage
        self._overwrite_config = overwrite_config

    def next_version(self) -> int:
        """Return a version number that this model has never used."""
        return max([read_ledger(self.folder).last_version, *self.folder.versions()]) + 1

    def publish(self, candidate: ModelFolder, version: int, serve: bool = True) -> None:
        """Move in a version that was built in a repository of its own."""
        folder = self.folder
        with self.changing():
            if serve:
                self._prepare_to_serve(version)
            issued = (*read_ledger(folder).issued, version)
            self._update_ledger(issued=issued, last_version=version, pending=version)
            for stage in candidate.stages():
                self._storage.add_folder(stage.path, folder.root / stage.name)
            if folder.path.is_dir() and any(folder.path.iterdir()):
                self._pin_what_is_served()
                self._storage.add_folder(
                    candidate.version_path(version), folder.version_path(version)
                )
                if serve:
                    self._storage.replace_text(
                        folder.path / CONFIG_NAME, configs.read_text(candidate.path) or ""
                    )
            else:
                self._storage.add_folder(candidate.path, folder.path)
            self._update_ledger(pending=None)

    def activate(self, manifest: Manifest) -> None:
        """Serve a version that is already here, with the config that it was published with."""
        manifest = manifest.model_copy(update={"released": True})
        switching = configs.read_text(self.folder.path) != manifest.config
        with self.changing():
            if switching:
                self._prepare_to_serve(manifest.version)
            self._write_manifest(manifest)
            if switching:
                self._storage.replace_text(self.folder.path / CONFIG_NAME, manifest.config)

    def replace_config(self, text: str) -> None:
        """Give someone else's model another config, and keep its own beside it."""
        with self.changing():
            self._back_up_config()
            self._storage.replace_text(self.folder.path / CONFIG_NAME, text)

    def record(self, manifest: Manifest) -> None:
        """Replace the manifest of a version that is already here, and leave what is served."""
        with self.changing():
            self._write_manifest(manifest)

    def remove(self, version: int) -> None:
        """Delete a version that is not served, and its stages. Its number is never used again."""
        with self.changing():
            self._update_ledger(last_version=self.next_version() - 1, pending=version)
            self._delete_unwanted()

    def require_no_hand_edits(self) -> None:
        """Raise InputError if replacing config.pbtxt could lose an edit, unless that is allowed."""
        edits = hand_edits(self.folder)
        if edits and not self._overwrite_config:
            if damage := served_manifest_damage(self.folder):
                raise InputError(
                    f"{damage} Without it, nothing shows whether {CONFIG_NAME} is still the one "
                    "that was published. To go on, pass --overwrite-config, which saves a copy of "
                    "that file and replaces it."
                )
            lines = "\n".join(f"  {line}" for line in edits[:_MAX_DIFF_LINES])
            raise InputError(
                f"{shown(self.folder.path / CONFIG_NAME)} has lines that tritonproof did not "
                f"write:\n{lines}\nTo keep them, put them under 'triton_config' in the spec. "
                "Then pass --overwrite-config, which saves a copy of the file and replaces it."
            )

    def recover(self) -> None:
        """Undo what a writer that died or failed left unfinished, if deleting is allowed."""
        try:
            self._delete_unwanted()
        except (AccessDenied, PermissionError) as error:
            log.warning("An earlier run's leftovers of '%s' stay. %s", self.folder.name, error)

    def _delete_unwanted(self) -> None:
        ledger = read_ledger(self.folder)
        try:
            self._storage.clear_leftovers()
            if ledger.pending in set(self.folder.versions()) - set(self.folder.served_versions()):
                self._storage.remove_folder(self.folder.version_path(ledger.pending or 0))
            self._remove_orphaned_stages()
        except (AccessDenied, PermissionError):
            # A version that is still whole stays a version. Any other is left for a later writer.
            if ledger.pending in self.folder.versions():
                self._update_ledger(pending=None)
            elif ledger.pending is not None:
                self._update_ledger(pending=None, abandoned=(*ledger.abandoned, ledger.pending))
            raise
        if ledger.pending is not None or ledger.abandoned:
            self._update_ledger(pending=None, abandoned=())

    def _remove_orphaned_stages(self) -> None:
        gone = set(read_ledger(self.folder).issued) - set(self.folder.versions())
        for stage, version in self.folder.stages().items():
            if version in gone:
                self._storage.remove_folder(stage.path)

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Turn a failed write into an error that says what is served, after cleaning up."""
        try:
            yield
        except OSError as error:
            with suppress(OSError):
                self.recover()
            current = self.folder.current_version()
            state = f"Version {current} is served" if current else "No version is served"
            denied = isinstance(error, PermissionError | NotADirectoryError)
            raise (InputError if denied else EnvironmentProblem)(
                f"Cannot write '{self.folder.name}' in {self.folder.root}: {error.strerror}. "
                f"{state}. Mend the disk or its permissions, and run again."
            ) from error

    def _prepare_to_serve(self, version: int) -> None:
        for pinned, ensemble in self.folder.ensemble_pins().items():
            if pinned != version and pinned in self.folder.served_versions():
                raise InputError(
                    f"The ensemble '{ensemble}' asks for version {pinned} of '{self.folder.name}', "
                    "and would stop loading. Set that step's model_version to -1 first."
                )
        self.require_no_hand_edits()
        if hand_edits(self.folder):
            self._back_up_config()

    def _back_up_config(self) -> None:
        fetch(self.folder)
        names = (self.folder.path / f"{CONFIG_NAME}.edited-{n}" for n in itertools.count(1))
        backup = next(path for path in names if not path.exists())
        self._storage.replace_text(backup, configs.read_text(self.folder.path) or "")
        log.warning("Saved the previous config as %s", shown(backup))

    def _pin_what_is_served(self) -> None:
        """Pin the served versions, or the new one would be served under the old signature."""
        config = self.folder.config()
        served = self.folder.served_versions()
        if served and "specific" not in config.get("version_policy", {}):
            pinned = configs.render(configs.pinned_to(config, *served))
            self._storage.replace_text(self.folder.path / CONFIG_NAME, pinned)

    def _write_manifest(self, manifest: Manifest) -> None:
        stored = self.folder.manifest(manifest.version)
        # A polling Triton reloads a version when any file in it changes. One more validation with
        # the same verdict is not worth that.
        if stored and manifest == stored.model_copy(update={"validation": manifest.validation}):
            return
        path = self.folder.version_path(manifest.version) / MANIFEST_NAME
        self._storage.replace_text(path, manifest.to_json())

    def _update_ledger(self, **changes: object) -> None:
        ledger = read_ledger(self.folder).model_copy(update=changes)
        self._storage.replace_text(self.folder.side_file("ledger"), ledger.model_dump_json())


def manifest_damage(folder: ModelFolder, version: int) -> str | None:
    """Say what is wrong with a version's manifest. Someone else's version needs none."""
    try:
        manifest = folder.manifest(version)
    except InputError as error:
        return str(error)
    if manifest is None and version in read_ledger(folder).issued:
        path = folder.version_path(version) / MANIFEST_NAME
        return f"{shown(path)} is missing or damaged. Restore it."
    return None


def served_manifest_damage(folder: ModelFolder) -> str | None:
    """Say what is wrong with the manifest that config.pbtxt would be compared with."""
    damage = (manifest_damage(folder, version) for version in folder.served_versions())
    return next(filter(None, damage), None)


def hand_edits(folder: ModelFolder) -> list[str]:
    """Return how config.pbtxt differs from every readable manifest's, as lines of a diff."""
    text = configs.read_text(folder.path)
    published = {
        version: manifest.config
        for version in folder.versions()
        if (manifest := folder.readable_manifest(version))
    }
    if text is None or text in published.values():
        return []
    base = published.get(folder.current_version() or 0, "")
    diff = difflib.unified_diff(base.splitlines(), text.splitlines(), lineterm="", n=0)
    return [line for line in list(diff)[2:] if not line.startswith("@@")]
