"""The real hub client, against a stand-in for the hub's refusals.

The stand-in follows huggingface_hub 2.8. `hf_raise_for_status` in utils/_http.py takes a reply with
`X-Error-Code: GatedRepo` for a gated model, and `GatedRepoError` in errors.py shows it with status
403. A caller with no token gets 401, which the hub also gives for a model that does not exist.
"""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from tritonproof import InputError
from tritonproof.models.files import CheckpointFiles, locate


@pytest.fixture
def refusing_hub(monkeypatch, tmp_path):
    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(server.status)
            self.send_header("X-Error-Code", server.code)
            self.send_header("Content-Length", "0")
            self.end_headers()

        do_GET = do_HEAD

        def log_message(self, *_):
            pass

    def refuse(status, code):
        server.status = status
        server.code = code

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield refuse
        server.shutdown()


@pytest.mark.parametrize("status", [401, 403])
def test_gated_model_is_told_to_accept_its_terms(refusing_hub, cli, status):
    refusing_hub(status, "GatedRepo")
    result = cli("export", "acme/gated")
    assert result.code == 2
    assert "is a gated model" in result.err
    assert "/acme/gated, and set HF_TOKEN" in result.err
    assert "spelling" not in result.err


def test_gated_weights_are_not_taken_for_a_config_alone(refusing_hub, tmp_path):
    refusing_hub(403, "GatedRepo")
    with pytest.raises(InputError, match="is a gated model"):
        CheckpointFiles("acme/gated", tmp_path / "config.json", "a" * 40).weights()


def test_unknown_model_is_told_to_check_its_spelling(refusing_hub):
    refusing_hub(401, "RepoNotFound")
    with pytest.raises(InputError, match="Check the spelling"):
        locate("acme/absent", None)
