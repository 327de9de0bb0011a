import base64
import gzip
import io
import json
import pickle
import struct
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from tritonproof import InputError
from tritonproof.data.recordings import json_stream, npz
from tritonproof.data.recordings.reading import read_recording
from tritonproof.spec import DataSpec
from tritonproof.tensors import TensorInfo

PAIR = [TensorInfo("A", "INT32", (-1, 2, 3)), TensorInfo("B", "FP32", (-1, 2))]
A = np.arange(12, dtype=np.int32).reshape(2, 2, 3)
B = np.array([[0.5, -1], [2, 1e-3]], np.float32)
EXPECTED = [[{"A": a[None].tolist(), "B": b[None].tolist()}] for a, b in zip(A, B, strict=True)]


def b64(content):
    return {"b64": base64.b64encode(bytes(content)).decode()}


def perf(write, **more):
    entries = [{"A": write(a), "B": write(b)} for a, b in zip(A, B, strict=True)]
    return json.dumps({**more, "data": entries}, indent=1)


def body(parameters=None, **arrays):
    inputs = [
        {"name": name, "shape": np.shape(array), "datatype": "FP32", "data": np.ravel(array)}
        for name, array in arrays.items()
    ]
    request = {"id": "7", "inputs": inputs} | ({"parameters": parameters} if parameters else {})
    return json.dumps(request, default=np.ndarray.tolist) + "\n"


def arrays_file(save=np.savez, **arrays):
    file = io.BytesIO()
    save(file, **arrays)
    return file.getvalue()


def recording(content, name="r.json", limit=None, **data):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_recording(DataSpec(source=name, **data), limit)


def read(content, declared=PAIR, batched=True, side="steps", **options):
    return [
        [
            {name: a.tolist() for name, a in each.arrays(step, declared, batched).items()}
            for step in getattr(each, side)
        ]
        for each in recording(content, **options)
    ]


def one(value, datatype="INT32", dims=(-1,), **options):
    content = json.dumps({"data": [{"X": value}]})
    return read(content, [TensorInfo("X", datatype, dims)], False, **options)[0][0]["X"]


