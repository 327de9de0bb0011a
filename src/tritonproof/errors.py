"""One family of errors. Each message says what failed and what to do about it."""

from collections.abc import Iterable
from difflib import get_close_matches


class TritonproofError(Exception):
    """Base of every error that tritonproof raises on purpose."""

    exit_code = 3


class InputError(TritonproofError):
    """A spec, flag, model, data file or repository cannot be used as given."""

    exit_code = 2


class EnvironmentProblem(TritonproofError):
    """The machine or the server failed, which says nothing about the model."""


class ServerError(EnvironmentProblem):
    """Triton is unreachable, died or stopped answering."""


class ModelError(TritonproofError):
    """The model itself is at fault."""

    exit_code = 1


class ExportFailed(ModelError):
    """No artifact could be made of the model."""


class LoadRefused(ModelError):
    """Triton or ONNX Runtime rejected the artifact or its config."""


class RequestFailed(ModelError):
    """A model answered a valid request with an error."""


class QueueFull(RequestFailed):
    """The scheduler shed a request, as its config tells it to."""


class SignatureMismatch(ModelError):
    """The served inputs or outputs cannot carry what the task needs."""

    def __init__(self, message: str, stage: str) -> None:
        super().__init__(message)
        self.stage = stage


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence that points from a misspelt word to the nearest choice, or lists the choices."""
    known = sorted(choices)
    if close := get_close_matches(word.lower().replace("-", "_"), known, n=1, cutoff=0.65):
        return f"Did you mean '{close[0]}'?"
    return f"Choose from: {', '.join(known)}." if known else "There are none to choose from."


def first_line(error: BaseException) -> str:
    """The headline of a library's error, without its pages of advice."""
    lines = str(error).strip().splitlines()
    return lines[0].strip().rstrip(".") if lines else type(error).__name__
