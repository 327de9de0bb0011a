"""The ONNX file behind a served model, run in process as a third party."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path

from tritonproof.errors import InputError, ModelError
from tritonproof.model_repository.layout import ModelFolder, model_names
from tritonproof.model_repository.onnx_graph import DEFAULT_FILE, graph_file, uses_onnx
from tritonproof.runners import Runner
from tritonproof.runners.binding import Binding, BoundRunner, Port, bind
from tritonproof.runners.onnx_runner import OnnxChain, OnnxRunner
from tritonproof.tasks.finishing.codec import LOGITS
from tritonproof.triton.model import ensemble_steps
from tritonproof.validation.tensors.baselines import Baseline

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
        return self.bind(self.runner(level), ports, name_map)

    def bind(
        self, runner: OnnxChain, ports: GraphPorts, name_map: Mapping[str, str]
    ) -> BoundRunner:
        """Bind the tensors of the loaded files to the task's."""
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
    # Puts the deployment's preprocessing and finishing around a runner, where the graph lacks them.
    adapt: Callable[[Runner], Runner]

    @property
    def as_served(self) -> Runner:
        """A runner of the file that takes and gives what the deployment does."""
        return self.adapt(self.runner)

    def reopened(self, runner: OnnxChain) -> Runner:
        """Return the same for other graphs with the same tensors."""
        return self.adapt(replace(self.runner, inner=runner))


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
        stages = [ModelFolder(folder.root, name) for name in manifest.stages]
        # An export that takes raw input has a script at either end.
        graphs = [stage for stage in stages if stage.config().get("backend") != "python"]
        first, *later = graphs or stages
        level = first.config().get("optimization", {}).get("graph", {}).get("level", 0)
        paths = tuple(stage.version_path(1) / DEFAULT_FILE for stage in (first, *later))
        yield Artifact(paths[0], first, level, whole=len(paths) == len(stages), later=paths[1:])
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
    folder: ModelFolder | None, version: int | None, baseline: Baseline
) -> OpenArtifact | None:
    """Open the first graph that has the tensors of the deployment, or of the model behind it."""
    task, binding = baseline.task, baseline.binding
    is_finished = any(port.reading not in (None, LOGITS) for port in binding.output_ports)
    for artifact in candidates(folder, version) if folder else ():
        with suppress(ModelError, InputError):
            found = None
            if artifact.whole and (task.black_box or is_finished):
                found = _as_it_is_served(artifact, binding)
            elif not task.black_box:
                found = _as_the_model(artifact, baseline)
            if found:
                return found
    return None


def _as_it_is_served(artifact: Artifact, binding: Binding) -> OpenArtifact | None:
    chain = artifact.runner()
    sides = (chain.signature.inputs, binding.signature.inputs)
    own, served = ({(info.name, len(info.shape)) for info in side} for side in sides)
    # Otherwise the config adds something, such as a reshape or a state.
    if own != served or binding.signature.has_steps:
        return None
    ports = (binding.input_ports, binding.output_ports)
    return OpenArtifact(artifact, BoundRunner(chain, binding), ports, _unchanged)


def _as_the_model(artifact: Artifact, baseline: Baseline) -> OpenArtifact | None:
    task, name_map = baseline.task, baseline.spec.name_map
    chain = artifact.runner()
    ports = task.model_ports(baseline.binding)
    if not artifact.whole and len(ports[1]) == 1:
        # The graph may stop early, and leave the pooling to a script.
        ports = (ports[0], task.model_outputs(chain.signature, {}))
    runner = replace(artifact.bind(chain, ports, name_map), complete=task.completed)
    capacity = runner.binding.capacity
    # How a script pads for a graph of fixed shape is unknown, so that cannot stand in.
    if not artifact.whole and (capacity.fixed_length or capacity.fixed_rows):
        return None
    return OpenArtifact(artifact, runner, ports, baseline.codec.adapt)


def _unchanged(runner: Runner) -> Runner:
    return runner
