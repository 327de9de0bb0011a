"""Every URL that is given is checked, and whatever takes one value refuses several."""

import json
import socket
from pathlib import Path
from xml.etree import ElementTree

import jsonschema
import pytest

import tritonproof
from tests.support import deployments as deploy
from tests.support.stock import stock_triton
from tritonproof import InputError, Spec
from tritonproof.spec.schema import json_schema

SMALL = {"max_length": 16, "max_batch_size": 2}


@pytest.fixture(scope="module")
def servers(workshop, tmp_path_factory):
    """The URLs of a right server, of one with other weights, and of a port that refuses."""
    roots = [tmp_path_factory.mktemp("replica") for _ in range(2)]
    for seed, root in enumerate(roots):
        deploy.onnx_model(root, workshop.graph(seed=seed))
    with stock_triton(roots[0]) as good, stock_triton(roots[1]) as bad, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        gone = f"grpc://127.0.0.1:{closed.getsockname()[1]}"
        yield {"good": good.url, "bad": bad.url, "gone": gone}


@pytest.fixture
def spec(workshop):
    Path("qa.yaml").write_text(json.dumps({"reference": str(workshop.model()), "limits": SMALL}))
    return "qa.yaml"


@pytest.mark.slow
def test_wrong_server_fails_the_run_though_the_last_is_right(servers, spec, cli):
    urls = [servers["bad"], servers["good"]]
    result = cli("validate", "qa", "--spec", spec, "--url", urls[0], "--url", urls[1])
    report = json.loads(Path("tritonproof-reports/qa/report.json").read_text())
    assert (result.code, report["verdict"]) == (1, "fail")
    rows = [(row["url"], row["verdict"], row["version"]) for row in report["replicas"]]
    assert rows == [(urls[0], "fail", 1), (urls[1], "pass", 1)]
    assert f"1 of 2 replicas passed. On {urls[0]}" in result.out
    assert report["diagnosis"]["replay"].endswith(f"--url {urls[0]}")
    assert urls[1] in Path("tritonproof-reports/qa/report.html").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kinds", "verdicts", "code"),
    [
        (["good", "good"], ["pass", "pass"], 0),
        (["gone", "good"], ["error", "pass"], 3),
        (["good", "gone", "bad"], ["pass", "error", "fail"], 1),
    ],
)
def test_worst_replica_decides(servers, spec, kinds, verdicts, code):
    urls = [servers[kind] for kind in kinds]
    with_login = [url.replace("//", "//user:open-sesame@") for url in urls]
    report = tritonproof.validate("qa", spec=spec, url=with_login, report_dir="out")
    assert [(row["url"], row["verdict"]) for row in report.replicas] == [
        *zip(urls, verdicts, strict=True)
    ]
    assert report.exit_code == code
    assert report.diagnosis is None or report.diagnosis["replay"].endswith(servers["bad"])
    suite = ElementTree.parse("out/junit.xml").find("testsuite")
    assert int(suite.get("errors")) == verdicts.count("error")
    assert not [p for p in Path("out").iterdir() if b"open-sesame" in p.read_bytes()]


@pytest.mark.slow
def test_mistake_that_every_replica_refuses_is_bad_input(servers, spec):
    with pytest.raises(InputError, match="does not serve 'absent'"):
        tritonproof.validate("absent", spec=spec, url=[servers["good"], servers["bad"]])


def test_spec_takes_one_url_or_a_list():
    assert Spec(url="a:1").url == Spec(url=["a:1"]).url == "a:1"
    assert Spec(url=["a:1", "b:1"]).urls == ("a:1", "b:1")
    jsonschema.validate({"url": ["a:1", "b:1"]}, json_schema())


@pytest.mark.parametrize("urls", [[], ["", "URL"], "URL URL", [1, 2]])
def test_list_with_no_url_in_its_place_is_refused(urls):
    with pytest.raises(InputError, match="one URL"):
        tritonproof.validate("qa", url=urls)


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [["bench", "qa"], ["validate", "qa", "--benchmark-only"], ["doctor"]],
    ids=" ".join,
)
def test_command_that_takes_one_url_refuses_several(servers, cli, command):
    urls = [servers["bad"], servers["good"]]
    Path("two.yaml").write_text(json.dumps({"url": urls}))
    for given in (["--url", urls[0], "--url", urls[1]], ["--spec", "two.yaml"]):
        result = cli(*command, *given)
        assert (result.code, "2 URLs were given" in result.err) == (2, True)


@pytest.mark.slow
def test_replay_refuses_several_urls(servers, spec, cli):
    case = Path(tritonproof.validate("qa", spec=spec, url=servers["bad"]).report_dir, "case-1.npz")
    result = cli("replay", case, "--url", servers["bad"], "--url", servers["good"])
    assert (result.code, "2 URLs were given" in result.err) == (2, True)


@pytest.mark.parametrize(
    "flag", ["data", "reference", "golden", "teacher", "spec", "repository", "model-version"]
)
def test_flag_that_names_what_is_checked_warns_of_a_second_value(cli, flag):
    result = cli("validate", "qa", f"--{flag}", "1", f"--{flag}", "2")
    assert f"Warning: --{flag} was given several values" in result.err
    assert "several values" not in cli("validate", "qa", f"--{flag}", "1", f"--{flag}", "1").err


@pytest.mark.slow
def test_pytest_session_never_drops_a_url(servers, workshop, pytester):
    bad, good = servers["bad"], servers["good"]
    model = {"name": "qa", "reference": str(workshop.model())}
    pytester.makefile(".yaml", one=json.dumps(model), two=json.dumps(model | {"url": [bad, good]}))
    pytester.makepyfile(f"def test(served_model):\n    served_model.validate(url={bad!r})")
    for arguments, words in [
        (["one.yaml", f"--triton-url={bad}", f"--triton-url={good}"], "more than one URL"),
        (["two.yaml"], "2 URLs were given"),
        (["one.yaml", f"--triton-url={good}"], f"cannot check {bad}"),
    ]:
        result = pytester.runpytest_subprocess("--triton-spec", *arguments)
        assert result.ret != 0
        assert words in result.stdout.str() + result.stderr.str()
