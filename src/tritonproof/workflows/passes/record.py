"""Keep the report of a `check` that passed, and give it again while nothing has changed."""

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from tritonproof.core.results import Json
from tritonproof.errors import TritonproofError
from tritonproof.files import cache_folder, fingerprint, sha256_of, write_text
from tritonproof.model_repository import config as configs
from tritonproof.model_repository.layout import ModelFolder
from tritonproof.model_repository.manifest import MANIFEST_NAME, altered_files
from tritonproof.progress import waiting
from tritonproof.reports.report import Report, from_dict
from tritonproof.spec import Spec
from tritonproof.spec.layouts import each_layout
from tritonproof.spec.loading import reference_of
from tritonproof.tasks.base import Example
from tritonproof.tasks.media_example import Media
from tritonproof.workflows.passes.machine import describe_machine, describe_runtime
from tritonproof.workflows.passes.sources import Sources, Unhashable
from tritonproof.workflows.reporting import Delivery, deliver_again

FORMAT_VERSION = 1
_MOST_KEPT = 500
# Whatever is wrong with the settings or the files, the run itself names it best.
_NOT_KNOWN = (Unhashable, TritonproofError, OSError)


@dataclass(frozen=True)
class PassRecord:
    """The place of the pass that these settings earn, and the state of their files at the start."""

    spec: Spec
    sources: Sources
    stamps: Mapping[Path, object]
    # Taken at the start, since importing a library may set variables and add paths.
    machine: Json

    @classmethod
    def open(cls, spec: Spec) -> "PassRecord | None":
        """Return None for a check that must always run."""
        with suppress(*_NOT_KNOWN):
            sources = Sources.of(spec)
            return cls(spec, sources, _stamps(sources.files()), describe_machine())
        return None

    @property
    def pinned_spec(self) -> Spec:
        """The spec at the commit that was looked up, so that the hub need not be asked again."""
        exported = self.sources.exported
        if exported and exported.revision:
            return self.spec.model_copy(update={"revision": exported.revision})
        return self.spec

    def recall(self) -> Report | None:
        """Write and return the recorded report, if every file still has the hash that it had."""
        if not self.spec.cache:
            return None
        try:
            entry = json.loads(self._path().read_bytes())
            with waiting("Verifying the files", about=str(self.spec.model), announce=False):
                if not self._still_holds(entry):
                    return None
            reports = [_given_again(each, entry["earned"]) for each in entry["reports"]]
            layouts = list(zip(reports, entry["attachments"], each_layout(self.spec), strict=True))
        except (*_NOT_KNOWN, ValueError, KeyError, TypeError):
            return None
        delivered = [deliver_again(report, files, layout) for report, files, layout in layouts]
        return delivered[0]

    def forget(self) -> None:
        """Drop the recorded pass before a new run, whose result is then the one that stands."""
        with suppress(*_NOT_KNOWN):
            self._path().unlink(missing_ok=True)

    def keep(self, deliveries: Sequence[Delivery], examples: Sequence[Example]) -> None:
        """Record a pass. There is a delivery for each layout, and the first is the run's own."""
        reports = [each.report for each in deliveries]
        if not self.spec.cache or any(each.verdict != "pass" for each in reports):
            return
        with suppress(*_NOT_KNOWN):
            files = self.sources.files()
            _require_listed(examples, files)
            entry = {
                "format_version": FORMAT_VERSION,
                "earned": datetime.now(UTC).isoformat(timespec="seconds"),
                "sources": _hashes(files),
                "served": [self._served(each.name, each.version) for each in reports],
                "reports": [each.to_dict() for each in reports],
                "attachments": [each.draft.files for each in deliveries],
            }
            # Looked at after hashing, so that the hashes are those of what was judged.
            stamps = _stamps(self.sources.files())
            new = (path for path in stamps if path not in self.stamps)
            if self.stamps.items() <= stamps.items() and all(map(self.sources.is_downloaded, new)):
                write_text(self._path(), json.dumps(entry, default=str))
                _drop_oldest(self._path().parent)

    def _still_holds(self, entry: Json) -> bool:
        if entry["format_version"] != FORMAT_VERSION:
            return False
        if any(each != self._served(each["name"], each["version"]) for each in entry["served"]):
            return False
        return bool(entry["sources"] == _hashes(list(self.stamps)))

    def _served(self, name: str, version: int | None) -> Json:
        """Describe a version that is served just as it passed. Raises Unhashable for any other."""
        folder = ModelFolder(Path(self.spec.repository), name)
        manifest = folder.manifest(version)
        if not (version and manifest and manifest.verdict == "pass"):
            raise Unhashable
        path = folder.version_path(version)
        if configs.read_text(folder.path) != manifest.config or altered_files(path, manifest):
            raise Unhashable
        return {"name": name, "version": version, "manifest": sha256_of(path / MANIFEST_NAME)}

    def _path(self) -> Path:
        ignored = {"report_dir", "lock_timeout", "cache"}
        settings = [
            # The order of a mapping may matter, as that of the columns does.
            json.dumps(each.model_dump(exclude=ignored), default=str)
            for each in (self.spec, reference_of(self.spec))
        ]
        given = sorted(self.spec.model_fields_set - ignored)
        key = fingerprint([settings, given, self.machine, describe_runtime(self.spec)])
        return cache_folder("passes") / f"{key}.json"


def _given_again(data: Json, earned: str) -> Report:
    report = from_dict(data)
    note = f"Nothing has changed since it passed on {earned}. --no-cache runs it anew."
    return replace(report, earned=earned, notes=[*report.notes, note])


def _stamps(files: Sequence[Path]) -> dict[Path, object]:
    statuses = ((path, path.stat()) for path in files)
    return {path: (each.st_ino, each.st_size, each.st_ctime_ns) for path, each in statuses}


def _hashes(files: Sequence[Path]) -> dict[str, str]:
    return {str(path): sha256_of(path) for path in files}


def _require_listed(examples: Sequence[Example], files: Sequence[Path]) -> None:
    """A table may name pictures, sounds or masks that lie anywhere."""
    if not isinstance(examples[0], Media):
        return
    listed = set(files)
    for example in examples:
        assert isinstance(example, Media)
        if not listed.issuperset(example.files()):
            raise Unhashable


def _drop_oldest(folder: Path) -> None:
    for path in sorted(folder.glob("*.json"), key=os.path.getmtime)[:-_MOST_KEPT]:
        path.unlink(missing_ok=True)
