import itertools
import json
import shutil
import socket
from pathlib import Path

import pytest

import tritonproof
from tritonproof.sandbox.bubblewrap import PASSED, Sandbox
from tritonproof.spec.loading import load_spec
from tritonproof.tasks import open_task
from tritonproof.tasks.generation.code import Problem, pass_at
from tritonproof.tasks.sample_text import SAMPLES
from tritonproof.workflows import code_samples

PROBLEMS = SAMPLES / "problems.jsonl"
needs_bubblewrap = pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")


@pytest.fixture(scope="module")
def sandbox():
    return Sandbox(timeout=1, memory_mb=256)


def write_samples(pairs):
    Path("s.jsonl").write_text(
        "".join(json.dumps({"task_id": i, "completion": c}) + "\n" for i, c in pairs)
    )


def test_estimator_agrees_with_brute_force():
    for total in range(1, 8):
        for passed, k in itertools.product(range(total + 1), range(1, total + 1)):
            draws = [min(draw) < passed for draw in itertools.combinations(range(total), k)]
            assert pass_at(k, total, passed) == pytest.approx(sum(draws) / len(draws))


@needs_bubblewrap
@pytest.mark.parametrize(
    ("program", "result"),
    [
        ("while True: pass", "timed out"),
        ("import time; time.sleep(60)", "timed out"),
        ("x = bytearray(1 << 30)", "failed: MemoryError"),
        ("import os; os.fork()", "failed: PermissionError"),
        ("import sys; sys.exit(0)", "failed: SystemExit"),
        ("import os; os._exit(0)", "failed: it exited early"),
        ("open('/usr/lib/x', 'w')", "failed: OSError"),
        ("for n in range(99): open(str(n), 'w').write('x' * 2**20)", "failed: OSError"),
        ("for _ in range(20): print('x' * 2**20)", PASSED),
    ],
)
def test_unruly_program_fails_alone(sandbox, program, result):
    assert sandbox.run(program) == result
    assert sandbox.run("assert 1 + 1 == 2") == PASSED


@needs_bubblewrap
def test_program_sees_no_file_variable_or_listener_of_the_users(sandbox, tmp_path, monkeypatch):
    secret = tmp_path / "secret"
    secret.write_text("kept")
    monkeypatch.setenv("TEST_SECRET", "1")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        attempts = [
            f"open({str(secret)!r}).read()",
            f"open({str(secret)!r}, 'w').write('lost')",
            "import os; os.environ['TEST_SECRET']",
            f"import socket; socket.create_connection({listener.getsockname()})",
        ]
        results = [sandbox.run(attempt).removeprefix("failed: ") for attempt in attempts]
    assert results == [
        "FileNotFoundError",
        "FileNotFoundError",
        "KeyError",
        "ConnectionRefusedError",
    ]
    assert secret.read_text() == "kept"


@needs_bubblewrap
def test_scoring_needs_the_opt_in_and_a_sandbox(cli, monkeypatch):
    write_samples(
        [("sample-1", "    return a + b"), ("sample-1", "    return a"), ("sample-2", "")]
    )
    arguments = ("score", "s.jsonl", "--data", PROBLEMS)
    assert "--run-code" in cli(*arguments).err
    assert json.loads(cli(*arguments, "--run-code", "--json").out)["metrics"] == {"pass@1": 0.25}
    monkeypatch.setenv("PATH", "")
    result = cli(*arguments, "--run-code")
    assert (result.code, "apt install bubblewrap" in result.err) == (3, True)


@pytest.mark.slow
@needs_bubblewrap
def test_canonical_solutions_pass_and_empty_bodies_fail(cli, public_data):
    from tritonproof.data.json_files import read_json

    path = public_data / "HumanEval.jsonl.gz"
    rows = [record.fields for record in read_json(path)]
    for column, rate in (("canonical_solution", 1.0), (None, 0.0)):
        write_samples((row["task_id"], row.get(column, "")) for row in rows)
        result = json.loads(cli("score", "s.jsonl", "--data", path, "--run-code", "--json").out)
        assert (result["problems"], result["metrics"]) == (164, {"pass@1": rate})


def test_interrupted_sampling_goes_on_where_it_stopped(tmp_path):
    problems, asked, path = [Problem(name, "p") for name in "abc"], [], tmp_path / "s.jsonl"

    def sample(problem):
        asked.append(problem.id)
        if asked == ["a", "b"]:
            raise KeyboardInterrupt
        return [problem.id] * 2

    with pytest.raises(KeyboardInterrupt):
        code_samples.collect(path, "key", problems, 2, sample, reusable=False)
    path.write_text(path.read_text() + '{"task_id": "b", "completion": "b"}\n{"task_id": "b", "co')
    assert code_samples.collect(path, "key", problems, 2, sample, False) == {
        n: [n, n] for n in "abc"
    }
    assert ("".join(asked), len(path.read_text().splitlines())) == ("abbc", 6)
    code_samples.collect(path, "key", problems, 2, sample, reusable=True)
    code_samples.collect(path, "other", problems, 2, sample, reusable=True)
    assert "".join(asked) == "abbcabc"


@needs_bubblewrap
@pytest.mark.slow
def test_zero_against_zero_is_inconclusive(workshop, deploy):
    deploy("gpt2")
    # The export is for plain text, so its server knows nothing of the stop strings of code.
    assert (
        "\ndef"
        in open_task(load_spec(workshop.tiny("gpt2"), {"task": "code-generation"})).stated["stop"]
    )
    options = {"samples": 2, "max_new_tokens": 6, "long_prompt_tokens": 0, "probed_token_ids": 0}
    report = tritonproof.validate(
        "m", task="code-generation", task_options=options, run_code=True, limit=3, report_dir="out"
    )
    assert (report.exit_code, report.metrics["served"]) == (4, {"pass@1": 0}), str(report)
    for side in ("reference", "served"):
        lines = Path(f"out/{side}-samples.jsonl").read_text().splitlines()
        assert [list(json.loads(line)) for line in lines] == [["task_id", "completion"]] * 6


SILENT_SAMPLES = """
_text_of = Speller.text_of
_accept = Engine.accept

def accept(self, prompt, settings, *more):
    Speller.text_of = (lambda *_: "") if settings.temperature == 0.2 else _text_of
    return _accept(self, prompt, settings, *more)

Engine.accept = accept
"""


@needs_bubblewrap
@pytest.mark.slow
def test_server_whose_samples_solve_fewer_problems_fails(workshop, deploy):
    """Each problem is solved by any text at all, and the server gives none when it samples code."""
    folder = deploy("gpt2")
    (folder / "1/manifest.json").unlink()
    engine = folder / "1/decoding/engine.py"
    engine.write_text(engine.read_text() + SILENT_SAMPLES)
    test = '"""\ndef check(_): assert TEXT.strip()'
    problems = (
        {"task_id": n, "prompt": f'# {n}\nTEXT = r"""', "test": test, "entry_point": "print"}
        for n in range(12)
    )
    Path("p.jsonl").write_text("".join(json.dumps(each) + "\n" for each in problems))
    options = {"samples": 2, "max_new_tokens": 4, "long_prompt_tokens": 0, "probed_token_ids": 0}
    source = {"reference": workshop.tiny("gpt2"), "task": "code-generation", "data": "p.jsonl"}
    report = tritonproof.validate("m", task_options=options, run_code=True, **source)
    assert [check["name"] for check in report.checks if check["status"] == "fail"] == ["pass@k"]
    assert (report.exit_code, report.metrics["served"]) == (1, {"pass@1": 0})
