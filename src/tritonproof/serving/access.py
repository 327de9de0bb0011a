"""Start a Triton so that other users of the machine can send it inference, and nothing more.

Triton guards an API with a header, but takes that header's value only on its command line, which
every user can read. So the APIs are closed to all, and `control` loads models by other ways.
"""

import shutil
import tarfile
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from tritonproof.model_repository import config as configs
from tritonproof.serving.launch import GRPC_RESTRICTION, HTTP_RESTRICTION, Launch

# Models are loaded by request, so a broken neighbour cannot stop the server.
EXPLICIT = ("--model-control-mode=explicit",)
POLLING = ("--model-control-mode=poll", "--repository-poll-secs=1", "--exit-on-error=false")

CONTROL_MODEL = "tritonproof-control"
# Places in a server's run folder.
_CONTROL_REPOSITORY = "control"
ORDERS = Path(_CONTROL_REPOSITORY, CONTROL_MODEL, "1", "orders")
POLLED_REPOSITORY = "polled"

# With these a client could write files, or read and write shared memory, as our user.
_UNSAFE_APIS = ("trace", "logging", "shared-memory")
# Each asks for a header that cannot arrive. In HTTP a name ends at its first colon, and gRPC
# refuses a request with over 16 KiB of headers.
_IMPOSSIBLE_HEADERS = {
    HTTP_RESTRICTION: "none:see-server.unrestricted=x",
    GRPC_RESTRICTION: f"none-see-server.unrestricted={'x' * 17_000}",
}


def can_close_apis(lacking: Collection[str]) -> bool:
    """Say whether a Triton that lacks these flags can close APIs on every protocol it speaks."""
    is_http_open = HTTP_RESTRICTION in lacking and "--http-port" not in lacking
    return GRPC_RESTRICTION not in lacking and not is_http_open


def with_apis_closed(launch: Launch, lacking: Collection[str], polls: bool) -> Launch:
    """Close what this release can. One that `polls` refuses to load or unload by request anyway."""
    apis = ",".join(_UNSAFE_APIS if polls else ("model-repository", *_UNSAFE_APIS))
    flags = [
        f"{f}={apis}:{header}" for f, header in _IMPOSSIBLE_HEADERS.items() if f not in lacking
    ]
    return replace(launch, arguments=(*launch.arguments, *flags))


def with_control_model(launch: Launch, explicit: bool) -> Launch:
    """Give the server our control model, from a repository of its own."""
    (launch.folder / ORDERS).mkdir(parents=True)
    repository = launch.folder / _CONTROL_REPOSITORY
    model = repository / CONTROL_MODEL
    shutil.copyfile(Path(__file__).parent / "inside/control_model.py", model / "1/model.py")
    # The Python backend makes a /tmp/python_env_* folder, and tells nobody which. It unpacks this
    # empty environment there, and the supervisor knows the folder by the server's id in it.
    with tarfile.open(model / "environment.tar.gz", "w:gz") as archive:
        for name in ("bin/activate", launch.id):
            archive.addfile(tarfile.TarInfo(name))
    environment = {"string_value": "$$TRITON_MODEL_DIRECTORY/environment.tar.gz"}
    config = {
        "backend": "python",
        "input": [{"name": "unused", "data_type": "TYPE_BOOL", "dims": [1], "optional": True}],
        "instance_group": [{"count": 1, "kind": "KIND_CPU"}],
        "parameters": {"EXECUTION_ENV_PATH": environment},
    }
    (model / configs.CONFIG_NAME).write_text(configs.render(config))
    # Triton takes no name beside `*`, which covers this one.
    is_loaded = not explicit or "--load-model=*" in "=".join(launch.arguments)
    flags = () if is_loaded else (f"--load-model={CONTROL_MODEL}",)
    return replace(launch, own_repository=repository, arguments=(*launch.arguments, *flags))


def with_polled_repository(launch: Launch) -> Launch:
    """Have the server poll an empty private folder, in place of the user's repository."""
    repository = launch.folder / POLLED_REPOSITORY
    repository.mkdir()
    arguments = (*(word for word in launch.arguments if word not in EXPLICIT), *POLLING)
    return replace(launch, own_repository=repository, serves_repository=False, arguments=arguments)
