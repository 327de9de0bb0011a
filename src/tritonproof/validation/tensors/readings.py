"""Settle what each output of a served classifier holds, from a sample of its answers."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from tritonproof.core.check_names import CheckName
from tritonproof.core.runner import DeclaredRunner
from tritonproof.errors import InputError, RequestFailed
from tritonproof.tasks.base import TensorTask
from tritonproof.tasks.finishing.classes import IGNORED, ClassOutputs, Options, with_readings
from tritonproof.tensors import DYNAMIC, Array, Arrays, Signature, TensorInfo, as_text
from tritonproof.validation.run import Run
from tritonproof.validation.tensors.codec_advice import codec_advice
from tritonproof.validation.tensors.data import batches_of
from tritonproof.validation.tensors.interface import Interface, without_ignored
from tritonproof.validation.tensors.outputs import Expectation, compare_outputs
from tritonproof.validation.tensors.reference import bound_reference

_SAMPLE_EXAMPLES = 16
_SAMPLE_LENGTHS = (24, 64)
_FORM = 1e6


@dataclass(frozen=True)
class ReadingChooser:
    """Asks a deployment a few times, and picks the reading that its values fit."""

    run: Run
    model: DeclaredRunner
    task: TensorTask
    classes: ClassOutputs

    def signature(self) -> Signature:
        """Return the model's signature, with each output's reading and number of classes."""
        offered = without_ignored(self.model.signature, self.run)
        if all(map(self._is_settled, self._options(offered))):
            return offered
        try:
            answers = [answer for _, answer in self._sample]
        except RequestFailed:
            # The checks will meet the same error, and report it.
            return offered
        given = [info for info in offered.outputs if all(info.name in a for a in answers)]
        sized = {info.name: self._with_width(info, answers[0][info.name]) for info in given}
        offered = with_readings(offered, sized)
        chosen = {
            each.info.name: replace(each.info, reading=self._choose(each, offered))
            for each in self._options(offered)
            if each.readings and each.info.name in sized
        }
        return with_readings(offered, chosen)

    def _options(self, offered: Signature) -> list[Options]:
        name_map = self.run.name_map
        return self.classes.options(offered, name_map, self.task.input_ports(offered, name_map))

    def _is_settled(self, options: Options) -> bool:
        is_sure = options.readings == ("logits",) and options.is_named
        return is_sure or not options.readings

    @cached_property
    def _unread(self) -> Interface:
        """How the model is spoken to until its outputs have been read."""
        return Interface.of(self.run, self.model.signature)

    @cached_property
    def _sample(self) -> list[tuple[Arrays, Arrays]]:
        """Some requests in the task's names, and their answers in the deployment's."""
        binding = self._unread.binding
        codec = self._unread.codec
        requests = [each.inputs for each in batches_of(codec, self.run.examples[:_SAMPLE_EXAMPLES])]
        sample = [(inputs, self.model.run(binding.outgoing(inputs))) for inputs in requests]
        space = codec.space(np.random.default_rng(0))
        probes = [space.varied_batch(4, length) for length in _SAMPLE_LENGTHS]
        if self.classes.per_token:
            # The ways to part words differ only on odd characters.
            probes += [
                each.inputs for each in space.shape_probes().get(CheckName.PREPROCESSING, ())
            ]
        for inputs in probes:
            with suppress(RequestFailed):
                sample.append((inputs, self.model.run(binding.outgoing(inputs))))
        return sample

    def _with_width(self, info: TensorInfo, values: Array) -> TensorInfo:
        """Fill in a last axis that the config leaves free, unless it is that of the rows."""
        others = bool(self.model.signature.max_batch_size) + self.classes.per_token
        if info.shape[-1:] != (DYNAMIC,) or not others < len(info.shape) == values.ndim:
            return info
        is_rows = len(info.shape) == 1 and self._unread.binding.capacity.max_rows > 1
        return info if is_rows else replace(info, shape=(*info.shape[:-1], values.shape[-1]))

    def _choose(self, options: Options, offered: Signature) -> str:
        info = options.info
        values = [answer[info.name] for _, answer in self._sample]
        if info.name in self.classes.pinned:
            return options.readings[0]
        fits = self._fits(values)
        plausible = [reading for reading in options.readings if fits(reading)]
        if not plausible and options.is_named and info.datatype == "BYTES":
            raise self._unreadable(info, values[0])
        if not plausible:
            return options.readings[0] if options.is_named else IGNORED
        if len(plausible) == 1 or self.run.golden_only or not self.run.model_reference:
            return plausible[0]
        # Of several that fit, the one nearest to the reference is taken.
        return min(plausible, key=lambda each: self._distance(replace(info, reading=each), offered))

    def _fits(self, values: Sequence[Array]) -> Callable[[str], bool]:
        # One right answer is enough: the others may be the very fault.
        return lambda reading: any(self.classes.could_be(reading, each) for each in values)

    def _distance(self, info: TensorInfo, offered: Signature) -> float:
        """Say how far the sample is from the reference, if this output is read in that way."""
        others = {each.name: replace(each, reading=IGNORED) for each in offered.outputs}
        return distance(self.run, with_readings(offered, others | {info.name: info}), self._sample)

    def _unreadable(self, info: TensorInfo, values: Array) -> InputError:
        shown = next(iter(as_text(values).ravel().tolist()), "")
        return InputError(
            f"Cannot read the output '{info.name}': {shown!r:.60} is none of the model's labels "
            f"({', '.join(self.classes.names[:4]):.80}), and no list of them in JSON. Give the "
            "served names as 'id2label' under 'config_overrides' in a spec, or leave the output "
            f"out with --ignore {info.name}.\n{codec_advice(self.task, self.model.signature)}"
        )


def distance(run: Run, signature: Signature, sample: Sequence[tuple[Arrays, Arrays]]) -> float:
    """Say how far some answers are from the reference's, under that reading of the signature."""
    interface = Interface.of(run, signature)
    binding = interface.binding
    codec = interface.codec
    runner = bound_reference(run, interface.task, binding, codec).runner
    total = 0.0
    for inputs, answer in sample:
        with suppress(RequestFailed):
            own = Expectation(runner.run(inputs), codec.significant(inputs), codec.server_pads)
            errors = compare_outputs(own, binding.incoming(answer))
            total += sum(float(gaps.max(initial=0)) for gaps in errors.gaps.values())
            # A problem of form counts for more than any one wrong value would.
            total += _FORM * (not errors.served)
            total += bool(errors.problem)
    return total
