"""Connect to the Ray cluster that the spec names, or start one, and refuse one that will not do."""

import logging
import os
import socket
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit

from tritonproof.errors import EnvironmentProblem, InputError, first_line, missing_extra
from tritonproof.progress import waiting
from tritonproof.spec import Spec

LOCAL = "local"
_LIBRARIES = (
    "tritonproof",
    "torch",
    "transformers",
    "tokenizers",
    "numpy",
    "onnx",
    "onnxruntime",
    "tritonclient",
)
_CONNECT_SECONDS = 10
_BLOCK_BYTES = 8 << 20
_LOOPBACK_ALONE = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}

Versions = dict[str, str]


@contextmanager
def connected(spec: Spec) -> Iterator[None]:
    """Be connected to the spec's cluster, if it names one, for the `with` block.

    A connection that this process already has is used, and left open.
    """
    if not spec.ray:
        yield
        return
    if find_spec("ray") is None:
        raise missing_extra("--ray", "ray")
    import ray

    with ExitStack() as stack:
        if not ray.is_initialized():
            if spec.ray == LOCAL:
                stack.enter_context(private_to_this_machine())
            stack.callback(ray.shutdown)
            _connect(spec.ray)
        yield


@contextmanager
def private_to_this_machine() -> Iterator[None]:
    """Have a cluster that is started in this block listen on loopback, and call nobody.

    Even with the dashboard and the usage statistics off, Ray starts the dashboard's process, and
    that asks the metadata services of three clouds. No setting stops it, so it is left out.
    """
    with (
        patch.dict(os.environ, _LOOPBACK_ALONE),
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        patch("ray._private.node.Node.start_api_server"),
    ):
        yield


@contextmanager
def running_on_cluster(in_order: bool) -> Iterator[None]:
    """Set Ray Data up for the data sets of this block, and turn its errors into ours."""
    import ray.data
    from ray.data.exceptions import ExecutionTimeoutError, SystemException

    context = ray.data.DataContext.get_current().copy()
    context.enable_progress_bars = False
    context.print_on_execution_start = False
    context.target_max_block_size = _BLOCK_BYTES
    context.execution_options.preserve_order = in_order
    quiet = patch.object(logging.getLogger("ray.data"), "handlers", [logging.NullHandler()])
    try:
        with ray.data.DataContext.current(context), quiet, warnings.catch_warnings():
            # Only that can bound the restarts, so pyproject.toml keeps to a Ray that has it.
            warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")
            yield
    except ExecutionTimeoutError as error:
        raise EnvironmentProblem(
            f"The Ray cluster finished no chunk in {context.execution_no_progress_timeout_s:g} s. "
            "See that it has room for a worker, or raise RAY_DATA_EXECUTION_NO_PROGRESS_TIMEOUT_S."
        ) from error
    except (ray.exceptions.RayError, SystemException) as error:
        cause = getattr(error, "cause", None) or error
        raise EnvironmentProblem(
            f"The Ray cluster could not finish: {first_line(cause)}. If its workers keep dying, "
            "give them more memory, or lower --ray-workers."
        ) from error


def version_reader() -> Callable[[], Versions]:
    """Return a function that gives the versions of the libraries which can change a result.

    Ray sends an inner function whole, so it also runs on a node that lacks tritonproof.
    """

    def versions(names: tuple[str, ...] = _LIBRARIES) -> dict[str, str]:
        from importlib.metadata import distributions

        found = {name: next(iter(distributions(name=name)), None) for name in names}
        return {name: each.version if each else "missing" for name, each in found.items()}

    return versions


def require_same_libraries(drivers: Versions, workers: Versions, node: str) -> None:
    """Raise EnvironmentProblem unless a node's libraries are the driver's."""
    if others := [name for name in drivers if workers[name] != drivers[name]]:
        listed = "; ".join(f"{n} is {workers[n]} there and {drivers[n]} here" for n in others)
        raise EnvironmentProblem(
            f"The Ray node {node} has other libraries, so its results could differ: {listed}. "
            "Run the driver and the workers from the same image."
        )


def _connect(address: str) -> None:
    import ray

    if address not in (LOCAL, "auto"):
        _require_listener(address)
    own: dict[str, Any] = {"include_dashboard": False} if address == LOCAL else {}
    try:
        # Ray Data's own actors make Ray's core print an error that is none.
        with (
            waiting("Starting Ray" if address == LOCAL else "Connecting to Ray"),
            patch.dict(os.environ, {"RAY_BACKEND_LOG_LEVEL": "fatal", **os.environ}),
        ):
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR, **own)
        _check_nodes()
    except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        raise EnvironmentProblem(
            f"Cannot use the Ray cluster at {address}: {first_line(error)}. Run this on one of its "
            "nodes, such as with `ray job submit`, or try --ray local."
        ) from error


def _require_listener(address: str) -> None:
    """Ray itself would try an address that nothing listens on for minutes."""
    try:
        parts = urlsplit(f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host, port = None, None
    if not (host and port) or set(address) & set("/@"):
        raise InputError(
            "--ray should be local, auto, or the HOST:PORT of the cluster's head. Ray Data does "
            "not work over ray://, so run this on the cluster, such as with `ray job submit`."
        )
    try:
        socket.create_connection((host, port), _CONNECT_SECONDS).close()
    except OSError as error:
        raise EnvironmentProblem(
            f"No Ray cluster answers at {address}: {error.strerror or error}. Check the address, "
            "or try --ray local."
        ) from error


def _check_nodes() -> None:
    """Refuse other libraries before anything is exported. A worker that joins later checks too."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    versions = version_reader()
    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    task = ray.remote(num_cpus=0)(versions)
    places = (NodeAffinitySchedulingStrategy(node["NodeID"], soft=True) for node in nodes)
    answers = ray.get([task.options(scheduling_strategy=place).remote() for place in places])
    for node, theirs in zip(nodes, answers, strict=True):
        require_same_libraries(versions(), theirs, node["NodeManagerHostname"])
