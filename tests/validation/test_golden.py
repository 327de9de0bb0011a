"""A golden file shows a change to any value, and belongs to one precision."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tritonproof
from tests.support import deployments as deploy
from tests.support.ensembles.trials import shared_triton
from tests.support.modules import normal, statuses
from tritonproof import InputError
from tritonproof.spec import Spec
from tritonproof.spec.layouts import each_layout
from tritonproof.validation import golden
from tritonproof.validation.golden_sketch import Sketch
from tritonproof.validation.tolerances import ToleranceCurve

FILE = golden.GoldenFiles(Path("g.json"))
TOLERANCE = 1e-4
WIDE = "np.sin(x[:, :1] * np.arange(1000, dtype='f'))"
MASKED = "np.where(np.arange(1000) == 3, np.float32('%s'), " + WIDE + ")"


def example(number):
    return SimpleNamespace(id=str(number), summary="", cluster="")


def answers(rows, **more):
    return (golden.Answer(example(n), "", {"y": row}, **more) for n, row in enumerate(rows))


def recorded(rows, allowed=TOLERANCE, **more):
    """Write a file of these outputs, and read it back."""
    examples = [example(number) for number in range(len(rows))]
    curves = {"y": ToleranceCurve.flat(allowed)}
    FILE.write(golden.record("fp32", {}, curves, examples, answers(rows, **more)))
    return FILE.read("fp32")


def status(file, rows, **more):
    return golden.compare(file, answers(rows, **more)).status


def changed(rows, place, value):
    rows = rows.copy()
    rows[-1, place] = value
    return rows


@pytest.fixture(scope="module")
def serve(workshop, tmp_path_factory):
    """Return what serves an expression of `x`, and gives a function that validates it."""
    with shared_triton(workshop, tmp_path_factory.mktemp("golden")) as triton:

        def serve(name, expression, kind="FP32"):
            answer = f"def answer(self, feed):\n    x = feed['x']\n    return {{'y': {expression}}}"
            inputs, outputs = (
                deploy.entries(["x"], "FP32", [2]),
                deploy.entries(["y"], kind, [1000]),
            )
            deploy.python_model(triton.root, None, answer, name=name, input=inputs, output=outputs)
            triton.server.load(name)

            def validate(**options):
                np.savez("rows.npz", x=normal(4, 2))
                return tritonproof.validate(name, url=triton.server.url, data="rows.npz", **options)

            return validate

        yield serve


def test_one_class_of_a_thousand_and_a_mask_that_became_nan_show_on_a_server(serve):
    old = serve("old", MASKED % "-inf")
    assert old(golden="g.json", update_golden=True).exit_code == 0
    assert old(golden="g.json").verdict == "pass"
    raised = serve("raised", MASKED % "-inf" + " + np.float32(100) * (np.arange(1000) == 501)")
    report = raised(golden="g.json")
    assert (report.verdict, "y[500:625]" in str(report)) == ("fail", True)
    assert serve("nan", MASKED % "nan")(golden="g.json").verdict == "fail"


def test_each_precision_keeps_its_own_file_with_no_precision_given(serve):
    full = serve("full", WIDE)
    half = serve("half", f"{WIDE}.astype('f2')", "FP16")
    each = {"golden": "g-{precision}.json"}
    full(update_golden=True, **each)
    kept = Path("g-fp32.json").read_text()
    with pytest.raises(InputError, match=r"g-fp16\.json does not exist"):
        half(**each)
    half(update_golden=True, **each)
    assert json.loads(Path("g-fp16.json").read_text())["precision"] == "fp16"
    reports = [side(**each) for side in (full, half)]
    assert [(r.verdict, r.precision) for r in reports] == [("pass", "fp32"), ("pass", "fp16")]

    with pytest.raises(InputError, match="holds fp16 outputs"):
        full(golden="g-fp16.json")
    with pytest.raises(InputError, match="holds fp32 outputs"):
        half(golden="g-fp32.json", update_golden=True)
    assert Path("g-fp32.json").read_text() == kept


def test_first_layout_of_every_precision_records_and_all_are_checked():
    keys = {"golden": "g-{precision}.json", "update_golden": True, "layouts": [1, 2]}
    specs = each_layout(Spec(model="m", precisions=["fp32", "fp16"], **keys))
    assert {spec.golden for spec in specs} == {Path("g-{precision}.json")}
    assert [spec.name for spec in specs if spec.update_golden] == [None, "m-fp16"]


@pytest.mark.slow
def test_check_holds_its_second_precision_to_a_golden_file(workshop):
    options = {"precisions": ["fp32", "fp16"], "golden": "g-{precision}.json", "limit": 2}
    tritonproof.check(workshop.tiny("sentiment"), update_golden=True, **options).assert_passed()
    file = json.loads(Path("g-fp16.json").read_text())
    file["examples"][0]["values"]["logits"][0] += 1
    Path("g-fp16.json").write_text(json.dumps(file))
    report = tritonproof.check(workshop.tiny("sentiment"), precision="fp16", **options)
    assert statuses(report)["golden"] == "fail"


def test_change_of_three_tolerances_shows_at_every_place():
    rows = normal(1, 300).astype(float)
    file = recorded(rows)
    for place, value in enumerate(rows[0]):
        step = 3.01 * TOLERANCE * (-1) ** place
        assert status(file, changed(rows, place, value + step)) == "fail", place


@pytest.mark.parametrize("size", [3, 300])
def test_values_that_are_not_finite_are_told_apart(size):
    kinds = [np.nan, np.inf, -np.inf, 0, np.finfo(np.float32).min]
    for before in kinds:
        file = recorded(changed(normal(1, size), 1, before))
        verdicts = [status(file, changed(normal(1, size), 1, after)) for after in kinds]
        assert verdicts == ["pass" if after is before else "fail" for after in kinds]


@pytest.mark.parametrize("size", [3, 300])
def test_integers_must_be_equal_to_the_last_digit(size):
    rows = np.arange(size)[None] + 2**60
    file = recorded(rows, allowed=0)
    assert (status(file, rows), status(file, changed(rows, 1, 2**60))) == ("pass", "fail")


def test_output_of_another_size_or_none_fails():
    file = recorded(np.ones((1, 300)))
    assert "+ y: 301 values" in golden.compare(file, answers(np.ones((1, 301)))).figures["diff"]
    assert golden.compare(file, [golden.Answer(example(0), "", {})]).status == "fail"


def test_every_step_of_a_long_text_is_held():
    rows = normal(1, 200)
    file = recorded(rows, is_generated=True)
    assert status(file, rows, is_generated=True) == "pass"
    assert status(file, changed(rows, 199, 9), is_generated=True) == "fail"


@given(st.integers(0, 1000), st.sampled_from([4000, 500, 8]), st.sampled_from([-1, 1, None]))
def test_values_that_each_move_by_their_whole_tolerance_still_match(seed, bits, sign):
    random = np.random.default_rng(seed)
    curve = ToleranceCurve(((0.01, 1e-5), (0.5, 1e-3), (4, 0.4), (0, 30)))
    values = random.normal(size=4000) * 10 ** random.uniform(-4, 3, 4000)
    moved = values + curve.at(values) * (sign or random.choice([-1, 1], 4000))
    assert Sketch.of(values, curve, bits).changed(moved, curve) == []


def test_huge_outputs_keep_the_file_small_and_the_report_says_what_shows(monkeypatch):
    monkeypatch.setattr(golden, "SKETCH_BITS", 2000)
    rows = normal(2, 100_000).astype(float)
    rows[:, 5] = -3e38
    rows[:, 7] = 50
    file = recorded(rows)
    assert Path("g.json").stat().st_size < 5000
    [note] = golden.compare(file, answers(rows)).notes
    assert "beyond 480 tolerances" in note
    for place in (1, 6, 50_001, 99_998):
        assert status(file, changed(rows, place, rows[-1, place] + 481 * TOLERANCE)) == "fail"
    for place in range(8, 28):
        other_top_class = changed(rows, [place, 7], rows[-1, [7, place]])
        assert status(file, other_top_class) == "fail", place


@pytest.mark.parametrize("version", [1, 2])
def test_older_file_opens_and_says_what_it_lacks(version):
    values = [None, *range(2, 255, 2)]
    entry = {"id": "0", "input": "", "prediction": "", "values": {"y": values}}
    header = {"format": "tritonproof-golden", "format_version": version, "precision": "fp32"}
    file = header | {"spec": {}, "data": "", "allowed": {"y": 0.1}, "examples": [entry]}
    Path("g.json").write_text(json.dumps(file))
    rows = changed(np.arange(255.0)[None], 0, -np.inf)
    result = golden.compare(FILE.read("fp32"), answers(rows))
    assert (result.status, "only 128 of an output's 255" in result.notes[0]) == ("pass", True)
    assert status(FILE.read("fp32"), changed(rows, 2, 9)) == "fail"


def test_sketch_of_version_3_is_read_as_it_was_written():
    stored = Sketch(
        size=12, group=3, parities="QA==", hashes="5aefac95a5 580abd8a90 e81a35a28c 2a32e2ce70"
    )
    values = np.array([*range(11), -np.inf]) / 3
    curve = ToleranceCurve(((1, 0.01), (0, 0.02)))
    assert stored.changed(values, curve) == []
    assert stored.changed(changed(values[None], 4, 0)[0], curve) == [range(3, 6)]


def test_damaged_sketch_is_refused():
    recorded(normal(1, 300))
    Path("g.json").write_text(Path("g.json").read_text().replace('"size": 300', '"size": 900'))
    with pytest.raises(InputError, match="a sketch is damaged"):
        FILE.read("fp32")
