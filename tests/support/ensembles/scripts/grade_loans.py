"""Grade each application by its risk and by the bank's rules."""

import numpy as np
from step import ScriptStep, as_bytes, softmax

LARGE_LOAN = 50_000


class TritonPythonModel(ScriptStep):
    def answer(self, raw, rows):
        risk = softmax(raw)[:, 1]
        grades = [[self.grade(each, row)] for each, row in zip(risk, rows, strict=True)]
        return {"risk": risk[:, None], "grade": as_bytes(grades)}

    def grade(self, risk, row):
        if row[0] < 18 or row[5] >= 10:
            return "refuse"
        if row[2] > LARGE_LOAN:
            return "manual"
        return "ABC"[np.digitize(risk, (0.3, 0.6))]
