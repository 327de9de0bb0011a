"""The torch model that a spec names. Export and reference both load it here, so they agree."""

import copy
import inspect
import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

from tritonproof.errors import InputError, TritonproofError, did_you_mean, first_line
from tritonproof.files import fingerprint, sha256_of
from tritonproof.models.files import ModelFiles, locate
from tritonproof.spec import Spec
from tritonproof.spec.loading import looks_like_path

_TOKENIZER_FILES = (
    "tokenizer.json",
    "vocab.txt",
    "vocab.json",
    "spiece.model",
    "spm.model",
    "sentencepiece.bpe.model",
    "tokenizer.model",
)
_UNSTATED_LENGTH = 512


class Checkpoint:
    def __init__(self, spec: Spec, module: Any = None) -> None:
        """`module` is a caller's own transformers model, which is used just as it is."""
        self._spec = spec
        self.module = module
        self.warnings: list[str] = []
        self._files: ModelFiles | None = None
        if module is not None:
            self.label = f"the given {type(module).__name__}"
            self.config = module.config
            self.architectures = [base.__name__ for base in type(module).__mro__]
        else:
            self.label = str(spec.model)
            self._files = locate(self.label, spec.revision)
            self.config = self._read_config(self._files)
            self.architectures = list(self.config.architectures or [])

    @property
    def revision(self) -> str | None:
        return self._files.revision if self._files else None

    @cached_property
    def identity(self) -> str | None:
        """A hash of all that decides the model's outputs. Unknown code has none."""
        if self._files is None or (
            self._spec.trust_remote_code and hasattr(self.config, "auto_map")
        ):
            return None
        spec = self._spec
        hashes = [sha256_of(path) for path in (self._files.config, *self._weights)]
        random = None
        if spec.allow_random_weights or not self._weights:
            random = [spec.weights_seed, version("torch"), version("transformers")]
            which = "Weights that the checkpoint lacks are" if self._weights else "All weights are"
            self.warnings.append(
                f"{which} random (seed {spec.weights_seed}). This tests the export and the "
                "server, and its metrics mean nothing."
            )
        return fingerprint([hashes, spec.config_overrides, spec.attention, random])

    def load(self, auto_class: str, attention: str | None = None, precision: str = "fp32") -> Any:
        """In eval mode. `attention` applies unless the spec chooses one."""
        import torch
        import transformers

        if self._files is None:
            module = copy.deepcopy(self.module)
            module.config.return_dict = True
            return module
        loader = getattr(transformers, auto_class)
        options = {
            # Random weights are drawn in fp32, so that every precision gets the same ones.
            "dtype": torch.float16 if precision == "fp16" and self._is_whole else torch.float32,
            "attn_implementation": self._spec.attention or attention,
            "trust_remote_code": self._spec.trust_remote_code,
        }
        config = copy.deepcopy(self.config)
        with torch.random.fork_rng(devices=[]), self._loading("the weights"):
            torch.manual_seed(self._spec.weights_seed)
            if not self._weights:
                return loader.from_config(config, **options).eval()
            model, report = loader.from_pretrained(
                self._files.location if self._spec.trust_remote_code else self._weights[0].parent,
                revision=self.revision,
                config=config,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
                **options,
            )
        lacking = sorted([*report["missing_keys"], *(key[0] for key in report["mismatched_keys"])])
        # A bare encoder's pooler is not on the way to its hidden states.
        lacking = [key for key in lacking if not key.startswith("pooler.")]
        if lacking and not self._spec.allow_random_weights:
            raise InputError(
                f"{self.label} has no fitting weights for {', '.join(lacking[:4])}"
                f"{' and more' * (len(lacking) > 4)}, so they would be random. Use a model that "
                "was trained for this task, or set 'allow_random_weights: true' in a spec."
            )
        return model.eval()

    def save(self, auto_class: str, folder: Path) -> None:
        """With its overrides and any random weights, for another Python to load."""
        model = self.load(auto_class)
        with self._loading("a copy"):
            model.save_pretrained(folder)

    def skeleton(self, auto_class: str) -> Any:
        """The model's structure, with no weights."""
        import torch
        import transformers

        if self.module is not None:
            return self.module
        with torch.device("meta"), self._loading("the architecture"):
            return getattr(transformers, auto_class).from_config(
                copy.deepcopy(self.config), trust_remote_code=self._spec.trust_remote_code
            )

    def file(self, name: str) -> Path | None:
        """One that lies beside the config."""
        files = self._files
        if files is None and (origin := self.module.name_or_path):
            files = locate(str(Path(origin).absolute()) if Path(origin).is_dir() else origin, None)
        return files.find_setting(name) if files else None

    def json_file(self, name: str) -> Any:
        path = self.file(name)
        with self._loading(name):
            return path and json.loads(path.read_bytes())

    def image_processor(self) -> Any:
        """None for a model that came without one."""
        import transformers

        if path := self.file("preprocessor_config.json"):
            with self._loading("the image processor"):
                return transformers.AutoImageProcessor.from_pretrained(
                    path.parent, backend="pil", trust_remote_code=self._spec.trust_remote_code
                )
        return None

    @property
    def _is_whole(self) -> bool:
        return bool(self._weights) and not self._spec.allow_random_weights

    def tokenizer(self) -> Any:
        """None for a config that came without one."""
        import transformers

        name = self._spec.tokenizer or (self._files.location if self._files else None)
        name = name or self.module.name_or_path
        bare = not name or (
            looks_like_path(name) and not any(Path(name, f).is_file() for f in _TOKENIZER_FILES)
        )
        if bare and self._files and not self._spec.tokenizer and not self._weights:
            return None
        if bare:
            raise self._spec.mistake(
                "tokenizer",
                f"There are no tokenizer files in {name or self.label}. "
                "Save the tokenizer beside the model, or name one with --tokenizer.",
            )
        revision = None if self._spec.tokenizer else self.revision
        with self._loading("the tokenizer"):
            return transformers.AutoTokenizer.from_pretrained(
                name, revision=revision, trust_remote_code=self._spec.trust_remote_code
            )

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

    def _read_config(self, files: ModelFiles) -> Any:
        from transformers import AutoConfig

        overrides = self._spec.config_overrides
        with self._loading(str(files.config)):
            trusted = self._spec.trust_remote_code
            config = AutoConfig.from_pretrained(
                files.location if trusted and files.config.name == "config.json" else files.config,
                revision=files.revision,
                trust_remote_code=trusted,
            )
            config.return_dict = True
            for key, value in overrides.items():
                if not hasattr(config, key):
                    raise self._spec.mistake(
                        f"config_overrides.{key}",
                        f"the model's config has no '{key}'. {did_you_mean(key, config.to_dict())}",
                    )
                setattr(config, key, value)
        return config

    @contextmanager
    def _loading(self, what: str) -> Iterator[None]:
        from transformers.utils import logging

        verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        try:
            yield
        except TritonproofError:
            raise
        except Exception as error:  # Each file format has errors of its own.
            if "trust_remote_code" in str(error):
                raise InputError(
                    f"{self.label} needs code from its own repository, which would run with your "
                    "rights. Read that code, and then pass --trust-remote-code."
                ) from error
            raise InputError(
                f"Cannot load {what} of {self.label}: {first_line(error)}. "
                "Check the model's files and any config overrides."
            ) from error
        finally:
            logging.set_verbosity(verbosity)
            if bars:
                logging.enable_progress_bar()


def takes_input(skeleton: Any, name: str) -> bool:
    return name in inspect.signature(skeleton.forward).parameters


def usable_length(skeleton: Any) -> int:
    """RoBERTa's positions start after its padding index, so 514 of them hold 512 tokens."""
    positions = getattr(skeleton.config, "max_position_embeddings", None)
    if not positions or positions < 0:
        return _UNSTATED_LENGTH
    for name, module in skeleton.named_modules():
        if (
            name.endswith("position_embeddings")
            and getattr(module, "padding_idx", None) is not None
        ):
            return int(positions - module.padding_idx - 1)
    return int(positions)
