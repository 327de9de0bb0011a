"""The bundled samples, and made-up text from their words."""

import json
from functools import cache
from pathlib import Path

from tritonproof.tasks.codec import Random

SAMPLES = Path(__file__).with_name("samples")


@cache
def sample_text() -> str:
    """Return all the passages and questions of the bundled sample, as one text."""
    articles = json.loads((SAMPLES / "question-answering.json").read_bytes())["data"]
    parts = (
        text
        for article in articles
        for paragraph in article["paragraphs"]
        for item in paragraph["qas"]
        for text in (paragraph["context"], item["question"])
    )
    return " ".join(dict.fromkeys(parts))


def random_text(words: int, random: Random) -> str:
    """Return that many random words of the sample."""
    return " ".join(random.choice(sample_text().split(), max(words, 1)))


def random_texts(count: int, random: Random, longest: int = 256) -> list[str]:
    """Return that many texts of random words, most of them short."""
    return [random_text(int(longest ** random.uniform(0.25, 1)), random) for _ in range(count)]


def shuffled_words(random: Random) -> list[str]:
    """Return all the plain words of the sample, in a random order."""
    words = [word.lower() for word in sample_text().split() if word.isascii() and word.isalpha()]
    return random.permutation(words).tolist()
