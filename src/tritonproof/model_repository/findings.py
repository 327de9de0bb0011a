"""One thing that lint has to say about a file in a model repository."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    """A problem and its fix. With an error Triton refuses the model; a warning loads."""

    # Relative to the repository's root.
    file: str
    problem: str
    fix: str
    line: int | None = None
    severity: Literal["error", "warning"] = "error"
    # Whether the config or the artifact is to blame.
    stage: Literal["config", "export"] = "config"

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}" if self.line else self.file
        end = "" if self.fix.endswith("?") else "."
        return f"{place}: {self.severity}: {self.problem}. {self.fix}{end}"
