"""`score`: pass@k of a file of samples, with no model and no server."""

from collections import Counter
from pathlib import Path
from typing import Any

from tritonproof.data.sources import read_records
from tritonproof.errors import InputError
from tritonproof.spec import Spec
from tritonproof.spec.section import parse_section
from tritonproof.tasks.generation.code import COLUMNS, CodeOptions, unique_problems
from tritonproof.workflows import code_samples


def run_score(path: Path, spec: Spec, workers: int | None) -> dict[str, Any]:
    """Run each sample against its problem's tests, and return pass@k with every result."""
    if spec.data.source is None:
        raise InputError("Name the problems with --data, such as --data HumanEval.jsonl.gz.")
    options = parse_section(CodeOptions, spec.task_options, spec.origin, ("task_options",))
    problems = unique_problems(read_records(spec.data.source, spec.data, COLUMNS))
    given = code_samples.read_samples(path, problems)
    results = code_samples.run_samples(
        given, problems, code_samples.open_sandbox(spec, options), workers
    )
    return {
        "schema_version": 1,
        "problems": len(results),
        "problems_without_samples": len(problems) - len(results),
        "metrics": code_samples.pass_rates(results, options.k),
        "outcomes": dict(Counter(result for each in results.values() for result in each)),
        "results": results,
    }
