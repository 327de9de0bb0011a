"""Find the file behind a served model, and make it take and give what the deployment does."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from tritonproof.core.artifact import Artifact
from tritonproof.core.binding import Binding, BoundRunner, Port, bind, signature_for
from tritonproof.core.runner import DeclaredRunner, Runner
from tritonproof.errors import InputError, ModelError
from tritonproof.tasks.finishing.codec import LOGITS
from tritonproof.validation.run import Run
from tritonproof.validation.tensors.interface import Interface

# The inputs and the outputs that a file must have.
Ports = tuple[Sequence[Port], Sequence[Port]]


@dataclass(frozen=True)
class OpenArtifact:
    """An artifact that is loaded in process and bound to the task's tensors."""

    file: Artifact
    runner: BoundRunner
    ports: Ports
    # Puts the deployment's preprocessing and finishing around a runner, where the file lacks them.
    adapt: Callable[[Runner], Runner]

    @property
    def as_served(self) -> Runner:
        """A runner of the file that takes and gives what the deployment does."""
        return self.adapt(self.runner)

    def as_served_with(self, loaded: Runner) -> Runner:
        """Return the same for a changed copy of the file, which has the same tensors."""
        return self.adapt(replace(self.runner, inner=loaded))

    def other_as_served(self, other: Artifact, name_map: Mapping[str, str]) -> Runner:
        """Return the same for another file. Raises ModelError or InputError if it does not fit."""
        runner = bound_file(other.load(signature_for(*self.ports)), self.ports, name_map)
        return self.adapt(replace(runner, complete=self.runner.complete))


def bound_file(loaded: DeclaredRunner, ports: Ports, name_map: Mapping[str, str]) -> BoundRunner:
    """Bind the tensors of a loaded file to the task's."""
    own = {info.name for info in (*loaded.signature.inputs, *loaded.signature.outputs)}
    # An ensemble's names are not those of its steps, and a config may hide some outputs.
    ours = {port.name for port in (*ports[0], *ports[1])}
    pairs = {a: b for a, b in name_map.items() if {a, b} & ours and {a, b} <= own | ours}
    return BoundRunner(loaded, bind(*ports, loaded.signature, pairs))


def find_artifact(run: Run, version: int | None, interface: Interface) -> OpenArtifact | None:
    """Open the first file that has the tensors of the deployment, or of the model behind it."""
    if run.files is None:
        return None
    binding = interface.binding
    is_finished = any(port.reading not in (None, LOGITS) for port in binding.output_ports)
    is_finished |= any(port.to_wire for port in binding.input_ports)
    for artifact in run.files.artifacts(version):
        with suppress(ModelError, InputError):
            found = None
            if artifact.whole and (is_finished or not run.model_reference):
                found = _as_it_is_served(artifact, binding)
            elif run.model_reference:
                found = _as_the_model(artifact, interface, run.name_map)
            if found:
                return found
    return None


def _as_it_is_served(artifact: Artifact, binding: Binding) -> OpenArtifact | None:
    loaded = artifact.load(binding.signature)
    sides = (loaded.signature.inputs, binding.signature.inputs)
    own, served = ({(info.name, len(info.shape)) for info in side} for side in sides)
    # Otherwise the config adds something, such as a reshape or a state.
    if own != served or binding.signature.has_steps:
        return None
    ports = (binding.input_ports, binding.output_ports)
    return OpenArtifact(artifact, BoundRunner(loaded, binding), ports, _unchanged)


def _as_the_model(
    artifact: Artifact, interface: Interface, name_map: Mapping[str, str]
) -> OpenArtifact | None:
    task = interface.task
    ports = task.model_ports(interface.binding)
    loaded = artifact.load(interface.binding.signature if artifact.whole else signature_for(*ports))
    if not artifact.whole and len(ports[1]) == 1:
        # The file may stop early, and leave the pooling to a script.
        ports = (ports[0], task.model_outputs(loaded.signature, {}))
    runner = replace(bound_file(loaded, ports, name_map), complete=task.completed)
    capacity = runner.binding.capacity
    # How a script pads for a file of fixed shape is unknown, so that cannot stand in.
    if not artifact.whole and (capacity.fixed_length or capacity.fixed_rows):
        return None
    return OpenArtifact(artifact, runner, ports, interface.codec.adapt)


def _unchanged(runner: Runner) -> Runner:
    return runner
