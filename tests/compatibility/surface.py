"""Describe what users can rely on, as lines of text that two releases can be compared by.

released-0.1.0.json is this module's output with that release on PYTHONPATH. Never edit that file:
a later release may add lines, and may lose none.
"""

import inspect
import json
import re
import subprocess
import sys
import tempfile
import typing

import typer

import tritonproof
from tritonproof.cli.main import app

TEXT_TASK_MEMBERS = (
    "architecture_suffixes",
    "auto_class",
    "measure",
    "output_axes",
    "predict",
    "quality_metric",
)


def _signature(name, function):
    parameters = inspect.signature(function).parameters.values()
    variable = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    required = [p.name for p in parameters if p.default is p.empty and p.kind not in variable]
    yield f"{name} requires ({', '.join(required)})"
    for position, parameter in enumerate(parameters):
        plain = parameter.replace(annotation=parameter.empty)
        positional = parameter.kind is parameter.POSITIONAL_OR_KEYWORD
        yield f"{name} takes {plain}" + f" at position {position}" * positional


def _members(name, cls, only=None):
    annotated = {member for base in cls.__mro__ for member in inspect.get_annotations(base)}
    for member in {*dir(cls), *annotated}:
        if not member.startswith("_") and (only is None or member in only):
            yield f"{name}.{member}"
            if inspect.isfunction(method := getattr(cls, member, None)):
                yield from _signature(f"{name}.{member}", method)


def _returned_by(function):
    return typing.get_type_hints(function)["return"]


def python_api():
    for name in tritonproof.__all__:
        value = getattr(tritonproof, name)
        yield name
        if inspect.isfunction(value):
            yield from _signature(name, value)
        elif issubclass(value, Exception):
            yield f"{name} exits with {value.exit_code}"
            yield from (f"{name} is a {base.__name__}" for base in value.__mro__[1:-2])
    yield from _members("Report", tritonproof.Report)
    yield from _members("TextTask", tritonproof.TextTask, TEXT_TASK_MEMBERS)
    yield from _members("export()", _returned_by(tritonproof.export))
    yield from _members("serve()", *typing.get_args(_returned_by(tritonproof.serve)))
    yield from (f"Spec.{name}" for name in tritonproof.Spec.model_fields)


def command_line(command=None, path="tritonproof"):
    command = command or typer.main.get_command(app)
    yield f"{path} requires ({', '.join(p.opts[0] for p in command.params if p.required)})"
    for parameter in command.params:
        takes_value = parameter.param_type_name == "option" and not parameter.is_flag
        yield from (f"{path} {spelling}" + " VALUE" * takes_value for spelling in parameter.opts)
    for name, inner in getattr(command, "commands", {}).items():
        yield from command_line(inner, f"{path} {name}")


def _output_of(*arguments):
    with tempfile.TemporaryDirectory() as empty:
        command = [sys.executable, "-m", *arguments]
        return subprocess.run(command, cwd=empty, capture_output=True, text=True, check=True).stdout


def spec_keys():
    schema = json.loads(_output_of("tritonproof", "schema"))

    def describe(key, node):
        yield key
        choices = node.get("enum", [node["const"]] if "const" in node else [])
        yield from (f"{key} may be {value}" for value in choices)
        if node.get("type") == "string" and not choices:
            yield f"{key} may be any text"
        if isinstance(node.get("default"), str | int | float):
            yield f"{key} defaults to {node['default']}"
        for name, child in node.get("properties", {}).items():
            yield from describe(f"{key}.{name}", child)
        forms = [*node.get("anyOf", []), *([node["items"]] if "items" in node else [])]
        if "$ref" in node:
            forms.append(schema["$defs"][node["$ref"].rpartition("/")[2]])
        for form in forms:
            yield from describe(key, form)

    return describe("spec", schema)


def pytest_plugin():
    pytest = ("pytest", "-p", "tritonproof.pytest_plugin.graphcore")
    usage = _output_of(*pytest, "--help")
    option = r"^  (--(?:triton-[\w-]+|model-repository|grpc-port|benchmark_only))"
    yield from (f"option {name}" for name in re.findall(option, usage, re.M))
    yield from (f"ini key {name}" for name in re.findall(r"^  (triton\w+ \(\w+\))", usage, re.M))
    fixture = r"^(\w+ \[\w+ scope\]) -- \S*pytest_plugin/"
    fixtures = re.findall(fixture, _output_of(*pytest, "--fixtures"), re.M)
    yield from (f"fixture {name}" for name in fixtures)
    markers = re.findall(r"mark\.(triton\(.*?\))", _output_of(*pytest, "--markers"))
    yield from (f"marker {name}" for name in markers)


def report_keys():
    """The keys of every report. test_stored_files.py compares the nested ones on real runs."""
    return tritonproof.Report(name="m", verdict="pass", summary="").to_dict()


PARTS = {f.__name__: f for f in (python_api, command_line, spec_keys, pytest_plugin, report_keys)}

if __name__ == "__main__":
    print(json.dumps({name: sorted(set(part())) for name, part in PARTS.items()}, indent=1))
