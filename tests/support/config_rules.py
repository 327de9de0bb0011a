"""Small models that each meet or break one rule, as read from the sources of Triton 24.10.

Each has the words of the finding that lint must give, if any, and whether Triton loads it. The
embedded server has the real core, so it can confirm all but the rules of the backend itself.
"""

NEGATE = "(float[N,3] x) => (float[N,3] y) { y = Neg(x) }"
ADD_START = "(float[N,3] x, float[N,1] START) => (float[N,3] y) { y = Add(x, START) }"
RUNNING_SUM = """(float[N,3] x, float[N,3] s) => (float[N,3] y, float[N,3] t) {
    y = Add(x, s)
    t = Identity(y) }"""
X = 'input { name: "x" data_type: TYPE_FP32 dims: [3] }'
Y = 'output { name: "y" data_type: TYPE_FP32 dims: [3] }'
START = "control { kind: CONTROL_SEQUENCE_START fp32_false_true: [0, 1] }"
ZEROS = 'initial_state { name: "z" data_type: TYPE_FP32 dims: [3] zero_data: true }'
ROW = "data_type: TYPE_FP32 dims: [3]"


def model(name, more="", graph=NEGATE, tensors=f"{X} {Y}", batch=4, **fields):
    config = f"max_batch_size: {batch} {tensors} {more}"
    config += "" if "instance_group" in more else " instance_group { count: 1 }"
    config += "" if "backend" in more else ' backend: "onnxruntime"'
    graph = f'<ir_version: 8, opset_import: ["" : 18, "other" : 1]> g {graph}'
    return {"name": name, "graph": graph, "config": config, "requests": []} | fields


def state(initial=ZEROS, source="s", target="t", row=ROW):
    return f'state {{ input_name: "{source}" output_name: "{target}" {row} {initial} }}'


def control(body, name="START"):
    return f'control_input {{ name: "{name}" {body} }}'


def parameter(key, value):
    return f'parameters {{ key: "{key}" value {{ string_value: "{value}" }} }}'


def accelerator(device, name, **settings):
    listed = " ".join(f'parameters {{ key: "{k}" value: "{v}" }}' for k, v in settings.items())
    entry = f'{device}_execution_accelerator {{ name: "{name}" {listed} }}'
    return f"optimization {{ execution_accelerators {{ {entry} }} }}"


def warm_up(batch_size=1, **inputs):
    given = " ".join(f'inputs {{ key: "{k}" value {{ {v} }} }}' for k, v in inputs.items())
    return f'model_warmup {{ name: "w" batch_size: {batch_size} {given} }}'


def _sequence(body):
    return f"sequence_batching {{ {body} }}"


def _refused(name, words, *arguments, **fields):
    return model(name, *arguments, **fields) | {"loads": False, "words": words}


def _loaded(name, words, *arguments, **fields):
    return model(name, *arguments, **fields) | {"loads": True, "words": words}


_ZERO_ROW = f"{ROW} zero_data: true"
_FROM_FILE = f'{ROW} input_data_file: "row"'
BFLOAT = "(bfloat16[N,3] x) => (bfloat16[N,3] y) { y = Identity(x) }"
_COUNT = 'batch_input { target_name: "n" data_type: TYPE_%s source_input: "%s" }'
_WITH_COUNT = "(float[N,3] x, float[K] n) => (float[N,3] y) { y = Neg(x) }"
_BOTH_WAYS = "(float[N,T,2] x) => (float[N,T,2] y) { y = Neg(x) }"
_DEFAULTED = "(float[N,3] x, float[3] w) => (float[N,3] y) <float[3] w = {1,2,3}> { y = Add(x,w) }"

