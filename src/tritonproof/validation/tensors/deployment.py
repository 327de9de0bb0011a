"""Send rounds of tensor requests to a Triton model, under its own names or under a task's."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from tritonproof.errors import InputError, QueueFull, RequestFailed, ServerError
from tritonproof.model_repository.layout import stage_owner
from tritonproof.references.cache import CachedReference
from tritonproof.runners import Runner
from tritonproof.runners.binding import Binding
from tritonproof.serving.server import Server
from tritonproof.spec import Spec
from tritonproof.tasks.base import Example, TensorTask
from tritonproof.tasks.codec import Codec
from tritonproof.tasks.signature.task import NEEDS_STATE
from tritonproof.tensors import Arrays, Signature
from tritonproof.triton import open_model
from tritonproof.triton.ensembles import Ensemble, TappedModel
from tritonproof.triton.model import ensemble_steps
from tritonproof.triton.rollout import RolloutWatch
from tritonproof.triton.sequences import SequenceModel
from tritonproof.triton.streams import StreamedModel
from tritonproof.validation.deployment import GENTLE_LOAD, Round, attempt
from tritonproof.validation.tensors.readings import ReadingChooser

Outcome = Arrays | RequestFailed


def _too_busy(refusal: Outcome) -> ServerError:
    return ServerError(f"Triton is too busy to validate: {refusal}. Try later.")


class TritonDeployment:
    """This is a model on a Triton server, which is spoken to in its own names."""

    def __init__(
        self, server: Server, name: str, version: int | None, most_sequences: int | None = None
    ) -> None:
        """`most_sequences` may be open at once. By default that is few on a server of another's."""
        self._watch = None if server.managed else RolloutWatch(server.client, name, version)
        most = most_sequences or (None if server.managed else GENTLE_LOAD.in_flight)
        self.model = open_model(server.client, name, version, most)
        self.version = self.model.version
        self.managed = server.managed
        self.description: Mapping[str, Any] = server.describe(self.model)

    def send(self, round: Round) -> list[Outcome]:
        """Return one outcome for each request, in order."""
        requests = [self.outgoing(request) for request in round.requests]
        calls = [self._start(request, round) for request in requests]
        outcomes = [attempt(call) for call in calls]
        if self._watch and any(isinstance(outcome, RequestFailed) for outcome in outcomes):
            self._watch.require_unchanged()
        for index, request in enumerate(requests):
            # Shedding load is no fault of the model, so the request is sent again alone.
            if isinstance(outcomes[index], QueueFull):
                outcomes[index] = attempt(partial(self.model.run, request))
            if isinstance(outcomes[index], QueueFull):
                raise _too_busy(outcomes[index])
        return [self.incoming(outcome) for outcome in outcomes]

    def tap(self, tensors: Sequence[str]) -> None:
        """Have every answer of an ensemble hold these tensors between its steps too."""
        ensemble = Ensemble.of(self.model)
        if not (ensemble and ensemble.makers.keys() >= set(tensors)):
            names = " and ".join(f"'{name}'" for name in tensors)
            raise InputError(f"No step of '{self.model.name}' gives {names}. Validate it anew.")
        self.model = TappedModel(self.model, ensemble, tensors)

    def _start(self, request: Arrays, round: Round) -> Callable[[], Arrays]:
        if round.mode == "unfinished" and isinstance(self.model, SequenceModel):
            return partial(self.model.abandon, request)
        is_sync = round.mode in ("sync", "unfinished")
        return partial(self.model.run, request) if is_sync else self.model.submit(request)

    def class_names(self, inputs: Arrays, output: str) -> dict[int, str]:
        """Return the server's names for the classes of one of its outputs, by their numbers."""
        request = self.outgoing(inputs)
        try:
            return self.model.class_names(request, output)
        except QueueFull as error:
            raise _too_busy(error) from error

    def outgoing(self, inputs: Arrays) -> Arrays:
        """Put a request into the server's names and types."""
        return inputs

    def incoming(self, outcome: Outcome) -> Outcome:
        """Put a response into the caller's names."""
        return outcome


