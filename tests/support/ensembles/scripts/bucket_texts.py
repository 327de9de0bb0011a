"""Tokenise through a cache, cut by hand, and pad to the next of a few lengths."""

import numpy as np
from step import ScriptStep, texts_in
from tokenizers import Tokenizer

BUCKETS = (16, 32, 64, 128)
MAX_CHARACTERS = 20_000
CACHE_ENTRIES = 50
LONGEST_CACHED = 200


class TritonPythonModel(ScriptStep):
    def load(self):
        self.tokenizer = Tokenizer.from_file(str(self.folder / "tokenizer.json"))
        self.tokenizer.no_truncation()
        self.start, self.end = map(self.tokenizer.token_to_id, ("[CLS]", "[SEP]"))
        self.cache = {}

    def answer(self, first):
        rows = [self.cached(text) for text in texts_in(first)]
        longest = max(len(row) for row in rows)
        width = next(size for size in BUCKETS if size >= longest)
        ids = np.zeros((len(rows), width), np.int64)
        mask = np.zeros_like(ids)
        for number, row in enumerate(rows):
            ids[number, : len(row)] = row
            mask[number, : len(row)] = 1
        return {"ids": ids, "mask": mask, "segments": np.zeros_like(ids)}

    def cached(self, text):
        if len(text) > LONGEST_CACHED:
            return self.encoded(text)
        key = text[:LONGEST_CACHED]
        if key not in self.cache:
            if len(self.cache) >= CACHE_ENTRIES:
                self.cache.pop(next(iter(self.cache)))
            self.cache[key] = self.encoded(text)
        return self.cache[key]

    def encoded(self, text):
        if len(text.strip()) == 0:
            return [self.start, self.end]
        if len(text) > MAX_CHARACTERS:
            text = text[:MAX_CHARACTERS]
        pieces = self.tokenizer.encode(text, add_special_tokens=False).ids
        if len(pieces) > BUCKETS[-1] - 2:
            pieces = pieces[: BUCKETS[-1] - 2]
        return [self.start, *pieces, self.end]