FLAT = perf(lambda array: array.ravel().tolist())
LINES = "".join(body(A=a[None], B=b[None]) for a, b in zip(A, B, strict=True))
BODIES = [json.loads(line) for line in LINES.splitlines()]
FORMS = {
    "flat.json": FLAT,
    "nested.json": perf(np.ndarray.tolist),
    "base64.json": perf(lambda array: b64(array.data)),
    "shapes.json": perf(lambda array: {"content": array.ravel().tolist(), "shape": array.shape}),
    "base64-shapes.json": perf(lambda array: {"shape": array.shape, "content": b64(array.data)}),
    "other-keys.json": perf(np.ndarray.tolist, note={"by": ["x"]}, validation_data=[]),
    "scheduled.json": FLAT.replace('"A"', '"timestamp": [1000], "A"'),
    "windows.txt": FLAT.replace("\n", "\r\n").encode("utf-16"),
    "packed.json.gz": gzip.compress(FLAT.encode()),
    "bodies.jsonl": LINES,
    "joined.log": "".join(f"\ufeff{line}\r\n\r\n" for line in LINES.splitlines()),
    "list.json": json.dumps(BODIES, indent=2),
    "indented.json": "".join(json.dumps(each, indent=2, sort_keys=True) for each in BODIES),
    "plain.npz": arrays_file(A=A, B=B),
    "unnamed.npz": arrays_file(arr_0=A, arr_1=B),
    "other-types.npz": arrays_file(np.savez_compressed, A=A.astype(">i8"), B=B.astype(float)),
    "fortran.npz": arrays_file(A=np.asfortranarray(A), B=B),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_requests(name):
    assert read(FORMS[name], name=name) == EXPECTED
    assert read(FORMS[name], name=name, limit=1) == EXPECTED[:1]


def test_streams_are_sequences_of_their_own_lengths():
    streams = [[{"T": [word]} for word in text.split()] for text in ("a b c", "é")]
    content = json.dumps({"data": streams})
    found = read(content, [TensorInfo("T", "BYTES", (1,))], False)
    assert found == streams
    assert all(each.is_sequence for each in recording(content))


def test_shape_comes_from_the_entry_then_the_flag_then_an_earlier_entry():
    values = list(range(6))
    entries = [{"X": {"content": values, "shape": [3, 2]}}, {"X": {"content": values}}]

    def shapes(**data):
        found = read(json.dumps({"data": entries}), [TensorInfo("X", "INT8", (-1, -1))], 0, **data)
        return [np.shape(steps[0]["X"]) for steps in found]

    assert shapes() == [(3, 2), (3, 2)]
    assert shapes(shapes={"X": "1,6"}) == [(3, 2), (1, 6)]
    with pytest.raises(InputError, match="no tensor 'Y'"):
        shapes(shapes={"Y": "1,6"})


def test_base64_holds_a_files_bytes_or_strings_after_their_lengths():
    assert one({"content": b64(b"\xff\xd8\0"), "shape": [3]}, "UINT8") == [255, 216, 0]
    packed = b"".join(struct.pack("<I", len(each)) + each for each in (b"\xff\0", b"ok"))
    assert one(b64(packed), "BYTES") == [b"\xff\0", b"ok"]


def test_values_arrive_exactly():
    assert one([2**64 - 1, 1], "UINT64") == [2**64 - 1, 1]
    assert one([True, False, 1], "BOOL") == [True, False, True]
    assert one([2.0, -3], "INT8") == [2, -3]
    assert str(one([np.nan, -np.inf, 0.1], "FP64")) == "[nan, -inf, 0.1]"
    assert one([], "FP32") == []


@pytest.mark.parametrize("order", [1, -1])
def test_validation_data_gives_each_requests_outputs(order):
    lists = {"data": [{"X": [1]}, {"X": [2]}], "validation_data": [{"Y": [3]}, {"Y": b64([4])}]}
    content = json.dumps(dict(list(lists.items())[::order]))
    outputs = [TensorInfo("Y", "UINT8", (1,))]
    assert read(content, outputs, False, "expected") == [[{"Y": [3]}], [{"Y": [4]}]]
    assert recording(content)[1].where == "r.json:1: data[1]"


def test_interleaved_bodies_are_gathered_into_their_sequences():
    steps = [(5, "start"), ("x", ""), (5, "end"), (5, "start"), ("x", "end"), (5, "")]
    content = "".join(
        body({"sequence_id": own, f"sequence_{flag}": True}, X=[number])
        for number, (own, flag) in enumerate(steps)
    )

    def numbers(**options):
        found = read(content, [TensorInfo("X", "INT32", (1,))], False, **options)
        return [[step["X"][0] for step in sequence] for sequence in found]

    assert numbers() == [[0, 2], [1, 4], [3, 5]]
    assert numbers(limit=2) == [[0, 2], [1, 4]]


@pytest.mark.parametrize(
    "content",
    [
        '{"version": "1.1", "data": [{"paragraphs": [{"context": "a", "qas": []}]}]}',
        '{"data": [{"answers": ["x"], "question": "Who?", "context": "x"}]}',
        '{"data": [1, 2], "inputs": [3]}\n{"data": [1, 2], "inputs": [3]}',
        '{"inputs": "A prompt"}',
        '[{"text": "a"}]',
        "[Laughter] and so on\n",
        "",
    ],
)
def test_other_data_is_left_to_the_task(content):
    assert recording(content) is None


def entries(*more, **lists):
    good = {"A": [0] * 6, "B": [0, 0]}
    rows = ",\n".join(json.dumps(good | each if isinstance(each, dict) else each) for each in more)
    rest = "".join(f', "{key}": {json.dumps(value)}' for key, value in lists.items())
    return f'{{"data": [{json.dumps(good)},\n{rows}]{rest}}}'


STEP = {"sequence_id": 1}
SECOND = r"r.json:2: data\[1\]"
BAD = [
    (entries({"A": [0] * 5}), rf"{SECOND}: 'A' has 5 values, and the deployment takes \[2, 3\]"),
    (entries({"A": {"content": [0] * 6, "shape": [3, 2]}}), rf"{SECOND}: 'A' has the shape \[3, 2"),
    (entries({"A": {"content": [0], "shape": [-1]}}), f"{SECOND}: the shape of 'A' must be"),
    (entries({"A": {"contents": [0]}}), f"{SECOND}: 'A' has 'contents'"),
    (entries({"A": [0.5] * 6}), f"{SECOND}: 'A' holds a value that INT32 cannot"),
    (entries({"A": [2**31] * 6}), "holds a value that INT32 cannot"),
    (entries({"A": [np.nan] * 6}), "holds a value that INT32 cannot"),
    (entries({"B": [1e39, 10**400]}), "holds a value that FP32 cannot"),
    (entries({"B": ["1", "2"]}), f"{SECOND}: 'B' must hold numbers"),
    (entries({"B": [None, 1]}), f"{SECOND}: 'B' must hold numbers"),
    (entries({"A": [[0] * 2, [0] * 4]}), "in lists of one size"),
    (entries({"B": 3}), "the values of 'B' must be in a list"),
    (entries({"B": {"b64": "no*"}}), f"{SECOND}: 'B' is not valid base64"),
    (entries({"B": b64(b"7 bytes")}), "7 bytes are no whole number of FP32"),
    (entries({"b": [1]}), f"{SECOND}: the deployment has no tensor 'b'"),
    (entries([{"A": [0] * 6}]), rf"{SECOND}\[0\]: the input 'B' is missing"),
    (entries([]), f"{SECOND}: the sequence has no steps"),
    (entries(7), f"{SECOND}: expected an object"),
    (entries({}, validation_data=[{"Y": [1]}]), "'data' has 2 entries and 'validation_data' has 1"),
    (entries({}, validation_data=[{"Y": [1]}, [{"Y": [1]}] * 2]), f"{SECOND}: .* 2 responses"),
    (entries({}, data=[]), "'data' is there twice"),
    (entries({})[:-2], "r.json:2: not valid JSON: .* the end of the file"),
    (entries({}) + "\n" + entries({}), "r.json:3: more follows"),
    ('{"data": [\n{"A": [1,]}]}', "r.json:2: not valid JSON"),
    ('{"data": [{"A": [1], "A": [2]}]}', "the key 'A' twice"),
    ('{"data": [{"message_generator": "touch ran"}]}', "'message_generator' is a command"),
    ('{"data": [{"ipc_stream": "touch ran"}]}', r"data\[0\]: 'ipc_stream' is a command"),
    ('{"data": [{"A": ' + "[" * 17 + "1" + "]" * 17 + "}]}", "more than 16 axes"),
    ('{"data": [{"A": ' + "[1," * 100_000, "r.json:1: nested too deeply"),
    (LINES + LINES[:40] + "\n" + LINES, "r.json:3: not valid JSON"),
    (LINES + LINES.replace("}\n", "\n", 1), "r.json:3: not valid JSON"),
    (LINES + '{"outputs": []}', "r.json:3: expected a request body"),
    (LINES + body(A=A, B=B[:1]), "r.json:3: its tensors have unlike numbers of rows"),
    (LINES + body({"sequence_id": [1]}, A=A, B=B), "r.json:3: 'sequence_id' must be"),
    (body(STEP, A=A, B=B) + LINES + body(STEP, A=A), "r.json:4: the input 'B' is missing"),
    (LINES.replace('"data":', '"parameters": {"binary_data_size": 8}, "x":'), "as binary data"),
    (arrays_file(A=A, B=B[:1]), "r.npz: 'B' has no row 2"),
    (arrays_file(A=A + 0.5, B=B), "r.npz: row 1: 'A' holds a value"),
    (arrays_file(A=np.array(["a"], object)), "'A' holds Python objects.*dtype=str"),
    (arrays_file(A=np.empty((10**12, 0))), "'A' has the shape"),
    (arrays_file(A=A, B=B)[:-30], "Cannot read r.npz"),
]


@pytest.mark.parametrize(("content", "message"), BAD, ids=range(len(BAD)))
def test_bad_record_is_named_by_its_place(content, message):
    with pytest.raises(InputError, match=message):
        read(content, name="r.npz" if isinstance(content, bytes) else "r.json")


def test_bad_strings_and_open_shapes_are_explained():
    with pytest.raises(InputError, match="each string must follow its length"):
        one(b64(b"text with no length"), "BYTES")
    with pytest.raises(InputError, match="surrogate"):
        one(["\ud800"], "BYTES")
    with pytest.raises(InputError, match="needs a 'shape', or --shape"):
        one([1, 2], dims=(-1, -1))


def test_limit_is_on_one_record_and_not_on_the_file(monkeypatch):
    monkeypatch.setattr(json_stream, "MAX_VALUE_CHARACTERS", 1 << 17)
    monkeypatch.setattr(npz, "MAX_ROW_BYTES", 64)
    assert len(recording(LINES * 600)) == 1200
    with pytest.raises(InputError, match=r"r.json:3: one record holds over"):
        recording(LINES + body(A=np.zeros(60_000)))
    assert len(recording(arrays_file(A=np.zeros((99, 8))), "r.npz")) == 99
    with pytest.raises(InputError, match="'A' needs over"):
        recording(arrays_file(A=np.zeros((1, 9))), "r.npz")


def test_where_a_chunk_ends_changes_nothing(monkeypatch):
    entry = {"T": ['😀 "a" \\' * 9, ""], "N": [-np.inf, 1.25e-7, True, 10**40]}
    content = json.dumps({"rate": -1.25e-7, "data": [entry] * 2}, indent=1)
    for chunk in range(1, len(content) // 2):
        monkeypatch.setattr(json_stream, "_CHUNK", chunk)
        requests = recording(content, encoding="utf-8")
        assert [{n: t.content for n, t in r.steps[0].items()} for r in requests] == [entry] * 2
        assert requests[1].where == "r.json:16: data[1]"


@pytest.mark.parametrize("padding", range(3))
def test_utf_8_is_recognised_wherever_the_sample_of_it_ends(padding, caplog):
    text = "€" * 400_000
    content = " " * padding + json.dumps({"data": [{"T": [text]}]}, ensure_ascii=False)
    assert recording(content)[0].steps[0]["T"].content == [text]
    assert not caplog.text


def test_requests_are_not_held_in_memory():
    Path("r.jsonl").write_text(body(A=["x" * 5000]) * 500)
    tracemalloc.start()
    try:
        requests = read_recording(DataSpec(source="r.jsonl", encoding="utf-8"))
        values = sum(len(each.steps[0]["A"].content[0]) for each in requests)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert values == 2_500_000
    assert peak < Path("r.jsonl").stat().st_size / 2


def test_recording_acts_as_a_list():
    requests = recording(LINES * 3)
    ids = [str(number) for number in range(1, 7)]
    for part in (
        slice(None),
        slice(1, 4),
        slice(None, None, 4),
        slice(None, None, -1),
        slice(9, 9),
    ):
        assert [each.id for each in requests[part]] == ids[part]
    assert pickle.loads(pickle.dumps(requests[4:])) == [requests[-2], requests[np.int64(5)]]
    assert requests[0].summary[-9:] == requests[2].summary[-9:] != requests[1].summary[-9:]
