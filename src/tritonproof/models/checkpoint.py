"""Load the transformers model that a spec names, for the export and for the reference alike."""

import copy
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

from tritonproof.errors import InputError, did_you_mean
from tritonproof.files import fingerprint, sha256_of
from tritonproof.models.adapter import Adapter, as_merged, is_adapted, merge_adapters, unwrapped
from tritonproof.models.files import ADAPTER_CONFIG, CheckpointFiles, locate
from tritonproof.models.library_errors import loading
from tritonproof.models.longformer import take_any_row
from tritonproof.models.tokenizer_files import lacks_tokenizer, load_tokenizer, tokenizer_source
from tritonproof.spec import Spec

RANDOM_WEIGHTS = "random weights"

# Pointed at a folder that is not there, transformers finds no adapter. Otherwise it would attach
# one unmerged, and report the adapter's missing weights in place of the model's.
_WITHOUT_ADAPTER = {"subfolder": "no-adapter"}


class Checkpoint:
    """A transformers model's config, weights, adapter and tokenizer, each read when needed.

    `module` is a model that the caller has already loaded. It takes the place of the spec's.
    """

    def __init__(self, spec: Spec, module: Any = None) -> None:
        self._spec = spec
        self._files: CheckpointFiles | None = None
        # The class that the task builds the model with, and the weights that each class lacked.
        self._auto_class: str | None = None
        self._has_pooler = True
        self._lacking: dict[str, list[str]] = {}
        if module is not None:
            self.label = f"the given {type(module).__name__}"
            if not hasattr(module, "name_or_path"):
                raise InputError(
                    f"Cannot use {self.label}, which is not a transformers model. Save a "
                    "SentenceTransformer and give its folder; for any other module, give "
                    "'example_inputs'."
                )
            if is_adapted(module):
                module = unwrapped(copy.deepcopy(module))
                as_merged(module)
            self.config = module.config
        else:
            self.label = str(spec.model)
            self._files = locate(self.label, spec.revision)
            self.config = self._read_config(self._files)
            self._fit_head_to_adapter()
        self.module = module

    @property
    def revision(self) -> str | None:
        """The commit, for a model on the hub."""
        return self._files.revision if self._files else None

    @property
    def trusts_remote_code(self) -> bool:
        return self._spec.trust_remote_code

    @cached_property
    def architectures(self) -> list[str]:
        """The names of the classes that the model was trained as, which imply its task."""
        if self._files is None:
            return [base.__name__ for base in type(self.module).__mro__]
        family = type(self.config).__name__.removesuffix("Config")
        if self._adapter and self._adapter.head:
            return [family + self._adapter.head]
        # An embedding model often keeps the config of the language model that it was made from.
        modules = self._files.find("modules.json")
        if modules and b'.Pooling"' in modules.read_bytes():
            return [f"{family}Model"]
        if self.config.model_type == "timm_wrapper" and not self.config.architectures:
            return [family + ("ForImageClassification" if self.config.num_labels else "Model")]
        return list(self.config.architectures or [])

    @property
    def is_headless(self) -> bool:
        """Whether the model is an encoder or decoder with no head."""
        return f"{type(self.config).__name__.removesuffix('Config')}Model" in self.architectures

    def own_class(self, endings: tuple[str, ...] = ("",)) -> str:
        """Return the class that the model was saved as, if its name has such an ending.

        Any other model is loaded with no head.
        """
        import transformers

        names = (name for name in self.architectures if name.endswith(endings))
        return next((name for name in names if hasattr(transformers, name)), "AutoModel")

    @property
    def modalities(self) -> frozenset[str]:
        """What the model reads: some of text, image, audio and video."""
        import transformers

        kind = getattr(transformers, self.own_class()) if self.module is None else self.module
        named = getattr(kind, "input_modalities", None)
        if named is None and type(self.config) in transformers.MODEL_MAPPING:
            named = getattr(transformers.MODEL_MAPPING[type(self.config)], "input_modalities", None)
        return frozenset([named] if isinstance(named, str) else named or ["text"])

    @cached_property
    def identity(self) -> str | None:
        """A hash of all that decides the model's outputs, or None if unknown code has a say."""
        if self._files is None or (
            self._spec.trust_remote_code and hasattr(self.config, "auto_map")
        ):
            return None
        libraries = {name: version(name) for name in ("torch", "transformers")}
        return self.identity_under(self._spec, libraries)

    def has_registered_class(self, auto_class: str) -> bool:
        """Say whether a program has told transformers to load this model with its own class."""
        import transformers

        mapping = getattr(getattr(transformers, auto_class), "_model_mapping", None)
        return mapping is not None and type(self.config) in mapping._extra_content

    def identity_under(self, spec: Spec, libraries: Mapping[str, str]) -> str:
        """Return the identity that these files have with other settings and library versions."""
        assert self._files
        hashes = [sha256_of(path) for path in (self._files.config, *self._weights)]
        hashes += self._adapter.facts if self._adapter else []
        random = None
        if spec.allow_random_weights or not self._weights:
            random = [spec.weights_seed, libraries.get("torch"), libraries.get("transformers")]
        return fingerprint([hashes, spec.config_overrides, spec.attention, random])

    @property
    def caveat(self) -> str | None:
        """What the verdict's own line must add: that all or some of the weights are random."""
        spec = self._spec
        if self._files is None or spec.golden_only:
            return None
        if self.revision and not spec.allow_random_weights:
            return None
        if not self._weights:
            return RANDOM_WEIGHTS
        if not spec.allow_random_weights:
            return None
        # A run that is served from the caches has not loaded the model yet.
        if self._auto_class and self._auto_class not in self._lacking:
            self.load(self._auto_class)
        is_whole = self._auto_class and not self._lacking[self._auto_class]
        return None if is_whole else f"partly {RANDOM_WEIGHTS}"

    def _source_notes(self) -> list[str]:
        notes = []
        if caveat := self.caveat:
            which = (
                "All weights" if caveat == RANDOM_WEIGHTS else "Weights that the checkpoint lacks"
            )
            notes.append(
                f"{which} are random (seed {self._spec.weights_seed}). This tests the export and "
                "the server, and its metrics mean nothing."
            )
        files = self._files
        if self._adapter:
            base = (
                f"the weights of {files.base.location}" if files and files.base else "the weights"
            )
            notes.append(
                f"The adapter is merged into {base} for export. The reference keeps it apart."
            )
        elif files and files.is_unknown(ADAPTER_CONFIG):
            notes.append(
                "Offline, it is unknown whether the model has an adapter. None is applied."
            )
        if any(map(_holds_bf16, self._weights if files and not self._spec.golden_only else ())):
            notes.append("The weights are stored in bf16, and were widened to fp32 with no loss.")
        if files and not files.revision:
            notes += [
                f"The adapter in {path.parent} is not applied, since it is not beside the weights."
                for path in sorted(Path(files.location).glob(f"*/{ADAPTER_CONFIG}"))[:1]
            ]
        return notes

    # The notes that a report shows about where the weights came from. Tasks add their own.
    warnings: list[str] = cached_property(_source_notes)  # type: ignore[assignment]

    def load(self, auto_class: str, attention: str | None = None, precision: str = "fp32") -> Any:
        """Return a new copy of the model in eval mode, with any adapter applied and not merged.

        `attention` names the attention implementation, unless the spec chooses one.
        """
        import torch
        import transformers

        if self._files is None:
            module = copy.deepcopy(self.module)
            module.config.return_dict = True
            if module._can_set_experts_implementation():
                module.set_experts_implementation("eager")
            take_any_row(module)
            return module
        self._auto_class = auto_class
        loader = getattr(transformers, auto_class)
        # Weights are drawn and merged in fp32, so that every precision starts from the same ones.
        as_saved = self._weights and not (self._spec.allow_random_weights or self._adapter)
        options = {
            "dtype": torch.float16 if precision == "fp16" and as_saved else torch.float32,
            "attn_implementation": self._spec.attention or attention,
            "trust_remote_code": self._spec.trust_remote_code,
        }
        if "_experts_implementation" not in self._spec.config_overrides:
            # This is a plain loop over the experts, and the only way that runs at every precision.
            options["experts_implementation"] = "eager"
        config = copy.deepcopy(self.config)
        base = self._files.base or self._files
        with torch.random.fork_rng(devices=[]), loading("the weights", self.label):
            torch.manual_seed(self._spec.weights_seed)
            if not self._weights:
                return _ready(_from_config(loader, config, **options))
            model, report = loader.from_pretrained(
                base.location if self._spec.trust_remote_code else self._weights[0].parent,
                revision=base.revision,
                config=config,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
                adapter_kwargs=_WITHOUT_ADAPTER if self._adapter else None,
                **options,
            )
            absent = {*report["missing_keys"], *(key[0] for key in report["mismatched_keys"])}
            if self._adapter:
                model = unwrapped(self._adapter.applied_to(model))
                absent -= self._adapter.shapes.keys()
                if auto_class not in self._lacking:
                    # One that cannot be merged needs peft's wrapper to run, so it is refused.
                    as_merged(model)
        self._has_pooler = not any(key.startswith("pooler.") for key in absent)
        # Only training masks a sound. A pooler is unused only where no head follows it.
        unused = "masked_spec_embed$" if "For" in auto_class else r"masked_spec_embed$|^pooler\."
        lacking = sorted(key for key in absent if not re.search(unused, key))
        if lacking and not self._spec.allow_random_weights:
            more = " and more" if len(lacking) > 4 else ""
            raise InputError(
                f"{self.label} has no fitting weights for {', '.join(lacking[:4])}"
                f"{more}, so they would be random. Use a model that "
                "was trained for this task, or set 'allow_random_weights: true' in a spec."
            )
        self._lacking[auto_class] = lacking
        return _ready(model)

    @property
    def has_trained_pooler(self) -> bool:
        """Whether the weights that were last loaded had all of the model's pooler."""
        return self._has_pooler

    def save(self, auto_class: str, folder: Path) -> None:
        """Save the model as it is loaded here, so that another Python can load the same one."""
        model = merge_adapters(self.load(auto_class))
        with loading("a copy", self.label):
            model.save_pretrained(folder)

    def skeleton(self, auto_class: str) -> Any:
        """Return the model's structure, without reading any weights."""
        import torch
        import transformers

        if self.module is not None:
            return self.module
        self._auto_class = auto_class
        with torch.device("meta"), loading("the architecture", self.label):
            return _from_config(
                getattr(transformers, auto_class),
                copy.deepcopy(self.config),
                trust_remote_code=self._spec.trust_remote_code,
            )

    def file(self, name: str) -> Path | None:
        """Return the file `name` from beside the config, or None if the model has none."""
        files = self._files
        if files is None and (origin := self.module.name_or_path):
            files = locate(str(Path(origin).absolute()) if Path(origin).is_dir() else origin, None)
        return files.find_setting(name) if files else None

    def json_file(self, name: str) -> Any:
        """Return what the JSON file `name` holds, or None if the model has no such file."""
        path = self.file(name)
        with loading(name, self.label):
            return path and json.loads(path.read_bytes())

    def tokenizer(self) -> Any:
        """Return the tokenizer. Only a config alone may lack one, and it then gets None."""
        if self._spec.tokenizer:
            return load_tokenizer(self._spec.tokenizer, None, self._spec, self.label)
        if self._files is None:
            return load_tokenizer(self.module.name_or_path, None, self._spec, self.label)
        location, revision = tokenizer_source(self._files)
        if lacks_tokenizer(location) and not self._weights:
            return None
        return load_tokenizer(location, revision, self._spec, self.label)

    @cached_property
    def _adapter(self) -> Adapter | None:
        return Adapter.find(self._files) if self._files else None

    @cached_property
    def _weights(self) -> list[Path]:
        if self._files is None:
            return []
        weights = self._files.weights()
        # A failed download must never turn into a model with random weights.
        if not weights and self._files.revision and not self._spec.allow_random_weights:
            raise InputError(
                f"Found no torch weights for {self.label}. To use its config alone, "
                "set 'allow_random_weights: true' in a spec."
            )
        return weights

    def _fit_head_to_adapter(self) -> None:
        """A base model's config knows nothing of the classes that an adapter was trained on."""
        is_stated = {"num_labels", "id2label"} & self._spec.config_overrides.keys()
        if self._files and self._files.base and self._adapter and not is_stated:
            count = self._adapter.class_count
            if count and count != self.config.num_labels:
                self.config.num_labels = count

    def _read_config(self, files: CheckpointFiles) -> Any:
        from transformers import AutoConfig

        overrides = self._spec.config_overrides
        with loading(str(files.config), self.label):
            trusted = self._spec.trust_remote_code
            files = files.base if files.base and files.base.config == files.config else files
            config = AutoConfig.from_pretrained(
                files.location if trusted and files.config.name == "config.json" else files.config,
                revision=files.revision,
                trust_remote_code=trusted,
            )
            config.return_dict = True
            if config.model_type == "timm_wrapper":
                # timm saves it there too, and transformers would then pass it twice.
                (config.model_args or {}).pop("num_classes", None)
            for key, value in overrides.items():
                if not hasattr(config, key):
                    raise self._spec.mistake(
                        f"config_overrides.{key}",
                        f"the model's config has no '{key}'. {did_you_mean(key, config.to_dict())}",
                    )
                setattr(config, key, value)
        return config


def _ready(model: Any) -> Any:
    take_any_row(model)
    return model.eval()


def _from_config(loader: Any, config: Any, trust_remote_code: bool, **options: Any) -> Any:
    if hasattr(loader, "from_config"):
        return loader.from_config(config, trust_remote_code=trust_remote_code, **options)
    return loader._from_config(config, **options)


def _holds_bf16(path: Path) -> bool:
    from safetensors import SafetensorError, safe_open

    # A file of another kind, or a damaged one, is for the loader to read or refuse.
    with suppress(SafetensorError, OSError), safe_open(path, "numpy") as file:
        return any(file.get_slice(name).get_dtype() == "BF16" for name in file.keys())  # noqa: SIM118
    return False
