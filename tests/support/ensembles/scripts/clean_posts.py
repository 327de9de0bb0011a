"""Clean a post by a forum's rules, and count its hashed words."""

import re
import zlib

import numpy as np
from step import ScriptStep, texts_in

BINS = 64
MAX_CHARACTERS = 5000
HEAD, TAIL = 150, 50
STOP_WORDS = {"the", "and", "of", "to"}
BANNED = ("casino", "free money")
LINK = re.compile(r"https?://\S+")


class TritonPythonModel(ScriptStep):
    def answer(self, first):
        texts = [self.cleaned(text) for text in texts_in(first)]
        banned = [[any(word in text for word in BANNED)] for text in texts]
        return {"counts": np.stack([self.counted(t) for t in texts]), "banned": np.array(banned)}

    def cleaned(self, text):
        if len(text) > MAX_CHARACTERS:
            text = text[:MAX_CHARACTERS]
        if text.startswith("RT "):
            text = text[3:]
        text = LINK.sub(" link ", text)
        text = re.sub(r"@\w+", " user ", text)
        text = text.replace("&amp;", "&")
        return text.lower()

    def counted(self, text):
        words = [word for word in text.split() if word not in STOP_WORDS]
        if len(words) > HEAD + TAIL:
            words = words[:HEAD] + words[-TAIL:]
        counts = np.zeros(BINS, np.float32)
        for word in words:
            if word.isdigit():
                word = "number"
            elif len(word) > 20:
                word = word[:20]
            counts[zlib.crc32(word.encode()) % BINS] += 1
        return counts / max(np.linalg.norm(counts), 1)
