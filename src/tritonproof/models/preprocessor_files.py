"""A tokenizer or an image processor with no weights, for a reference that is no torch model."""

from pathlib import Path
from typing import Any

from tritonproof.models.checkpoint import Checkpoint
from tritonproof.models.library_errors import loading
from tritonproof.spec import Spec

_USUAL_LENGTH = 512
# A tokenizer that states no limit reports a huge one.
_LONGEST_STATED = 1 << 20


class PreprocessorFiles(Checkpoint):
    """The files that the spec's `tokenizer` names. A task encodes examples with them."""

    caveat = None
    identity = None

    def __init__(self, spec: Spec, class_count: int | None) -> None:
        """`class_count` is the width of the reference's scores, in case no config says."""
        import transformers

        self._spec = spec
        self._files = None
        self.module = None
        self.label = str(spec.tokenizer)
        with loading("the tokenizer", self.label):
            if path := self.file("config.json"):
                self.config = transformers.AutoConfig.from_pretrained(
                    path.parent, trust_remote_code=spec.trust_remote_code
                )
            else:
                self.config = self._plain_config(class_count or 2)
            self.config.update(spec.config_overrides)

    def file(self, name: str) -> Path | None:
        from transformers.utils import cached_file

        if Path(self.label).is_dir():
            return path if (path := Path(self.label, name)).is_file() else None
        found = cached_file(self.label, name, _raise_exceptions_for_missing_entries=False)
        return Path(found) if found else None

    def _plain_config(self, class_count: int) -> Any:
        """Make up the config of a model that would take what these files give."""
        import transformers

        if self.file("preprocessor_config.json"):
            return transformers.ResNetConfig(num_labels=class_count)
        tokenizer = self.tokenizer()
        stated = tokenizer.model_max_length
        return transformers.BertConfig(
            vocab_size=len(tokenizer),
            max_position_embeddings=stated if stated < _LONGEST_STATED else _USUAL_LENGTH,
            num_labels=class_count,
        )
