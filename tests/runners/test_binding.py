import numpy as np
import pytest

from tritonproof.core.binding import Port, bind
from tritonproof.errors import InputError, SignatureMismatch
from tritonproof.tasks.text.tokens import TokenLayout
from tritonproof.tensors import Signature, TensorInfo

INPUTS = TokenLayout(vocabulary=30_000, pad_id=0, type_count=0, max_length=512).ports
OUTPUTS = (Port("start_logits", "float"), Port("end_logits", "float"))
BATCH = {"input_ids": np.array([[29_999, 5]]), "attention_mask": np.array([[1, 0]])}


def bound(inputs, outputs="start_logits end_logits", name_map=None, kind="INT64", shape=(-1, -1)):
    signature = Signature(
        tuple(TensorInfo(name, kind, shape) for name in inputs.split()),
        tuple(TensorInfo(name, "FP32", shape) for name in outputs.split()),
    )
    return bind(INPUTS, OUTPUTS, signature, name_map or {})


def test_names_decide_and_order_does_not():
    sent = bound("ATTENTION_MASK INPUT_IDS", kind="INT32").outgoing(BATCH)
    assert sent["INPUT_IDS"].tolist() == [[29_999, 5]]
    assert sent["ATTENTION_MASK"].dtype == np.int32


@pytest.mark.parametrize(
    ("inputs", "outputs"),
    [("input_0 input_1", "start_logits end_logits"), ("input_ids attention_mask", "out_0 out_1")],
)
def test_two_candidates_are_never_guessed_between(inputs, outputs):
    with pytest.raises(InputError, match=r"Cannot tell which .* --name-map"):
        bound(inputs, outputs)


def test_name_map_works_either_way_and_the_last_candidate_is_noted():
    binding = bound("a b", "c d", {"input_ids": "b", "d": "start_logits", "end_logits": "c"})
    assert binding.outgoing(BATCH)["a"].tolist() == [[1, 0]]
    assert binding.incoming({"c": 1, "d": 2}) == {"start_logits": 2, "end_logits": 1}
    assert binding.notes == ("Took 'a' for attention_mask, as the only candidate left.",)


def test_misspelt_name_map_is_refused():
    with pytest.raises(InputError, match="Did you mean 'input_0'"):
        bound("input_0 attention_mask", name_map={"input_ids": "input0"})


def test_unused_token_types_are_sent_as_zeros():
    sent = bound("input_ids attention_mask token_type_ids").outgoing(BATCH)
    assert sent["token_type_ids"].tolist() == [[0, 0]]


@pytest.mark.parametrize("kind", ["INT8", "UINT8", "FP16", "BOOL"])
def test_type_that_would_wrap_is_a_failure(kind):
    with pytest.raises(SignatureMismatch, match="cannot carry input_ids"):
        bound("input_ids attention_mask", kind=kind)


def test_signature_that_the_task_cannot_speak_is_no_verdict_on_the_model():
    with pytest.raises(InputError, match="as outputs of their own"):
        bound("input_ids attention_mask", "logits")
    with pytest.raises(InputError, match="'position_ids'"):
        bound("input_ids position_ids")


def test_missing_output_and_extra_axis_are_failures():
    with pytest.raises(SignatureMismatch, match="end_logits is missing"):
        bound("input_ids attention_mask", "start_logits")
    with pytest.raises(SignatureMismatch, match=r"is \[batch, length\]"):
        bound("input_ids attention_mask", shape=(-1, -1, -1))
