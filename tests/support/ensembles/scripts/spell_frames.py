"""Collapse each frame's best letter into a transcript."""

from step import ScriptStep, as_bytes

BLANK = 0


class TritonPythonModel(ScriptStep):
    def answer(self, raw):
        letters = []
        previous = -1
        for best in raw[0].argmax(axis=-1):
            if best != previous and best != BLANK:
                letters.append(self.settings["letters"][best])
            previous = best
        text = "".join(letters).replace("|", " ")
        text = text.strip()
        return {"transcript": as_bytes([[text]])}
