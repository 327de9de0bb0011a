"""Describe what the docs and `--help` show, as lines of text that two releases can be compared by.

released-0.1.0.json is this module's output with that release on PYTHONPATH. Never edit that file:
a later release may add lines, and may lose none. Each part takes a function that runs a command
and returns what it printed. Members that only a run can show are in test_released_classes.py.
"""

import inspect
import json
import os
import re
import subprocess
import sys
import tempfile
from functools import partial

import tritonproof

# The parameters that only the code names, and no page.
UNDOCUMENTED = {"tune": {"latency_bound"}}
# A row of a table in `--help`: whether it is required, its name, and any word for its value.
HELP_ROW = re.compile(r"^│ (\*)? {0,4}(-{0,2}[a-z][\w-]*)(?: +([^\s│].*?) {2,}(?=[^\s│]))?", re.M)


def _signature(name, function):
    parameters = list(inspect.signature(function).parameters.values())
    variable = {inspect.Parameter.VAR_POSITIONAL: "names", inspect.Parameter.VAR_KEYWORD: "keys"}
    required = [p.name for p in parameters if p.default is p.empty and p.kind not in variable]
    yield f"{name} requires ({', '.join(required)})"
    for position, parameter in enumerate(parameters):
        plain = parameter.replace(annotation=parameter.empty)
        if parameter.kind in variable:
            yield f"{name} takes any {variable[parameter.kind]}"
        elif parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            yield f"{name} takes {plain} at position {position}"
        elif parameter.name not in UNDOCUMENTED.get(name, ()):
            yield f"{name} takes {plain}"


def python_api(_run):
    for name in tritonproof.__all__:
        value = getattr(tritonproof, name)
        yield name
        if inspect.isfunction(value):
            yield from _signature(name, value)
        elif issubclass(value, Exception):
            yield from (f"{name} is a {base.__name__}" for base in value.__mro__[1:-2])
    yield from (f"Spec.{name}" for name in vars(tritonproof.Spec()))


def command_line(run, words=()):
    path = " ".join(["tritonproof", *words])
    usage, _, commands = run(*words, "--help").partition("─ Commands ─")
    rows = HELP_ROW.findall(usage)
    yield f"{path} requires ({', '.join(name for star, name, _ in rows if star)})"
    for _, name, value in rows:
        yield f"{path} {name} VALUE" if value and name.startswith("--") else f"{path} {name}"
    for _, name, _ in HELP_ROW.findall(commands):
        yield from command_line(run, (*words, name))


def _output_of(*arguments):
    with tempfile.TemporaryDirectory() as empty:
        command = [sys.executable, "-m", *arguments]
        return subprocess.run(command, cwd=empty, capture_output=True, text=True, check=True).stdout


def spec_keys(run):
    schema = json.loads(run("schema"))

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


def pytest_plugin(_run):
    pytest = ("pytest", "-p", "tritonproof.pytest_plugin.graphcore")
    usage = _output_of(*pytest, "--help")
    option = r"^  (--(?:triton-[\w-]+|model-repository|grpc-port|benchmark_only))"
    yield from (f"option {name}" for name in re.findall(option, usage, re.M))
    yield from (f"ini key {name}" for name in re.findall(r"^  (triton\w+ \(\w+\))", usage, re.M))
    fixture = r"^(\w+ \[\w+ scope\]) -- \S*pytest_plugin/"
    fixtures = re.findall(fixture, _output_of(*pytest, "--fixtures"), re.M)
    yield from (f"fixture {name}" for name in fixtures)
    markers = re.findall(r"mark\.(triton)\(", _output_of(*pytest, "--markers"))
    yield from (f"marker {name}" for name in markers)


PARTS = {part.__name__: part for part in (python_api, command_line, spec_keys, pytest_plugin)}

if __name__ == "__main__":
    os.environ["COLUMNS"] = "200"
    run = partial(_output_of, "tritonproof")
    print(json.dumps({name: sorted(set(part(run))) for name, part in PARTS.items()}, indent=1))
