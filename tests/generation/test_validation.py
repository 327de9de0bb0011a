import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import tritonproof
from tests.support import surgery
from tests.support.generation_faults import GENERATION_FAULTS, HONEST_GENERATION, unsealed
from tritonproof.validation import golden

BY_DEFAULT = ("gpt2", "position_ids_dropped")
# More checks that each fault must fail, so that every one of them is seen to fail.
ALSO_FAILING = {
    "position_table_frozen": ["lengths"],
    "one_changed_weight": ["vocabulary", "concurrency"],
}
CUTTING = """
_accept = Engine.accept
Engine.accept = lambda self, p, *more: _accept(self, p if p == str(p) else p[:390], *more)
"""
QUICK = {"long_prompt_tokens": 0, "probed_token_ids": 0}


def cases(names):
    return [
        name if name in BY_DEFAULT else pytest.param(name, marks=pytest.mark.slow) for name in names
    ]


def statuses(report):
    return {check["name"]: check["status"] for check in report.checks}


@pytest.mark.slow
def test_position_that_magnifies_rounding_past_the_ceiling_fails_no_right_model(workshop, root):
    _, options = unsealed(workshop, root, **HONEST_GENERATION["llama_fp16"])
    tritonproof.validate("m", seed=3, **options).assert_passed()


@pytest.mark.parametrize("name", cases(HONEST_GENERATION))
def test_honest_variant_does_not_fail(workshop, root, name):
    _, options = unsealed(workshop, root, **HONEST_GENERATION[name])
    report = tritonproof.validate("m", margin=0.5, report_dir="out", **options)
    assert report.verdict in (("pass", "inconclusive") if "int8" in name else ("pass",)), str(
        report
    )
    assert {statuses(report)[check] for check in ("prompt-ids", "decode", "text", "stops")} == {
        "pass"
    }
    if not options["precision"]:
        assert report.agreement == {"rougeL": 100, "exact_match": 100}
        assert Path("out/served.txt").read_text() == Path("out/reference.txt").read_text()
        assert Path("out/served.txt").read_text().count("\n") == report.examples
    if name in ("t5", "bart"):
        metrics = json.loads(Path("out/metrics.json").read_text())
        assert metrics["served"]["loss"] == pytest.approx(metrics["reference"]["loss"], abs=1e-3)
        assert report.generation["num_beams"] == 4


@pytest.mark.parametrize("name", cases(GENERATION_FAULTS))
def test_fault_is_caught_and_explained(workshop, root, name):
    fault = GENERATION_FAULTS[name]
    folder, options = unsealed(workshop, root, fault.kind)
    fault.plant(folder)
    report = tritonproof.validate("m", **options)
    assert (report.exit_code, report.diagnosis["stage"]) == (1, fault.stage), str(report)
    assert statuses(report)[fault.check] == "fail"
    assert fault.sign in str(report)
    assert {statuses(report)[check] for check in ALSO_FAILING.get(name, [fault.check])} == {"fail"}
    assert replays(workshop, fault.kind) == ["fail", "pass"]


@pytest.mark.big
@pytest.mark.parametrize("name", GENERATION_FAULTS)
def test_fault_is_caught_under_the_tolerances_of_bf16(workshop, root, name):
    fault = GENERATION_FAULTS[name]
    folder, options = unsealed(workshop, root, fault.kind)
    fault.plant(folder)
    report = tritonproof.validate("m", **options | {"precision": "bf16"})
    # That change moves the logprobs less than bf16's own rounding does.
    assert report.verdict == ("pass" if name == "one_changed_weight" else "fail"), str(report)


def replays(workshop, kind, **options):
    """The verdicts of the saved case on the broken model, and on a mended one."""
    case = "tritonproof-reports/m/case-1.npz"
    mended = workshop.export_of(kind, **options)
    return [tritonproof.replay(case).verdict, tritonproof.replay(case, repository=mended).verdict]


@pytest.mark.slow
@pytest.mark.parametrize("stage", [1, 2])
def test_changed_weight_is_reported_as_its_stage(workshop, root, stage):
    folder, options = unsealed(workshop, root, stages=2)
    weight = f"h.{stage - 1}.mlp.c_proj.weight"
    change = partial(surgery.change_tensor, name=weight, change=surgery.added((3, 5), 0.05))
    surgery.edit_file(folder / f"1/decoder-{stage}.onnx", change)
    report = tritonproof.validate("m", task_options=QUICK, **options)
    assert f"First wrong stage: {stage} (decoder-{stage}.onnx)" in str(report)


