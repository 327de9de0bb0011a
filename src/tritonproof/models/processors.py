"""Load what prepares a picture or a sound for a model, from the files beside its weights."""

from typing import Any

from tritonproof.errors import InputError
from tritonproof.models.checkpoint import Checkpoint
from tritonproof.models.library_errors import loading

_SETTINGS_FILES = ("preprocessor_config.json", "processor_config.json")


def image_processor(checkpoint: Checkpoint, backend: str = "pil") -> Any:
    """Return the model's image processor, or None if it came without one."""
    if checkpoint.config.model_type == "timm_wrapper":
        from transformers import TimmWrapperImageProcessor

        with loading("the image settings", checkpoint.label):
            return TimmWrapperImageProcessor(pretrained_cfg=checkpoint.config.pretrained_cfg)
    return _loaded(checkpoint, "AutoImageProcessor", "the image processor", backend=backend)


def image_backends(checkpoint: Checkpoint) -> tuple[str, ...]:
    """Name the backends with which transformers can prepare this model's pictures here."""
    from transformers.utils import is_torchvision_available

    # timm has a transform of its own.
    has_both = is_torchvision_available() and checkpoint.config.model_type != "timm_wrapper"
    return ("pil", "torchvision") if has_both else ("pil",)


def feature_extractor(checkpoint: Checkpoint) -> Any:
    """Return what turns samples into the model's input. Only it knows the sampling rate."""
    extractor = _loaded(checkpoint, "AutoFeatureExtractor", "the feature extractor")
    if not getattr(extractor, "sampling_rate", None):
        raise InputError(
            f"{checkpoint.label} has no {_SETTINGS_FILES[0]} that gives its sampling rate. "
            "Save the feature extractor beside the model."
        )
    return extractor


def joint_processor(checkpoint: Checkpoint) -> Any:
    """Return what prepares text together with pictures, or None if the model has no such files."""
    return _loaded(checkpoint, "AutoProcessor", "the processor")


def has_processor(checkpoint: Checkpoint) -> bool:
    """Say whether the model came with settings for pictures or for sound."""
    return any(map(checkpoint.file, _SETTINGS_FILES))


def _loaded(checkpoint: Checkpoint, auto_class: str, what: str, **options: Any) -> Any:
    import transformers

    found = [path for name in _SETTINGS_FILES if (path := checkpoint.file(name))]
    if not found:
        return None
    with loading(what, checkpoint.label):
        return getattr(transformers, auto_class).from_pretrained(
            found[0].parent, trust_remote_code=checkpoint.trusts_remote_code, **options
        )
