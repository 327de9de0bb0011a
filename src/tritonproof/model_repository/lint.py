"""Find what Triton would refuse in anyone's repository, with no server."""

import codecs
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from tritonproof.backends.libraries import BACKENDS
from tritonproof.model_repository import backends, onnx_graph
from tritonproof.model_repository import config as configs
from tritonproof.model_repository.config import CONFIG_NAME, Config
from tritonproof.model_repository.layout import ModelFolder
from tritonproof.model_repository.lint_backends import review_file
from tritonproof.model_repository.lint_config import config_conflicts
from tritonproof.model_repository.lint_ensemble import ensemble_conflicts
from tritonproof.model_repository.lint_onnx import review_graph
from tritonproof.model_repository.lint_scheduling import scheduling_conflicts
from tritonproof.model_repository.releases import Release
from tritonproof.triton import onnx_options
from tritonproof.triton.config_fields import Conflict
from tritonproof.triton.graph_contract import NATIVE_RELEASE, GraphSignature
from tritonproof.triton.onnx_completion import sides_to_complete
from tritonproof.triton.warmup_rules import warmup_conflicts

_PLACEHOLDER = re.compile(r"\$\{[^}\n]*\}|\{\{[^}\n]*\}\}|\$[A-Z][A-Z_]+\b")
_COMMENT_OR_STRING = re.compile(r"""("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')|#.*""")


@dataclass(frozen=True)
class Finding:
    """A problem and its fix. With an error Triton refuses the model; a warning loads."""

    # Relative to the repository's root.
    file: str
    problem: str
    fix: str
    line: int | None = None
    severity: Literal["error", "warning"] = "error"
    # Whether the config or the artifact is to blame.
    stage: Literal["config", "export"] = "config"

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}" if self.line else self.file
        end = "" if self.fix.endswith("?") else "."
        return f"{place}: {self.severity}: {self.problem}. {self.fix}{end}"


def lint(folder: ModelFolder, release: Release | None = None) -> list[Finding]:
    """Check one model. An error means that Triton, in that `release` if given, would refuse it."""
    file = f"{folder.name}/{CONFIG_NAME}"
    text = configs.read_text(folder.path)
    if text is None and not folder.versions():
        problem = "Triton takes this folder for a model, and it has no config and no version"
        return [Finding(folder.name, problem, "Move it out of the repository")]
    text = text or ""
    findings = list(_placeholders(file, text))
    try:
        config = configs.parse(text)
    except configs.ConfigSyntaxError as error:
        if not any(finding.line == error.line for finding in findings):
            findings.append(_syntax_finding(folder, file, error))
        return findings
    findings += _ModelLint(folder, config, text, release).findings()
    # Each version repeats what is wrong with the config that they share.
    return list(dict.fromkeys(findings))


