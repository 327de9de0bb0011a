"""A model that changes on someone else's server during a run is not blamed for that."""

import itertools
import shutil
from dataclasses import replace

import onnx
import pytest

import tritonproof
from tests.support import deployments as deploy
from tests.support.stock import stock_triton
from tritonproof import EnvironmentProblem
from tritonproof.serving.access import EXPLICIT
from tritonproof.triton.grpc_client import GrpcClient
from tritonproof.triton.model import TritonModel

SMALL = {"max_length": 16, "max_batch_size": 2}


@pytest.fixture
def before_request(monkeypatch):
    """Has an action happen just before the run's nth request, so that no test is a race."""

    def arrange(number, action):
        count = itertools.count(1)
        real = TritonModel.request

        def request(model, inputs):
            if next(count) == number:
                action()
            return real(model, inputs)

        monkeypatch.setattr(TritonModel, "request", request)

    return arrange


def roll_out(server, root, name, graph):
    (root / name / "2").mkdir()
    onnx.save(graph, root / name / "2/model.onnx")
    server.reset(name)


@pytest.mark.slow
def test_new_version_in_mid_run_is_exit_3(workshop, root, cli, before_request):
    deploy.onnx_model(root, workshop.graph())
    with stock_triton(root, *EXPLICIT) as server:
        server.load("qa")
        before_request(5, lambda: roll_out(server, root, "qa", workshop.graph()))
        result = cli("validate", "qa", "--url", server.url, "--reference", workshop.model())
    assert (result.code, "rollout" in result.err) == (3, True)
    assert "'qa' went from version 1 to 2" in result.err


@pytest.mark.slow
def test_new_version_of_an_ensembles_step_is_a_rollout(workshop, root, before_request):
    deploy.wrapped(root, workshop.graph())

    def roll_out_step():
        (root / "inner/2").mkdir()
        onnx.save(workshop.graph(seed=1), root / "inner/2/model.onnx")
        server.reset("qa")

    with stock_triton(root, *EXPLICIT) as server:
        server.load("qa")
        before_request(5, roll_out_step)
        with pytest.raises(EnvironmentProblem, match=r"rollout.*'inner' went from version 1 to 2"):
            tritonproof.validate("qa", url=server.url, reference=workshop.model(), limits=SMALL)


@pytest.mark.slow
def test_pinned_version_that_is_retired_is_a_rollout(workshop, root, before_request):
    deploy.onnx_model(root, workshop.graph())
    with stock_triton(root, *EXPLICIT) as server:
        server.load("qa")
        before_request(5, lambda: roll_out(server, root, "qa", workshop.graph()))
        with pytest.raises(EnvironmentProblem, match=r"rollout.*version 1 of 'qa' is no longer"):
            tritonproof.validate("qa", url=server.url, reference=workshop.model(), model_version=1)


@pytest.mark.slow
def test_rollout_during_a_benchmark_voids_its_figures(root, before_request):
    deploy.identity_model(root)

    def add_version():
        shutil.copytree(root / "identity/1", root / "identity/2")
        server.reset("identity")

    settings = {"clients": 1, "request_types": "sync", "window": 0.05, "max_windows": 3}
    with stock_triton(root, *EXPLICIT) as server:
        server.load("identity")
        before_request(1, add_version)
        with pytest.raises(EnvironmentProblem, match="rollout"):
            tritonproof.bench("identity", url=server.url, benchmark=settings)


@pytest.mark.slow
def test_wrong_version_or_id_with_no_rollout_still_fails(workshop, root, monkeypatch):
    deploy.onnx_model(root, workshop.graph())
    real = GrpcClient.infer
    options = {"reference": workshop.model(), "limits": SMALL}
    with stock_triton(root) as server:
        for url, change, words in [
            (server.url, {"version": "7"}, "version 7 answered"),
            (server.url, {"id": "other"}, "got the response to 'other'"),
            (None, {"version": "7"}, "version 7 answered"),
        ]:
            monkeypatch.setattr(GrpcClient, "infer", lambda *a, c=change: replace(real(*a), **c))
            report = tritonproof.validate("qa", url=url, **options)
            assert (report.verdict, words in report.summary) == ("fail", True)
