"""The errors that tritonproof raises on purpose, and helpers for wording them.

Each message says what failed and what to do about it. Each class has the command's exit code.
"""

from collections.abc import Iterable
from difflib import get_close_matches

from tritonproof.redaction import redact

_MAX_JOINED_LENGTH = 400


class TritonproofError(Exception):
    """This is the base of every error that tritonproof raises on purpose."""

    exit_code = 3

    def __str__(self) -> str:
        return redact(super().__str__())


class InputError(TritonproofError):
    """A spec, flag, model, data file or repository cannot be used as given."""

    exit_code = 2


class NotServed(InputError):
    """A server has no model of that name and version."""

    def __init__(self, problem: str, advice: str = "Check the name and --model-version.") -> None:
        super().__init__(f"{problem}. {advice}")
        self.problem = problem


class UnknownSignature(InputError):
    """A model that generates text has the signature of no engine that we know."""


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


class Declined(RequestFailed):
    """The server refuses what its protocol lets it refuse, such as a text that is too long."""


class SignatureMismatch(ModelError):
    """The served inputs or outputs cannot carry what the task needs.

    `stage` says where the mismatch came in, such as "export" or "config".
    """

    def __init__(self, message: str, stage: str) -> None:
        super().__init__(message)
        self.stage = stage


def missing_extra(what: str, extra: str) -> InputError:
    """Return the error for a feature whose optional libraries are not installed."""
    return InputError(f"{what} needs more libraries. Run: pip install 'tritonproof[{extra}]'")


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the choice nearest to `word`, or lists the choices."""
    known = sorted(choices)
    if close := get_close_matches(word.lower().replace("-", "_"), known, n=1, cutoff=0.65):
        return f"Did you mean '{close[0]}'?"
    return f"Choose from: {', '.join(known)}." if known else "There are none to choose from."


def first_line(error: BaseException) -> str:
    """Return the opening statement of a library's error on one line, with no final full stop.

    Libraries wrap a sentence over several lines, or end a line with a colon and give the cause or
    the fix on the next. So lines are joined until a sentence or a paragraph ends, and the pages of
    advice after that are left out.
    """
    text = ""
    for line in str(error).strip().splitlines():
        introduces_more = text.endswith((":", ","))
        if not introduces_more and (not line.strip() or text.endswith((".", "!", "?"))):
            break
        if not introduces_more and text and len(text) + len(line) > _MAX_JOINED_LENGTH:
            return f"{text} [...]"
        text = " ".join([*text.split(), *line.split()])
        if len(text) > 2 * _MAX_JOINED_LENGTH and not text.endswith(":"):
            break
    return text.rstrip(".:, ") or type(error).__name__
