"""Rebuild Marian's SentencePiece tokenizer for a server that has only the `tokenizers` library."""

from typing import Any

from tritonproof.errors import InputError

# The vocabulary also holds the target language's pieces. They are used only where no other fits.
_LAST_RESORT = -1e4


def marian_tokenizer(own: Any) -> Any:
    """Return a `tokenizers.Tokenizer` that gives the same ids as a MarianTokenizer."""
    from sentencepiece import sentencepiece_model_pb2
    from tokenizers import (
        Regex,
        Tokenizer,
        decoders,
        models,
        normalizers,
        pre_tokenizers,
        processors,
    )

    ids = own.encoder
    if own.separate_vocabs or sorted(ids.values()) != list(range(len(ids))):
        raise InputError(
            "Only a Marian model with one vocabulary for both languages can be exported. "
            "Compare it with another deployment, with --reference URL."
        )
    source = sentencepiece_model_pb2.ModelProto.FromString(own.spm_source.serialized_model_proto())
    scores = {each.piece: each.score for each in source.pieces if each.type == each.NORMAL}
    pieces = [(piece, scores.get(piece, _LAST_RESORT)) for piece in sorted(ids, key=ids.get)]
    tokenizer = Tokenizer(models.Unigram(pieces, unk_id=own.unk_token_id))
    table = source.normalizer_spec.precompiled_charsmap
    tokenizer.normalizer = normalizers.Sequence(
        [
            *([normalizers.Precompiled(table)] if table else []),
            normalizers.Replace(Regex("^ +| +$"), ""),
            normalizers.Replace(Regex(" {2,}"), " "),
        ]
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"$A {own.eos_token}", special_tokens=[(own.eos_token, own.eos_token_id)]
    )
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.Fuse(), decoders.Replace(Regex("^ +| +$"), "")]
    )
    tokenizer.add_special_tokens(list(own.all_special_tokens))
    tokenizer.add_tokens(list(own.supported_language_codes))
    return tokenizer
