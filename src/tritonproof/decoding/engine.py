"""Generate tokens from prompts, with batching, stopping and streaming."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from . import beams, choosing
from .audio import log_mel, read_audio
from .graphs import Batch, Graphs
from .settings import (
    FILTERS_FILE,
    TOKENIZER_FILE,
    BadRequest,
    Facts,
    Settings,
    is_list_of,
)
from .spelling import Speller, before_stop

# Rows times their longest length. It bounds the cache of one batch.
_BATCH_TOKENS = 16_384


@dataclass(eq=False)
class Row:
    """One prompt, and what has been generated for it so far."""

    prompt: list[int]
    settings: Settings
    # Its place in its request, so that equal prompts with one seed give different samples.
    place: int = 0
    # For a sound, its features stand in for the prompt, which is empty.
    features: Any = None
    tokens: list[int] = field(default_factory=list)
    logprobs: list[Any] = field(default_factory=list)
    prompt_logprobs: list[Any] = field(default_factory=list)
    text: str = ""
    # "end", "stop" or "length"; or "error", and then `text` says why.
    finish_reason: str | None = None

    def __post_init__(self) -> None:
        seed = self.settings.seed
        self.random = np.random.default_rng(None if seed is None else [seed, self.place])

    @property
    def budget(self) -> int:
        return len(self.settings.forced_token_ids) or self.settings.max_new_tokens

    @property
    def settled_text(self) -> str:
        """The text without an ending that may yet become a stop string or a whole character."""
        text = self.text if self.finish_reason else self.text.rstrip("\ufffd")
        stops = () if self.finish_reason else self.settings.stop
        held = (n for stop in stops for n in range(len(stop)) if text.endswith(stop[:n]))
        return text[: len(text) - max(held, default=0)]

    def details(self) -> dict[str, Any]:
        """Return the row's ids, logprobs and finish reason, for the `details` output."""
        return {
            "prompt_token_ids": self.prompt or None,
            "token_ids": self.tokens,
            "finish_reason": self.finish_reason,
            "logprobs": self.logprobs if self.settings.logprobs else None,
            "prompt_logprobs": self.prompt_logprobs or None,
        }


