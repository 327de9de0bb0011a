"""Defines code generation on problems in HumanEval's format, which are scored by their tests."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field, PositiveFloat, PositiveInt

from tritonproof.data.records import Record
from tritonproof.models.checkpoint import Checkpoint
from tritonproof.spec.section import CommaList
from tritonproof.tasks.codec import Random
from tritonproof.tasks.generation.task import ChatOptions, PromptExample, TextGeneration

COLUMNS = ("task_id", "prompt", "test", "entry_point")
# Anything at the start of a line ends the function's body.
_STOPS = ("\nclass", "\ndef", "\n#", "\nif", "\nprint")


class CodeOptions(ChatOptions):
    """The `task_options` of code generation, which add sampling and the sandbox's limits."""

    samples: PositiveInt = 20
    k: Annotated[tuple[PositiveInt, ...], CommaList] = (1, 10, 100)
    timeout: PositiveFloat = 3.0
    memory_mb: Annotated[int, Field(ge=64)] = 1024


@dataclass(frozen=True, slots=True)
class Problem(PromptExample):
    """The start of a function, with the tests that its completion must pass."""

    test: str = ""
    entry_point: str = ""

    def program(self, completion: str) -> str:
        """Return a program that runs the tests on that completion."""
        return f"{self.prompt}{completion}\n{self.test}\ncheck({self.entry_point})\n"


def read_problem(record: Record, number: int) -> Problem:
    """Return the problem in one row of a data file."""
    prompt, test, entry_point = map(record.text, COLUMNS[1:])
    if not entry_point.isidentifier():
        raise record.mistake("'entry_point' must be the name of a function.")
    return Problem(record.identifier(number), prompt, None, test, entry_point)


def unique_problems(records: Iterable[Record]) -> dict[str, Problem]:
    """Return the problems by their ids, and refuse an id that is used twice."""
    problems: dict[str, Problem] = {}
    for number, record in enumerate(records, 1):
        problem = read_problem(record, number)
        if problems.setdefault(problem.id, problem) is not problem:
            raise record.mistake(f"the task_id '{problem.id}' is used twice. Give each its own.")
    return problems


def pass_at(k: int, samples: int, passed: int) -> float:
    """Return the chance that k of the samples, drawn without replacement, hold one that passed."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


class CodeGeneration(TextGeneration):
    """Completes functions with a causal model. It is chosen only when it is asked for by name."""

    name = "code-generation"
    # Greedy decoding is compared on a few problems, and quality is left to pass@k on them all.
    most_compared = 4
    options_class = CodeOptions
    options: CodeOptions
    sample_name = "problems"
    columns = COLUMNS

    @classmethod
    def suits(cls, checkpoint: Checkpoint) -> bool:
        return False

    def read_examples(self, records: Iterable[Record]) -> Sequence[PromptExample]:
        rows = list(records)
        unique_problems(rows)
        return super().read_examples(rows)

    def generated_examples(self, count: int, random: Random) -> Sequence[PromptExample]:
        raise self._spec.mistake("data", "problems cannot be made up. Give a file, or no --data.")

    def _example(self, record: Record, number: int) -> Problem:
        return read_problem(record, number)

    def _task_settings(self) -> dict[str, Any]:
        limit = min(256, self.facts.context // 2)
        return {
            "temperature": 0.2,
            "top_p": 0.95,
            "stop": _STOPS,
            "num_beams": 1,
            "max_new_tokens": limit,
        }
