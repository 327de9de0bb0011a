"""Score transcripts by their word error rate, whatever their case and punctuation."""

import re
import unicodedata
from collections.abc import Sequence

from tritonproof.data.records import Record

TRANSCRIPT_COLUMNS = ("text", "transcript", "transcription", "sentence")


def transcript_in(record: Record) -> str | None:
    """Return the words that a record says were spoken, if it says."""
    key = next((name for name in TRANSCRIPT_COLUMNS if record.fields.get(name) is not None), None)
    return key and str(record.fields[key])


def word_error_rate(spoken: Sequence[str], heard: Sequence[str]) -> float:
    """Return the words that were changed, lost or added, as a share of those that were spoken."""
    import jiwer

    return float(jiwer.wer(list(map(_plain, spoken)), list(map(_plain, heard))))


def word_accuracy(spoken: str, heard: str) -> float:
    """Return 1 less the word error rate of one transcript, and at least 0."""
    return max(1 - word_error_rate([spoken], [heard]), 0.0)


def transcript_agreement(
    ours: Sequence[object], theirs: Sequence[object]
) -> dict[str, list[float]]:
    """Return how far each pair of transcripts has the same words, and whether it is equal."""
    pairs = [(str(a), str(b)) for a, b in zip(ours, theirs, strict=True)]
    return {
        "word_agreement": [word_accuracy(*pair) for pair in pairs],
        "exact_match": [float(a == b) for a, b in pairs],
    }


def _plain(text: str) -> str:
    """Vowel signs and tone marks are no letters to a regular expression, and they must stay."""
    text = unicodedata.normalize("NFC", text.casefold().replace("’", "'"))
    kept = (c if c == "'" or unicodedata.category(c)[0] in "LMN" else " " for c in text)
    return " ".join(re.findall(r"[^ ']+(?:'[^ ']+)*", "".join(kept)))