class TensorDeployment(TritonDeployment):
    """This is a Triton model that is spoken to in a task's names.

    Binding the names raises SignatureMismatch when it is first needed.
    """

    def __init__(
        self,
        server: Server,
        name: str,
        spec: Spec,
        task: TensorTask,
        examples: Sequence[Example],
        reference: CachedReference | None = None,
        looks_inside: bool = False,
    ) -> None:
        """`reference` helps to read finished outputs. `looks_inside` allows a tap on the scores."""
        super().__init__(server, name, spec.model_version, spec.concurrency)
        if self.model.signature.has_steps and not task.black_box:
            raise InputError(NEEDS_STATE)
        if isinstance(self.model, StreamedModel) and not task.black_box:
            raise InputError(f"'{name}' streams its responses, which this task cannot read.")
        self._spec = spec
        self._task = task
        self._examples = examples
        self._reference = None if task.black_box else reference
        self._looks_inside = looks_inside and self._reference is not None

    @cached_property
    def signature(self) -> Signature:
        """The model's signature, with what each of a classifier's outputs was found to hold."""
        if self._looks_inside and (network_outputs := self._network_outputs()):
            self.tap(network_outputs)
        classes = self._task.classes
        if not classes:
            return self.model.signature
        settings = (self._task, classes, self._spec, self._examples, self._reference)
        found = ReadingChooser(self.model, *settings).signature()
        binding = self._task.bind(found, self._spec.name_map, self._examples)
        if self._looks_inside and (tap := self._inner_scores(binding, len(classes.names))):
            self.tap([tap])
            found = ReadingChooser(self.model, *settings).signature()
        return found

    @property
    def tapped(self) -> tuple[str, ...]:
        """The tensors between an ensemble's steps that are compared too."""
        return self.model.taps if isinstance(self.model, TappedModel) else ()

    @cached_property
    def binding(self) -> Binding:
        """The deployment's tensor for each of the task's."""
        return self._task.bind(self.signature, self._spec.name_map, self._examples)

    @cached_property
    def codec(self) -> Codec:
        """The codec that suits this deployment's signature."""
        return self._task.whole_codec(self.binding, self._examples)

    def _network_outputs(self) -> list[str]:
        """Name the model's outputs inside our own export that takes raw input, if this is one."""
        steps = ensemble_steps(self.model.config)
        if not all(stage_owner(step["model_name"]) for step in steps):
            return []
        names = [port.name for port in self._task.outputs]
        made = {name for step in steps[:-1] for name in step["output_map"].values()}
        return names if made >= set(names) and Ensemble.of(self.model) else []

    def _inner_scores(self, binding: Binding, classes: int) -> str | None:
        """Find the scores inside an ensemble that gives only labels, which hide small errors."""
        gives_scores = any(port.kind == "float" for port in binding.output_ports)
        ensemble = None if gives_scores or binding.bare else Ensemble.of(self.model)
        if ensemble is None:
            return None
        codec = self._task.whole_codec(binding, self._examples)
        inputs = codec.collate(codec.encode(self._examples[:1])[:1])
        real = codec.significant(inputs)
        trace = ensemble.trace(binding.outgoing(inputs))
        own = {info.name for info in self.model.signature.outputs}
        for name, array in trace.tensors.items() if not trace.error else ():
            fits = array.shape[:1] == real.shape[:1] and array.shape[real.ndim :] == (classes,)
            if fits and array.dtype.kind == "f" and name in ensemble.makers.keys() - own:
                return name
        return None

    def outgoing(self, inputs: Arrays) -> Arrays:
        return self.binding.outgoing(inputs)

    def incoming(self, outcome: Outcome) -> Outcome:
        return outcome if isinstance(outcome, RequestFailed) else self.binding.incoming(outcome)

    def run(self, inputs: Arrays) -> Arrays:
        """Send one request, and raise RequestFailed if it fails."""
        [outcome] = self.send(Round([inputs]))
        if isinstance(outcome, RequestFailed):
            raise outcome
        return outcome


@dataclass(frozen=True)
class InProcess:
    """This puts a runner in the place of a deployment, for experiments on a model's files."""

    runner: Runner

    def send(self, round: Round) -> list[Outcome]:
        return [attempt(partial(self.runner.run, request)) for request in round.requests]
