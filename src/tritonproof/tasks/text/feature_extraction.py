"""The feature-extraction task, which turns each text into one embedding."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from tritonproof.core.binding import BATCH, LENGTH, Binding, Port
from tritonproof.core.runner import FunctionRunner, Runner
from tritonproof.data.records import Record
from tritonproof.files import fingerprint
from tritonproof.models.checkpoint import Checkpoint
from tritonproof.models.pooling import EMBEDDING, HIDDEN, SentenceEncoder
from tritonproof.models.preprocessor_files import PreprocessorFiles
from tritonproof.models.sentence_files import SentenceConfig
from tritonproof.models.sentence_library import (
    LibraryEncoder,
    open_sentence_model,
    sentence_features,
)
from tritonproof.spec import Spec
from tritonproof.tasks.codec import Codec, CodecWrapper
from tritonproof.tasks.embeddings import Embedding, embedding_agreement, names_an_embedding
from tritonproof.tasks.text.plain_tokenizer import tokenizer_of
from tritonproof.tasks.text.text_requests import Texts
from tritonproof.tasks.text.text_task import Text, TextTask
from tritonproof.tasks.text.tokens import IDS, MASK, TYPES
from tritonproof.tensors import Array, Arrays, Signature, alternatives_of

_POOLING_WORDS = {
    "mean": "the mean",
    "cls": "the first token",
    "max": "the maximum",
    "lasttoken": "the last token",
}


_STATES = Port(HIDDEN, "float", axes=(BATCH, LENGTH, "features"))
_POOLER = Port("pooler_output", "float", axes=(BATCH, "features"), is_side=True)


@dataclass
class _WithTokenStates(CodecWrapper):
    """Speaks to a deployment that gives each token's state beside a vector for the whole row."""

    def adapt(self, runner: Runner) -> Runner:
        def run(inputs: Arrays) -> Arrays:
            return runner.run(inputs) | {alternatives_of(HIDDEN): inputs[MASK].astype(bool)}

        return self.inner.adapt(FunctionRunner(run))


