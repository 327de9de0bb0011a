"""Load one model, and what it depends on, into a server that we started."""

import os
import re
import time
from pathlib import Path

from tritonproof.errors import (
    EnvironmentProblem,
    InputError,
    LoadRefused,
    RequestFailed,
    ServerError,
    first_line,
)
from tritonproof.model_repository import config as configs
from tritonproof.model_repository.backends import chosen_backend
from tritonproof.model_repository.dependencies import called_from, members
from tritonproof.model_repository.layout import ModelFolder
from tritonproof.model_repository.onnx_graph import NO_KERNEL
from tritonproof.model_repository.storage import fetch
from tritonproof.serving.control import ERROR_LINE, Calls, control_of
from tritonproof.serving.launch import Launcher
from tritonproof.serving.process import ServerLog
from tritonproof.serving.substitutes import Substitute, package_advice, substitute_for
from tritonproof.spec import ServerSpec
from tritonproof.triton.config_fields import OUR_LIMIT, crossed_states
from tritonproof.triton.model import ensemble_steps

# Triton's Python backend starts each model with a shell command that holds its path, unquoted.
SHELL_SYNTAX = re.compile(r"""[\s;&|<>()$`\\"']""")

_OTHER_SERVER = "Use a Triton that has it: --launcher docker, --triton-binary or --url."
_FAILED_MODEL = re.compile(r"failed to load '([^']+)'")
_NO_PACKAGE = "No module named"
_ABSOLUTE_PATH = re.compile(r"'(/[^']+)'")
# The errors of a load or of a request that say nothing about the model, and what to do about each.
_LIMITS = {
    OUR_LIMIT: _OTHER_SERVER,
    r"Torch not compiled with CUDA|Found no NVIDIA driver|No CUDA GPUs are available"
    r"|deserialize object on a CUDA device|arguments from the 'CUDA' backend": (
        f"Its code needs a GPU. {_OTHER_SERVER}"
    ),
}
_ADVICE = _LIMITS | {
    r"unable to find (backend|'libtriton_).*tensorrt": (
        f"This server lacks TensorRT. {_OTHER_SERVER} To check only what surrounds the plan, "
        "give its source as --stand-in MODEL=FILE.onnx."
    ),
    r"unable to find (backend|'libtriton_)": f"This server lacks that backend. {_OTHER_SERVER}",
    r"no GPUs are available|unsupported gpu id": f"This server has no such GPU. {_OTHER_SERVER}",
    r"Failed to get the canonical path": "Its EXECUTION_ENV_PATH is not on this server.",
    r"URLError|ConnectionError|ConnectError|couldn't connect to": (
        "Its script downloads something that this machine cannot reach. Put that in place first."
    ),
    r"not allowed if polling is enabled": "To let a script load models, set 'server.unrestricted'.",
    r"shared memory|MemoryError|bad_alloc": "Give the server more memory, or a larger /dev/shm.",
    r"Stub process .* is not healthy": "The Python backend's process died while loading.",
}
# Triton 2.51 now and then never finishes unloading a decoupled model. It loads anew regardless.
_UNLOAD_SECONDS = 10
# A group with `gpus` and no kind becomes KIND_CPU where those GPUs are absent, and then fails.
_NO_GPUS = re.compile(r"no GPUs are available|KIND_CPU but specifies one or more GPUs")


