"""Tag each word by its first token, and list the entities of each text in JSON."""

import json

import numpy as np
from step import ScriptStep, as_bytes, softmax, texts_in


class TritonPythonModel(ScriptStep):
    def answer(self, first, offsets, words, raw):
        rows = zip(texts_in(first), offsets.tolist(), words, softmax(raw), strict=True)
        return {"found": as_bytes([[json.dumps(self.entities(*row))] for row in rows])}

    def entities(self, text, offsets, words, shares):
        spans = []
        previous = "O"
        for word in np.unique(words[words >= 0]):
            tokens = np.flatnonzero(words == word)
            tag = self.settings["labels"][shares[tokens[0]].argmax()]
            if tag != "O":
                if tag.startswith("B-") or tag[2:] != previous[2:]:
                    spans.append({"kind": tag[2:], "start": offsets[tokens[0]][0], "scores": []})
                spans[-1]["end"] = offsets[tokens[-1]][1]
                spans[-1]["scores"].append(shares[tokens[0]].max())
            previous = tag
        return [
            {
                "type": span["kind"],
                "text": text[span["start"] : span["end"]],
                "start": span["start"],
                "end": span["end"],
                "confidence": round(float(np.mean(span["scores"])), 4),
            }
            for span in spans
        ]
