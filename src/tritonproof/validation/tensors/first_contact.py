"""Find out, with a few requests, how a deployment must be spoken to and what it really gives.

Each step here is a guess of ours. So where none fits, that is no fault of the model.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

import numpy as np

from tritonproof.core.binding import bind_inputs
from tritonproof.core.check_names import CheckName
from tritonproof.core.deployment import TensorConnection
from tritonproof.core.rounds import patiently
from tritonproof.core.runner import Runner
from tritonproof.errors import InputError, RequestFailed, SignatureMismatch
from tritonproof.tasks.base import GivenRequest, TensorTask
from tritonproof.tasks.codec import Codec
from tritonproof.tasks.detection.base import DetectionTask
from tritonproof.tensors import Arrays, Signature
from tritonproof.validation.comparison import describe_failure
from tritonproof.validation.run import Run
from tritonproof.validation.tensors.box_layouts import with_box_readings
from tritonproof.validation.tensors.codec_advice import codec_advice
from tritonproof.validation.tensors.data import batches_of
from tritonproof.validation.tensors.declarations import as_declared, as_it_comes
from tritonproof.validation.tensors.interface import Interface
from tritonproof.validation.tensors.readings import ReadingChooser, distance

_TRIAL_EXAMPLES = 3
_TELLING_REQUESTS = 6


@dataclass(frozen=True)
class _AsDeclared:
    """A model whose outputs have the form that this signature gives them."""

    model: Runner
    signature: Signature

    def run(self, inputs: Arrays) -> Arrays:
        return as_declared(self.model.run(inputs), self.signature)


def settled_signature(run: Run, model: TensorConnection) -> tuple[Signature, list[str]]:
    """Return the signature with how its input is prepared, and what its outputs truly are.

    The second result lists each of the task's ways to send an input that got an answer.
    """
    task = run.task
    assert isinstance(task, TensorTask)
    answered = _answers_by_way(run, task, model)
    if isinstance(task, DetectionTask) and task.gives_box_tensors(model.signature):
        return _with_boxes(run, task, model, answered), [way for way in answered if way]
    if not answered:
        return model.signature, []

    [(first, answer), *_] = answered.items()
    # Behind a codec, the outputs are known only now.
    signature = _prepared(as_it_comes(model.signature, answer), first)
    if task.classes:
        signature = ReadingChooser(
            run, _AsDeclared(model, signature), task, task.classes
        ).signature()
    options = [_prepared(signature, way) for way in answered]
    if len(options) > 1 and run.model_reference and not run.golden_only:
        signature = _nearest(run, _AsDeclared(model, signature), options)
    return signature, [way for way in answered if way]


def _with_boxes(
    run: Run, task: DetectionTask, model: TensorConnection, answered: dict[str | None, Arrays]
) -> Signature:
    first = next(iter(answered), None)
    signature = _prepared(as_it_comes(model.signature, answered.get(first, {})), first)
    signature = with_box_readings(run, task, _AsDeclared(model, signature), signature)
    options = [_prepared(signature, way) for way in answered]
    if len(options) > 1 and not run.golden_only:
        return _nearest(run, _AsDeclared(model, signature), options)
    return signature


def _answers_by_way(
    run: Run, task: TensorTask, model: TensorConnection
) -> dict[str | None, Arrays]:
    """Try each way to send an input. If all are refused and are our guess, raise `InputError`."""
    declared = model.signature
    ways: list[str | None] = []
    if _may_guess(run):
        ways += task.preparations(declared, run.name_map)
    if run.input_form in ways:
        ways = [run.input_form]
    answered = {}
    for way in ways or [None]:
        with suppress(RequestFailed, SignatureMismatch):
            if answer := _first_answer(run, task, model, _prepared(declared, way), False):
                answered[way] = answer
    if answered or not _is_a_guess(run, task, declared):
        return answered
    usual = ways[0] if ways else None
    try:
        answer = _first_answer(run, task, model, _prepared(declared, usual), True)
    except SignatureMismatch:
        return {}
    except RequestFailed as error:
        advice = "Give real requests with --data."
        if task.raw_inputs and not run.has_made_up_examples:
            advice = codec_advice(task, declared)
        problem = f"'{model.name}' refuses its input as we sent it: {describe_failure(error)}"
        raise InputError(f"{problem}.\n{advice}") from error
    return {usual: answer} if answer else {}


def _may_guess(run: Run) -> bool:
    """Recorded requests are in the deployment's own form already."""
    return not isinstance(run.examples[0], GivenRequest)


