"""Find and load the tokenizer that goes with a model."""

from pathlib import Path
from typing import Any

from tritonproof.models.files import CheckpointFiles
from tritonproof.models.library_errors import loading
from tritonproof.spec import Spec
from tritonproof.spec.loading import looks_like_path

_TOKENIZER_FILES = (
    "tokenizer.json",
    "vocab.txt",
    "vocab.json",
    "spiece.model",
    "spm.model",
    "sentencepiece.bpe.model",
    "tokenizer.model",
)


def tokenizer_source(files: CheckpointFiles) -> tuple[str, str | None]:
    """Return the location and revision of a model's tokenizer. An adapter may use its base's."""
    if files.base and not any(map(files.find_own, _TOKENIZER_FILES)):
        files = files.base
    return files.location, files.revision


def lacks_tokenizer(location: str) -> bool:
    """Return whether the location is empty, or a folder with no tokenizer in it."""
    return not location or (
        looks_like_path(location)
        and not any(Path(location, name).is_file() for name in _TOKENIZER_FILES)
    )


def load_tokenizer(location: str, revision: str | None, spec: Spec, label: str) -> Any:
    """Return the tokenizer in a folder or on the hub. `label` names the model in errors."""
    import transformers

    if lacks_tokenizer(location):
        raise spec.mistake(
            "tokenizer",
            f"There are no tokenizer files in {location or label}. "
            "Save the tokenizer beside the model, or name one with --tokenizer.",
        )
    with loading("the tokenizer", label):
        return transformers.AutoTokenizer.from_pretrained(
            location, revision=revision, trust_remote_code=spec.trust_remote_code
        )
