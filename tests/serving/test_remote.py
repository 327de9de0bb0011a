import json
import select
import socket
import ssl
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import trustme

import tritonproof
from tests.support import deployments as deploy
from tests.support.stock import secured_triton, stock_triton
from tritonproof import InputError

SECRET = "open-sesame-1234"


@pytest.fixture
def authority():
    authority = trustme.CA()
    authority.cert_pem.write_to_path("ca.pem")
    for side in ("server", "client"):
        issued = authority.issue_cert("localhost", "127.0.0.1")
        issued.cert_chain_pems[0].write_to_path(f"{side}.pem")
        issued.private_key_pem.write_to_path(f"{side}.key")
    return authority


CLIENT_TLS = ["--tls-ca", "ca.pem", "--tls-certificate", "client.pem", "--tls-key", "client.key"]


def test_grpc_with_mutual_tls_and_a_header(exported, authority, cli, monkeypatch):
    files = {"server-cert": "server.pem", "server-key": "server.key", "root-cert": "ca.pem"}
    flags = [f"--grpc-{flag}={Path(name).absolute()}" for flag, name in files.items()]
    flags += ["--grpc-use-ssl-mutual=1", f"--grpc-restricted-protocol=inference:token={SECRET}"]
    monkeypatch.setenv("TOKEN", SECRET)
    header = ["--header", "triton-grpc-protocol-token: ${TOKEN}"]
    with secured_triton(exported, *flags) as ports:
        command = ["validate", "qa", "--url", f"grpcs://localhost:{ports.grpc}"]
        result = cli(*command, *CLIENT_TLS, *header, "--report-dir", "out")
        no_header, no_certificate = (
            cli(*command, *CLIENT_TLS),
            cli(*command, *CLIENT_TLS[:2], *header),
        )
    assert (result.code, no_header.code, no_certificate.code) == (0, 3, 3)
    assert "--header" in no_header.err
    written = "".join(path.read_text() for path in Path("out").iterdir())
    assert SECRET not in written + result.out + result.err + no_certificate.err


@contextmanager
def tls_in_front_of(port, authority):
    """Triton has no HTTPS of its own. Yields the outer port, and the bytes that clients sent."""
    context, sent = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH), bytearray()
    context.load_cert_chain("server.pem", "server.key")
    authority.configure_trust(context)
    context.verify_mode = ssl.CERT_REQUIRED

    def relay(plain):
        with (
            suppress(OSError),
            context.wrap_socket(plain, server_side=True) as outer,
            socket.create_connection(("127.0.0.1", port)) as inner,
        ):
            while True:
                source = select.select([outer, inner], [], [])[0][0]
                if not (data := source.recv(1 << 20)):
                    return
                sent.extend(data if source is outer else b"")
                (inner if source is outer else outer).sendall(data)

    def accept(listener):
        with suppress(OSError):
            while True:
                plain = listener.accept()[0]
                plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=relay, args=[plain], daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, args=[listener], daemon=True).start()
        yield listener.getsockname()[1], sent


@pytest.mark.slow
def test_https_is_gentle_and_only_reads_and_infers(exported, authority, cli):
    with (
        stock_triton(exported) as server,
        tls_in_front_of(server.ports.http, authority) as (port, sent),
    ):
        url = f"https://user:{SECRET}@localhost:{port}"
        result = cli("validate", "qa", "--url", url, *CLIENT_TLS, "--json")
        assert cli("validate", "qa", "--url", url, *CLIENT_TLS[2:]).code == 3
    assert (result.code, SECRET in result.out + result.err) == (0, False)
    checks = {check["name"]: check for check in json.loads(result.out)["checks"]}
    assert "up to 4 distinct requests" in checks["concurrency"]["detail"]
    assert b"authorization: Basic " in sent
    assert sent.count(b"POST /v2/") == sent.count(b"POST /v2/models/qa/infer ") > 100


def test_server_that_kept_an_old_version_fails_against_the_repository(exported, workshop):
    with stock_triton(exported) as server:
        url = f"http://127.0.0.1:{server.ports.http}"
        assert tritonproof.validate("qa", url=url, repository=exported).verdict == "pass"
        tritonproof.export(workshop.model(), name="qa", triton_config={"max_batch_size": 2})
        report = tritonproof.validate("qa", url=url, repository=exported)
        with pytest.raises(InputError, match="does not serve 'absent'"):
            tritonproof.validate("absent", url=url, reference=workshop.model())
    assert (report.summary, report.diagnosis["stage"]) == ("version 1 is served, not 2", "serving")


@pytest.mark.slow
def test_stage_is_unknown_with_no_file_and_the_case_replays_on_the_url(workshop, root, cli):
    deploy.onnx_model(root, workshop.graph(seed=1))
    with stock_triton(root) as server:
        report = tritonproof.validate("qa", url=server.url, reference=workshop.model())
        assert report.diagnosis["stage"] == "unknown"
        assert cli(*report.diagnosis["replay"].split()[1:]).code == 1
    assert cli(*report.diagnosis["replay"].split()[1:]).code == 3


@pytest.mark.parametrize("url", ["ftp://host", "grpc://", f"http://u:{SECRET}@host:port"])
def test_malformed_url_is_refused_without_echo(cli, url):
    result = cli("doctor", "--url", url)
    assert ("Cannot read the URL" in result.out, SECRET in result.out) == (True, False)