class Engine:
    """Generates text with the graphs and the tokenizer in one version's folder."""

    def __init__(
        self, folder: Path, devices: Sequence[str] = ("cpu",), threads: int = 0, tf32: bool = False
    ) -> None:
        self._facts = Facts.read(folder)
        self._graphs = Graphs(folder, devices, threads, tf32)
        self._tokenizer = Tokenizer.from_file(str(folder / TOKENIZER_FILE))
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._speller = Speller(self._tokenizer, self._facts)
        if self._facts.audio:
            self._filters = np.load(folder / FILTERS_FILE)
        elif self._facts.max_input:
            self._tokenizer.enable_truncation(self._facts.max_input)

    def accept(self, prompt: object, settings: Settings, place: int = 0) -> Row:
        """Return a row for a prompt, which is text, ids or an audio file. Raises BadRequest."""
        facts = self._facts
        if not all(0 <= token < facts.vocabulary for token in settings.forced_token_ids):
            raise BadRequest(f"token ids run from 0 to {facts.vocabulary - 1}")
        if facts.audio:
            return self._accept_sound(prompt, settings, place)
        ids: Any = (
            self._tokenizer.encode(facts.prefix + prompt).ids if isinstance(prompt, str) else prompt
        )
        if not is_list_of(int, ids) or not ids:
            raise BadRequest("the prompt holds no tokens")
        if not all(0 <= token < facts.vocabulary for token in ids):
            raise BadRequest(f"token ids run from 0 to {facts.vocabulary - 1}")
        row = Row(list(ids), settings, place)
        held = 1 if facts.has_encoder else len(ids)
        if held + row.budget > facts.context or len(ids) > (facts.max_input or facts.context):
            raise BadRequest(
                f"{len(ids)} prompt tokens and {row.budget} new ones do not fit in {facts.context}"
            )
        return row

    def _accept_sound(self, content: Any, settings: Settings, place: int) -> Row:
        facts = self._facts
        assert facts.audio
        assert facts.max_input
        try:
            samples = read_audio(content, facts.audio.rate, facts.max_input / facts.audio.rate)
        except ValueError as error:
            raise BadRequest(str(error)) from error
        features = log_mel(samples, self._filters, facts.audio.hop, facts.max_input)
        row = Row([], settings, place, features)
        if 1 + row.budget > facts.context:
            raise BadRequest(f"{row.budget} new tokens do not fit in {facts.context}")
        return row

    def run(self, rows: Sequence[Row]) -> Iterator[Row]:
        """Decode the rows, and yield each one whenever it has grown or ended."""
        for group in self._groups(rows):
            try:
                yield from self._decode(group)
            except Exception as error:  # ONNX Runtime's errors share no base class.
                for row in (row for row in group if not row.finish_reason):
                    if len(group) > 1 and not row.tokens:
                        row.prompt_logprobs.clear()
                        yield from self.run([row])
                    else:
                        row.finish_reason = "error"
                        row.text = str(error)
                        yield row

    def _groups(self, rows: Sequence[Row]) -> Iterator[list[Row]]:
        group: list[Row] = []
        for row in sorted(rows, key=lambda row: len(row.prompt)):
            if _searches(row):
                yield [row]
                continue
            longest = len(row.prompt) + max(each.budget for each in (row, *group))
            longest += 0 if row.features is None else row.features.shape[1]
            too_long = longest > self._facts.context and not self._facts.has_encoder
            if group and (too_long or (len(group) + 1) * longest > _BATCH_TOKENS):
                yield group
                group = []
            group.append(row)
        if group:
            yield group

    def _decode(self, rows: list[Row]) -> Iterator[Row]:
        prompts = [row.features if self._facts.audio else row.prompt for row in rows]
        batch = Batch(self._graphs, prompts, self._facts.start_id, self._facts.rope_switch)
        logits = self._prefill(batch, rows)
        if _searches(rows[0]):
            [row] = rows
            beam = beams.search(batch, logits, row.prompt, row.settings, self._facts, self._speller)
            row.tokens = list(beam.tokens)
            row.logprobs = list(beam.logprobs)
            self._settle(row)
            yield row
            return
        while True:
            for row, own in zip(rows, logits, strict=True):
                self._advance(row, own)
                yield row
            going = [index for index, row in enumerate(rows) if not row.finish_reason]
            if not going:
                return
            batch.take(going)
            rows = [rows[index] for index in going]
            logits = batch.step([row.tokens[-1] for row in rows])

    def _prefill(self, batch: Batch, rows: list[Row]) -> Any:
        scored = [row.settings.prompt_logprobs and not self._facts.has_encoder for row in rows]
        for logits, real in batch.prefill(every_position=any(scored)):
            for index in np.flatnonzero(scored):
                row = rows[index]
                following = row.prompt[len(row.prompt_logprobs) + 1 :]
                for own, token in zip(logits[index, real[index]], following, strict=False):
                    logprobs = choosing.log_softmax(own)
                    row.prompt_logprobs.append(
                        choosing.reported(logprobs, token, max(row.settings.logprobs, 1))
                    )
        return logits[:, -1]

    def _advance(self, row: Row, logits: Any) -> None:
        settings = row.settings
        if not np.isfinite(logits.max()):
            row.finish_reason = "error"
            row.text = "the logits hold NaN or an infinity"
            return
        if settings.forced_token_ids:
            token = settings.forced_token_ids[len(row.tokens)]
        else:
            scores = choosing.constrained(logits, row.prompt, row.tokens, settings, self._facts)
            token = choosing.choose(scores, settings, row.random)
        row.tokens.append(token)
        if settings.logprobs:
            row.logprobs.append(
                choosing.reported(choosing.log_softmax(logits), token, settings.logprobs)
            )
        self._settle(row)

    def _settle(self, row: Row) -> None:
        free = not row.settings.forced_token_ids
        row.text = self._speller.text_of(row.prompt, row.tokens)
        if free and (cut := before_stop(row.text, row.settings.stop)) is not None:
            row.finish_reason = "stop"
            row.text = cut
        elif free and row.tokens[-1] in self._facts.end_ids:
            row.finish_reason = "end"
        elif free and self._speller.completes_stop_string(row.prompt, row.tokens):
            row.finish_reason = "stop"
        elif len(row.tokens) == row.budget:
            row.finish_reason = "length"


def _searches(row: Row) -> bool:
    return row.settings.num_beams > 1 and not row.settings.forced_token_ids