RULES = [
    _refused("no_type", "has no data_type", tensors=f'input {{ name: "x" dims: [3] }} {Y}'),
    _refused(
        "reshape_moves_dynamic_axis",
        "cannot be reshaped",
        graph=_BOTH_WAYS,
        tensors='input { name: "x" data_type: TYPE_FP32 dims: [2, -1] reshape { shape: [-1, 2] } }',
    ),
    _refused("pair", "does not go with the onnxruntime backend", 'platform: "tensorrt_plan"'),
    _refused("no_backend", "no backend is named", config=None, file="net.onnx"),
    _refused(
        "file_alone",
        "no backend is named",
        config='default_model_filename: "net.onnx"',
        file="net.onnx",
    ),
    _refused("unknown_platform", "no platform 'onnx'", config='platform: "onnx"'),
    _refused("profile", "only TensorRT", 'instance_group { profile: ["0"] }'),
    _refused("model_with_gpus", "lists gpus", "instance_group { kind: KIND_MODEL gpus: [0] }"),
    _refused("no_default_priority", "names level 0", "dynamic_batching { priority_levels: 2 }"),
    _refused(
        "ordered_priorities",
        "preserve_ordering",
        "dynamic_batching { priority_levels: 2 default_priority_level: 1 preserve_ordering: true }",
    ),
    _refused(
        "cached_sequences", "response_cache", "sequence_batching {} response_cache {enable:true}"
    ),
    _refused(
        "preferred_before_completion",
        "above max",
        "dynamic_batching { preferred_batch_size: [4] }",
        tensors="",
        batch=0,
    ),
    _refused("oldest_past_max", "above max", _sequence("oldest { preferred_batch_size: [8] }")),
    _refused("slots", "out of range", _sequence("direct { minimum_slot_utilization: 2 }")),
    _refused("flag_without_values", "one pair", _sequence(control("control {}")), ADD_START),
    _refused(
        "id_as_float",
        "takes a data_type",
        _sequence(control("control { kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_FP32 }")),
        ADD_START,
    ),
    _refused(
        "wide_control", "has the shape", _sequence(control(START)), ADD_START.replace(",1", ",3")
    ),
    _refused(
        "initial_state_of_other_size",
        "the initial_state of 's'",
        _sequence(state(ZEROS.replace("[3]", "[2]"))),
        RUNNING_SUM,
    ),
    _refused(
        "initial_state_file_missing",
        "initial_state/row is missing",
        _sequence(state(ZEROS.replace("zero_data: true", 'data_file: "row"'))),
        RUNNING_SUM,
    ),
    _refused("count_as_int64", "TYPE_INT64", _COUNT % ("INT64", "x"), _WITH_COUNT),
    _refused("count_of_nothing", "is no input", _COUNT % ("FP32", "q"), _WITH_COUNT),
    _refused("warm_up_past_max", "batch_size of 5", warm_up(5, x=_ZERO_ROW)),
    _refused("warm_up_without_data", "no data", warm_up(x=ROW)),
    _refused("warm_up_extra_input", "no input of the graph", warm_up(x=_ZERO_ROW, q=_ZERO_ROW)),
    _refused(
        "warm_up_short_file", "12 are needed", warm_up(x=_FROM_FILE), files={"warmup/row": "1"}
    ),
    _refused(
        "warm_up_without_control",
        "lacks the input 'START'",
        _sequence(control(START)) + warm_up(x=_ZERO_ROW),
        ADD_START,
    ),
    _refused(
        "optional_in_a_batch",
        "only without batching",
        'input { name: "w" data_type: TYPE_FP32 dims: [3] optional: true }',
        _DEFAULTED,
    ),
    _refused("bfloat16", "before Triton 26.03", graph=BFLOAT, tensors=""),
    _refused(
        "list_output",
        "which is no tensor",
        graph="(float[N,3] x) => (float[N,3] y, seq(float[N,3]) z) "
        "{ y = Neg(x) z = SequenceConstruct(x) }",
    ),
    _refused("unknown_operator", "ONNX Runtime refuses", graph=NEGATE.replace("Neg", "other.Op")),
    _refused(
        "narrower_than_declared",
        "frozen in the graph",
        graph=NEGATE.replace("3] y", "T] y"),
        tensors=f"{X} {Y.replace('[3]', '[-1]')}",
    ),
    _refused(
        "unknown_accelerator_on_a_gpu",
        "no GPU accelerator 'turbo'",
        accelerator("gpu", "turbo") + "instance_group { kind: KIND_GPU }",
    ),
    _loaded("unknown_accelerator_unread", "with a GPU refuses", accelerator("gpu", "turbo")),
    _loaded("gpu_by_number", None, "instance_group { gpus: [0] }"),
    _loaded("inferred_output_size", None, graph=NEGATE.replace("3] y", "T] y")),
    _loaded(
        "lenient_values",
        None,
        parameter("intra_op_thread_count", "-1 or so") + parameter("enable_mem_arena", "OFF"),
    ),
    _loaded("file_in_a_folder", None, 'default_model_filename: "a/b.onnx"', file="a/b.onnx"),
    _loaded("folder_as_model", None, file="model.onnx/model.onnx"),
    _loaded(
        "warm_up_after_completion",
        None,
        warm_up(4, x=_FROM_FILE),
        tensors="",
        batch=0,
        files={"warmup/row": "\0" * 12},
    ),
    _loaded(
        "warm_up_with_state",
        None,
        _sequence(state()) + warm_up(2, x=_ZERO_ROW, s=_ZERO_ROW),
        RUNNING_SUM,
    ),
    _loaded("misnamed_state", "every request will fail", _sequence(state(target="q")), RUNNING_SUM),
    _loaded("one_version_absent", "no folder", "version_policy { specific { versions: [1, 2] } }"),
]
