"""The version on trial in a repository. To add a format, write its module and list it here."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tritonproof.core.artifact import Artifact, Declaration, Decoder
from tritonproof.core.constants import Constant
from tritonproof.core.results import Diagnosis
from tritonproof.decoding.settings import FACTS_FILE
from tritonproof.formats.onnx.artifact import onnx_artifacts
from tritonproof.formats.onnx.decoder import OnnxDecoder
from tritonproof.formats.openvino import openvino_artifacts
from tritonproof.formats.scripts import ScriptModel, script_models
from tritonproof.formats.torchscript import torchscript_artifacts
from tritonproof.formats.trees import tree_artifacts
from tritonproof.model_repository import config as configs
from tritonproof.model_repository.dependencies import members
from tritonproof.model_repository.layout import ModelFolder
from tritonproof.model_repository.lint import lint
from tritonproof.model_repository.manifest import Manifest, altered_files
from tritonproof.spec.fields import Spec
from tritonproof.tensors import Signature
from tritonproof.triton.model import signature_of, stage_boundaries

# Each yields the files of its format that a version, or one of its steps, may be running.
FORMATS: tuple[Callable[[ModelFolder, int | None], Iterator[Artifact]], ...] = (
    onnx_artifacts,
    torchscript_artifacts,
    openvino_artifacts,
    tree_artifacts,
)


@dataclass(frozen=True)
class RepositoryVersion:
    """Implements `ModelFiles` for one version in a model's folder."""

    folder: ModelFolder
    version: int | None
    manifest: Manifest | None
    are_served: bool
    # Whether the repository's code may run with the user's rights.
    is_trusted: bool

    @classmethod
    def of(cls, folder: ModelFolder, spec: Spec) -> "RepositoryVersion":
        """Open the version that the spec names, or else the one that is served."""
        version = spec.model_version or folder.current_version()
        are_served = not spec.urls
        # A server of ours that is in no container runs the repository's scripts in any case.
        runs_here = are_served and spec.server.chosen_launcher != "docker"
        is_trusted = runs_here or spec.trust_remote_code
        return cls(folder, version, folder.manifest(version), are_served, is_trusted)

    @property
    def path(self) -> Path | None:
        """The version's folder."""
        return self.folder.version_path(self.version) if self.version else None

    @property
    def hashes(self) -> Mapping[str, str] | None:
        return self.manifest.files if self.manifest else None

    def altered(self) -> list[str]:
        return altered_files(self.path, self.manifest) if self.path and self.manifest else []

    def declaration(self) -> Declaration | None:
        config = configs.parse(self.manifest.config) if self.manifest else self.folder.config()
        if not (self.are_served and config.get("input") and config.get("output")):
            return None
        return Declaration(signature_of(config), stage_boundaries(config))

    def certain_signature(self) -> Signature | None:
        if self.manifest is None or self.manifest.stages:
            return None
        return signature_of(configs.parse(self.manifest.config))

    def asks_for_batching(self) -> bool:
        return bool(self.folder.config().get("max_batch_size"))

    def lint_error(self) -> Diagnosis | None:
        for member, _ in members(self.folder, self.version):
            for finding in lint(member):
                if finding.severity == "error":
                    return Diagnosis(finding.stage, str(finding))
        return None

    def artifacts(self, version: int | None) -> list[Artifact]:
        found = (artifact for find in FORMATS for artifact in find(self.folder, version))
        return [artifact for artifact in found if self.is_trusted or not artifact.is_program]

    def has_scripts(self) -> bool:
        return bool(self._scripts())

    def constants(self) -> list[Constant]:
        found = [constant for each in self._scripts() for constant in each.constants()]
        for artifact in (each for find in FORMATS for each in find(self.folder, self.version)):
            # A file may be damaged in any way, and that is for the load check to report.
            with suppress(Exception):
                found += artifact.constants()
        return found

    def _scripts(self) -> list[ScriptModel]:
        return [] if self.manifest else list(script_models(self.folder, self.version))

    def decoder(self) -> Decoder | None:
        path = self.path
        return OnnxDecoder(path) if path and (path / FACTS_FILE).is_file() else None
