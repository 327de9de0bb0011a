"""Our Python-based ONNX Runtime backend, inside one real Triton."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from tests.support import config_rules as rules
from tests.support.config_rules import RULES, accelerator, control, model, state
from tests.support.native_cases import answer, deploy_case, observe_all
from tests.support.stock import stock_triton
from tritonproof.errors import EnvironmentProblem, RequestFailed, ServerError
from tritonproof.model_repository.layout import ModelFolder
from tritonproof.model_repository.lint import lint
from tritonproof.serving.access import EXPLICIT
from tritonproof.triton.model import TritonModel
from tritonproof.triton.wire import WireTensor


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """Triton's Python backend cannot by itself start a model whose path holds a space."""
    return tmp_path_factory.mktemp("backend") / "my models"


@pytest.fixture(scope="module")
def server(repository):
    repository.mkdir()
    with stock_triton(repository, *EXPLICIT, "--backend-config=default-max-batch-size=6") as server:
        yield server


@pytest.fixture
def load(server, repository):
    def load(*arguments, **fields):
        case = model(*arguments, **fields)
        deploy_case(repository, case)
        server.load(case["name"])
        return TritonModel(server.client, case["name"])

    return load


def request(values, sequence=None, start=False, end=False):
    body = {
        "inputs": [{"name": "x", "datatype": "FP32", "shape": [1, len(values)], "data": values}]
    }
    flags = {"sequence_id": sequence, "sequence_start": start, "sequence_end": end}
    return body | {"parameters": flags} if sequence else body


@pytest.mark.slow
def test_server_loads_exactly_what_the_rules_allow(root):
    for case in RULES:
        deploy_case(root, case)
    expected = [(case, {"loads": case["loads"]}) for case in RULES]
    assert observe_all(root, expected) == {case["name"]: loads for case, loads in expected}


@pytest.mark.parametrize(
    "placement", ["", pytest.param("instance_group { kind: KIND_GPU }", marks=pytest.mark.slow)]
)
def test_cuda_accelerator_is_ignored_on_the_cpu(load, repository, placement):
    served = load(f"tf32_{len(placement)}", accelerator("gpu", "cuda", use_tf32=0) + placement)
    x = np.float32([[1 + 2**-20, 2, 3]])
    assert np.array_equal(served.run({"x": x})["y"], -x)
    assert lint(ModelFolder(repository, served.name)) == []


@pytest.mark.parametrize("strategy", ["direct {}", "oldest { max_candidate_sequences: 4 }"])
def test_interleaved_sequences_keep_their_own_state(server, load, strategy):
    name = load(
        strategy[:6], f"sequence_batching {{ {strategy} {state()} }}", rules.RUNNING_SUM
    ).name

    def total(number):
        steps, sequence = 3 + number, f"id-{number}"
        for step in range(steps):
            body = request([number, 1, 0], sequence, step == 0, step == steps - 1)
            last = answer(server, name, body)
        return last["y"][1]

    with ThreadPoolExecutor(7) as threads:
        totals = list(threads.map(total, range(7)))
    assert totals == [[number * (3 + number), 3 + number, 0] for number in range(7)]


def test_abandoned_sequence_leaves_nothing_behind(server, load):
    # The state grows, and the first slot stays idle while the second one works.
    graph = """(float[N,1] x, float[N,T] s, float[N,1] START) => (float[N,U] y, float[N,U] t) {
        y = Concat<axis = 1>(s, x)
        t = Identity(y) }"""
    history = state(rules.ZEROS.replace("[3]", "[1]"), row="data_type: TYPE_FP32 dims: [-1]")
    tensors = rules.X.replace("[3]", "[1]") + rules.Y.replace("[3]", "[-1]")
    batcher = f"max_sequence_idle_microseconds: 60000000 {control(rules.START)} {history}"
    load("growing", f"sequence_batching {{ {batcher} }}", graph, tensors, batch=2)
    answer(server, "growing", request([9], 1, start=True))
    answer(server, "growing", request([5], 2, start=True))
    assert answer(server, "growing", request([6], 2))["y"] == [[1, 3], [0, 5, 6]]
    assert answer(server, "growing", request([7], 1, start=True))["y"] == [[1, 2], [0, 7]]


def test_states_follow_the_config_with_a_note_where_triton_would_cross_them(server, load):
    graph = """(float[N,3] x, float[N,3] h, float[N,3] c)
        => (float[N,3] y, float[N,3] a, float[N,3] b) { y = Sub(h, c) a = Abs(x) b = Neg(x) }"""
    states = state(source="h", target="a") + state(source="c", target="b")
    load("two", f"sequence_batching {{ {states} }}", graph)
    answer(server, "two", request([1, 2, 3], 1, start=True))
    assert answer(server, "two", request([0, 0, 0], 1, end=True))["y"][1] == [2, 4, 6]
    assert any("the state input 'c' gets the output 'a'" in note for note in server.notes)


