"""Write a commented spec for a model, and the JSON Schema that editors check it with."""

import json
import os
from pathlib import Path
from typing import Any

from tritonproof.errors import InputError
from tritonproof.files import write_text
from tritonproof.spec import Spec
from tritonproof.spec.loading import derived_name
from tritonproof.spec.resolution import standard_of
from tritonproof.spec.schema import json_schema

SCHEMA_FILE = "tritonproof.schema.json"
_TEMPLATE = """\
# yaml-language-server: $schema={schema}
# Run it with `tritonproof check` and this file's path. Paths are relative to this file.
spec_version: 1
name: {name}
model: {model}
task: {task}
{pinned}
# fp32, fp16 or int8.
precision: {precision}

# Your own examples: a file, a folder or a `datasets` id. Without any, a small sample is used.
# data:
#   source: dev.jsonl
#   columns: {{{column}: my_column}}
# limit: 500

# Cut the model into stages, by a count or by the layers of each.
# stages: 2

# Record outputs with --update-golden, and hold later exports to them.
# golden: golden-{{precision}}.json

# What the model does not support. Probes stay inside these.
# limits:
#   max_batch_size: 8

# Any field of config.pbtxt.
# triton_config:
#   max_batch_size: 32
"""


def write_spec(spec: Spec, path: Path | None) -> Path:
    """Write a new spec to `path`, or to a file named after the model, and return its path."""
    from tritonproof.tasks import open_task

    name = derived_name(spec)
    path = path or Path(f"{name}.yaml")
    if path.exists():
        raise InputError(f"{path} exists already. Remove it, or choose another with --output.")
    task = open_task(spec)

    def quoted(value: Any) -> str:
        text = str(value)
        text = os.path.join(".", os.path.relpath(text, path.parent)) if text[0] == "/" else text  # noqa: PTH118
        return json.dumps(text, ensure_ascii=False)

    given = {"revision": task.checkpoint.revision}
    given |= {key: getattr(spec, key) for key in ("tokenizer", "example_inputs", "onnx_file")}
    lines = [f"{key}: {quoted(value)}\n" for key, value in given.items() if value]
    if spec.task_options:
        lines.append(f"task_options: {json.dumps(spec.task_options)}\n")
    if spec.trust_remote_code:
        lines.append("trust_remote_code: true\n")
    text = _TEMPLATE.format(
        schema=SCHEMA_FILE,
        name=quoted(name),
        model=quoted(spec.model),
        task=task.name,
        pinned="".join(lines),
        precision=standard_of(spec).precision().name,
        column=next(iter(task.columns), "id"),
    )
    try:
        write_text(path.with_name(SCHEMA_FILE), json.dumps(json_schema(), indent=2) + "\n")
        write_text(path, text)
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror}. Choose another --output."
        ) from error
    return path
