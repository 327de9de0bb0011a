"""The scripts of a raw export that takes text."""

import copy
from dataclasses import replace
from typing import Any

import numpy as np

from tritonproof.core.binding import LENGTH
from tritonproof.errors import InputError
from tritonproof.exporters.raw.steps import (
    Postprocessing,
    Preprocessing,
    RawSteps,
    class_finishing,
    column,
    plain_finishing,
    score_function,
    vector_finishing,
)
from tritonproof.processing.answers import PickAnswer, SplitPassage
from tritonproof.processing.entities import GroupEntities, SplitText
from tritonproof.processing.text import FillMask, Tokenise, padded
from tritonproof.runners.torch_runner import TorchRunner
from tritonproof.tasks.text.feature_extraction import FeatureExtraction
from tritonproof.tasks.text.fill_mask import MaskFilling
from tritonproof.tasks.text.question_answering.raw_text import ANSWER, CONTEXT, QUESTION, SPAN_LOGIT
from tritonproof.tasks.text.question_answering.task import QuestionAnswering
from tritonproof.tasks.text.text_requests import TEXT, TEXT_PAIR
from tritonproof.tasks.text.text_task import TextTask
from tritonproof.tasks.text.token_classification import TokenClassification
from tritonproof.tasks.text.token_task import TokenTask
from tritonproof.tasks.text.tokens import IDS, MASK, TYPES
from tritonproof.tensors import DYNAMIC, Arrays, TensorInfo

# A script makes this many windows of one request, or more if they hold no more tokens than this.
_MAX_WINDOWS = 64
_WINDOWED_TOKENS = 8192
# Padding is harmless if it moves no output by more than this share of the largest.
_PADDING_SHARE = 1e-4
_TRIAL_TEXTS = ("It is a Test, of the café", " the  end.", "a")
_CROSS_ENCODER_FUNCTIONS = {"Identity": "none", "Sigmoid": "sigmoid"}


def steps_for(task: TokenTask) -> RawSteps:
    """Return the steps before and after the network."""
    if isinstance(task, QuestionAnswering):
        return _answering(task)
    if isinstance(task, TokenClassification):
        return _tagging(task)
    assert isinstance(task, TextTask)
    if isinstance(task, FeatureExtraction):
        return _tokenising(task, prompt=task.sentence_config.prompt), vector_finishing()
    if isinstance(task, MaskFilling):
        outputs = [column("label"), column("score", "FP32")]
        script = FillMask(task.spellings, task.mask_id)
        # The logits of every token would take far longer to fetch than to compute.
        after = Postprocessing(script, outputs, also_takes=[IDS], hides_errors=False)
        return _tokenising(task), after

    before = _tokenising(task)
    pair = column(TEXT_PAIR, optional=not task.takes_pairs)
    before = replace(before, inputs=[*before.inputs, pair])
    if task.classes:
        return before, class_finishing(task.classes.names, _score_function(task))
    return before, plain_finishing(task.outputs)


def _tokenising(task: TextTask, prompt: str = "") -> Preprocessing:
    # A client finds each token's outputs by counting from the left.
    is_per_token = any(LENGTH in port.axes for port in task.outputs)
    side = _harmless_padding(task, ("right",) if is_per_token else ("right", "left"))
    script = Tokenise(
        _definition(task),
        task.layout.pad_id,
        task.text_limit,
        task.tokenizer.truncation_side,
        prompt,
        side or "right",
    )
    for text in _TRIAL_TEXTS:
        made = script({TEXT: np.array([text.encode()], object)})[IDS][0]
        if not np.array_equal(made, task.text_row((text, None))[0][IDS]):
            cause = "its chat_template" if task.tokenizer.chat_template else "its tokenizer"
            raise InputError(
                f"{task.checkpoint.label} prepares text in a way that no script is known to match, "
                f"because of {cause}. Leave out --interface raw."
            )
    return Preprocessing(script, [column(TEXT)], ["tokenizers"], max_rows=None if side else 1)


def _tagging(task: TokenClassification) -> RawSteps:
    script = SplitText(
        _definition(task),
        task.layout.pad_id,
        task.tokenizer.unk_token_id,
        task.text_limit,
        task.tokenizer.truncation_side,
        task.stride,
        _most_windows(task.text_limit),
    )
    extras = [column("word_starts", "INT64", DYNAMIC), *_window_columns()]
    after = Postprocessing(GroupEntities(task.labels.names), [column("entities")], ["tokenizers"])
    return _windowing(task, script, [column(TEXT)], extras), after


