"""The error with which a backend refuses a model."""

from collections.abc import Iterator

from tritonproof.triton.config_fields import OUR_LIMIT, Conflict, errors_among


class Refusal(Exception):
    """A model does not load. The config is to blame, unless `blames_file` is set."""

    def __init__(self, problem: str, fix: str, blames_file: bool = False) -> None:
        super().__init__(problem)
        self.conflict = Conflict(problem, fix)
        self.blames_file = blames_file


class Unsupported(Exception):
    """The native backend may well serve a model, and ours cannot."""

    def __init__(self, problem: str) -> None:
        super().__init__(f"{problem}. {OUR_LIMIT}.")


def refuse_any(conflicts: Iterator[Conflict]) -> None:
    """Raise Refusal if there are errors among the conflicts."""
    if errors := errors_among(conflicts):
        raise Refusal("; ".join(error.problem for error in errors), errors[0].fix)


def last_line(error: Exception) -> str:
    """Return the cause that a runtime states after its own trace."""
    return str(error).strip().rpartition("\n")[2]
