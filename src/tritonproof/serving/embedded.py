"""Launch the tritonserver from NVIDIA's wheel, with our backends in place of its native ones."""

import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np

from tritonproof.backends import libraries
from tritonproof.errors import EnvironmentProblem, TritonproofError
from tritonproof.files import scratch_folder
from tritonproof.model_repository import config as configs
from tritonproof.serving import script_lines
from tritonproof.serving.launch import Command, Launch, Launcher
from tritonproof.serving.loading import SHELL_SYNTAX
from tritonproof.serving.managed import ManagedServer
from tritonproof.serving.runtime import Runtime
from tritonproof.spec import ServerSpec
from tritonproof.triton.model import TritonModel

_PACKAGE = Path(__file__).parents[1]
# What the backends import. Inside the server, these are all that there is of the package.
_BACKEND_MODULES = (
    *(f"backends/{name}.py" for name in ("refusal", *libraries.BACKENDS)),
    "serving/inside/batching.py",
    "serving/inside/hosting.py",
    "serving/inside/sequence_states.py",
    "triton/config_fields.py",
    "triton/graph_contract.py",
    "triton/onnx_completion.py",
    "triton/onnx_options.py",
    "triton/warmup_rules.py",
)
_DEFAULT_BATCH_FLAG = re.compile(
    r"--backend-config[= ](?:onnxruntime,)?default-max-batch-size=(\d+)"
)


def launcher(server: ServerSpec) -> Launcher:
    """Return the embedded launcher, after installing its runtime if that is not there yet."""
    runtime = Runtime.locate(server.packages)
    runtime.ensure(prove)
    return _launcher_of(runtime)


def write_backends(runtime: Runtime, folder: Path) -> None:
    """Make a backend directory that holds Triton's `python` backend, and ours."""
    _write_backend(folder / "onnxruntime", "onnxruntime_backend.py")
    (folder / "python").symlink_to(runtime.triton_home / "backends/python")
    for name, backend in libraries.BACKENDS.items():
        _write_backend(folder / name, "library_backend.py")
        library = libraries.folder_of(backend.LIBRARY, runtime.interpreter.version)
        (folder / name / "library").symlink_to(library)


def _write_backend(folder: Path, script: str) -> None:
    folder.mkdir(parents=True)
    shutil.copyfile(_PACKAGE / "serving/inside" / script, folder / "model.py")
    for module in _BACKEND_MODULES:
        copy = folder / "tritonproof" / module
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(_PACKAGE / module, copy)


def prove(runtime: Runtime) -> None:
    """Check a runtime by sending a tensor through it.

    A broken Python backend still reports READY, so only the values that come back can tell.
    """
    sent = np.arange(1, 7, dtype=np.int64).reshape(2, 3)
    advice = "Run `tritonproof provision --force` to rebuild it."
    try:
        with scratch_folder() as repository:
            _write_negating_model(repository / "negate")
            with ManagedServer.start(_launcher_of(runtime), repository, ServerSpec()) as server:
                server.load("negate")
                received = TritonModel(server.client, "negate").run({"x": sent}).get("y")
    except TritonproofError as error:
        raise EnvironmentProblem(
            f"The Triton runtime in {runtime.folder} failed its round trip: {error}\n{advice}"
        ) from error
    if received is None or not np.array_equal(received, -sent):
        raise EnvironmentProblem(
            f"The Triton runtime in {runtime.folder} returns wrong tensors. {advice}"
        )


def _launcher_of(runtime: Runtime) -> Launcher:
    def command(launch: Launch) -> Command:
        if SHELL_SYNTAX.search(str(launch.repository)):
            link = launch.folder / "repository"
            link.symlink_to(launch.repository.absolute())
            launch = replace(launch, repository=link)
        backends = launch.folder / "backends"
        write_backends(runtime, backends)
        words = [str(runtime.binary), f"--backend-directory={backends}"]
        words.append(f"--cache-directory={runtime.triton_home / 'caches'}")
        environment = runtime.environment()
        environment[script_lines.FOLDER_VARIABLE] = str(script_lines.write_counter(launch.folder))
        # The native backend reads this setting, and Triton shows it to no Python backend.
        for size in _DEFAULT_BATCH_FLAG.findall(" ".join(launch.arguments)):
            environment["TRITONPROOF_DEFAULT_MAX_BATCH_SIZE"] = size
        return Command([*words, *launch.native_arguments()], environment)

    def provide(backend: str | None) -> None:
        if backend in libraries.BACKENDS:
            python = runtime.interpreter
            libraries.install(
                libraries.BACKENDS[backend].LIBRARY, python.executable, python.version
            )

    onnxruntime = runtime.version_of("onnxruntime")
    backends = {
        "onnxruntime": f"Python-based onnxruntime backend, ONNX Runtime {onnxruntime}",
        "python": f"python backend with ONNX Runtime {onnxruntime}",
    }
    for name, backend in libraries.BACKENDS.items():
        release = libraries.release_of(backend.LIBRARY)
        backends[name] = f"Python-based {name} backend, {backend.LIBRARY} {release}"
    return Launcher("embedded", command, backends, onnxruntime, provide=provide)


def _write_negating_model(folder: Path) -> None:
    from onnx import TensorProto, helper, save

    x, y = (helper.make_tensor_value_info(name, TensorProto.INT64, ["n", 3]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Neg", ["x"], ["y"])], "negate", [x], [y])
    (folder / "1").mkdir(parents=True)
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 18)])
    save(model, folder / "1/model.onnx")
    config = {"backend": "onnxruntime", "instance_group": [{"count": 1}]}
    (folder / configs.CONFIG_NAME).write_text(configs.render(config))