def _answering(task: QuestionAnswering) -> RawSteps:
    splitter = task.splitter(task.layout)
    script = SplitPassage(
        _definition(task),
        task.layout.pad_id,
        task.tokenizer.cls_token_id,
        splitter.length,
        splitter.stride,
        splitter.max_question,
        _most_windows(splitter.length),
    )
    extras = [*_window_columns(), column("null_position", "INT64")]
    options = task.options
    picker = PickAnswer(options.max_answer_length, task.abstains, options.null_threshold)
    # With windows, the network has other rows than the request, so only the score can show.
    outputs = [column(ANSWER), column(SPAN_LOGIT, "FP32")]
    after = Postprocessing(picker, outputs, ["tokenizers"], hides_errors=False)
    return _windowing(task, script, [column(QUESTION), column(CONTEXT)], extras), after


def _most_windows(length: int | None) -> int:
    return max(_MAX_WINDOWS, _WINDOWED_TOKENS // (length or _WINDOWED_TOKENS))


def _window_columns() -> list[TensorInfo]:
    return [column("offsets", "INT64", DYNAMIC, 2), column("passage"), column("owner", "INT64")]


def _windowing(
    task: TokenTask, script: Any, inputs: list[TensorInfo], extras: list[TensorInfo]
) -> Preprocessing:
    rows = None if _harmless_padding(task, ("right",)) else 1
    return Preprocessing(script, inputs, ["tokenizers"], extras, rows, script.max_windows)


def _definition(task: TokenTask) -> str:
    """Return the tokenizer as JSON, for a script that has only the `tokenizers` library."""
    if not task.tokenizer.is_fast:
        raise InputError("A script needs a fast tokenizer. Leave out --interface raw.")
    backend = copy.deepcopy(task.tokenizer.backend_tokenizer)
    # transformers leaves the settings of its last call in there.
    backend.no_padding()
    backend.no_truncation()
    return str(backend.to_str())


def _harmless_padding(task: TokenTask, sides: tuple[str, ...]) -> str | None:
    """Return the first side on which padding leaves the model's answer as it is, or None."""
    runner = TorchRunner(task.load, None, "fp32", "cpu")
    # A convolution reaches the padding only from a token that is near it.
    rows = [task.tokenizer(text)[IDS][: task.layout.max_length // 2] for text in _TRIAL_TEXTS]
    width = 2 * max(map(len, rows))

    def run(ids: list[int], side: str, width: int) -> Arrays:
        blank = [0] * width
        inputs = {
            IDS: padded([ids, blank], task.layout.pad_id, side)[:1],
            MASK: padded([[1] * len(ids), blank], 0, side)[:1],
        }
        if task.layout.type_count:
            inputs[TYPES] = np.zeros_like(inputs[IDS])
        given = runner.run(inputs)
        return {
            port.name: given[port.name][:, : len(ids)] if LENGTH in port.axes else given[port.name]
            for port in task.outputs
        }

    def is_harmless(ids: list[int], side: str) -> bool:
        alone = run(ids, side, len(ids))
        filled = run(ids, side, width)
        bounds = {name: _PADDING_SHARE * np.abs(array).max() for name, array in alone.items()}
        return all(np.abs(filled[name] - alone[name]).max() <= bounds[name] for name in alone)

    return next((side for side in sides if all(is_harmless(ids, side) for ids in rows)), None)


def _score_function(task: TextTask) -> str:
    """A cross-encoder's own files may name the function, and its library then applies that."""
    config = task.checkpoint.config
    own_file = task.checkpoint.json_file("config_sentence_transformers.json") or {}
    named = (
        own_file.get("activation_fn")
        or getattr(config, "sentence_transformers", {}).get("activation_fn")
        or getattr(config, "sbert_ce_default_activation_function", None)
    )
    if not named:
        return score_function(config)
    if function := _CROSS_ENCODER_FUNCTIONS.get(named.rpartition(".")[2]):
        return function
    raise InputError(
        f"No script applies the activation_fn of {task.checkpoint.label}, which is {named}. "
        "Leave out --interface raw."
    )
