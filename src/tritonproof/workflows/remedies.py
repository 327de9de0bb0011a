"""Other ways to export a model, for when validation has shown the usual one to be wrong."""

from typing import Any

from tritonproof.exporters.methods import methods_after
from tritonproof.model_repository.layout import ModelFolder
from tritonproof.model_repository.manifest import Manifest
from tritonproof.reports.building import Draft
from tritonproof.spec import Spec
from tritonproof.spec.resolution import standard_of
from tritonproof.tasks.base import Task
from tritonproof.tasks.model_task import ModelTask

# Keys of a spec, with their values.
Remedy = dict[str, Any]


def remedies_for(draft: Draft, spec: Spec, task: Task, manifest: Manifest) -> list[Remedy]:
    """Return the changes that may mend a failed export. What the user has set is left alone."""
    method = manifest.source.get("export_method")
    if draft.verdict != "fail" or not method or not isinstance(task, ModelTask):
        return []
    layers = [name for finding in draft.findings for name in finding.fp32_layers]
    if set(layers) - set(spec.fp32_layers):
        return [{"fp32_layers": tuple(dict.fromkeys([*spec.fp32_layers, *layers]))}]
    is_traced_wrongly = any(each.stage == "export" and each.case for each in draft.findings)
    # The other tracers change nothing about rounding.
    if (
        spec.export_method
        or layers
        or not is_traced_wrongly
        or manifest.spec["precision"] == "int8"
    ):
        return []
    return [{"export_method": key} for key in methods_after(method, spec, task)]


def described(remedy: Remedy) -> str:
    """Return a remedy as a spec would have it."""
    values = {key: v if isinstance(v, str) else f"[{', '.join(v)}]" for key, v in remedy.items()}
    return ", ".join(f"{key}: {value}" for key, value in values.items())


def with_earlier_remedy(spec: Spec, task: Task, folder: ModelFolder) -> Spec:
    """Export a model again in the way that its served version has passed with."""
    served = folder.readable_manifest(folder.current_version())
    identity = task.checkpoint.identity
    if not (served and served.is_approved and identity and served.source["identity"] == identity):
        return spec
    if served.spec.get("precision") != standard_of(spec).precision().name:
        return spec
    if spec.pipeline.is_staged != bool(served.spec.get("pipeline")) or spec.attention:
        return spec
    remedy: Remedy = {
        "fp32_layers": tuple(served.spec.get("fp32_layers", ())),
        "export_method": served.spec.get("export_method"),
    }
    unset = {key: value for key, value in remedy.items() if key not in spec.model_fields_set}
    return spec.model_copy(update={key: value for key, value in unset.items() if value})
