"""A tagger that takes raw text, and may give entities beside or in place of its tokens' tags."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tritonproof.core.runner import FunctionRunner, Runner
from tritonproof.tasks.finishing.codec import LOGITS
from tritonproof.tasks.finishing.entities import GROUPINGS, TokenisedText
from tritonproof.tasks.text.entity_finder import EntityFinder
from tritonproof.tasks.text.raw_text import TextCodec
from tritonproof.tensors import Arrays, alternatives_of


@dataclass(frozen=True)
class TaggedWindow(TokenisedText):
    """One of the model's rows for a text."""

    # All of the text, for a deployment whose entities may lie past this row.
    whole: TokenisedText
    # Whether some of the text is in no row.
    is_cut: bool


@dataclass
class TaggerCodec(TextCodec):
    """Gives the logits of each text's first window, and the entities of all its windows."""

    config: Any = None

    def adapt(self, runner: Runner) -> Runner:
        ports = [port for port in self.binding.output_ports if port.reading in GROUPINGS]
        tie = self.binding.precision.near_tie

        def run(inputs: Arrays) -> Arrays:
            logits = iter(runner.run(self.prepare(inputs))[LOGITS])
            texts = self.rows_in(inputs)
            rows = [[(window, next(logits)) for _, window in self.tokenise(row)] for row in texts]
            outputs = {LOGITS: np.stack([windows[0][1] for windows in rows])}
            for port in ports:
                finder = EntityFinder(
                    GROUPINGS[str(port.reading)], self.config, self.tokenizer, tie
                )
                answers = [
                    finder.answer(
                        text, [(w.encoding, own[: len(w.encoding)]) for w, own in windows]
                    )
                    for (text, _), windows in zip(texts, rows, strict=True)
                ]
                shown, right = np.array(answers).T
                outputs |= {port.name: shown, alternatives_of(port.name): right}
            return outputs

        return FunctionRunner(run)