@pytest.mark.slow
def test_engine_that_cuts_an_over_long_prompt_fails_only_that_check(workshop, root):
    folder, options = unsealed(workshop, root)
    engine = folder / "1/decoding/engine.py"
    engine.write_text(engine.read_text() + CUTTING)
    report = tritonproof.validate("m", task_options=QUICK, **options)
    assert [name for name, status in statuses(report).items() if status == "fail"] == [
        "bad-request"
    ]
    assert replays(workshop, "gpt2") == ["fail", "pass"]


@pytest.mark.slow
def test_case_of_a_wrong_beam_search_replays(workshop, root):
    _, options = unsealed(workshop, root, "bart", seed=1)
    assert tritonproof.validate("m", task_options=QUICK, **options).verdict == "fail"
    assert replays(workshop, "bart") == ["fail", "pass"]


@pytest.mark.slow
def test_one_golden_file_holds_every_layout_and_no_other_weights(workshop, root, monkeypatch, cli):
    def validate(repository, *flags):
        return cli("validate", "m", "--repository", repository, "--golden", "g.json", *flags)

    whole = workshop.export_of("gpt2")
    assert "Record it with --update-golden" in validate(whole).err
    assert validate(whole, "--update-golden").code == 0
    recorded = Path("g.json").read_text()
    staged, other = workshop.export_of("gpt2", stages=2), workshop.export_of("gpt2", seed=1)
    assert (staged / "m/1/decoder-2.onnx").exists()

    monkeypatch.setattr("tritonproof.models.checkpoint.Checkpoint.load", None)
    assert validate(staged, "--golden-only").code == 0
    result = validate(other, "--golden-only")
    assert (result.code, "--- golden" in result.out, "\n      + " in result.out) == (1, True, True)
    assert "Each precision has its own" in validate(whole, "--precision", "fp16").err
    assert "other examples" in validate(whole, "--limit", "2").err
    assert Path("g.json").read_text() == recorded


def test_golden_text_may_take_the_other_side_of_a_near_tie_and_no_other_way():
    def answer(text, tokens, values):
        outputs = {"decode": np.array(values)}
        return golden.Answer(None, text, outputs, is_generated=True, tokens=tokens)

    old = golden.Entry(
        id="1",
        input="",
        prediction="to an",
        tokens=[1, 2],
        values={"decode": [-1, -2]},
        near_ties=[golden.Tie(step=1, token=3, text="to a")],
    )
    recorded = golden.Golden.model_construct(
        format_version=3, examples=[old], allowed={"decode": 0.1}
    )
    later = [
        answer("to a b", [1, 3, 4], [-1, -2, -7]),
        answer("to a b", [1, 3, 4], [-5, -2, -7]),
        answer("to b", [1, 4], [-1, -2]),
    ]
    assert [golden.compare(recorded, [each]).status for each in later] == ["pass", "fail", "fail"]


@pytest.mark.slow
def test_failing_model_is_not_recorded(workshop, root):
    shutil.copytree(workshop.export_of("gpt2", seed=1), root)
    options = {"min_rouge_l": 0.9, "long_prompt_tokens": 0, "probed_token_ids": 0}
    report = tritonproof.validate(
        "m",
        reference=workshop.tiny("gpt2"),
        golden="g.json",
        update_golden=True,
        limit=2,
        task_options=options,
    )
    assert (report.verdict, statuses(report)["rouge"], Path("g.json").exists()) == (
        "fail",
        "fail",
        False,
    )


@pytest.mark.parametrize("kind", ["gpt2", "t5"])
@pytest.mark.slow
def test_bench_times_tokens_and_checks_them(workshop, deploy, kind):
    deploy(kind)
    load = {"clients": 2, "window": 0.05, "max_windows": 3}
    report = tritonproof.bench("m", benchmark=load, report_dir="out")
    [level] = report.benchmark
    assert report.verdict == "pass"
    assert level["first_token_ms"]["p50"] < level["latency_ms"]["p50"]
    assert level["tokens_per_second"] > level["throughput"]
    assert "first token" in str(report)
    assert (
        tritonproof.bench("m", benchmark=load, reference=workshop.tiny(kind, 1)).verdict == "fail"
    )
