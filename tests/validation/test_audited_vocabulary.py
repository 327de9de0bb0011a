"""A large vocabulary is sampled only where the audit has vouched for the table that is served."""

import numpy as np
import onnx
import pytest
import transformers

import tritonproof
from tests.support import deployments as deploy
from tests.support import surgery
from tests.support.models import word_tokenizer
from tritonproof.core.runner import FunctionRunner, InSlices

IDS = 40_000
TABLE = "word_embeddings.weight"


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """A one-layer model with more ids than its other probes hold, and its graph."""
    folder = tmp_path_factory.mktemp("large")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.BertConfig(
        vocab_size=IDS, num_hidden_layers=1, initializer_range=0.3, **sizes
    )
    transformers.set_seed(0)
    transformers.BertForQuestionAnswering(config).save_pretrained(folder / "model")
    word_tokenizer().save_pretrained(folder / "model")
    export = tritonproof.export(folder / "model", repository=folder / "repository")
    return folder / "model", export.path / "model.onnx"


def validate(large, root, change=lambda graph: graph, write=deploy.onnx_model):
    model, path = large
    write(root, change(onnx.load(path)))
    return tritonproof.validate("qa", reference=model, limit=1)


@pytest.mark.usefixtures("in_process")
def test_table_that_the_audit_vouches_for_is_sampled_and_the_report_says_so(large, root):
    report = validate(large, root)
    probed = report.coverage["exercised"]["ids"]["token ids"]
    assert (report.verdict, 8192 <= probed < IDS / 2) == ("pass", True)
    assert f"{IDS - 1 - probed:,} of {IDS - 1:,} token ids" in report.coverage["untested"]


@pytest.mark.slow
@pytest.mark.usefixtures("in_process")
def test_model_behind_a_script_gets_every_id(large, root):
    report = validate(large, root, write=deploy.python_model)
    assert report.coverage["exercised"]["ids"] == report.coverage["accepted"]["ids"]


@pytest.mark.slow
@pytest.mark.parametrize("amount", [0.5, np.nan])
@pytest.mark.usefixtures("in_process")
def test_one_changed_row_is_still_found(large, root, amount):
    def change(graph):
        return surgery.change_tensor(graph, TABLE, surgery.added((23_456, 0), amount))

    assert validate(large, root, change).verdict == "fail"


def test_large_batch_runs_each_distinct_row_once():
    seen = []
    runner = InSlices(FunctionRunner(lambda rows: seen.append(len(rows["x"])) or rows), rows=2)
    rows = np.array([[3], [1], [2], [3], [1], [3]])
    assert (runner.run({"x": rows})["x"].tolist(), seen) == (rows.tolist(), [2, 1])
