"""Read how a sentence-transformers model turns a text into a vector.

Each setting that changes the vector is either returned or refused. None is passed over.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tritonproof.errors import InputError
from tritonproof.files import sha256_of
from tritonproof.models.checkpoint import Checkpoint

# Each pooling mode with its flag in older configs, in the order in which those join several.
_MODE_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
# Early releases named the encoder's settings after its family.
_FAMILIES = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
# The encoder's settings that we follow only at these values.
_REQUIRED_VALUES = {
    "transformer_task": "feature-extraction",
    "module_output_name": "token_embeddings",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
}
# The encoder's settings that are applied, or that have no effect on a plain `encode`.
_HARMLESS_KEYS = (
    "max_seq_length",
    "do_lower_case",
    "unpad_inputs",
    "query_length",
    "document_length",
    "query_expansion",
)
_POOLING_KEYS = (
    "embedding_dimension",
    "word_embedding_dimension",
    "pooling_mode",
    "include_prompt",
)
_WIRING_KEYS = ("module_input_name", "module_output_name")
# The steps that may follow the pooling, with the keys that each one's config may have.
_STEP_KEYS = {
    "Dense": ("in_features", "out_features", "bias", "activation_function", "use_residual"),
    "LayerNorm": ("dimension",),
    "Normalize": (),
    "Dropout": ("dropout",),
}


@dataclass(frozen=True)
class VectorStep:
    """One module that changes the pooled vector, such as a dense layer."""

    kind: str
    config: dict[str, Any]
    weights: Path | None


@dataclass(frozen=True)
class SentenceConfig:
    """All that sentence-transformers does before and after a model's encoder."""

    modes: tuple[str, ...]
    steps: tuple[VectorStep, ...] = ()
    # The default prompt, which goes in front of every text, and whether it is pooled with it.
    prompt: str = ""
    include_prompt: bool = True
    truncate_dim: int | None = None
    max_length: int | None = None
    lower_case: bool = False

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> "SentenceConfig":
        """Read the model's files. With none, a causal model pools its last token, others all."""
        modules = checkpoint.json_file("modules.json")
        if not modules:
            config = checkpoint.config
            is_causal = (config.architectures or [""])[0].endswith("ForCausalLM")
            return cls(
                ("lasttoken" if is_causal and getattr(config, "is_causal", True) else "mean",)
            )
        try:
            return _read_modules(checkpoint, modules)
        except _Unsupported as error:
            raise InputError(
                f"Cannot rebuild the sentence-transformers model {checkpoint.label}: {error}. "
                "Wrap it in a torch module that takes tensors, and check that module."
            ) from error
        except (KeyError, TypeError, AttributeError, ValueError) as error:
            raise InputError(
                f"The sentence-transformers files of {checkpoint.label} are damaged "
                f"({type(error).__name__}: {error}). Save the model again."
            ) from error

    @property
    def facts(self) -> object:
        """The settings and the hashes of the weights that decide the vector of given token ids."""
        steps = [(s.kind, s.config, s.weights and sha256_of(s.weights)) for s in self.steps]
        return [self.modes, steps, self.truncate_dim]


class _Unsupported(Exception):
    """The files ask for something that changes the vector and that is not rebuilt here."""


