"""The ONNX file behind a served model, run in process as a third party."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

from tritonproof.errors import InputError, ModelError
from tritonproof.model_repository.layout import ModelFolder, model_names
from tritonproof.model_repository.onnx_graph import DEFAULT_FILE, graph_file, uses_onnx
from tritonproof.runners.binding import BoundRunner, Port, bind
from tritonproof.runners.onnx_runner import OnnxChain, OnnxRunner
from tritonproof.triton.model import ensemble_steps

NO_OPTIMISATION = 2

# The inputs and the outputs that a graph must have.
GraphPorts = tuple[Sequence[Port], Sequence[Port]]


@dataclass(frozen=True)
class Artifact:
    """An ONNX file in a repository, or the chain of files of a pipeline."""

    path: Path
    folder: ModelFolder
    # Triton's graph optimisation level for it.
    level: int
    # Whether Triton serves this very file, with no script or other step around it.
    whole: bool
    # For a pipeline, the graphs that follow the first.
    later: tuple[Path, ...] = ()

    @property
    def paths(self) -> tuple[Path, ...]:
        return (self.path, *self.later)

    def runner(self, level: int | None = None, graphs: Sequence[bytes] = ()) -> OnnxChain:
        """Load the files in process. `graphs` replace them, but for their weights."""
        level = self.level if level is None else level
        pairs = zip_longest(self.paths, graphs)
        return OnnxChain([OnnxRunner(path, level, graph=graph) for path, graph in pairs])

    @property
    def label(self) -> str:
        """What a report calls these files."""
        first = self.path.relative_to(self.folder.root).as_posix()
        return f"{first} and the stages after it" if self.later else first

    def open(
        self, ports: GraphPorts, name_map: Mapping[str, str], level: int | None = None
    ) -> BoundRunner:
        """Load the files in process, and bind their tensors to the task's."""
        runner = self.runner(level)
        own = {info.name for info in (*runner.signature.inputs, *runner.signature.outputs)}
        # An ensemble's names are not those of its steps, and a config may hide some outputs.
        ours = {port.name for port in (*ports[0], *ports[1])}
        pairs = {a: b for a, b in name_map.items() if {a, b} & ours and {a, b} <= own | ours}
        return BoundRunner(runner, bind(*ports, runner.signature, pairs))

    def rivals(self) -> list["Artifact"]:
        """Return the files that the config passes over, in this version and in the newest.

        An older version that matches is only the last good one, and no sign of a wrong config.
        """
        if self.later:
            return []
        newest = self.folder.version_path(max(self.folder.versions(), default=0))
        paths = sorted({*self.path.parent.glob("*.onnx"), *newest.glob("*.onnx")} - {self.path})
        return [Artifact(path, self.folder, self.level, whole=False) for path in paths]


@dataclass(frozen=True)
class OpenArtifact:
    """An artifact that is loaded in process and bound to the task's tensors."""

    file: Artifact
    runner: BoundRunner
    ports: GraphPorts


def members(folder: ModelFolder, version: int | None) -> Iterator[tuple[ModelFolder, int | None]]:
    """Yield the model and, for an ensemble, each of its steps that is in the repository."""
    seen = {folder.name}
    pending = [(folder, version)]
    while pending:
        member, version = pending.pop(0)
        yield member, version
        for step in ensemble_steps(member.config()):
            name, pinned = step.get("model_name"), int(step.get("model_version", -1))
            if name in set(model_names(folder.root)) - seen:
                seen.add(name)
                inner = ModelFolder(folder.root, name)
                pending.append((inner, pinned if pinned > 0 else inner.current_version()))


def candidates(folder: ModelFolder, version: int | None) -> Iterator[Artifact]:
    """Yield every ONNX file that the model, or one of its steps, may be running."""
    manifest = folder.manifest(version)
    if manifest and manifest.stages:
        first, *later = (ModelFolder(folder.root, name) for name in manifest.stages)
        level = first.config().get("optimization", {}).get("graph", {}).get("level", 0)
        paths = tuple(stage.version_path(1) / DEFAULT_FILE for stage in (first, *later))
        yield Artifact(paths[0], first, level, whole=True, later=paths[1:])
        return
    for member, number in members(folder, version):
        config, path = member.config(), member.version_path(number or 0)
        level = config.get("optimization", {}).get("graph", {}).get("level", 0)
        if uses_onnx(config, path):
            yield Artifact(graph_file(path, config), member, level, whole=member == folder)
        elif not ensemble_steps(config):
            # A Python model often wraps a graph that lies beside its script.
            files = [*sorted(path.rglob("*.onnx")), *sorted(member.path.glob("*.onnx"))]
            yield from (Artifact(file, member, 0, whole=False) for file in files)


def find_artifact(
    folder: ModelFolder | None, version: int | None, ports: GraphPorts, name_map: Mapping[str, str]
) -> OpenArtifact | None:
    """Open the first graph that has the task's inputs and outputs."""
    for artifact in candidates(folder, version) if folder else ():
        with suppress(ModelError, InputError):
            runner = artifact.open(ports, name_map)
            capacity = runner.binding.capacity
            # How a script pads for a graph of fixed shape is unknown, so that cannot stand in.
            if artifact.whole or not (capacity.fixed_length or capacity.fixed_rows):
                return OpenArtifact(artifact, runner, ports)
    return None
