"""Keep a model that has lost its weights from taking the place of the real one."""

from tritonproof.errors import InputError
from tritonproof.model_repository.layout import ModelFolder
from tritonproof.model_repository.manifest import Manifest
from tritonproof.models.checkpoint import RANDOM_WEIGHTS, Checkpoint
from tritonproof.spec import Spec


def protect_real_weights(source: object, spec: Spec, folder: ModelFolder) -> None:
    """Raise InputError if a config alone would go over a version that may have real weights."""
    if spec.allow_random_weights or spec.onnx_file:
        return
    if not (isinstance(source, Checkpoint) and source.caveat == RANDOM_WEIGHTS):
        return
    present = folder.versions()
    for version in [each for each in folder.served_versions() if each in present] or present:
        manifest = folder.readable_manifest(version)
        if not (manifest and _is_all_random(manifest, source)):
            has = "has" if manifest and "caveat" in manifest.source else "may have"
            raise InputError(
                f"{source.label} has no weights, so they would be random, and version {version} "
                f"of '{folder.name}' {has} real ones. Put the weights back, choose another "
                "--name, or set 'allow_random_weights: true' in a spec."
            )


def _is_all_random(manifest: Manifest, config_alone: Checkpoint) -> bool:
    if "caveat" in manifest.source:
        return manifest.source["caveat"] == RANDOM_WEIGHTS
    # The first release did not record it. It shows in the notes of a check, or in an identity
    # that this config gives without any weights.
    notes = (manifest.validation or {}).get("notes", ())
    if any(note.startswith("All weights are random") for note in notes):
        return True
    keys = manifest.spec.keys() & {"config_overrides", "attention", "weights_seed"}
    settings = Spec().model_copy(update={key: manifest.spec[key] for key in keys})
    identity = config_alone.identity_under(settings, manifest.libraries)
    return manifest.source.get("identity") == identity
