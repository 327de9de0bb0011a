"""Say, in the user's terms, how a deployment's token ids differ from its model's tokenizer's."""

import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from tritonproof.tasks.text.text_requests import TextRequests, Texts
from tritonproof.tasks.text.tokens import IDS, MASK, TYPES
from tritonproof.tensors import Array, Arrays, as_text, is_text

_ROLE_WORDS = {MASK: ("attention", "mask"), TYPES: ("type", "segment"), IDS: ("ids", "token")}
_OTHER_WORDS = ("special", "word", "position", "offset", "length", "sequence", "context")
_CHANGES: Mapping[str, Callable[[str], str]] = {
    "lower-cases the text": str.lower,
    "upper-cases the text": str.upper,
    "strips white space from the text's ends": str.strip,
    "collapses white space": lambda text: " ".join(text.split()),
    "reads only the first line": lambda text: text.split("\n")[0],
    "deletes newlines": lambda text: re.sub("[\r\n]", "", text),
    "drops characters that are not ASCII": lambda text: text.encode("ascii", "ignore").decode(),
    "strips accents": lambda text: re.sub(
        "[\u0300-\u036f]", "", unicodedata.normalize("NFD", text)
    ),
    "drops punctuation": lambda text: re.sub(r"[^\w\s]", "", text),
    "reads UTF-8 as Latin-1": lambda text: text.encode().decode("latin-1"),
    "takes str() of the bytes, and so reads b'...'": lambda text: str(text.encode()),
    "adds a space in front": lambda text: f" {text}",
}


def compare_tokens(codec: TextRequests, inputs: Arrays, tensors: Arrays) -> dict[str, str | None]:
    """Judge the ids, mask and token types among a step's inputs, or the text that it is given."""
    rows = codec.rows_in(inputs)
    own = codec.prepare(inputs)
    found = _compare_texts(codec, rows, tensors)
    # A long passage makes several rows, and a script may make another number of them.
    owners = [row for row in rows for _ in codec.tokenise(row)]
    roles = _roles(tensors, len(owners) if len(owners) == len(rows) else None)
    if IDS not in roles:
        return found
    served = {role: tensors[name] for role, name in roles.items()}
    served = {role: array for role, array in served.items() if array.shape == served[IDS].shape}
    role, mistake = next(_mistakes(codec, owners, own, served), (None, None))
    return found | {name: mistake if each == role else None for each, name in roles.items()}


def _compare_texts(
    codec: TextRequests, rows: list[Texts], tensors: Arrays
) -> dict[str, str | None]:
    """Text that an earlier step has cleaned is right if it gives the same ids."""
    texts = [(n, as_text(a).ravel().tolist()) for n, a in tensors.items() if is_text(a)]
    if codec.pairs or len(texts) != 1 or len(texts[0][1]) != len(rows):
        return {}
    [(name, cleaned)] = texts
    pairs = ((row, _ids(codec, (text, None))) for row, text in zip(rows, cleaned, strict=True))
    wrong = (
        _describe(codec, row, got, want) for row, got in pairs if got != (want := _ids(codec, row))
    )
    return {name: next(wrong, None)}


def _roles(tensors: Arrays, rows: int | None) -> dict[str, str]:
    """Tell ids, mask and token types apart by their names, or else by their values."""
    tables = {
        name: array
        for name, array in tensors.items()
        if array.ndim == 2 and rows in (None, len(array)) and len(array)
        if array.dtype.kind in "iub"
        if not any(word in name.lower() for word in _OTHER_WORDS)
    }
    roles: dict[str, str] = {}
    for name in tables:
        named = (r for r, words in _ROLE_WORDS.items() if any(w in name.lower() for w in words))
        if role := next(named, None):
            roles.setdefault(role, name)
    if len(tables) == len(tensors):
        unnamed = [name for name in tables if name not in roles.values()]
        unnamed.sort(
            key=lambda name: (-int(tables[name].max(initial=0)), -int(tables[name][:, :1].sum()))
        )
        roles |= zip(
            [role for role in (IDS, MASK, TYPES) if role not in roles], unnamed, strict=False
        )
    return roles


