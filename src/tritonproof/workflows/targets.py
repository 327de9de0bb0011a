"""Which deployed model a name means, and what its manifest adds to the spec."""

from tritonproof.model_repository.layout import ModelFolder
from tritonproof.spec import Spec
from tritonproof.spec.loading import inherit, reference_of


def resolve(name: str, spec: Spec) -> tuple[Spec, ModelFolder | None]:
    """The spec's `model` is then the reference, if one is known."""
    root = spec.repository.absolute()
    # Behind a URL, a repository that was not named may hold another model of the same name.
    related = not spec.url or "repository" in spec.model_fields_set
    folder = ModelFolder.existing(root, name) if related else None
    if folder and spec.model_version:
        folder.require_version(spec.model_version)
    source = folder
    if source is None and not (spec.model or spec.reference) and (root / name).is_dir():
        source = ModelFolder(root, name)
    manifest = source.manifest(spec.model_version or source.current_version()) if source else None
    return reference_of(inherit(spec, manifest.spec) if manifest else spec), folder
