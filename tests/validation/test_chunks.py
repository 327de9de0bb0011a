"""The data check gives the same report however the examples are cut into chunks."""

import pytest

import tritonproof
from tritonproof.validation import session


@pytest.mark.parametrize(("kind", "seed"), [("sentiment", 0), ("sentiment", 1), ("gpt2", 0)])
@pytest.mark.slow
def test_chunks_merge_into_the_report_of_one(workshop, deploy, monkeypatch, kind, seed):
    deploy(kind)
    quick = {"long_prompt_tokens": 0, "probed_token_ids": 0, "max_new_tokens": 4}

    def validate():
        options = quick if kind == "gpt2" else {}
        report = tritonproof.validate(
            "m", reference=workshop.tiny(kind, seed), task_options=options, exhaustive=True
        )
        statuses = [(check["name"], check["status"]) for check in report.checks]
        served = {name: v for name, v in report.metrics["served"].items() if name != "seconds"}
        return (
            report.verdict,
            report.examples,
            statuses,
            served,
            report.agreement,
            report.differences,
        )

    whole = validate()
    monkeypatch.setattr(session, "CHUNK_EXAMPLES", 5)
    assert validate() == whole
    assert whole[0] == ("fail" if seed else "pass")
