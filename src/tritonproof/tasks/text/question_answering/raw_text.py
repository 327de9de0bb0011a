"""A deployment that takes raw text, and returns logits, the answer, or both."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from tritonproof.precisions import PRECISIONS
from tritonproof.runners import Runner
from tritonproof.tasks.codec import BatchTraits, EncodedRow, InputSpace, Probe, Random
from tritonproof.tasks.sample_text import random_text
from tritonproof.tasks.text.question_answering.examples import Question
from tritonproof.tasks.text.question_answering.spans import END, START, SpanPicker
from tritonproof.tasks.text.question_answering.windows import ContextWindow, WindowSplitter
from tritonproof.tasks.text.tokens import TokenLayout
from tritonproof.tensors import Array, Arrays, Capacity, alternatives_of

QUESTION, CONTEXT, ANSWER = "question", "context", "answer"

# Text cut from the middle of a word can take a few more tokens than it did in place.
_RETOKENISING_SLACK = 8
_ODDITIES: Mapping[str, Callable[[str], str]] = {
    "upper case": str.upper,
    "a leading space": lambda text: f" {text}",
    "a final newline": lambda text: f"{text}\n",
    "tabs and double spaces": lambda text: text.replace(" ", "\t", 2).replace(" ", "  ", 2),
    "accents": lambda text: f"Ångström café naïve Straße {text}",
    "other scripts": lambda text: f"東京 Москва Αθήνα 🚂 {text}",
    "quotes and markup": lambda text: f'"it\'s" <b>&amp;</b> \\n 1,234.5% {text}',
}


@dataclass
class RawTextCodec:
    """Sends the question and its context as text.

    With logits, each window's text is a row of its own, since a server's truncation is its secret.
    """

    layout: TokenLayout
    splitter: WindowSplitter
    picker: SpanPicker
    capacity: Capacity
    outputs: tuple[str, ...]
    precision: str
    # Whether the user's data calls for "no answer". If not, a server may or may not give it.
    must_abstain: bool
    # Whether probes may be longer than one window.
    unbounded: bool
    can_pad: bool = True
    server_pads: bool = True

    def encode(self, examples: Sequence[Question]) -> list[EncodedRow]:
        rows = []
        for index, example in enumerate(examples):
            for context in self._pieces(example):
                window = self.splitter.windows(example.question, context)[0]
                texts = {QUESTION: np.array(example.question), CONTEXT: np.array(context)}
                rows.append(EncodedRow(index, window.size, texts, window))
        return rows

    def collate(self, rows: Sequence[EncodedRow]) -> Arrays:
        return self.capacity.fill(
            {name: np.stack([row.arrays[name] for row in rows]) for name in (QUESTION, CONTEXT)}
        )

    def significant(self, inputs: Arrays) -> Array:
        sizes = np.array([windows[0].size for windows in self.windows(inputs)])
        return np.arange(sizes.max()) < sizes[:, None]

    def predict(
        self, example: Question, rows: Sequence[EncodedRow], outputs: Sequence[Arrays]
    ) -> str:
        if START not in self.outputs:
            return str(outputs[0][ANSWER])
        return self.picker.answers([row.detail for row in rows], outputs, example.version_2)[0]

    def adapt(self, runner: Runner) -> Runner:
        return _RawTextRunner(self, runner)

    def space(self, random: Random) -> InputSpace:
        return _RawTextSpace(self, random)

    def traits(self, inputs: Arrays) -> BatchTraits:
        sizes = [sum(window.size for window in windows) for windows in self.windows(inputs)]
        return BatchTraits(len(sizes), max(sizes))

    def shrink(self, inputs: Arrays, fails: Callable[[Arrays], bool]) -> Arrays:
        while max(map(len, inputs[CONTEXT])) > 16:
            halves = np.array([text[: len(text) // 2 + 1] for text in inputs[CONTEXT]])
            if not fails(inputs | {CONTEXT: halves}):
                break
            inputs = inputs | {CONTEXT: halves}
        return inputs

    def culprit(self, inputs: Arrays) -> str | None:
        return None

    def windows(self, inputs: Arrays) -> list[list[ContextWindow]]:
        """Return the windows that the reference makes of each row."""
        pairs = zip(inputs[QUESTION].tolist(), inputs[CONTEXT].tolist(), strict=True)
        kept = 1 if START in self.outputs else None
        return [self.splitter.windows(*pair)[:kept] for pair in pairs]

    def _pieces(self, example: Question) -> list[str]:
        windows = self.splitter.windows(example.question, example.context, _RETOKENISING_SLACK)
        if START not in self.outputs or len(windows) == 1:
            return [example.context]
        return [example.context[w.offsets[0, 0] : w.offsets[-1, 1]] for w in windows]


@dataclass(frozen=True)
class _RawTextRunner:
    codec: RawTextCodec
    inner: Runner

    def run(self, inputs: Arrays) -> Arrays:
        codec = self.codec
        by_row = codec.windows(inputs)
        logits = self.inner.run(codec.layout.collate([w.arrays for ws in by_row for w in ws]))
        outputs = {name: logits[name] for name in (START, END) if name in codec.outputs}
        if ANSWER in codec.outputs:
            each = ({START: s, END: e} for s, e in zip(logits[START], logits[END], strict=True))
            answers = [self._right_answers(ws, [next(each) for _ in ws]) for ws in by_row]
            outputs[ANSWER] = np.array([texts[0] for texts in answers])
            outputs[alternatives_of(ANSWER)] = np.array([json.dumps(texts) for texts in answers])
        return outputs

    def _right_answers(self, windows: list[ContextWindow], logits: list[Arrays]) -> list[str]:
        codec = self.codec
        return [
            text
            for abstain in ((True,) if codec.must_abstain else (False, True))
            for text in codec.picker.answers(
                windows, logits, abstain, PRECISIONS[codec.precision].near_tie
            )
        ]


@dataclass(frozen=True)
class _RawTextSpace(InputSpace):
    coverage_check: ClassVar[str] = "vocabulary"
    codec: RawTextCodec
    random: Random

    @property
    def max_length(self) -> int:
        return self.codec.splitter.length

    def batch(self, rows: int, length: int, change: Callable[[str], str] = str) -> Arrays:
        def text(words: int) -> str:
            return change(random_text(words, self.random))

        questions = [
            Question("", text(3), text(length * 2 // 3))
            for _ in range(min(rows, self.codec.capacity.max_rows))
        ]
        return self.codec.collate([self.codec.encode([question])[0] for question in questions])

    @property
    def longest_accepted(self) -> int | None:
        return None if self.codec.unbounded else self.max_length

    def shape_probes(self) -> Mapping[str, list[Probe]]:
        longest = self.max_length * (3 if self.codec.unbounded else 1)
        sizes = sorted({1, 8, 32, self.max_length // 2, self.max_length, longest})
        texts = [self.batch(1, size) for size in sizes]
        return {
            "lengths": [Probe(f"length {self.codec.traits(each).length}", each) for each in texts]
        }

    def coverage_probes(self) -> tuple[list[Probe], str]:
        probes = [Probe(label, self.batch(2, 12, change)) for label, change in _ODDITIES.items()]
        return probes, f"text with {', '.join(_ODDITIES)}"
