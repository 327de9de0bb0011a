"""Build the JSON Schema that editors use to check a spec."""

from typing import Any

from tritonproof.spec.fields import Spec
from tritonproof.spec.pipeline import GRAPHCORE_NAMES, TOP_LEVEL_KEYS

Json = dict[str, Any]


def json_schema() -> Json:
    """Return the spec's JSON Schema, including the short forms that the loader takes."""
    schema = _with_short_lists(Spec.model_json_schema())
    plan = schema["$defs"]["PipelineSpec"]["properties"]
    plan |= {alias: plan[key] for alias, key in GRAPHCORE_NAMES.items()}
    plan["enable_half_partials"] = {"type": "boolean"}
    keys = schema["properties"]
    keys |= {key: plan[key] for key in sorted(TOP_LEVEL_KEYS)}
    keys["data"] = {"anyOf": [{"type": "string"}, keys["data"]]}
    keys["triton_release"] = {"type": ["string", "number", "null"]}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}


def _with_short_lists(value: Any) -> Any:
    """Let each list in a schema also be written as one value, or as text with commas."""
    if isinstance(value, list):
        return [_with_short_lists(item) for item in value]
    if not isinstance(value, dict):
        return value
    result = {key: _with_short_lists(item) for key, item in value.items()}
    return result | (
        {"type": ["array", "string", "number"]} if value.get("type") == "array" else {}
    )