def _prepared(signature: Signature, way: str | None) -> Signature:
    return replace(signature, inputs=tuple(replace(info, reading=way) for info in signature.inputs))


def _first_answer(
    run: Run, task: TensorTask, model: TensorConnection, signature: Signature, tries_hard: bool
) -> Arrays | None:
    """Return the answer to one of the first requests, or raise the error that they all get.

    Return None if there is no answer, though the model was spoken to rightly.
    """
    if signature.has_steps:
        return None
    if task.inputs and _may_guess(run):
        # The config may be wrong about an output, which only an answer can show.
        binding = bind_inputs(task.input_ports(signature, run.name_map), signature, run.name_map)
        codec = task.codec(binding, run.examples)
    else:
        interface = Interface.of(run, signature)
        binding = interface.binding
        codec = interface.codec
    refusals = []
    for request in map(binding.outgoing, _trials(run, codec, tries_hard)):
        try:
            return patiently(partial(model.run, request))
        except RequestFailed as error:
            refusals.append((request, error))
    request, refusal = refusals[0]
    if tries_hard and _gets_through_a_network(model, request):
        return None
    raise refusal


def _trials(run: Run, codec: Codec, tries_hard: bool) -> Iterator[Arrays]:
    """A model that answers any of these was spoken to rightly, and is at fault for the others."""
    groups = [[each] for each in run.examples[:_TRIAL_EXAMPLES]]
    if codec.capacity.max_rows > 1:
        groups.append([run.examples[0]] * 2)
    for examples in groups:
        yield codec.collate(codec.encode(examples)[: len(examples)])
    if tries_hard:
        lengths = codec.space(np.random.default_rng(0)).shape_probes().get(CheckName.LENGTHS, ())
        yield from (probe.inputs for probe in lengths)


def _gets_through_a_network(model: TensorConnection, request: Arrays) -> bool:
    """Say whether the step of an ensemble that fails comes after a network that took the input."""
    ensemble = model.ensemble()
    if ensemble is None:
        return False
    made = ensemble.trace(request).tensors.keys() - request.keys()
    return any(not ensemble.makers[name].is_script for name in made)


def _is_a_guess(run: Run, task: TensorTask, signature: Signature) -> bool:
    """Say whether nothing but our own reading of the signature stands behind the requests."""
    if run.files and run.files.hashes is not None:
        return False
    if run.with_codec:
        return True
    if not _may_guess(run):
        return run.has_made_up_examples
    own = {port.name for port in task.inputs}
    return bool(task.raw_inputs) and not own & {info.name for info in signature.inputs}


def _nearest(run: Run, model: Runner, options: list[Signature]) -> Signature:
    """Return the first option whose answers stay about as near the reference's as any."""
    left = {option: _distances(run, model, option) for option in options}
    while len(left) > 1:
        gaps = {option: next(distances, None) for option, distances in left.items()}
        known = {o: np.nan_to_num(gap, nan=np.inf) for o, gap in gaps.items() if gap is not None}
        if len(known) < len(left):
            break
        least = min(known.values())
        left = {option: left[option] for option in left if known[option] / 2 <= least}
    return next(iter(left))


def _distances(run: Run, model: Runner, signature: Signature) -> Iterator[float]:
    """Yield how far each of some telling requests is answered from the reference."""
    interface = Interface.of(run, signature)
    space = interface.codec.space(np.random.default_rng(0))
    probes = (space.telling_batch() for _ in range(_TELLING_REQUESTS))
    examples = (
        each.inputs for each in batches_of(interface.codec, run.examples[:_TELLING_REQUESTS])
    )
    for request in chain(probes, examples):
        try:
            yield distance(
                run, signature, [(request, model.run(interface.binding.outgoing(request)))]
            )
        except RequestFailed:
            yield np.inf
