"""A credential that is typed in the wrong place reaches no terminal, log or report."""

import logging
import socket
from pathlib import Path

import pytest

from tritonproof import Report

SECRET = "S3cr3tPw"


@pytest.fixture
def address():
    """A port of ours, on which nothing listens."""
    with socket.socket() as mine:
        mine.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{mine.getsockname()[1]}"


@pytest.mark.parametrize(
    "command",
    [
        "validate m --url me:{secret}@{at} --reference me:{secret}@{at}",
        "validate grpc://me:{secret}@{at}/m",
        "validate grpc://me:a/b@{secret}@{at}/m",
        "validate grpc//me:{secret}@{at}/m",
        "validate https://{secret}@{at}/m",
        "validate https://{at}/m?access_token={secret}",
        "check grpc://me:{secret}@{at}/m",
        "check grpc://me:{secret}@{at}",
        "validate m grpc://me:{secret}@{at}",
        "validate m --seed grpc://me:{secret}@{at}",
        "validate m --url {at} --header X-Api-Key: {secret}",
        "validate bearer.yaml",
        "validate key.yaml",
        "validate misplaced.yaml",
    ],
)
def test_mistyped_command_shows_no_secret(cli, address, command):
    Path("bearer.yaml").write_text(f"server:\n  headers: {{Authorization Bearer {SECRET}}}")
    Path("key.yaml").write_text(f"reference_server:\n  headers: {{X-Api-Key {SECRET}}}")
    Path("misplaced.yaml").write_text(f"server: {{Authorization Bearer {SECRET}}}")
    result = cli(*command.format(secret=SECRET, at=address).split(), "--report-dir", "out")
    assert result.code == 2
    written = [path.read_text() for path in Path().glob("out/*")]
    assert SECRET not in "".join([result.out, result.err, *written])


def test_log_and_pytest_show_no_login(pytester, caplog, address):
    url = f"grpc://me:{SECRET}@{address}"
    logging.getLogger("tritonproof").warning("Trying %s", url)
    assert caplog.messages == [f"Trying grpc://***@{address}"]

    spec = pytester.makefile(".yaml", spec=f"model: {url}")
    result = pytester.runpytest("--triton-spec", spec, "--junitxml", "junit.xml", "-v", "-x")
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    assert SECRET not in str(result.stdout) + Path("junit.xml").read_text()


@pytest.mark.parametrize(
    "text",
    [
        "grpc://host:8001/model@2 and s3://bucket/model@2",
        "nvcr.io/nvidia/tritonserver:24.10-py3@sha256:0123abcd",
        'pass@1: 0.5, {"metric":"pass@1"}',
        "Write to: someone@example.com",
        "The bearer carried basic supplies.",
    ],
)
def test_text_with_no_secret_stays_as_it_is(text):
    assert Report("m", "pass", text).to_dict()["summary"] == text
