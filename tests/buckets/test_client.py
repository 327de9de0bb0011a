"""What a user sees of a bucket that cannot be used, and how large files travel."""

import json
import logging
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.buckets import KEY_ID, SECRET, proxy, refusal
from tritonproof import EnvironmentProblem, InputError, file_cache
from tritonproof.buckets import client
from tritonproof.buckets.client import Bucket
from tritonproof.spec.loading import load_spec


@pytest.mark.parametrize(
    ("url", "advice"),
    [
        ("gs://models/prod", "cannot be at gs://"),
        ("https://example.invalid/models", "cannot be at https://"),
        ("s3://", "should be s3://bucket/prefix"),
        ("s3://me:hunter2@models/prod", "AWS_ACCESS_KEY_ID"),
        ("s3://http://127.0.0.1:9000/models", "AWS_ENDPOINT_URL"),
    ],
)
def test_url_is_never_taken_for_a_local_path(cli, url, advice):
    result = cli("check", "some/model", "--repository", url)
    assert (result.code, advice in result.err, "hunter2" in result.err) == (2, True, False)
    assert list(Path().iterdir()) == []


def test_only_the_repository_and_the_data_may_be_in_a_bucket():
    spec = load_spec(None, {"repository": Path("s3://models/prod/")})
    assert load_spec(spec, {}).repository == "s3://models/prod"
    with pytest.raises(InputError, match="'report_dir' cannot be a URL"):
        load_spec(None, {"report_dir": "s3://models/reports"})


def test_each_cause_has_its_own_error_and_none_shows_a_credential(bucket, cli, monkeypatch):
    monkeypatch.setattr(client, "RETRIES", 0)

    def failure(url=bucket, **variables):
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, value)
            result = cli("validate", "m", "--repository", url, "--report-dir", "out")
        shown = result.err + "".join(path.read_text() for path in Path("out").iterdir())
        assert not any(word in shown for word in (KEY_ID, SECRET, "hunter2"))
        return f"{result.code} {result.err}"

    assert failure("s3://absent/prod").startswith("2 Error: There is no bucket 'absent'")
    assert failure(AWS_SECRET_ACCESS_KEY="hunter2").startswith(f"2 Error: Access to {bucket} was")
    assert failure(AWS_ACCESS_KEY_ID="").startswith("2 Error: Found no credentials")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        assert failure(AWS_ENDPOINT_URL=f"http://{address}").startswith("3 Error: Cannot list")
        for wrong in (address, f"http://me:hunter2@{address}"):
            assert failure(AWS_ENDPOINT_URL=wrong).startswith("2 Error: AWS_ENDPOINT_URL should")


ODD_LISTING = b"""<ListBucketResult><Contents><Key>prod/logs//a.txt</Key><Size>1</Size>
<LastModified>2026-01-01T00:00:00.000Z</LastModified></Contents></ListBucketResult>"""


@pytest.mark.parametrize(
    ("reply", "code", "advice"),
    [
        ((200, [], ODD_LISTING), 2, "the key 'prod/logs//a.txt'"),
        ((200, [], ODD_LISTING.replace(b"//", b"/../")), 2, "the key 'prod/logs/../a.txt'"),
        (refusal(400, "RequestTimeout"), 3, "try again later"),
        (refusal(403, "RequestTimeTooSkewed"), 3, "Set this machine's clock"),
    ],
)
def test_error_names_its_true_cause(minio, bucket, cli, monkeypatch, reply, code, advice):
    monkeypatch.setattr(client, "RETRIES", 0)
    with proxy(minio, lambda *_: reply) as address:
        monkeypatch.setenv("AWS_ENDPOINT_URL", address)
        result = cli("repo", "list", "--repository", "s3://models/prod")
    assert (result.code, advice in result.err) == (code, True), result.err


