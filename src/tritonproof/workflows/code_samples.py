"""Writes, reads and scores files of completions, in the format of HumanEval's own harness."""

import json
import os
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from statistics import fmean

from tritonproof import progress
from tritonproof.data.json_files import read_json
from tritonproof.errors import InputError, did_you_mean
from tritonproof.sandbox.bubblewrap import PASSED, Sandbox
from tritonproof.spec import Spec
from tritonproof.tasks.generation.code import CodeOptions, Problem, pass_at

Samples = dict[str, list[str]]


def open_sandbox(spec: Spec, options: CodeOptions) -> Sandbox:
    """Return a working sandbox, or refuse if the user has not allowed generated code to run."""
    if not spec.run_code:
        raise InputError("Scoring runs generated code, in a sandbox. Allow that with --run-code.")
    return Sandbox(options.timeout, options.memory_mb)


def read_samples(path: Path, problems: Mapping[str, Problem]) -> Samples:
    """Read a file of completions, by the id of their problem."""
    samples: Samples = defaultdict(list)
    for record in read_json(path):
        name = str(record.fields.get("task_id"))
        completion = record.fields.get("completion")
        if name not in problems:
            raise record.mistake(
                f"no problem has the task_id '{name}'. {did_you_mean(name, list(problems)[:20])}"
            )
        if not isinstance(completion, str):
            raise record.mistake("'completion' must be text. Add it.")
        samples[name].append(completion)
    if not samples:
        raise InputError(f"{path} holds no samples. Give a file with task_id and completion.")
    return samples


def collect(
    path: Path,
    key: str,
    problems: Sequence[Problem],
    count: int,
    sample: Callable[[Problem], list[str]],
    reusable: bool,
) -> Samples:
    """Draw `count` samples for each problem, and write them to a file as they come.

    It goes on from a cut file that was made under the same `key`, and from a finished one only if
    that is `reusable`.
    """
    state = path.with_suffix(".state")
    samples = Samples()
    with suppress(OSError):
        if state.read_text() in (f"{key} running", f"{key} done" if reusable else None):
            samples = _whole_problems(path, count)
    samples = {problem.id: samples[problem.id] for problem in problems if problem.id in samples}
    if samples:
        progress.log.info("Going on from %d problems in %s", len(samples), path)
    state.unlink(missing_ok=True)
    with (
        path.open("w") as file,
        progress.counting(f"Sampling {path.name}", len(problems), "problems") as advance,
    ):
        file.writelines(_lines(name, completions) for name, completions in samples.items())
        file.flush()
        state.write_text(f"{key} running")
        for problem in problems:
            if problem.id not in samples:
                samples[problem.id] = sample(problem)
                file.write(_lines(problem.id, samples[problem.id]))
                file.flush()
            advance(1)
    state.write_text(f"{key} done")
    return samples


def _lines(name: str, completions: list[str]) -> str:
    return "".join(json.dumps({"task_id": name, "completion": text}) + "\n" for text in completions)


def _whole_problems(path: Path, count: int) -> Samples:
    """A kill may have cut the last problem short."""
    samples: Samples = defaultdict(list)
    for line in path.read_bytes().splitlines():
        with suppress(ValueError, KeyError, TypeError):
            entry = json.loads(line)
            samples[entry["task_id"]].append(entry["completion"])
    return {name: completions for name, completions in samples.items() if len(completions) == count}


def run_samples(
    samples: Samples, problems: Mapping[str, Problem], sandbox: Sandbox, workers: int | None = None
) -> dict[str, list[str]]:
    """Run every sample against its tests, and return each result. Equal programs run once."""
    programs = {
        name: [problems[name].program(text) for text in texts] for name, texts in samples.items()
    }
    distinct = list(dict.fromkeys(program for each in programs.values() for program in each))
    results = {}
    threads = ThreadPoolExecutor(workers or len(os.sched_getaffinity(0)))
    try:
        with progress.counting("Running", len(distinct), "programs") as advance:
            for program, result in zip(distinct, threads.map(sandbox.run, distinct), strict=True):
                results[program] = result
                advance(1)
    finally:
        threads.shutdown(cancel_futures=True)
    return {name: [results[program] for program in each] for name, each in programs.items()}


def chances(results: Mapping[str, list[str]], k: int) -> list[float]:
    """Return each problem's pass@k."""
    return [pass_at(k, len(each), each.count(PASSED)) for each in results.values()]


def pass_rates(results: Mapping[str, list[str]], ks: Sequence[int]) -> dict[str, float]:
    """Return pass@k from 0 to 1, for each k that every problem has enough samples for."""
    fewest = min(map(len, results.values()))
    return {f"pass@{k}": fmean(chances(results, k)) for k in sorted({1, *ks}) if k <= fewest}