def test_ragged_requests_are_merged_and_scattered(server, load):
    kinds = {
        "BATCH_ELEMENT_COUNT": "K",
        "BATCH_ACCUMULATED_ELEMENT_COUNT": "K",
        "BATCH_ACCUMULATED_ELEMENT_COUNT_WITH_ZERO": "L",
        "BATCH_MAX_ELEMENT_COUNT_AS_SHAPE": "W",
        "BATCH_ITEM_SHAPE": "K,1",
        "BATCH_ITEM_SHAPE_FLATTEN": "K",
    }
    inputs = ", ".join(f"int32[{shape}] n{i}" for i, shape in enumerate(kinds.values()))
    graph = f"""(float[M] x, {inputs}) => (float[M] y, int32[K,6] facts) {{
        y = Neg(x)
        one = Constant<value = int64[1] {{1}}>()
        zero = Constant<value = int64[1] {{0}}>()
        last = Constant<value = int64[1] {{-1}}>()
        starts = Slice(n2, zero, last)
        size = Shape(n3)
        width = Cast<to = 6>(size)
        rows = Shape(n0)
        widths = Expand(width, rows)
        a = Unsqueeze(n0, one) b = Unsqueeze(n1, one) c = Unsqueeze(starts, one)
        d = Unsqueeze(widths, one) f = Unsqueeze(n5, one)
        facts = Concat<axis = 1>(a, b, c, d, n4, f) }}"""
    config = """input { name: "x" data_type: TYPE_FP32 dims: [-1] allow_ragged_batch: true }
        output { name: "y" data_type: TYPE_FP32 dims: [-1] }
        output { name: "facts" data_type: TYPE_INT32 dims: [6] }
        batch_output { target_name: "y" source_input: "x" }
        dynamic_batching { max_queue_delay_microseconds: 60000000 }"""
    for i, kind in enumerate(kinds):
        fields = f'kind: {kind} target_name: "n{i}" data_type: TYPE_INT32 source_input: "x"'
        config += f"batch_input {{ {fields} }}"
    served = load("ragged", graph=graph, tensors=config, batch=2)
    sent = [np.float32([[1, 2]]), np.float32([[3, 4, 5]])]
    answers = [result() for result in [served.submit({"x": x}) for x in sent]]
    assert [one["y"].tolist() for one in answers] == [[[-1, -2]], [[-3, -4, -5]]]
    assert [one["facts"][0].tolist() for one in answers] in (
        [[2, 2, 0, 3, 2, 2], [3, 5, 2, 3, 3, 3]],
        [[2, 5, 3, 3, 2, 2], [3, 3, 0, 3, 3, 3]],
    )


def test_strings_are_bytes_up_to_the_first_zero(load):
    served = load(
        "text", graph="(string[N] x) => (string[N] y) { y = Identity(x) }", tensors="", batch=0
    )
    assert served.signature.max_batch_size == 6
    assert served.run({"x": np.array([["né"], ["a\0b"]])})["y"].tolist() == [["né"], ["a"]]
    latin = WireTensor("x", "BYTES", (1, 1), b"\x01\0\0\0\xe9")
    with pytest.raises((RequestFailed, ServerError), match="no fault of the model"):
        served.client.infer(replace(served.request({}), inputs=(latin,)))


def test_decoupled_model_sends_one_response(server, load):
    served = load("decoupled", "model_transaction_policy { decoupled: true }")
    sent = served.request({"x": np.float32([[1, 2, 3]])})
    [response] = server.client.stream(sent)
    assert served.outputs(sent, response)["y"].tolist() == [[-1, -2, -3]]


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("with space", ""),
        ("newer_field", 'model_metrics { metric_control { metric_identifier { family: "a" } } }'),
        pytest.param("openvino", accelerator("cpu", "openvino"), marks=pytest.mark.slow),
        pytest.param(
            "operators", 'model_operations { op_library_filename: "a.so" }', marks=pytest.mark.slow
        ),
    ],
)
def test_what_only_the_native_backend_can_do_is_our_limit(load, repository, name, config):
    with pytest.raises(EnvironmentProblem, match=r"(?s)no fault of the model.*--launcher docker"):
        load(name, config)
    assert lint(ModelFolder(repository, name)) == []