@pytest.mark.parametrize("reply", [refusal(400, "RequestTimeout"), refusal(503)])
def test_failure_that_may_pass_gets_the_retries_and_no_more(minio, bucket, monkeypatch, reply):
    monkeypatch.setattr(client, "RETRIES", 2)
    requests = []
    with proxy(minio, lambda request, _: requests.append(request.path) or reply) as address:
        monkeypatch.setenv("AWS_ENDPOINT_URL", address)
        with pytest.raises(EnvironmentProblem):
            Bucket(bucket).write("key", b"content")
    assert len(requests) == 3


@pytest.fixture
def asked_for_keys(minio, bucket, monkeypatch):
    """Unsets the keys, and lists the requests to a stand-in for every source of credentials."""
    paths = []
    keys = {"AccessKeyId": KEY_ID, "SecretAccessKey": SECRET, "Token": ""}
    content = json.dumps(keys | {"Expiration": "2999-01-01T00:00:00Z"}).encode()

    def answer(request, _forward):
        paths.append(request.path)
        return (200, [], content) if request.path == "/container" else refusal(404)

    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with proxy(minio, answer) as address:
        monkeypatch.setenv("AWS_METADATA_ENDPOINT", address)
        monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", f"{address}/container")
        yield paths


def test_container_uri_counts_only_with_its_token_file(bucket, asked_for_keys, monkeypatch):
    with pytest.raises(InputError, match="with AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"):
        Bucket(bucket).objects()
    Path("token").write_text("token")
    monkeypatch.setenv("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", "token")
    assert (Bucket(bucket).objects(), asked_for_keys) == ({}, ["/container"])


@pytest.mark.parametrize(
    ("name", "value"), [("AWS_WEB_IDENTITY_TOKEN_FILE", "token"), ("AWS_SKIP_SIGNATURE", "false")]
)
def test_disabled_metadata_is_never_asked(bucket, asked_for_keys, monkeypatch, name, value):
    monkeypatch.delenv("AWS_CONTAINER_CREDENTIALS_FULL_URI")
    monkeypatch.setenv(name, value)
    with pytest.raises(InputError, match="Found no credentials"):
        Bucket(bucket).objects()
    assert asked_for_keys == []


def test_large_file_travels_in_parts_and_only_once(minio, bucket, monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(client, "PART_BYTES", 5 << 20)
    monkeypatch.setenv("TRITONPROOF_CACHE", str(tmp_path / "cache"))
    caplog.set_level(logging.INFO, "tritonproof")
    content = os.urandom(11 << 20)
    Path("weights").write_bytes(content)
    requests = []

    def obtain(name):
        requests.clear()
        file_cache.obtain(stored.etag, tmp_path / name, lambda path: store.download(stored, path))
        assert Path(name).read_bytes() == content
        return len(requests)

    with proxy(minio, lambda request, forward: requests.append(request.path) or forward()) as url:
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        store = Bucket(bucket)
        store.upload(Path("weights"), "weights")
        assert sum("partNumber" in path for path in requests) == 3
        stored = store.objects()["weights"]
        assert (obtain("first"), obtain("second")) == (3, 0)
        [kept] = Path("cache/files").iterdir()
        kept.write_bytes(b"damaged")
        assert obtain("third") == 3
    assert "Uploading weights: 11 MiB" in caplog.text
    assert "Downloading weights: 11 MiB" in caplog.text


@pytest.mark.parametrize(
    ("module", "words", "extra"),
    [("obstore", ["--repository", "s3://models/prod"], "s3"), ("ray", ["--ray", "local"], "ray")],
)
def test_missing_extra_is_named_with_its_install_command(cli, monkeypatch, module, words, extra):
    for name in [module, *(name for name in sys.modules if name.startswith(f"{module}."))]:
        monkeypatch.setitem(sys.modules, name, None)
    result = cli("validate", "m", *words)
    assert (result.code, f"pip install 'tritonproof[{extra}]'" in result.err) == (2, True)


@pytest.mark.slow
def test_nothing_else_imports_an_extra():
    script = (
        "import sys, tritonproof.api, tritonproof.cli.main, tritonproof.pytest_plugin.served\n"
        "import tritonproof.workflows.check, tritonproof.workflows.validate\n"
        "assert 'tritonproof.cluster.driver' in sys.modules\n"
        "assert not {'obstore', 'ray'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
