"""Find a model's files in a folder or on the hub, at one fixed revision."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NoReturn

from tritonproof.errors import EnvironmentProblem, InputError, first_line
from tritonproof.progress import waiting
from tritonproof.spec.loading import looks_like_path

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
HOW_TO_MERGE = "load it with peft, call merge_and_unload(), and save the result in a new folder"

_WEIGHT_NAMES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".h5", ".msgpack", ".gguf")


@dataclass(frozen=True)
class CheckpointFiles:
    """The files of one model. Those on the hub are downloaded when they are asked for."""

    # A folder or a hub id.
    location: str
    config: Path
    # The commit, for a model on the hub.
    revision: str | None
    # For an adapter that was saved without its base model: that model's files.
    base: "CheckpointFiles | None" = None
    # The files that the hub has said it lacks.
    _absent: set[str] = field(default_factory=set, compare=False)

    def find(self, name: str) -> Path | None:
        """Return the file `name`, or None if it is absent or, offline, was never downloaded."""
        return self.find_own(name) or (self.base.find(name) if self.base else None)

    def find_own(self, name: str) -> Path | None:
        """Return the file `name` as `find` does, but never a base model's."""
        if self.revision:
            # The cache marks a file that a commit lacks, but not behind every mirror.
            if name in self._absent or not isinstance(self._cached(name), str | None):
                return None
            found = _download(self.location, name, self.revision)
            if found is None:
                self._absent.add(name)
            return found
        path = Path(self.location, name)
        return path if path.is_file() else None

    def find_setting(self, name: str) -> Path | None:
        """Return an optional file that changes the model, and refuse to guess that it is absent."""
        if self.is_unknown(name):
            raise EnvironmentProblem(
                f"Offline, it is unknown whether '{self.location}' has a {name}. "
                "Run once with HF_HUB_OFFLINE unset, or give a local folder."
            )
        return self.find(name)

    def is_unknown(self, name: str) -> bool:
        """Return whether we are offline, and the cache cannot tell if the hub has this file."""
        from huggingface_hub import constants

        if self.base and not self.find_own(name) and self.base.is_unknown(name):
            return True
        return bool(self.revision and constants.HF_HUB_OFFLINE) and self._cached(name) is None

    def weights(self) -> list[Path]:
        """Return the files that hold the base model's weights. A config alone has none."""
        if self.config.name != "config.json":
            return []
        if self.base:
            return self.base.weights() or _refuse_base(self.location, "it has no weights")
        for name in _WEIGHT_NAMES:
            if path := self.find(name):
                return [path, *self._shards(path)]
        if self.revision:
            return []
        for path in sorted(Path(self.location).iterdir()):
            if path.suffix in _WEIGHT_SUFFIXES and path.name != "training_args.bin":
                raise InputError(
                    f"{path} looks like weights, but transformers does not load that file. "
                    "Save the model with save_pretrained()."
                )
        return []

    def _cached(self, name: str) -> object:
        from huggingface_hub import try_to_load_from_cache

        return try_to_load_from_cache(self.location, name, revision=self.revision)

    def _shards(self, index: Path) -> list[Path]:
        if index.suffix != ".json":
            return []
        try:
            names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(
                f"{index} is not an index of weights. Save the model again."
            ) from error
        shards = {name: self.find(name) for name in names}
        if missing := [name for name, path in shards.items() if path is None]:
            raise InputError(f"{index} lists {missing[0]}, which is missing. Copy the model again.")
        return [path for path in shards.values() if path]


def locate(model: str, revision: str | None) -> CheckpointFiles:
    """Find the config of a folder, a config file or a hub id, and pin a hub id to one commit."""
    files = _located(model, revision)
    if files.config.name == ADAPTER_CONFIG:
        base = _base_of(files, files.config)
        return replace(files, config=base.config, base=base)
    # A trainer may save the config beside an adapter, and still leave the weights out.
    adapter = files.config.name == "config.json" and files.find(ADAPTER_CONFIG)
    if adapter and not any(map(files.find, _WEIGHT_NAMES)):
        return replace(files, base=_base_of(files, adapter))
    return files


