"""Tell which checks a model's validation can report, before anything is served."""

from contextlib import suppress
from typing import Literal

from tritonproof.core.check_names import CheckName as Name
from tritonproof.errors import TritonproofError
from tritonproof.model_repository.dependencies import members
from tritonproof.model_repository.layout import ModelFolder
from tritonproof.models.module_source import is_program
from tritonproof.references.judges import is_model_file
from tritonproof.spec import Spec
from tritonproof.spec.loading import reference_of
from tritonproof.spec.resolution import standard_of
from tritonproof.tasks import open_task
from tritonproof.workflows import targets
from tritonproof.workflows.deployed_reference import names_deployment

Kind = Literal["unreferenced", "golden", "black box", "module", "tensors", "generation"]

_UNREFERENCED = {
    *(Name.LOAD, Name.REFERENCE, Name.DATA, Name.REPEATS, Name.BATCH_SIZES, Name.CONCURRENCY),
    *(Name.PROTOCOLS, Name.DECLARATIONS),
}
_ANY = {
    *(Name.INTEGRITY, Name.LOAD, Name.REFERENCE, Name.LENGTHS, Name.REPEATS, Name.CONCURRENCY),
    *(Name.CONSTANTS, Name.VARIATIONS, Name.COVERAGE),
}
_TENSORS = _ANY | {
    *(Name.SIGNATURE, Name.LOOK_ALIKES, Name.BATCH_SIZES, Name.NEIGHBOURS, Name.BATCH_ORDER),
    *(Name.VALUES, Name.ABSENCES, Name.DATA, Name.DECLARATIONS),
}
_OWN_MODEL = {Name.TABLES, Name.EXTREMES, Name.WEIGHTS}
_BLACK_BOX = {Name.BOUNDARIES}
_OF_KIND: dict[Kind, set[Name]] = {
    "unreferenced": _UNREFERENCED,
    "golden": {Name.INTEGRITY, Name.LOAD, Name.SIGNATURE},
    "black box": _TENSORS | _BLACK_BOX,
    # A factory may return a torch module or anything else, and it is not called for this.
    "module": _TENSORS | _BLACK_BOX | _OWN_MODEL,
    "tensors": _TENSORS | _OWN_MODEL | {Name.PADDING, Name.VOCABULARY},
    "generation": _ANY
    | {
        *(Name.PADDING, Name.VOCABULARY, Name.PROMPT_IDS, Name.PREFILL, Name.DECODE, Name.TEXT),
        *(Name.LONG_DECODE, Name.SAMPLING, Name.THRESHOLDS, Name.PREFIXES, Name.END_TOKENS),
        *(Name.STOPS, Name.BAD_REQUEST, Name.PREPROCESSING),
    },
}


def applicable_checks(name: str, given: Spec) -> list[Name]:
    """Return those checks in order. Whatever is wrong with the spec is left for the run to say."""
    spec, folder = reference_of(given), None
    # Another worker may be exporting a spec's own `model`, and all must list the same items.
    if not given.model:
        with suppress(TritonproofError):
            spec, folder = targets.resolve(name, given)
    kind = _kind(name, spec)
    names = _OF_KIND[kind] | ({Name.GOLDEN} if spec.golden else set())
    if kind not in ("unreferenced", "golden"):
        names |= _asked_for(spec, kind, folder)
    return [each for each in Name if each in names]


def _kind(name: str, spec: Spec) -> Kind:
    if spec.golden_only or spec.model is None:
        return "golden" if spec.golden else "unreferenced"
    if is_program(spec.model):
        return "module"
    if names_deployment(name, spec.reference) or is_model_file(spec.model):
        return "black box"
    with suppress(TritonproofError):
        return "generation" if open_task(spec).modality == "generation" else "tensors"
    return "tensors"


def _asked_for(spec: Spec, kind: Kind, folder: ModelFolder | None) -> set[Name]:
    generates = kind == "generation"
    precision = standard_of(spec).precision()
    configs = [each.config() for each, _ in members(folder, None)] if folder else []
    has_state = bool(spec.state) or any("sequence_batching" in each for each in configs)
    chats = generates and spec.server.protocol == "openai"
    inputs, outputs = (
        [t for each in configs for t in each.get(side, ())] for side in ("input", "output")
    )
    takes_files = any(each.get("data_type") in ("TYPE_STRING", "TYPE_UINT8") for each in inputs)
    # Behind a URL, nothing rules these out.
    is_unseen = bool(spec.url) and not generates
    conditions = {
        Name.QUALITY: not precision.is_full or spec.resampling == "quality",
        Name.LABELS: is_unseen
        or (kind == "tensors" and not configs)
        or any("label_filename" in each for each in outputs),
        Name.PREPROCESSING: is_unseen or takes_files or spec.interface == "raw",
        Name.OPTIONS: is_unseen or any(each.get("optional") for each in inputs),
        Name.EXPLORE: spec.explore is not None,
        Name.SPEED: spec.compare_speed,
        Name.TEACHER: spec.teacher,
        Name.STAGES: not generates and spec.pipeline.model_fields_set,
        Name.VALIDATION_DATA: not generates and str(spec.data.source).endswith(".json"),
        Name.RANGE: not generates and precision.name == "fp16",
        Name.DEQUANTISED: not generates and precision.quantised,
        Name.DIVERGENCE: generates and precision.simulated,
        Name.ROUGE: "min_rouge_l" in spec.task_options,
        Name.PASS_AT_K: spec.task == "code-generation",
        **dict.fromkeys((Name.UNFINISHED, Name.STATES), has_state),
        **dict.fromkeys((Name.CHAT, Name.TOOLS, Name.RESPONSE_FORMAT, Name.STREAMS), chats),
    }
    return {name for name, holds in conditions.items() if holds}
