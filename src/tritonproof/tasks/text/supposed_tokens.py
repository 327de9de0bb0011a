"""The tokens that a deployment may have made by mistake, where its own cannot be seen."""

from collections.abc import Iterator

import numpy as np

from tritonproof.tasks.text.text_requests import TextRequests, Texts
from tritonproof.tasks.text.tokens import IDS, MASK, TYPES
from tritonproof.tensors import Arrays

_USUAL_LIMITS = tuple(2**power for power in range(4, 14))


def supposed_inputs(
    codec: TextRequests, inputs: Arrays, prompt: str
) -> Iterator[tuple[str, Arrays]]:
    """Yield each usual mistake in words, with the model's inputs that it would give.

    `prompt` is what the model's library puts before every text.
    """
    rows = codec.rows_in(inputs)
    own = codec.prepare(inputs)
    if len(own[IDS]) != len(rows):
        return
    prompted = [(prompt + text, pair) for text, pair in rows]
    longest = int(own[MASK].sum(axis=1).max())
    limit = codec.length

    def made(texts: list[Texts], length: int = limit, specials: bool = True) -> Arrays:
        options = {"truncation": True, "max_length": length, "return_token_type_ids": TYPES in own}
        encodings = (codec.tokenizer(*row, add_special_tokens=specials, **options) for row in texts)
        return codec.layout.collate([{n: np.array(each[n]) for n in own} for each in encodings])

    if prompt:
        yield f"the model's prompt {prompt!r} is not put before the text", made(rows)
        twice = [(prompt + text, pair) for text, pair in prompted]
        yield "the model's prompt is put before the text twice", made(twice)
    for length in (each for each in _USUAL_LIMITS if each < longest):
        yield f"text is cut at {length} tokens, and the model takes {limit}", made(prompted, length)
    if longest >= limit:
        longer = {
            *(n for n in _USUAL_LIMITS if n < codec.layout.max_length),
            codec.layout.max_length,
        }
        for length in sorted(each for each in longer if each > limit)[::-1]:
            words = f"text is not cut at {limit} tokens, as the model's library cuts it"
            yield words, made(prompted, length)
    if all(text.strip() for text, _ in rows):
        yield "the special tokens are missing", made(prompted, specials=False)
        unclosed = ({name: each[0, :-1] for name, each in made([row]).items()} for row in prompted)
        yield "the last special token is missing", codec.layout.collate(list(unclosed))
    yield "the text is lower-cased", made([(a.lower(), b and b.lower()) for a, b in prompted])
    if TYPES in own and own[TYPES].any():
        yield "the token types are all 0", own | {TYPES: np.zeros_like(own[TYPES])}
    if all(pair for _, pair in rows):
        yield "the two texts are swapped", made([(pair or "", text) for text, pair in rows])
