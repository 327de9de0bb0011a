"""Work out which deployed model a name means, and what its manifest adds to the spec."""

from collections.abc import Mapping
from typing import Any

from tritonproof.errors import InputError
from tritonproof.model_repository.layout import ModelFolder
from tritonproof.model_repository.storage import fetch, open_repository
from tritonproof.spec import Spec
from tritonproof.spec.fields import SOURCE_KEYS, STORED_KEYS
from tritonproof.spec.loading import factory_parts, inherit, reference_of
from tritonproof.validation import golden


def resolve(name: str, spec: Spec, has_object: bool = False) -> tuple[Spec, ModelFolder | None]:
    """Return the spec, completed from the manifest or golden file, and the model's folder.

    The returned spec's `model` is the reference, if one is known. `has_object` says that the
    caller has a loaded reference. The folder is None for a server that we cannot tie to one.
    """
    # Behind a URL, a repository that was not named may hold another model of the same name.
    related = not spec.url or "repository" in spec.model_fields_set
    root = open_repository(spec.repository)
    folder = fetch(ModelFolder.existing(root, name), spec.model_version) if related else None
    if folder and spec.model_version:
        folder.require_version(spec.model_version)
    source = folder
    if source is None and not (spec.model or spec.reference) and (root / name).is_dir():
        source = ModelFolder(root, name)
    manifest = source.manifest(spec.model_version or source.current_version()) if source else None
    if manifest:
        unused = SOURCE_KEYS if has_object else ()
        spec = _inherited(spec, {k: v for k, v in manifest.spec.items() if k not in unused})
    if spec.golden and not (spec.model or spec.reference or has_object or spec.update_golden):
        recorded = golden.read(spec)
        spec = _inherited(spec, recorded.spec).model_copy(update={"golden_only": True})
    return reference_of(spec), folder


def _inherited(spec: Spec, stored: Mapping[str, Any]) -> Spec:
    """Fill the spec from a stored one, which may not choose code to run: anyone may write it."""
    named = spec.model or spec.reference or spec.trust_remote_code
    if factory_parts(stored.get("model")) and not named:
        raise InputError(
            f"The reference is the code {stored['model']}. To run it, name it with --reference."
        )
    allowed = (*STORED_KEYS, "name_map")
    return inherit(spec, {key: value for key, value in stored.items() if key in allowed})
