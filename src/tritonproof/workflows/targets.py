"""Work out which deployed model a name means, and what its manifest adds to the spec."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from tritonproof.errors import InputError
from tritonproof.model_repository.layout import ModelFolder
from tritonproof.model_repository.storage import fetch, open_repository
from tritonproof.models.module_source import ModuleSource
from tritonproof.models.torch_files import is_torch_file
from tritonproof.references.deployed import DeployedReference
from tritonproof.references.judges import Judge, is_model_file, open_judge
from tritonproof.spec import Spec
from tritonproof.spec.fields import SOURCE_KEYS, STORED_KEYS
from tritonproof.spec.loading import factory_parts, inherit, reference_of
from tritonproof.spec.resolution import standard_of
from tritonproof.validation import golden
from tritonproof.workflows.deployed_reference import names_deployment, open_deployed, open_itself


def resolve(name: str, spec: Spec, own_reference: Any = None) -> tuple[Spec, ModelFolder | None]:
    """Return the spec, completed from the manifest or golden file, and the model's folder.

    The returned spec's `model` is the reference, if one is known. `own_reference` is one that
    the caller has loaded. The folder is None for a server that we cannot tie to one.
    """
    # Behind a URL, a repository that was not named may hold another model of the same name.
    related = not spec.url or "repository" in spec.model_fields_set
    has_object = own_reference is not None
    is_callable = isinstance(own_reference, ModuleSource)
    root = open_repository(spec.repository)
    folder = fetch(ModelFolder.existing(root, name), spec.model_version) if related else None
    if folder and spec.model_version:
        folder.require_version(spec.model_version)
    source = folder
    if source is None and not (spec.model or spec.reference) and (root / name).is_dir():
        source = ModelFolder(root, name)
    manifest = source.manifest(spec.model_version or source.current_version()) if source else None
    if manifest:
        unused: tuple[str, ...] = SOURCE_KEYS if has_object else ()
        if names_deployment(name, spec.reference) or is_model_file(spec.reference):
            # The manifest says how the export stands to its torch model, and this is another.
            unused = (*SOURCE_KEYS, "task", "task_options", "name_map", "precision", "tolerances")
        elif factory_parts(spec.reference) or is_callable:
            unused += ("task", "task_options") if manifest.spec.get("task") != "module" else ()
        spec = _inherited(spec, {k: v for k, v in manifest.spec.items() if k not in unused})
    if spec.golden and not (spec.model or spec.reference or has_object or spec.update_golden):
        recorded = golden.GoldenFiles(spec.golden).read(standard_of(spec).declared_precision)
        spec = _inherited(spec, recorded.spec).model_copy(update={"golden_only": True})
    return reference_of(spec), folder


@contextmanager
def opened_judge(
    name: str, spec: Spec, own_reference: Any = None, folder: ModelFolder | None = None
) -> Iterator[Judge]:
    """Yield the judge of a resolved spec, and keep any server that its reference needs running."""
    with ExitStack() as stack:
        if own_reference is None and names_deployment(name, spec.reference):
            own_reference = stack.enter_context(open_deployed(name, spec))
        elif own_reference is None and spec.model is None and spec.update_golden:
            own_reference = stack.enter_context(open_itself(name, spec, folder))
        if spec.ray and isinstance(own_reference, DeployedReference):
            raise spec.mistake(
                "ray", "Each of Ray's workers runs the reference, so it cannot be a server."
            )
        yield open_judge(spec, own_reference)


def _inherited(spec: Spec, stored: Mapping[str, Any]) -> Spec:
    """Fill the spec from a stored one, which may not choose code to run: anyone may write it."""
    named = spec.model or spec.reference or spec.trust_remote_code
    model = stored.get("model")
    if (factory_parts(model) or is_torch_file(model)) and not named:
        raise InputError(f"The reference is the code {model}. To run it, name it with --reference.")
    allowed = (*STORED_KEYS, "name_map", "readings", "input_form")
    return inherit(spec, {key: value for key, value in stored.items() if key in allowed})
