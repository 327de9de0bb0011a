"""Load one model, and what it depends on, into a server that we started."""

import re
import time
from pathlib import Path

from tritonproof.errors import EnvironmentProblem, InputError, LoadRefused
from tritonproof.model_repository import config as configs
from tritonproof.model_repository.dependencies import called_models
from tritonproof.model_repository.layout import ModelFolder, model_names
from tritonproof.model_repository.onnx_graph import NO_KERNEL, uses_onnx
from tritonproof.model_repository.storage import fetch
from tritonproof.serving.control import ERROR_LINE, Calls, control_of
from tritonproof.serving.process import ServerLog
from tritonproof.spec import ServerSpec
from tritonproof.triton.config_fields import OUR_LIMIT, asks_for_gpu, crossed_states, errors_among
from tritonproof.triton.model import ensemble_steps
from tritonproof.triton.onnx_options import gpu_option_conflicts

# Triton's Python backend starts each model with a shell command that holds its path, unquoted.
SHELL_SYNTAX = re.compile(r"""[\s;&|<>()$`\\"']""")

_OTHER_SERVER = "Use a Triton that has it: --launcher docker, --triton-binary or --url."
# The refusals that say nothing about the model, and what to do about each.
_ADVICE = {
    OUR_LIMIT: _OTHER_SERVER,
    r"unable to find (backend|'libtriton_)": f"This server lacks that backend. {_OTHER_SERVER}",
    r"no GPUs are available|unsupported gpu id": f"This server has no such GPU. {_OTHER_SERVER}",
    r"No module named": "Add the package with --runtime-package, or under 'server.packages'.",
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
        self, repository: Path, calls: Calls, log: ServerLog, spec: ServerSpec, notes: list[str]
    ) -> None:
        self._repository = repository
        self._calls = calls
        self._control = control_of(repository, self._calls, log)
        self._log = log
        self._spec = spec
        self._notes = notes
        self._versions: dict[str, int | None] = {}

    def load(self, name: str, version: int | None) -> None:
        """Load a model, in the given version or else as its config says.

        Raises LoadRefused if the model is at fault, and EnvironmentProblem if this server is.
        """
        folder = fetch(ModelFolder(self._repository, name), version)
        self._versions[name] = version
        for other in self._spec.also_load:
            fetch(ModelFolder(self._repository, other))
            self._load(other, None)
        for member in self._members(folder):
            for called in called_models(member):
                # A name in a script may be chance, so a neighbour that fails is no error.
                self._refusal(called, None)
            for problem, fix, _ in crossed_states(member.config()):
                self._note(f"In '{member.name}', {problem}. {fix}.")
        self._load(name, _config_for(folder, version))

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

    def _load(self, name: str, config: configs.Config | None) -> None:
        reason = self._refusal(name, config)
        if reason and _NO_GPUS.search(reason) and not self._spec.gpus:
            config = config or ModelFolder(self._repository, name).config()
            if any(map(asks_for_gpu, config.get("instance_group", []))):
                reason = self._refusal_on_cpu(name, config)
        if reason is None:
            return
        if "has no field named" in reason and self._knows_newer_fields(name):
            reason += f" Later releases have that field. {OUR_LIMIT}."
        for pattern, advice in _ADVICE.items():
            if re.search(pattern, reason):
                raise EnvironmentProblem(f"Triton cannot load '{name}': {reason}\n{advice}")
        raise LoadRefused(reason)

    def _refusal_on_cpu(self, name: str, config: configs.Config) -> str | None:
        """Load a model that asks for a GPU on the CPU, but refuse what a GPU would refuse."""
        folder = ModelFolder(self._repository, name)
        if uses_onnx(config, folder.version_path(folder.current_version() or 1)):
            for error in errors_among(gpu_option_conflicts(config)):
                return error.problem
        groups = [
            group | {"kind": "KIND_CPU", "gpus": [], "count": group.get("count", 1)}
            if asks_for_gpu(group)
            else group
            for group in config["instance_group"]
        ]
        self._note("The config asks for a GPU. This server has none: it ran on the CPU.")
        reason = self._refusal(name, config | {"instance_group": groups})
        if reason and NO_KERNEL in reason:
            return f"no GPUs are available, and the CPU lacks an operator: {reason}"
        return reason

    def _knows_newer_fields(self, name: str) -> bool:
        """Tell whether the config parses by our schema, which is newer than the embedded server."""
        members = self._members(ModelFolder(self._repository, name))
        return self._spec.chosen_launcher == "embedded" and all(
            member.config() or not configs.read_text(member.path) for member in members
        )

    def _note(self, note: str) -> None:
        if note not in self._notes:
            self._notes.append(note)

    def _refusal(self, name: str, config: configs.Config | None) -> str | None:
        if word := self._unquotable(name):
            return f"the name '{word}' holds a space or a shell's punctuation. {OUR_LIMIT}."
        log_start = self._log.size()
        try:
            self._control.load(name, config)
        except LoadRefused as error:
            # The reply often says only that loading failed, and the log says why.
            errors = [
                line.partition("] ")[2].strip('"') or line
                for line in self._log.lines(log_start)
                if ERROR_LINE.match(line)
            ]
            return _without_stack(errors[0] if errors else str(error))
        return None

    def _unquotable(self, name: str) -> str | None:
        """Find a name that would reach a shell, where every model runs on the Python backend."""
        if self._spec.chosen_launcher != "embedded":
            return None
        members = self._members(ModelFolder(self._repository, name))
        words = [member.name for member in members if not ensemble_steps(member.config())]
        words += [member.config().get("default_model_filename", "") for member in members]
        return next(filter(SHELL_SYNTAX.search, words), None)

    def _members(self, folder: ModelFolder) -> list[ModelFolder]:
        steps = {step.get("model_name", "") for step in ensemble_steps(folder.config())}
        names = sorted(steps & set(model_names(folder.root)))
        return [folder, *(ModelFolder(folder.root, name) for name in names)]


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
    return " ".join(headline.replace("\\n", " ").replace('\\"', '"').split())
