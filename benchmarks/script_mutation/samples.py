"""Large samples of what each ensemble's clients might send. They share no code with the probes."""

import io
import json

import numpy as np
import soundfile
from PIL import Image, ImageDraw

from tritonproof.tasks.sample_text import SAMPLES

_ODD_WORDS = [
    *("https://example.org/a?b=1", "http://example.org", "@someone", "&amp;", "casino", "2024"),
    *("free money", "Zürich", "東京", "🙂", "\n", "NASA", "antidisestablishmentarianism", "a-b"),
]


def _batch(random, most=8):
    return int(random.choice([1, 1, 2, 3, most]))


def _words():
    articles = json.loads((SAMPLES / "question-answering.json").read_text())["data"]
    return " ".join(p["context"] for a in articles for p in a["paragraphs"]).split()


def _text(random, words, longest):
    count = int(np.exp(random.uniform(0, np.log(longest)))) - (random.random() < 0.1)
    chosen = [words[n] for n in random.integers(len(words), size=count)]
    for _ in range(random.poisson(0.7)):
        chosen.insert(
            random.integers(len(chosen) + 1), _ODD_WORDS[random.integers(len(_ODD_WORDS))]
        )
    return (("RT " if random.random() < 0.05 else "") + " ".join(chosen)).encode()


def _column(items):
    return np.array(items, object)[:, None]


def texts(random, count, longest=6000):
    words = _words()
    for _ in range(count):
        most = longest if random.random() < 0.15 else 150
        yield [_column([_text(random, words, most) for _ in range(_batch(random))])]


def questions(random, count):
    words = _words()
    for _ in range(count):
        question = b"Who " + _text(random, words, 10)
        yield [np.array([question], object), np.array([_text(random, words, 500)], object)]


def _picture(random, longest):
    width, height = np.exp(random.uniform(np.log(24), np.log(longest), 2)).astype(int).tolist()
    if random.random() < 0.15:
        height = width
    picture = Image.fromarray(random.integers(5, 70, (height, width, 3), dtype=np.uint8))
    draw = ImageDraw.Draw(picture)
    for _ in range(int(np.exp(random.uniform(0, 3.5))) - 1):
        middle = random.uniform(0, 1, 2) * (width, height)
        reach = random.uniform(0.04, 0.15, 2) * max(width, height)
        colour = random.integers(0, 120, 3)
        colour[random.integers(3)] = random.integers(120, 256)
        draw.rectangle([*(middle - reach), *(middle + reach)], tuple(colour.tolist()))
    return picture


def frames(random, count):
    for _ in range(count):
        levels = np.asarray(_picture(random, 400)).astype(int)
        yield [(levels + random.integers(-4, 5, levels.shape)).clip(0, 255).astype(np.uint8)[None]]


def uploads(random, count):
    def upload():
        mode = random.choice(["RGB", "RGB", "RGB", "L", "P", "RGBA", "CMYK"])
        is_jpeg = mode == "CMYK" or (mode in ("RGB", "L") and random.random() < 0.7)
        exif = Image.Exif()
        if is_jpeg and random.random() < 0.5:
            exif[274] = int(random.integers(1, 9))
        file = io.BytesIO()
        _picture(random, 300).convert(mode).save(file, "JPEG" if is_jpeg else "PNG", exif=exif)
        return file.getvalue()

    for _ in range(count):
        yield [_column([upload() for _ in range(_batch(random, 4))])]


def recordings(random, count):
    for _ in range(count // 4):
        is_long = random.random() < 0.08
        rate = 16_000 if is_long else int(random.choice([8000, 16_000, 16_000, 22_050, 44_100]))
        times = np.arange(int(rate * random.uniform(*((15, 70) if is_long else (0.3, 4))))) / rate
        channels = []
        for _ in range(1 if is_long else random.choice([1, 1, 2])):
            tone = np.sin(2 * np.pi * random.uniform(100, 900) * times + 40 * np.sin(3 * times))
            loudness = 10 ** random.uniform(-2.5, -0.3) * np.abs(np.sin(times))
            noise = random.normal(random.choice([0, 0, 0.02]), 0.001, len(times))
            channels.append(tone * loudness + noise)
        file = io.BytesIO()
        soundfile.write(file, np.stack(channels, axis=1), rate, format="WAV")
        yield [_column([file.getvalue()])]


def applications(random, count):
    for _ in range(count):
        rows = _batch(random)
        columns = [
            random.integers(15, 100, rows),
            np.exp(random.normal(10.5, 1.2, rows)) * (random.random(rows) > 0.05),
            np.round(np.exp(random.normal(9.5, 1.1, rows)), -2),
            random.choice([6, 12, 13, 18, 24, 36, 37, 48, 60, 72, 120], rows),
            random.integers(7, size=rows),
            random.geometric(0.25, rows) - 1,
        ]
        table = np.stack(columns, axis=1).astype(np.float32)
        table[random.random(table.shape) < 0.05] = np.nan
        yield [table]


# Each gives requests as lists of arrays, in the order of the ensemble's inputs.
SAMPLERS = {
    "inbox": texts,
    "forum": texts,
    "mentions": lambda random, count: texts(random, count // 2, 150),
    "helpdesk": lambda random, count: questions(random, count // 4),
    "gallery": uploads,
    "traffic": frames,
    "dictation": recordings,
    "loans": applications,
}
