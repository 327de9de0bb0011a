"""Make a tokenizer for a config that has none, so that random weights can be tested on text."""

import re
from collections import Counter
from typing import Any

from tritonproof.errors import InputError
from tritonproof.models.checkpoint import Checkpoint
from tritonproof.tasks.sample_text import sample_text

_SPECIALS = ("[UNK]", "[CLS]", "[SEP]")


def tokenizer_of(checkpoint: Checkpoint) -> Any:
    """Return the checkpoint's own tokenizer, or else a small one that fits its vocabulary."""
    tokenizer = checkpoint.tokenizer()
    config = checkpoint.config
    if tokenizer is not None:
        return tokenizer
    pad_id = getattr(config, "pad_token_id", None) or 0
    return _build_tokenizer(sample_text(), config.vocab_size, pad_id)


def _build_tokenizer(text: str, vocabulary_size: int, pad_id: int) -> Any:
    """Build WordPiece from the characters of `text`, and as many of its words as will fit."""
    import tokenizers
    from transformers import PreTrainedTokenizerFast

    if not pad_id < vocabulary_size > len(_SPECIALS) + 1:
        raise InputError("The config's vocab_size leaves no room for any text. Raise it.")
    words = Counter(re.findall(r"\w+|[^\w\s]", text.lower()))
    letters = [letter for letter, _ in Counter("".join(words)).most_common()]
    pieces = [piece for letter in letters for piece in (letter, f"##{letter}")]
    tokens = dict.fromkeys([*_SPECIALS, *pieces, *(word for word, _ in words.most_common())])
    free_ids = (number for number in range(vocabulary_size) if number != pad_id)
    vocabulary = dict(zip(tokens, free_ids, strict=False)) | {"[PAD]": pad_id}

    backend = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocabulary, unk_token="[UNK]"))
    backend.normalizer = tokenizers.normalizers.Lowercase()
    backend.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    backend.post_processor = tokenizers.processors.BertProcessing(
        ("[SEP]", vocabulary["[SEP]"]), ("[CLS]", vocabulary["[CLS]"])
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        unk_token="[UNK]",
        cls_token="[CLS]",
        sep_token="[SEP]",
        pad_token="[PAD]",
        model_input_names=["input_ids", "token_type_ids", "attention_mask"],
    )
