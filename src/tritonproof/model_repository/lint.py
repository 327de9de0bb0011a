"""Find what Triton would refuse in anyone's repository, with no server."""

import codecs
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from tritonproof.errors import LoadRefused
from tritonproof.model_repository import config as configs
from tritonproof.model_repository import onnx_graph
from tritonproof.model_repository.config import CONFIG_NAME, Config
from tritonproof.model_repository.findings import Finding
from tritonproof.model_repository.layout import ModelFolder
from tritonproof.model_repository.lint_ensemble import wiring_conflicts
from tritonproof.model_repository.releases import Release
from tritonproof.triton.graph_contract import Conflict, conflicts

_PLACEHOLDER = re.compile(r"\$\{[^}\n]*\}|\{\{[^}\n]*\}\}|\$[A-Z][A-Z_]+\b")
_COMMENT_OR_STRING = re.compile(r"""("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')|#.*""")
_MODEL_FILES = {
    "python": "model.py",
    "pytorch": "model.pt",
    "pytorch_libtorch": "model.pt",
    "tensorrt": "model.plan",
    "tensorrt_plan": "model.plan",
    "poplar": "executable.popef",
}


def lint(folder: ModelFolder, release: Release | None = None) -> list[Finding]:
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

    found = [*_config_conflicts(config, folder.name), *wiring_conflicts(config, folder)]
    findings += [_located(file, text, conflict) for conflict in found]
    served = folder.served_versions()
    if not served:
        fix = "Add a folder named 1 with the model's file; an ensemble needs an empty one"
        findings.append(Finding(folder.name, "there is no version to serve", fix))
    for version in served:
        findings += _version_findings(folder, version, config, text, release)
    return findings


def _placeholders(file: str, text: str) -> Iterator[Finding]:
    for number, line in enumerate(text.splitlines(), 1):
        code = _COMMENT_OR_STRING.sub(lambda match: match[1] or "", line)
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


def _located(file: str, text: str, conflict: Conflict) -> Finding:
    """Point at the first line that names what the conflict is about."""
    subject = re.search(r"'([^']+)'|(max_batch_size)", conflict.problem)
    needle = subject and (f'"{subject[1]}"' if subject[1] else subject[2])
    lines = (n for n, line in enumerate(text.splitlines(), 1) if needle and needle in line)
    return Finding(file, conflict.problem, conflict.fix, next(lines, None))


def _config_conflicts(config: Config, name: str) -> Iterator[Conflict]:
    if config.get("name", name) != name:
        yield Conflict(
            f"the config is named '{config['name']}' and its folder '{name}'",
            "Make the two equal, or leave the name out",
        )
    max_batch_size = config.get("max_batch_size", 0)
    if max_batch_size < 0:
        yield Conflict("max_batch_size is negative", "Set it to 0 or more")
    preferred = config.get("dynamic_batching", {}).get("preferred_batch_size", [])
    if 0 < max_batch_size < max(preferred, default=0):
        yield Conflict("a preferred_batch_size is above max_batch_size", "Lower it")
    for side in ("input", "output"):
        names = [entry.get("name", "") for entry in config.get(side, [])]
        for twice in sorted({name for name in names if names.count(name) > 1}):
            yield Conflict(f"{side} '{twice}' is listed twice", "Keep one")
        for entry in config.get(side, []):
            if any(int(size) == 0 or int(size) < -1 for size in entry.get("dims", [])):
                yield Conflict(
                    f"{side} '{entry.get('name')}' has a size that is neither positive nor -1",
                    "Use -1 for a dynamic axis",
                )


def _version_findings(
    folder: ModelFolder, version: int, config: Config, text: str, release: Release | None
) -> Iterator[Finding]:
    path, file = folder.version_path(version), f"{folder.name}/{CONFIG_NAME}"
    if not path.is_dir():
        problem = f"version_policy serves version {version}, which has no folder"
        yield Finding(file, problem, "Restore the folder, or pin a version that exists")
        return
    onnx = onnx_graph.uses_onnx(config, path)
    usual = onnx_graph.DEFAULT_FILE if onnx else None
    usual = usual or _MODEL_FILES.get(config.get("backend") or config.get("platform", ""))
    name = config.get("default_model_filename") or usual or ""
    # The PyTorch backend also runs a model.py, and the Python backend a platform's own handler.
    exempt = (path / "model.py").exists() if usual == "model.pt" else config.get("runtime")
    if usual and not exempt and not (path / name).exists():
        yield Finding(
            f"{folder.name}/{version}",
            f"{name} is missing",
            "Add it, or name the model's file with default_model_filename",
            stage="config" if any(path.iterdir()) else "export",
        )
    elif onnx and not exempt:
        yield from _graph_findings(
            folder, onnx_graph.graph_file(path, config), config, text, release
        )


def _graph_findings(
    folder: ModelFolder, path: Path, config: Config, text: str, release: Release | None
) -> Iterator[Finding]:
    def in_artifact(problem: str, fix: str) -> Finding:
        return Finding(path.relative_to(folder.root).as_posix(), problem, fix, stage="export")

    try:
        graph = onnx_graph.read_facts(path)
    except LoadRefused as error:
        yield in_artifact(
            str(error), "Export or copy it again; fetch it if it is a Git LFS pointer"
        )
        return
    for name, size in graph.external_data.items():
        data = path.parent / name
        if not data.is_file() or data.stat().st_size < size:
            state = f"shorter than the {size:,} bytes needed" if data.is_file() else "missing"
            yield in_artifact(f"its external data {name} is {state}", "Copy it beside the graph")
    if release and (graph.opset > release.max_opset or graph.ir_version > release.max_ir_version):
        yield in_artifact(
            f"it has opset {graph.opset} and IR version {graph.ir_version}, and Triton "
            f"{release.name} loads up to {release.max_opset} and {release.max_ir_version}",
            f"Export it with --triton-release {release.name}",
        )

    file = f"{folder.name}/{CONFIG_NAME}"
    for conflict in conflicts(config, graph.inputs, graph.outputs, graph.defaulted):
        yield _located(file, text, conflict)
    listed = {entry.get("name") for entry in config.get("input", [])}
    for tensor in graph.inputs if listed else ():
        if tensor.name not in listed:
            problem = f"the graph's input '{tensor.name}' is not in the config"
            finding = Finding(file, problem, "Add it; only auto-completion makes up for it")
            yield replace(finding, severity="warning")
