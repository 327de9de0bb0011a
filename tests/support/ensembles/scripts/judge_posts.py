"""Turn a post's score into an action."""

from step import ScriptStep, as_bytes, softmax


class TritonPythonModel(ScriptStep):
    def answer(self, raw, banned):
        risk = softmax(raw)[:, 1]
        actions = [[self.action(*row)] for row in zip(risk, banned[:, 0], strict=True)]
        return {"risk": risk[:, None], "action": as_bytes(actions)}

    def action(self, risk, is_banned):
        if is_banned or risk > 0.8:
            return "block"
        if risk > 0.5:
            return "review"
        return "allow"
