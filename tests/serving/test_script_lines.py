"""The lines of a script that no request reached, on a real Triton."""

import numpy as np
import pytest

import tritonproof
from tests.support import deployments as deploy
from tests.support.ensembles.trials import shared_triton

NESTED = """
def answer(self, feed):
    text = feed["text"][0, 0].decode()
    size = len(text)
    if size > 600:
        if text.startswith("urgent"):
            size += {error}
    if os.environ.get("NEVER_SET"):
        size = None
    return {{"y": np.array([[size]], np.int64)}}
"""


def write(root, error):
    tensors = {"input": deploy.entries(["text"], "STRING", [1]), "max_batch_size": 1}
    tensors["output"] = deploy.entries("y", "INT64", [1])
    deploy.python_model(root, None, NESTED.format(error=error), name="m", **tensors)
    np.savez("texts.npz", text=[["a fine film"], ["not for me"]])
    return {"reference": lambda text: np.char.str_len(text), "data": "texts.npz"}


def test_pass_names_the_lines_that_never_ran_and_leaves_the_files_alone(root):
    keys = write(root, 0)
    before = {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}
    report = tritonproof.validate("m", **keys)
    assert report.verdict == "pass", str(report)
    source = (root / "m/1/model.py").read_text().splitlines()
    unreached = [source[n - 1].strip() for n in report.coverage["scripts"]["m/1/model.py"]]
    assert "size = None" in unreached
    assert not {"size += 0", "size = len(text)"} & set(unreached)
    assert "of m/1/model.py" in str(report)
    assert before == {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


@pytest.mark.slow
def test_fault_behind_two_conditions_is_found_by_varying_what_met_the_first(root):
    keys = write(root, 1)
    assert tritonproof.validate("m", explore=0, **keys).verdict == "pass"
    trigger = tritonproof.validate("m", **keys).findings[0]["trigger"]
    assert trigger.startswith("Only with the text 'urgent' in 'text' and past 600 characters")


@pytest.mark.slow
def test_server_behind_a_url_gets_nothing_large_and_its_lines_are_unknown(workshop, root):
    keys = write(root, 0)
    script = root / "m/1/model.py"
    script.write_text(script.read_text().replace("600", "90_000"))
    with shared_triton(workshop, root) as triton:
        report = triton.validate("m", explore=0.5, **keys)
    assert report.verdict == "pass"
    assert report.coverage["scripts"] == {}
    assert "which lines of its scripts ran" in report.coverage["untested"]
    assert report.coverage["exercised"]["lengths"]["max"] < 10_000
    assert {each["name"]: each["status"] for each in report.checks}["explore"] == "pass"
