"""Turn a batch of texts, or of pairs, into padded token ids."""

import numpy as np
from step import ScriptStep, texts_in
from tokenizers import Tokenizer


class TritonPythonModel(ScriptStep):
    def load(self):
        self.tokenizer = Tokenizer.from_file(str(self.folder / "tokenizer.json"))
        self.tokenizer.enable_truncation(self.settings["max_length"])
        self.tokenizer.enable_padding()

    def answer(self, first, second=None):
        texts = texts_in(first)
        if second is not None:
            texts = list(zip(texts, texts_in(second), strict=True))
        rows = self.tokenizer.encode_batch(texts)
        words = [[-1 if word is None else word for word in row.word_ids] for row in rows]
        return {
            "ids": np.array([row.ids for row in rows], np.int64),
            "mask": np.array([row.attention_mask for row in rows], np.int64),
            "segments": np.array([row.type_ids for row in rows], np.int64),
            "offsets": np.array([row.offsets for row in rows], np.int32),
            "words": np.array(words, np.int32),
        }