class ModelLoader:
    """Loads and unloads models, and says who is to blame for a refusal."""

    def __init__(
        self,
        launcher: Launcher,
        repository: Path,
        calls: Calls,
        log: ServerLog,
        spec: ServerSpec,
        notes: list[str],
    ) -> None:
        self._launcher = launcher
        self._repository = repository
        self._calls = calls
        self._control = control_of(repository, self._calls, log)
        self._log = log
        self._spec = spec
        self._notes = notes
        self._versions: dict[str, int | None] = {}
        # Of another server than the embedded one, only a refusal tells that it has none.
        self._has_gpu = spec.chosen_launcher != "embedded"
        # The neighbours that a script may call, and that this server cannot run.
        self._unavailable: dict[str, EnvironmentProblem] = {}

    def load(self, name: str, version: int | None) -> None:
        """Load a model, in the given version or else as its config says.

        Raises LoadRefused if the model is at fault, and EnvironmentProblem if this server is.
        """
        folder = fetch(ModelFolder(self._repository, name), version)
        self._versions[name] = version
        for replaced in self._spec.stand_in:
            ModelFolder.existing(self._repository, replaced)
        for other in self._spec.also_load:
            fetch(ModelFolder(self._repository, other))
            self._load(other, None)
        for called in called_from(folder):
            self._load_neighbour(called)
        for member in self._members(folder):
            for problem, fix, _ in crossed_states(member.config()):
                self._note(f"In '{member.name}', {problem}. {fix}.")
        self._load(name, _config_for(folder, version))

    def require_no_limit(self, error: RequestFailed) -> None:
        """Raise EnvironmentProblem if a request failed for something that this server lacks."""
        for name, problem in self._unavailable.items():
            if re.search(
                rf"[Mm]odel:? '?{re.escape(name)}\b.*(not ready|not found|no avail)", str(error)
            ):
                raise problem
        for pattern, advice in _LIMITS.items():
            if re.search(pattern, str(error)):
                raise EnvironmentProblem(
                    f"A request failed: {_without_stack(str(error))}\n{advice}"
                )

    def ready_versions(self, name: str) -> list[int]:
        """List the versions of a model that the server has ready."""
        return self._calls.ready_versions(name)

    def reload(self, name: str) -> None:
        """Unload a model and load the same version again, which clears its state."""
        self.unload(name)
        self.load(name, self._versions.get(name))

    def start_unloading(self, name: str) -> None:
        """Tell the server to unload a model, with its steps if it is an ensemble."""
        self._control.start_unloading(name)

    def unload(self, name: str) -> None:
        """Unload a model, with its steps if it is an ensemble, and wait until that is done."""
        names = [member.name for member in self._members(ModelFolder(self._repository, name))]
        ready = [each for each in names if self.ready_versions(each)]
        log_start = self._log.size()
        self.start_unloading(name)
        # A step stays if it was loaded by itself, or if another ensemble has it.
        leaving = [each for each in ready if each == name or not self.ready_versions(each)]
        deadline = time.monotonic() + _UNLOAD_SECONDS
        while time.monotonic() < deadline:
            lines = "\n".join(self._log.lines(log_start))
            if all(f"successfully unloaded '{each}'" in lines for each in leaving):
                break
            time.sleep(0.05)

    def _load_neighbour(self, name: str) -> None:
        """A name in a script may be chance, so a neighbour that fails is no error yet."""
        try:
            self._load(name, None)
        except LoadRefused as error:
            self._note(f"A script may call '{name}', which Triton refused to load: {error}")
        except ServerError:
            raise
        except EnvironmentProblem as error:
            self._unavailable[name] = error
            self._note(f"A script may call '{name}', which cannot run here. {first_line(error)}.")

    def _load(self, name: str, config: configs.Config | None) -> None:
        reason = self._refusal(name, config)
        if reason and _NO_GPUS.search(reason) and self._has_gpu and not self._spec.gpus:
            self._has_gpu = False
            reason = self._refusal(name, config)
        if reason is None:
            return
        if "has no field named" in reason and self._knows_newer_fields(name):
            reason += f" Later releases have that field. {OUR_LIMIT}."
        problem = f"Triton cannot load '{name}': {reason}"
        if _NO_PACKAGE in reason:
            failed = _FAILED_MODEL.search(reason)
            folder = ModelFolder(self._repository, failed[1] if failed else name)
            raise EnvironmentProblem(f"{problem}\n{package_advice(folder)}")
        for pattern, advice in _ADVICE.items():
            if re.search(pattern, reason):
                raise EnvironmentProblem(f"{problem}\n{advice}")
        if path := self._absent_outside(reason):
            raise EnvironmentProblem(
                f"{problem}\nIt reads {path}, which is no part of the repository. Put it there, or "
                "use the image that has it, with --image."
            )
        raise LoadRefused(reason)

    def _absent_outside(self, reason: str) -> Path | None:
        """Find a missing file that a script expects of the machine, such as one in its image."""
        own = (self._repository.absolute(), self._repository.resolve(), self._log.folder)
        for path in map(Path, _ABSOLUTE_PATH.findall(reason)):
            is_outside = not any(path.is_relative_to(folder) for folder in own)
            if is_outside and self._launcher.is_native and not os.access(path, os.R_OK):
                return path
        return None

    def _substitutes(self, name: str, config: configs.Config | None) -> dict[str, Substitute]:
        """Return the models that cannot be served as they lie on the disk, ready to be loaded."""
        substitutes = {}
        for member in self._members(ModelFolder(self._repository, name)):
            given = config if member.name == name else None
            found = substitute_for(member, given or member.config(), self._spec, self._has_gpu)
            self._launcher.provide(chosen_backend(found.config, member))
            if given or found.notes:
                substitutes[member.name] = found
            for note in found.notes:
                self._note(note)
        return substitutes

    def _knows_newer_fields(self, name: str) -> bool:
        """Tell whether the config parses by our schema, which is newer than the embedded server."""
        folders = self._members(ModelFolder(self._repository, name))
        return self._spec.chosen_launcher == "embedded" and all(
            member.config() or not configs.read_text(member.path) for member in folders
        )

    def _note(self, note: str) -> None:
        if note not in self._notes:
            self._notes.append(note)

    def _refusal(self, name: str, config: configs.Config | None) -> str | None:
        if word := self._unquotable(name):
            return f"the name '{word}' holds a space or a shell's punctuation. {OUR_LIMIT}."
        substitutes = self._substitutes(name, config)
        log_start = self._log.size()
        try:
            self._control.load(name, substitutes)
        except LoadRefused as error:
            # The reply often says only that loading failed, and the log says why.
            errors = [
                line.partition("] ")[2].strip('"') or line
                for line in self._log.lines(log_start)
                if ERROR_LINE.match(line)
            ]
            reason = _without_stack(errors[0] if errors else str(error))
            step = _FAILED_MODEL.search(" ".join(errors))
            if step and step[1] != name and step[0] not in reason:
                reason = f"{step[0]}: {reason}"
            if NO_KERNEL in reason and any(each.notes for each in substitutes.values()):
                return f"no GPUs are available, and the CPU lacks an operator: {reason}"
            return reason
        return None

    def _unquotable(self, name: str) -> str | None:
        """Find a name that would reach a shell, where every model runs on the Python backend."""
        if self._spec.chosen_launcher != "embedded":
            return None
        folders = self._members(ModelFolder(self._repository, name))
        words = [member.name for member in folders if not ensemble_steps(member.config())]
        words += [member.config().get("default_model_filename", "") for member in folders]
        return next(filter(SHELL_SYNTAX.search, words), None)

    def _members(self, folder: ModelFolder) -> list[ModelFolder]:
        return [member for member, _ in members(folder, None)]


def _config_for(folder: ModelFolder, version: int | None) -> configs.Config | None:
    """Make a config that serves `version` on this server, unless the one on disk does."""
    if version is None or version in folder.served_versions():
        return None
    manifest = folder.manifest(version)
    if manifest and configs.parse(manifest.config).get("backend") == "poplar":
        raise InputError(
            f"Triton 21.05 serves only the version that the config pins. Run `tritonproof repo "
            f"rollback {folder.name} --to {version}` first."
        )
    config = configs.parse(manifest.config) if manifest else folder.config()
    return configs.pinned_to(config, version)


def _without_stack(reason: str) -> str:
    headline = re.split(r"(?:\\n|\n)+At:", reason)[0]
    headline = re.sub(r"ERROR: Failed to create instance: |TritonModelException: ", "", headline)
    return " ".join(headline.replace("\\n", " ").replace('\\"', '"').split())
