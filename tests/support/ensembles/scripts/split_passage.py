"""Cut one question's passage into overlapping windows, each a row of token ids."""

import numpy as np
from step import ScriptStep, texts_in
from tokenizers import Tokenizer


class TritonPythonModel(ScriptStep):
    def load(self):
        self.tokenizer = Tokenizer.from_file(str(self.folder / "tokenizer.json"))

    def answer(self, first, second):
        [question], [passage] = texts_in(first), texts_in(second)
        asked = self.tokenizer.encode(question, add_special_tokens=False)
        piece = self.tokenizer.encode(passage, add_special_tokens=False)
        piece.truncate(384 - 3 - len(asked), stride=128)
        pieces = [piece, *piece.overflowing]
        start, end = map(self.tokenizer.token_to_id, ("[CLS]", "[SEP]"))
        head = [start, *asked.ids, end]
        shape = (len(pieces), len(head) + len(piece) + 1)
        ids, mask, segments = np.zeros((3, *shape), np.int64)
        offsets = np.full((*shape, 2), -1, np.int32)
        for row, each in enumerate(pieces):
            size = len(head) + len(each) + 1
            ids[row, :size] = [*head, *each.ids, end]
            mask[row, :size] = 1
            segments[row, len(head) : size] = 1
            offsets[row, len(head) : size - 1] = np.reshape(each.offsets, (-1, 2))
        return {"ids": ids, "mask": mask, "segments": segments, "offsets": offsets}