class FeatureExtraction(TextTask):
    """Embed texts as sentence-transformers would, following the model's own files."""

    name = "feature-extraction"
    auto_class = "AutoModel"
    purpose = "embedding"

    def __init__(self, checkpoint: Checkpoint, spec: Spec) -> None:
        super().__init__(checkpoint, spec)
        config = SentenceConfig.read(checkpoint)
        self.sentence_config = config
        self._max_length = self._max_length or config.max_length or self.tokenizer.model_max_length
        if config.lower_case:
            _add_lower_casing(self.tokenizer)
        self._skipped_tokens = 0 if config.include_prompt else self._prompt_length()
        self.layout = replace(self.layout, least_tokens=self._skipped_tokens + 1)
        if config.prompt:
            checkpoint.warnings.append(
                f"The model's default prompt {config.prompt!r} goes in front of every text. "
                "Callers that send token ids must put it there too."
            )
        self.outputs = (Port(EMBEDDING, "float", axes=(BATCH, "features")),)

    @classmethod
    def suits(cls, checkpoint: Checkpoint) -> bool:
        reads_text = hasattr(checkpoint.config, "vocab_size") and checkpoint.modalities == {"text"}
        return reads_text and (checkpoint.is_headless or bool(checkpoint.file("modules.json")))

    @property
    def identity(self) -> str | None:
        own = self.checkpoint.identity
        return own and fingerprint([own, self.sentence_config.facts, self._skipped_tokens])

    def load(self, attention: str | None = None, precision: str = "fp32") -> Any:
        return SentenceEncoder(
            super().load(attention, precision), self.sentence_config, self._skipped_tokens
        )

    def load_reference(self, attention: str | None = None) -> Any:
        return LibraryEncoder(super().load(attention), self._library)

    def text_row(self, row: Texts) -> tuple[Arrays, object]:
        if row[1] is not None:
            return super().text_row(row)
        features = sentence_features(self._library, row[0], self._settings.max_length)
        ids = features[IDS][0]
        return self._row({IDS: ids.tolist(), TYPES: features.get(TYPES, [ids * 0])[0].tolist()})

    def output_ports(self, offered: Signature, name_map: Mapping[str, str]) -> Sequence[Port]:
        [main] = self.model_outputs(offered, name_map)
        others = [info for info in offered.outputs if info.name not in (main.served, main.name)]
        states = [info.name for info in others if len(info.shape) == 3]
        ports = [main]
        if main.name != HIDDEN and len(states) == 1:
            ports.append(replace(_STATES, served=states[0], is_side=True))
        if any(info.name == _POOLER.name for info in others) and self._has_pooler:
            ports.append(_POOLER)
        return ports

    def codec(self, binding: Binding, examples: Sequence[Any]) -> Codec:
        if HIDDEN not in binding.outputs or len(binding.outputs) == 1:
            return super().codec(binding, examples)
        by_row = tuple(port for port in binding.output_ports if port.name != HIDDEN)
        return _WithTokenStates(super().codec(replace(binding, output_ports=by_row), examples))

    @cached_property
    def _library(self) -> Any:
        # The task's own tokenizer may have been changed to do what the library's files say.
        return open_sentence_model(self.checkpoint, tokenizer_of(self.checkpoint))

    @cached_property
    def _has_pooler(self) -> bool:
        if self._spec.golden_only or isinstance(self.checkpoint, PreprocessorFiles):
            return not self._spec.golden_only
        pooler = getattr(super().load(), "pooler", None)
        return pooler is not None and self.checkpoint.has_trained_pooler

    def skeleton(self) -> Any:
        return SentenceEncoder(super().skeleton(), self.sentence_config, self._skipped_tokens)

    def model_outputs(self, offered: Signature, name_map: Mapping[str, str]) -> Sequence[Port]:
        # Many exports leave the pooling to their callers. The reference then stops there too.
        names = {*(info.name for info in offered.outputs), *name_map, *name_map.values()}
        states = [info.name for info in offered.outputs if len(info.shape) == 3]
        # BERT's `pooler_output` is a vector too, and no embedding, so the name must say.
        vectors = [
            info.name
            for info in offered.outputs
            if info.name not in states and names_an_embedding(info.name)
        ]
        if states and not vectors and EMBEDDING not in names:
            served = states[0] if len(states) == 1 else None
            return (replace(_STATES, served=served),)
        return (replace(self.outputs[0], served=vectors[0] if len(vectors) == 1 else None),)

    def completed(self, inputs: Arrays, outputs: Arrays) -> Arrays:
        if EMBEDDING in outputs or HIDDEN not in outputs:
            return outputs
        return outputs | {EMBEDDING: self._pooling.embed_arrays(outputs[HIDDEN], inputs[MASK])}

    def mistaken_outputs(self, inputs: Arrays, outputs: Arrays) -> Mapping[str, Array]:
        if HIDDEN not in outputs:
            return {}
        hidden = outputs[HIDDEN]
        mask = inputs[MASK]
        inner = mask * np.roll(mask, -1, axis=1) * np.roll(mask, 1, axis=1)
        inner[:, [0, -1]] = 0
        modes = self.sentence_config.modes
        mistakes = {}
        for mode, words in _POOLING_WORDS.items():
            pooling = SentenceEncoder(
                None, replace(self.sentence_config, modes=(mode,) * len(modes))
            )
            if mode not in modes:
                own = _POOLING_WORDS.get(modes[0], modes[0])
                said = f"it takes {words}, and the model's files say {own}"
                mistakes[said] = pooling.embed_arrays(hidden, mask)
                continue
            mistakes[f"{words} includes padding"] = pooling.embed_arrays(hidden, np.ones_like(mask))
            mistakes[f"{words} leaves out the special tokens"] = pooling.embed_arrays(hidden, inner)
        return mistakes

    @property
    def _prompt(self) -> str:
        return self.sentence_config.prompt

    @cached_property
    def _pooling(self) -> SentenceEncoder:
        return SentenceEncoder(None, self.sentence_config, self._skipped_tokens)

    def predict(self, outputs: Arrays) -> Embedding:
        vector = outputs[EMBEDDING] if EMBEDDING in outputs else outputs[HIDDEN].mean(axis=0)
        return Embedding.of(vector)

    def agreement(
        self, examples: Sequence[Text], ours: Sequence[Embedding], theirs: Sequence[Embedding]
    ) -> dict[str, list[float]]:
        return embedding_agreement(examples, ours, theirs)

    def _tokenised(self, example: Text, length: int | None) -> list[Any]:
        prompted = replace(example, text=self.sentence_config.prompt + example.cluster)
        return super()._tokenised(prompted, length)

    def _prompt_length(self) -> int:
        """Count the tokens that come before a text's own: the prompt's, and any start token."""
        ids = (
            self.tokenizer(self.sentence_config.prompt)["input_ids"]
            if self.sentence_config.prompt
            else []
        )
        return len(ids) - (ids[-1] in self.tokenizer.all_special_ids) if ids else 0

    def _label(self, record: Record) -> None:
        return None


def _add_lower_casing(tokenizer: Any) -> None:
    from tokenizers import normalizers

    backend = tokenizer.backend_tokenizer
    own = [] if backend.normalizer is None else [backend.normalizer]
    backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])