def _read_modules(checkpoint: Checkpoint, modules: list[dict[str, Any]]) -> SentenceConfig:
    model = checkpoint.json_file("config_sentence_transformers.json") or {}
    if model.get("model_type", "SentenceTransformer") != "SentenceTransformer":
        raise _Unsupported(f"it is a {model['model_type']}, which gives no dense vector")
    kinds = [_kind_of(module) for module in modules]
    if kinds[:2] != ["Transformer", "Pooling"] or modules[0]["path"]:
        raise _Unsupported(
            f"its modules are {', '.join(kinds)}, and must start with a Transformer in the "
            "model's own folder and a Pooling"
        )
    encoder = _read_encoder_settings(checkpoint)
    pooling = checkpoint.json_file(f"{modules[1]['path']}/config.json")
    if pooling is None:
        raise ValueError(f"{modules[1]['path']}/config.json is missing")
    _require_known(pooling, (*_POOLING_KEYS, *_MODE_FLAGS.values()), "Pooling")
    prompt_name = model.get("default_prompt_name")
    # The library always knows these two names, and leaves them empty.
    prompts = {"query": "", "document": ""} | (model.get("prompts") or {})
    return SentenceConfig(
        modes=_modes_of(pooling),
        steps=tuple(_read_step(checkpoint, module) for module in modules[2:]),
        prompt=str(prompts[prompt_name] or "") if prompt_name else "",
        include_prompt=bool(pooling.get("include_prompt", True)),
        truncate_dim=_positive(model, "truncate_dim"),
        max_length=_positive(encoder, "max_seq_length"),
        lower_case=bool(encoder.get("do_lower_case")),
    )


def _kind_of(module: dict[str, Any]) -> str:
    # Another package's class may have one of the library's names, and do something else.
    if not module["type"].startswith("sentence_transformers."):
        raise _Unsupported(f"its module {module['type']} is custom code")
    return module["type"].rpartition(".")[2]


def _read_encoder_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    files = (checkpoint.json_file(f"sentence_{family}_config.json") for family in _FAMILIES)
    settings: dict[str, Any] = next(filter(None, files), {})
    if "message" in settings.get("modality_config", ()):
        raise _Unsupported("it passes each text through a chat template")
    for key, value in settings.items():
        if isinstance(value, dict):
            # The library drops this from the arguments that it passes to transformers.
            value.pop("trust_remote_code", None)
        if value and key not in _HARMLESS_KEYS and value != _REQUIRED_VALUES.get(key):
            raise _Unsupported(f"its Transformer sets '{key}' to {value}")
    return settings


def _modes_of(pooling: dict[str, Any]) -> tuple[str, ...]:
    flagged = [mode for mode, flag in _MODE_FLAGS.items() if pooling.get(flag)]
    named = pooling.get("pooling_mode") or flagged or "mean"
    modes = (named,) if isinstance(named, str) else tuple(named)
    if unknown := [mode for mode in modes if mode not in _MODE_FLAGS]:
        raise _Unsupported(f"it pools by '{unknown[0]}'")
    return modes


def _read_step(checkpoint: Checkpoint, module: dict[str, Any]) -> VectorStep:
    kind = _kind_of(module)
    folder = module["path"]
    if kind not in _STEP_KEYS:
        raise _Unsupported(f"it has a {kind} after its pooling")
    config = checkpoint.json_file(f"{folder}/config.json") or {}
    _require_known(config, (*_STEP_KEYS[kind], *_WIRING_KEYS), kind)
    for key in _WIRING_KEYS:
        if config.get(key) not in (None, "sentence_embedding"):
            raise _Unsupported(f"its {kind} sets '{key}' to {config[key]}")
    if not config.get("activation_function", "torch.nn.").startswith("torch.nn."):
        raise _Unsupported(f"its activation {config['activation_function']} is not a torch module")
    if kind in ("Normalize", "Dropout"):
        return VectorStep(kind, {}, None)
    files = (checkpoint.file(f"{folder}/{n}") for n in ("model.safetensors", "pytorch_model.bin"))
    weights = next(filter(None, files), None)
    if not (config and weights):
        raise ValueError(f"{folder} lacks its config or its weights")
    return VectorStep(kind, config, weights)


def _require_known(config: dict[str, Any], known: tuple[str, ...], kind: str) -> None:
    if unknown := [key for key, value in config.items() if value and key not in known]:
        raise _Unsupported(f"its {kind} sets '{unknown[0]}'")


def _positive(config: dict[str, Any], key: str) -> int | None:
    value = config.get(key)
    if value is not None and not (isinstance(value, int) and value > 0):
        raise ValueError(f"{key} is {value!r}")
    return value
