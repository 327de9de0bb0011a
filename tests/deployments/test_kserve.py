"""A real MLServer, which has no config extension and answers in JSON."""

import re
from pathlib import Path

import numpy as np
import pytest

import tritonproof
from tests.support.mlserver import mlserver_program, running_mlserver, write_model
from tritonproof import InputError

PROTOCOLS = ("http", "grpc")
MODELS = {
    "right": "np.tanh(x)",
    "shifted": "np.tanh(x) + np.float32(0.01)",
    "first-row": "np.tanh(x[:1]).repeat(len(x), 0)",
    "nan": "np.where(x > 1, np.float32('nan'), np.tanh(x))",
    "positive-rows": "x[x[:, 0] > 0]",
    "running-sum": "np.cumsum(x, 0)",
    "crashing": "np.tanh(x) if len(x) == 1 else 1 / 0",
}


@pytest.fixture(scope="module")
def urls(tmp_path_factory):
    if not mlserver_program():
        pytest.skip("needs MLServer, which .ci/run installs")
    root = tmp_path_factory.mktemp("mlserver")
    for name, expression in MODELS.items():
        write_model(root, name, expression)
    write_model(root, "undeclared", "x", declared=False)
    write_model(root, "upper", "[each.upper() for each in x]", "BYTES")
    write_model(root, "title", "[each.title() for each in x]", "BYTES")
    with running_mlserver(root) as addresses:
        yield addresses


@pytest.fixture(autouse=True)
def _files(_own_directory):
    np.savez("rows.npz", x=np.random.default_rng(0).normal(size=(16, 4)).astype(np.float32))
    np.savez("texts.npz", x=np.array([["straße"], ["two words"], ["日本 go"]]))
    Path("references.py").write_text(
        "import numpy as np\n"
        "def tanh():\n    return lambda x: np.tanh(x)\n"
        "def positive_rows():\n    return lambda x: x[x[:, 0] > 0]\n"
        "def running_sum():\n    return lambda x: np.cumsum(x, 0)\n"
        "def upper():\n    return lambda x: np.vectorize(str.upper)(x)\n"
    )


def validate(name, url):
    return tritonproof.validate(name, url=url, reference="references.py:tanh", data="rows.npz")


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_right_model_passes(urls, protocol):
    report = validate("right", urls[protocol])
    assert (report.verdict, report.examples) == ("pass", 16), str(report)
    assert "Served by mlserver 1." in str(report)


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize(
    ("name", "sign"),
    [
        ("shifted", "y differs by 0.01"),
        ("first-row", "in batches of 2 or more"),
        # MLServer cannot put a NaN into a gRPC response.
        ("nan", "holds NaN|is not a float"),
        ("crashing", "the request failed"),
    ],
)
def test_wrong_model_fails(urls, protocol, name, sign):
    report = validate(name, urls[protocol])
    assert report.exit_code == 1
    assert re.search(sign, str(report)), str(report)


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize(("name", "verdict"), [("upper", "pass"), ("title", "fail")])
def test_text_is_compared(urls, protocol, name, verdict):
    options = {"reference": "references.py:upper", "data": "texts.npz"}
    report = tritonproof.validate(name, url=urls[protocol], **options)
    assert report.verdict == verdict, str(report)


@pytest.mark.parametrize("name", ["positive-rows", "running-sum"])
def test_first_axis_that_is_no_batch_is_no_fault(urls, name):
    options = {"reference": f"references.py:{name.replace('-', '_')}", "data": "rows.npz"}
    report = tritonproof.validate(name, url=urls["http"], **options)
    assert report.verdict == "pass", str(report)
    assert tritonproof.validate("right", url=urls["http"], **options).verdict == "fail"


def test_it_may_be_the_reference_but_not_of_itself(urls):
    def against(name, url):
        reference = f"{urls['http']}/right"
        return tritonproof.validate(name, url=url, reference=reference, data="rows.npz").verdict

    assert against("shifted", urls["grpc"]) == "fail"
    assert against("right", urls["grpc"]) == "unchecked"
    assert against("right", urls["http"].replace("127.0.0.1", "localhost")) == "unchecked"


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize(
    ("name", "message"), [("undeclared", "model-settings.json"), ("absent", "does not serve")]
)
def test_model_that_cannot_be_spoken_to_is_no_failure(urls, protocol, name, message):
    with pytest.raises(InputError, match=message):
        validate(name, urls[protocol])


@pytest.mark.slow
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_it_can_be_benchmarked(urls, protocol):
    settings = {"clients": [1], "window": 0.2, "max_windows": 3}
    level, *_ = tritonproof.bench("right", url=urls[protocol], benchmark=settings).benchmark
    assert (level["requests"] > 0, level["errors"], level["queue_ms"]) == (True, 0, None)
