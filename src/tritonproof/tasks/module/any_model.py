"""The task of a transformers model that suits no other: its output tensors are compared."""

from inspect import signature
from typing import Any

import numpy as np

from tritonproof.data.arrays import read_arrays
from tritonproof.errors import InputError, RequestFailed
from tritonproof.files import fingerprint
from tritonproof.models.checkpoint import Checkpoint
from tritonproof.models.flat_module import FlatModule
from tritonproof.models.library_errors import loading
from tritonproof.models.module_source import checked_inputs
from tritonproof.models.processors import feature_extractor, has_processor, joint_processor
from tritonproof.models.skeleton import usable_length
from tritonproof.runners.torch_runner import TorchRunner
from tritonproof.spec import Spec
from tritonproof.tasks.audio.extractor import Extractor
from tritonproof.tasks.audio.sounds import made_up_sound
from tritonproof.tasks.module.task import ModuleTask
from tritonproof.tasks.sample_text import random_text
from tritonproof.tasks.text.plain_tokenizer import tokenizer_of
from tritonproof.tasks.vision.image_processor import ImageProcessor
from tritonproof.tasks.vision.images import PIXELS, made_up_picture
from tritonproof.tensors import Arrays, take_rows

_ROWS = 4
_TOKENS = 16
# Unlike the number of rows in any trial, so that the two cannot be mistaken.
_CHOICES = 4
_TOKEN_INPUTS = ("input_ids", "attention_mask", "token_type_ids")


class AnyModel(ModuleTask):
    """Treats the model as a plain module, whose example inputs come from its own processor."""

    name = "tensor-comparison"
    has_attention_kernels = True
    checkpoint: Any

    def __init__(self, checkpoint: Checkpoint, spec: Spec) -> None:
        self.checkpoint = checkpoint
        self._class = checkpoint.own_class()
        if self._class == "AutoModel" and checkpoint.architectures and not checkpoint.is_headless:
            raise InputError(
                f"{checkpoint.label} is a {checkpoint.architectures[0]}, which transformers does "
                "not have, so its head would be left out. Give its --task, or name a factory that "
                "returns the model and its example inputs, as in model.py:build."
            )
        self._kept: list[str] | None = None
        given = spec.example_inputs
        self._inputs = checked_inputs(read_arrays(given)) if given else self._made_up_inputs()
        self._kept = self._outputs_by_row()
        checkpoint.warnings.append(
            f"No task is known for {self._class}, so only its output tensors are compared."
        )
        super().__init__(checkpoint, spec)  # type: ignore[arg-type]

    @classmethod
    def suits(cls, checkpoint: Checkpoint) -> bool:
        return bool(checkpoint.architectures)

    @property
    def identity(self) -> str | None:
        own = self.checkpoint.identity
        shapes = {name: array.shape for name, array in self._inputs.items()}
        return own and fingerprint([own, self._class, shapes, self._kept])

    def load(self, attention: str | None = None, precision: str = "fp32") -> Any:
        return FlatModule(
            self.checkpoint.load(self._class, attention, precision), False, self._kept
        )

    def skeleton(self) -> Any:
        return FlatModule(self.checkpoint.skeleton(self._class), False, self._kept)

    def _example_arrays(self) -> tuple[Arrays, bool]:
        return self._inputs, False

    def _dynamic_axes(self) -> dict[str, dict[int, str]]:
        inputs = self._inputs
        heard = {name for name in ("input_values", "attention_mask") if "input_values" in inputs}
        # A prompt that holds a picture's tokens cannot be cut.
        is_plain = not hasattr(self.checkpoint.config, "image_token_id")
        free = heard or set(_TOKEN_INPUTS if "input_ids" in inputs and is_plain else ())
        own = {name: {inputs[name].ndim - 1: "length"} for name in inputs if name in free}
        return self._spec.dynamic_axes or own

    def _outputs_by_row(self) -> list[str]:
        """Leave out what is no answer to one row: caches, losses, and tables of all pairs."""
        runner = TorchRunner(self.load, None, "fp32", "cpu")
        count = len(next(iter(self._inputs.values())))
        try:
            two, three = (
                runner.run(take_rows(self._inputs, [row % count for row in range(rows)]))
                for rows in (2, 3)
            )
        except RequestFailed as error:
            raise InputError(
                f"{self.checkpoint.label} does not run on {', '.join(self._inputs)} alone: "
                f"{error}. Save a batch of all its inputs as an .npz, and give --example-inputs."
            ) from error
        return [
            name
            for name, array in two.items()
            if array.shape[:1] == (2,) and three[name].shape == (3, *array.shape[1:])
        ]

    def _made_up_inputs(self) -> Arrays:
        checkpoint = self.checkpoint
        skeleton = checkpoint.skeleton(self._class)
        taken = signature(skeleton.forward).parameters
        random = np.random.default_rng(0)
        inputs: Arrays = {}
        if "input_ids" in taken:
            inputs |= self._tokens(random, min(_TOKENS, usable_length(skeleton)))
        if PIXELS in taken:
            inputs |= self._pictures(random)
        if {"input_values", "input_features"} & taken.keys() and has_processor(checkpoint):
            extractor = Extractor(feature_extractor(checkpoint), masks=False)
            inputs |= extractor.inputs([made_up_sound(random, 8000, 16_000) for _ in range(_ROWS)])
        if "decoder_input_ids" in taken:
            inputs["decoder_input_ids"] = random.integers(1, 10, (_ROWS, 5))
        inputs = {name: array for name, array in inputs.items() if name in taken}
        if not inputs:
            raise InputError(
                f"No processor makes the inputs of {self._class} ({', '.join(list(taken)[:4])}). "
                "Save a batch of them as an .npz, and give --example-inputs."
            )
        return inputs

    def _tokens(self, random: Any, length: int) -> Arrays:
        has_choices = self._class.endswith("ForMultipleChoice")
        shape = (_ROWS, _CHOICES, length) if has_choices else (_ROWS, length)
        texts = [random_text(2 * length, random) for _ in range(np.prod(shape[:-1]))]
        tokenizer = tokenizer_of(self.checkpoint)
        with loading("the tokenizer", self.checkpoint.label):
            made = tokenizer(texts, truncation=True, max_length=length, return_tensors="np")
        return {name: np.reshape(made[name], shape) for name in _TOKEN_INPUTS if name in made}

    def _pictures(self, random: Any) -> Arrays:
        """A model that reads a picture inside its prompt needs both from one processor."""
        checkpoint = self.checkpoint
        pictures = [made_up_picture(random) for _ in range(_ROWS)]
        joint = hasattr(checkpoint.config, "image_token_id") and joint_processor(checkpoint)
        if not (mark := getattr(joint, "image_token", None)):
            processor = ImageProcessor.of(checkpoint)
            return {PIXELS: np.stack([processor.pixels(picture) for picture in pictures])}
        with loading("the processor", checkpoint.label):
            texts = [f"{mark} What is in the picture?"] * _ROWS
            made = joint(images=[[each] for each in pictures], text=texts, return_tensors="np")  # type: ignore[operator]
        return {name: np.asarray(array) for name, array in made.items()}
