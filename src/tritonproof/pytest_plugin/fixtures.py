"""The plugin's fixtures, which all have session scope."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from tritonproof.pytest_plugin.failures import plainly
from tritonproof.pytest_plugin.state import STATE, State

if TYPE_CHECKING:
    from tritonproof.pytest_plugin.served import ServedModel, TritonServer

# Private names, so that a project's own fixture called `served_model` never involves us.
MODEL = "_triton_model"
SESSION = "_triton_session"


@pytest.fixture(scope="session")
def _triton_session(pytestconfig: pytest.Config) -> State:
    return pytestconfig.stash[STATE]


@pytest.fixture(scope="session")
def _triton_model(request: pytest.FixtureRequest, _triton_session: State) -> str:
    if not hasattr(request, "param"):
        pytest.fail(
            "This test needs a model. Give one with --triton-spec FILE, with triton_specs in the "
            "ini file, or with @pytest.mark.triton(...).",
            pytrace=False,
        )
    return str(request.param)


@pytest.fixture(scope="session")
def model_repository(_triton_session: State) -> Path | str:
    """Give the path of the session's model repository, or its URL if it is in a bucket."""
    with plainly():
        return _triton_session.deployment.shared.repository.absolute()


@pytest.fixture(scope="session")
def triton_server(_triton_session: State) -> "TritonServer":
    """Give the session's Triton, with the session's models loaded."""
    from tritonproof.pytest_plugin.served import TritonServer

    state = _triton_session
    with plainly():
        state.deployment.keep_loaded = True
        for name in state.in_use or state.catalogue.selected:
            state.serve(name)
        return TritonServer(state.deployment)


@pytest.fixture(scope="session")
def triton_client(_triton_session: State, request: pytest.FixtureRequest) -> Iterator[Any]:
    """Give a tritonclient.grpc.InferenceServerClient for the session's Triton."""
    from tritonproof.pytest_plugin.served import open_client

    request.getfixturevalue("triton_server")
    with plainly(), closing(open_client(_triton_session.deployment)) as client:
        yield client


@pytest.fixture(scope="session")
def served_model(_triton_session: State, _triton_model: str) -> "Iterator[ServedModel]":
    """Give each model in turn, exported and loaded, with validate(), benchmark() and infer()."""
    with plainly():
        yield _triton_session.serve(_triton_model)
        _triton_session.deployment.release(_triton_model)


@pytest.fixture(scope="session")
def reference_model(_triton_session: State, _triton_model: str) -> Any:
    """Give each model's torch reference, in fp32 and eval mode."""
    from tritonproof.reports.report import BENCHMARK_ONLY

    if _triton_session.settings.benchmark_only:
        pytest.skip(BENCHMARK_ONLY)
    from tritonproof.pytest_plugin.served import load_reference

    with plainly():
        _triton_session.serve(_triton_model)
        return load_reference(_triton_model, _triton_session.deployment)
