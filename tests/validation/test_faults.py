"""The fault benchmark's faults and honest variants, on a smaller model and with one seed."""

import pytest

import tritonproof
from tests.support.faults import FAULTS
from tests.support.honest import HONEST

# What the report must say, and a check that must fail.
SIGNS = {
    "positions_frozen_at_256": ("lengths", "Only past 256 tokens. Batch size and padding make no"),
    "length_frozen_at_16": ("load", "declared dynamic, but frozen in the graph"),
    "position_table_of_300": ("lengths", "the request failed"),
    "first_rows_mask_for_all": ("neighbours", "in batches of 2 or more"),
    "attention_assumes_right_padding": ("padding", "Only with left padding or holes in the mask"),
    "mask_and_types_swapped": ("data", "inputs attention_mask and token_type_ids are swapped"),
    "token_types_input_dropped": ("data", "has no input for token_type_ids"),
    "ensemble_swaps_outputs": ("batch-sizes", "outputs start_logits and end_logits are swapped"),
    "one_weight_in_layer_3": ("vocabulary", "module: bert.encoder.layer.3.intermediate.dense"),
    "one_rare_embedding": (None, "such as token id 1789"),
    "tanh_gelu": ("data", "module: bert.encoder.layer.0.intermediate.intermediate_act_fn"),
    "stale_layer_in_fp16": ("data", "module: bert.encoder.layer.2.output.dense"),
    "dropout_in_the_graph": ("repeats", "same input gives different outputs"),
    "dropout_in_the_reference": ("reference", "changes from run to run"),
    "nan_under_the_padding": ("padding", "start_logits holds NaN"),
    "int8_passed_off_as_fp32": ("data", "pass --precision int8"),
    "stale_rows_after_a_small_batch": ("batch-order", "Only after 1 earlier request"),
    "cache_ignores_the_mask": ("look-alikes", "The same input passes alone"),
    "merged_answers_in_reverse": ("concurrency", "Only when requests are merged"),
    "doubled_start_token": ("data", "The step 'tokenise' gives one [CLS] too many"),
    "batch_axis_counted_twice": ("load", "the batch axis is implicit"),
    "output_left_out_of_the_config": ("signature", "end_logits is missing"),
    "unfilled_template": ("load", "${max_batch_size} was never filled in"),
    "old_version_still_pinned": ("data", "it is qa/2/model.onnx that matches"),
    "ir_version_too_new": ("load", "IR version: 99"),
}
# A fault in a graph is the same on any server, so only these meet a real one.
ON_TRITON = {"one_weight_in_layer_3", "position_table_of_300", "nan_under_the_padding"}
BY_DEFAULT = {
    *("positions_frozen_at_256", "first_rows_mask_for_all", "attention_assumes_right_padding"),
    *("mask_and_types_swapped", "one_weight_in_layer_3", "tanh_gelu"),
    *("dropout_in_the_graph", "dropout_in_the_reference"),
    *("merged_answers_in_reverse", "batch_axis_counted_twice"),
    "output_left_out_of_the_config",
    *("fp16", "int32_and_fixed_shapes", "text_ensemble"),
}


@pytest.mark.parametrize(
    "name",
    [
        name if name in BY_DEFAULT else pytest.param(name, marks=pytest.mark.slow)
        for name, fault in FAULTS.items()
        if fault.stage
    ],
)
def test_fault_is_caught_explained_and_replayed(workshop, root, request, name):
    check, sign = SIGNS.get(name, (None, ""))
    if FAULTS[name].is_in_graph and check != "load" and name not in ON_TRITON:
        request.getfixturevalue("in_process")
    options = {"reference": workshop.model()} | (FAULTS[name].plant(workshop, root) or {})
    report = tritonproof.validate("qa", **options)
    assert (report.exit_code, report.diagnosis["stage"]) == (1, FAULTS[name].stage), str(report)
    assert sign in str(report)
    assert check is None or {c["name"]: c["status"] for c in report.checks}[check] == "fail"
    if report.examples:
        assert tritonproof.replay("tritonproof-reports/qa/case-1.npz").verdict == "fail"


@pytest.mark.parametrize(
    "name",
    [name if name in BY_DEFAULT else pytest.param(name, marks=pytest.mark.slow) for name in HONEST],
)
def test_honest_variant_does_not_fail(workshop, root, name):
    options = {"reference": workshop.model()} | (HONEST[name](workshop, root) or {})
    report = tritonproof.validate("qa", **options)
    assert report.verdict == ("inconclusive" if name == "int8" else "pass"), str(report)
    assert report.examples == 12