class _ModelLint:
    """Applies every rule to a model whose config parses."""

    def __init__(
        self, folder: ModelFolder, config: Config, text: str, release: Release | None
    ) -> None:
        self._folder = folder
        self._config = config
        self._lines = [_without_comment(line) for line in text.splitlines()]
        self._release = release
        self._backend = backends.chosen_backend(config, folder)

    def findings(self) -> Iterator[Finding]:
        yield from self._located(backends.backend_conflicts(self._config, self._backend))
        yield from self._located(scheduling_conflicts(self._config, self._folder.path))
        yield from self._located(ensemble_conflicts(self._config, self._folder))
        if self._backend == "onnxruntime":
            release = self._release.name if self._release else NATIVE_RELEASE
            yield from self._located(onnx_options.option_conflicts(self._config))
            yield from self._located(onnx_options.gpu_option_conflicts(self._config, release))
        served = self._folder.served_versions()
        present = [version for version in served if self._folder.version_path(version).is_dir()]
        for version in present:
            yield from self._version_findings(version)
        if not present:
            yield from self._core_findings(self._config, final=self._is_final())
        if not served:
            fix = "Add a folder named 1 with the model's file; an ensemble needs an empty one"
            yield Finding(self._folder.name, "there is no version to serve", fix)
        yield from self._located(
            Conflict(
                f"version_policy serves version {version}, which has no folder",
                "Restore the folder, or pin a version that exists",
                # Triton logs the gap, and serves the others.
                "warning" if present else "error",
            )
            for version in served
            if version not in present
        )

    def _version_findings(self, version: int) -> Iterator[Finding]:
        path = self._folder.version_path(version)
        files = backends.model_files(self._config, self._backend)
        if files and not any((path / name).exists() for name in files):
            yield Finding(
                f"{self._folder.name}/{version}",
                f"{files[0]} is missing",
                "Add it, or name the model's file with default_model_filename",
                stage="config" if any(path.iterdir()) else "export",
            )
        elif files and self._backend in ("onnxruntime", *BACKENDS):
            if self._backend == "onnxruntime":
                graph_file = onnx_graph.graph_file(path, self._config)
                review = review_graph(graph_file, self._config, self._release)
            else:
                review = review_file(self._backend, path / files[0], self._config)
            file = f"{self._folder.name}/{version}/{files[0]}"
            for problem, fix, severity in review.in_file:
                yield Finding(file, problem, fix, severity=severity, stage="export")
            yield from self._located(review.in_config)
            if review.graph:
                yield from self._core_findings(review.config, final=True, graph=review.graph)
                return
        yield from self._core_findings(self._config, final=self._is_final())

    def _core_findings(
        self, config: Config, final: bool, graph: GraphSignature | None = None
    ) -> Iterator[Finding]:
        """Apply the rules that Triton's core applies after the backend has completed the config."""
        yield from self._located(config_conflicts(config, self._folder, self._backend, final))
        yield from self._located(warmup_conflicts(config, graph, final))

    def _is_final(self) -> bool:
        """Tell whether the backend is sure to leave the config as it is."""
        if self._backend == "onnxruntime":
            return not sides_to_complete(self._config)
        if self._backend == "python":
            # A script may inherit the method from a neighbouring file.
            scripts = [path for path in self._folder.path.rglob("*.py") if path.is_file()]
            completes = (b"auto_complete_config" in path.read_bytes() for path in scripts)
            return bool(scripts) and not any(completes)
        return self._backend == backends.ENSEMBLE

    def _located(self, conflicts: Iterable[Conflict]) -> Iterator[Finding]:
        """Point at the first line that holds a name, or else a field, that a conflict mentions."""
        for problem, fix, severity in conflicts:
            needles = [f'"{name}"' for name in re.findall(r"(?<!\w)'([^']+)'", problem)]
            needles += re.findall(r"\b[a-z]+_[a-z_]+", problem)
            numbered = list(enumerate(self._lines, 1))
            lines = (number for needle in needles for number, line in numbered if needle in line)
            file = f"{self._folder.name}/{CONFIG_NAME}"
            yield Finding(file, problem, fix, next(lines, None), severity)


def _without_comment(line: str) -> str:
    return _COMMENT_OR_STRING.sub(lambda match: match[1] or "", line)


def _placeholders(file: str, text: str) -> Iterator[Finding]:
    for number, line in enumerate(text.splitlines(), 1):
        code = _without_comment(line)
        for match in _PLACEHOLDER.finditer(code):
            # Triton expands $$TRITON_MODEL_DIRECTORY itself.
            if not code[: match.start()].endswith("$"):
                problem = f"the template placeholder {match[0]} was never filled in"
                yield Finding(file, problem, "Replace it with a value", number)


def _syntax_finding(folder: ModelFolder, file: str, error: configs.ConfigSyntaxError) -> Finding:
    start = (folder.path / CONFIG_NAME).read_bytes()[:3]
    if start.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        problem = "the file starts with a byte-order mark, which Triton cannot parse"
        return Finding(file, problem, "Save it as plain UTF-8", 1)
    fix = "Mend the line, or fill it in if it is a template's placeholder"
    return Finding(file, f"cannot be parsed: {error.problem}", fix, error.line)
