"""A spec that describes another export than the served one is never passed over in silence."""

import json
import shutil
from pathlib import Path

import pytest

import tritonproof
from tests.support import deployments as deploy
from tests.support.stock import stock_triton
from tritonproof import InputError

QUICK = {"clients": 1, "request_types": "sync", "window": 0.02, "max_windows": 3}
CONFIG = {
    "max_batch_size": 4,
    "instance_group": [{"count": 2, "kind": "KIND_CPU"}],
    "dynamic_batching": {"max_queue_delay_microseconds": 100, "preserve_ordering": False},
    "parameters": {"intra_op_thread_count": 1},
    "input": [{"name": "attention_mask", "dims": [-1]}],
}


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"triton_config": {"max_batch_size": 32}}, "triton_config.max_batch_size"),
        ({"triton_config": {"instance_group": [{"count": 2}]}}, "triton_config.instance_group"),
        ({"triton_config": {"dynamic_batching": None}}, "triton_config.dynamic_batching"),
        ({"triton_config": {"parameters": {"a": 1}}}, "triton_config.parameters"),
        ({"stages": 2}, "pipeline.stages"),
        ({"format": "popef"}, "format"),
    ],
)
def test_bench_refuses_to_measure_another_export_than_the_specs(exported, cli, keys, named):
    Path("qa.yaml").write_text(json.dumps(keys))
    result = cli("bench", "qa", "--spec", "qa.yaml")
    assert (result.code, f"'{named}'" in result.err, "`export`" in result.err) == (2, True, True)


@pytest.mark.slow
def test_validate_says_which_keys_do_not_hold(exported):
    keys = {"triton_config": {"max_batch_size": 32}, "stages": 2, "precision": "fp16"}
    report = tritonproof.validate("qa", limits={"max_length": 16}, **keys)
    for key in ("triton_config.max_batch_size", "pipeline.stages", "precision"):
        assert f"Note: '{key}' is" in str(report)


@pytest.mark.slow
def test_spec_that_made_the_export_is_measured_with_no_remark(workshop, root):
    shutil.copytree(workshop.repository(stages=2), root)
    keys = {"triton_config": CONFIG, "stages": 2}
    tritonproof.export(workshop.model(), name="qa", **keys)
    options = {"benchmark_only": True, "benchmark": QUICK}
    reports = [tritonproof.bench("qa", **options, **keys)]
    with stock_triton(root) as server:
        for url in (server.url, f"http://127.0.0.1:{server.ports.http}"):
            reports.append(tritonproof.bench("qa", url=url, repository=root, **options, **keys))
            with pytest.raises(InputError, match=r"triton_config\.instance_group"):
                tritonproof.bench("qa", url=url, triton_config={"instance_group": [{"count": 1}]})
    assert [(r.exit_code, "`export`" in str(r)) for r in reports] == [(0, False)] * 3


@pytest.mark.slow
def test_key_that_cannot_be_confirmed_gets_a_note(root):
    deploy.identity_model(root)
    report = tritonproof.bench("identity", stages=2, benchmark=QUICK)
    assert (report.exit_code, "'pipeline' cannot be confirmed" in str(report)) == (0, True)