def _mistakes(
    codec: TextRequests, rows: list[Texts], own: Arrays, served: Arrays
) -> Iterator[tuple[str, str]]:
    pad = codec.layout.pad_id
    mask = served.get(MASK, served[IDS] != pad).astype(bool)
    gots = [ids[shown].tolist() for ids, shown in zip(served[IDS], mask, strict=True)]
    wants = [ids[real == 1].tolist() for ids, real in zip(own[IDS], own[MASK], strict=True)]
    if gots != wants and sorted(gots) == sorted(wants):
        yield IDS, "gives the rows of a batch in another order"
    if len(gots) != len(wants):
        yield IDS, _wrong_windows(codec, len(gots), len(wants))
    for number, (row, got, want) in enumerate(zip(rows, gots, wants, strict=False)):
        real = own[MASK][number] == 1
        everything = served[IDS][number]
        if got != want and everything[everything != pad].tolist() == [n for n in want if n != pad]:
            covers = len(got) > len(want)
            yield MASK, "gives a mask that " + ("covers the padding" if covers else "hides tokens")
        elif got != want and want != _ids(codec, row):
            yield IDS, _wrong_windows(codec, len(gots), len(wants))
        elif got != want:
            yield IDS, _describe(codec, row, got, want)
        elif TYPES in own.keys() & served.keys():
            types: Array = served[TYPES][number, mask[number]]
            if not np.array_equal(types, own[TYPES][number, real]):
                how = f"that are all {types[0]}" if len(set(types)) == 1 else "that are wrong"
                yield TYPES, f"gives token types {how}"
    if not mask[:, :1].all() and codec.tokenizer.padding_side == "right":
        yield IDS, "pads on the left, and the model's tokenizer on the right"


def _ids(codec: TextRequests, row: Texts) -> list[int]:
    return list(codec.tokenise(row)[0][0][IDS].tolist())


def _wrong_windows(codec: TextRequests, given: int, needed: int) -> str:
    if given == 1:
        return f"reads only one window of a passage that takes {needed} of {codec.length} tokens"
    return (
        f"cuts the passage into other windows than the reference's {needed} of {codec.length} "
        "tokens. If that is meant, set 'task_options.max_length' and 'task_options.stride'"
    )


def _describe(codec: TextRequests, row: Texts, got: list[int], want: list[int]) -> str:
    if found := _wrong_specials(codec, got, want):
        return found
    first, second = row
    for words, change in _CHANGES.items():
        for changed in {
            (change(first), second and change(second)),
            (first, second and change(second)),
        }:
            if got == _ids(codec, changed):
                return words
    if second:
        others = {
            "swaps the two texts": (second, first),
            "ignores the second text": (first, None),
            "joins the two texts into one": (f"{first} {second}", None),
        }
        for words, changed in others.items():
            if got == _ids(codec, changed):
                return words
    return _wrong_length(codec, row, got, want) or _first_difference(codec, got, want)


def _wrong_specials(codec: TextRequests, got: list[int], want: list[int]) -> str | None:
    special = set(codec.tokenizer.all_special_ids) - {codec.tokenizer.unk_token_id}
    served, own = ([n for n in side if n not in special] for side in (got, want))
    # A row at the limit has room for more text if it lacks a special token.
    if served[: len(own)] != own[: len(served)] or abs(len(served) - len(own)) > len(special):
        return None
    name = codec.tokenizer.convert_ids_to_tokens
    counts = {n: got.count(n) - want.count(n) for n in dict.fromkeys([*want, *got]) if n in special}
    fewer = [
        f"no {name(n)}" if n not in got else f"one {name(n)} too few"
        for n, d in counts.items()
        if d < 0
    ]
    more = [f"one {name(n)} too many" for n, d in counts.items() if d > 0]
    return f"gives {' and '.join([*fewer, *more])}" if fewer or more else None


def _wrong_length(codec: TextRequests, row: Texts, got: list[int], want: list[int]) -> str | None:
    limit = codec.length
    if len(got) > limit and got[: limit // 2] == want[: limit // 2]:
        return f"does not cut at {limit} tokens, which is all that the model takes"
    whole = codec.tokenizer(*row, verbose=False)[IDS]
    inner = max(len(got) - 2, 1)
    if len(whole) > len(got) > 3 and got[1:] == whole[-len(got) + 1 :]:
        return "cuts long text at its start, and the model's tokenizer at its end"
    # A pair loses tokens from its longer text, which may be the first.
    cut = codec.tokenizer(*row, truncation=True, max_length=len(got))[IDS] if inner > 1 else None
    if len(got) < len(want) and (got[:inner] == want[:inner] or got == cut):
        return f"cuts at {len(got)} tokens, and the model takes {limit}"
    return None


def _first_difference(codec: TextRequests, got: list[int], want: list[int]) -> str:
    tokenizer = codec.tokenizer
    at = next((n for n, (a, b) in enumerate(zip(got, want, strict=False)) if a != b), None)
    if at is None:
        return f"gives {len(got)} tokens, and the model's tokenizer {len(want)}"
    if len(got) == len(want) > 3 and len(set(np.subtract(got, want)[1:-1].tolist())) == 1:
        return f"gives ids that are off by {got[1] - want[1]}"
    names = (
        f"{tokenizer.convert_ids_to_tokens(n)!r}" if 0 <= n < len(tokenizer) else f"the id {n}"
        for n in (got[at], want[at])
    )
    return "gives {} where the model's tokenizer gives {}".format(*names)