def _located(model: str, revision: str | None) -> CheckpointFiles:
    """Return files whose `config` is the model's, or else an adapter's."""
    path = Path(model)
    names = ("config.json", ADAPTER_CONFIG)
    if looks_like_path(model):
        if not path.exists():
            raise InputError(f"The model {path} does not exist. Check the path.")
        candidates = [path / name for name in names] if path.is_dir() else [path]
        config = next((each for each in candidates if each.is_file()), None)
        if not (config and config.suffix == ".json"):
            raise InputError(
                f"{path} has no config.json. Give the folder that save_pretrained() wrote."
            )
        return CheckpointFiles(str(config.parent), config, None)
    downloaded = next(filter(None, (_download(model, name, revision) for name in names)), None)
    if downloaded is None:
        raise _not_on_hub(model, revision)
    # The hub's cache keeps each commit's files in a folder of that name.
    return CheckpointFiles(model, downloaded, downloaded.parent.name)


def read_adapter_config(path: Path) -> dict[str, Any]:
    """Return the settings that peft saved with an adapter."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is damaged. Save the adapter again.") from error


def _base_of(adapter: CheckpointFiles, config: Path) -> CheckpointFiles:
    """Find the model that an adapter's config names."""
    settings = read_adapter_config(config)
    name = str(settings.get("base_model_name_or_path") or "")
    if not name:
        _refuse_base(adapter.location, "its config names none")
    if not adapter.revision and any(map(adapter.find, _WEIGHT_NAMES)):
        _refuse_base(adapter.location, "the weights beside it have no config.json")
    # peft keeps a path as it was typed, so a relative one starts wherever the training ran.
    starts = () if adapter.revision else (Path.cwd(), *Path(adapter.location).parents[:2])
    folder = next((start / name for start in starts if (start / name).is_dir()), None)
    try:
        base = _located(str(folder or name), settings.get("revision"))
    except InputError:
        _refuse_base(adapter.location, f"'{name}' is neither a folder here nor on the hub")
    if base.config.name != "config.json":
        _refuse_base(adapter.location, f"'{name}' is no whole model")
    return base


def _download(model: str, name: str, revision: str | None) -> Path | None:
    from huggingface_hub import constants, errors, hf_hub_download

    try:
        with waiting(f"Downloading {name} of {model}", announce=False):
            return Path(hf_hub_download(model, name, revision=revision))
    except errors.HFValidationError as error:
        raise _not_on_hub(model, revision) from error
    except errors.GatedRepoError as error:
        raise InputError(
            f"'{model}' is a gated model, and you have no access to it yet. Accept its terms at "
            f"{constants.ENDPOINT}/{model}, and set HF_TOKEN to a token of that account."
        ) from error
    except (errors.EntryNotFoundError, OSError) as error:
        response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
        if getattr(response, "status_code", None) in (401, 403, 404):
            return None
        # Offline, the cache cannot tell a file that does not exist from one that it never saw.
        if constants.HF_HUB_OFFLINE and name != "config.json":
            return None
        raise EnvironmentProblem(
            f"Cannot download {name} of '{model}': {first_line(error)}. "
            "Check the network and HF_HUB_OFFLINE, or give a local folder."
        ) from error


def _refuse_base(adapter: str, problem: str) -> NoReturn:
    raise InputError(
        f"{adapter} holds an adapter without its base model: {problem}. Put that model's folder or "
        f"id under 'base_model_name_or_path' in {ADAPTER_CONFIG}, or save it in the same folder."
    )


def _not_on_hub(model: str, revision: str | None) -> InputError:
    at = f" at revision '{revision}'" if revision else ""
    return InputError(
        f"'{model}' is neither a folder here nor a model that the Hugging Face hub offers{at}. "
        "Check the spelling; for a private model, set HF_TOKEN."
    )
