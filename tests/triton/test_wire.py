import numpy as np
import pytest

import tritonproof
from tests.support.deployments import entries, write_config
from tritonproof.spec import ServerSpec
from tritonproof.triton import connect
from tritonproof.triton.endpoint import parse_url
from tritonproof.triton.model import TritonModel
from tritonproof.triton.wire import pack

# NumPy has no BF16, so the Python backend passes such tensors only through DLPack.
ECHO = """
import triton_python_backend_utils as triton

class TritonPythonModel:
    def execute(self, requests):
        return [
            triton.InferenceResponse(
                [triton.Tensor.from_dlpack(f"{t.name()}_out", t.to_dlpack()) for t in r.inputs()]
            )
            for r in requests
        ]
"""


def test_bf16_is_rounded_to_the_nearest_and_sent_in_two_bytes():
    tensor = pack("x", np.array([1.0, -2.0, 1.0 + 0.75 / 128], np.float32), "BF16")
    assert (tensor.datatype, tensor.content.hex(" ", 2)) == ("BF16", "803f 00c0 813f")


@pytest.mark.parametrize(
    ("values", "declared", "sent"),
    [
        ([1, 2], "INT32", "INT32"),
        ([1, 0], "BOOL", "BOOL"),
        ([0.1], "FP16", "FP16"),
        ([300], "UINT8", "INT64"),
        ([0.5], "INT32", "FP64"),
        ([1], "BYTES", "INT64"),
        (["1"], "INT32", "BYTES"),
    ],
)
def test_declared_type_is_used_unless_it_cannot_hold_the_values(values, declared, sent):
    assert pack("x", np.array(values), declared).datatype == sent


def test_text_and_bytes_are_sent_alike():
    contents = {pack("x", np.array([item])).content for item in ("é", "é".encode())}
    assert contents == {b"\x02\0\0\0\xc3\xa9"}


def test_triton_takes_each_input_as_the_type_that_it_declares(root):
    config = {"backend": "python", "max_batch_size": 4}
    config["input"] = entries(["x"], "BF16") + entries(["n"], "INT32")
    config["output"] = entries(["x_out"], "BF16") + entries(["n_out"], "INT32")
    write_config(root / "echo", config)
    (root / "echo/1/model.py").write_text(ECHO)
    inputs = {"x": np.array([[1.5, -3.14159, 2.0**100]], np.float32), "n": np.array([[7]])}
    with tritonproof.serve("echo") as server:
        for url in (f"grpc://{server.grpc_address}", f"http://{server.http_address}"):
            client = connect(parse_url(url, ServerSpec()), 60)
            outputs = TritonModel(client, "echo").run(inputs)
            client.close()
            assert outputs["x_out"].tolist() == [[1.5, -3.140625, 2.0**100]]
            assert outputs["n_out"].tolist() == [[7]]
