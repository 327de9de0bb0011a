"""Fill in the generated parts of docs/reference from the code."""

import ast
import inspect
import json
import re
import textwrap
from dataclasses import fields
from itertools import pairwise
from pathlib import Path
from typing import Literal, get_args, get_origin

import typer
from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from tritonproof.cli import flags
from tritonproof.cli.main import app
from tritonproof.core.check_names import CheckName
from tritonproof.reports.report import Report
from tritonproof.spec import Spec
from tritonproof.spec.pipeline import GRAPHCORE_NAMES

FOLDER = Path(__file__).parents[1] / "docs/reference"
MARKED = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.S)


def docstrings(owner):
    """Return the string under each attribute of a class, and of the classes that it extends."""
    found = {}
    for each in reversed(owner.__mro__):
        if each.__module__.startswith("tritonproof"):
            [definition] = ast.parse(textwrap.dedent(inspect.getsource(each))).body
            for attribute, below in pairwise(definition.body):
                if isinstance(attribute, ast.Assign | ast.AnnAssign) and isinstance(
                    below, ast.Expr
                ):
                    is_typed = isinstance(attribute, ast.AnnAssign)
                    name = attribute.target if is_typed else attribute.targets[0]
                    found[name.id] = " ".join(below.value.value.split())
    return found


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "".join(
        "| " + " | ".join(c.replace("|", " or ") for c in line) + " |\n" for line in lines
    )


def code(words):
    return ", ".join(f"`{word}`" for word in words)


def choices_in(annotation):
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for inner in get_args(annotation) for choice in choices_in(inner)]


def shown_default(field):
    default = field.get_default(call_default_factory=True)
    if isinstance(default, BaseModel) or default in (None, (), {}):
        return ""
    return code([json.dumps(to_jsonable_python(default)).replace('"', "")])


def section_tables(section, path):
    meanings = docstrings(section)
    rows = []
    below = []
    for name, field in section.model_fields.items():
        meaning = meanings[name]
        if len(choices := choices_in(field.annotation)) > 1:
            meaning += f" The choices are {code(choices)}."
        if path == ("pipeline",):
            aliases = [alias for alias, key in GRAPHCORE_NAMES.items() if key == name]
            meaning += f" Graphcore calls it {code(aliases)}." if aliases else ""
        rows.append([code([name]), shown_default(field), meaning])
        # That one has the connection's keys of `server`.
        if isinstance(field.default, BaseModel) and name != "reference_server":
            below.append(section_tables(field.annotation, (*path, name)))
    heading = f"### Under `{'.'.join(path)}`\n\n" if path else ""
    return "\n".join([heading + table(["Key", "Default", "Meaning"], rows), *below])


def spec_keys():
    return section_tables(Spec, ())


def check_names():
    meanings = docstrings(CheckName)
    return table(["Check", "What it does"], [[code([c]), meanings[c.name]] for c in CheckName])


def report_keys():
    meanings = docstrings(Report)
    return table(["Key", "Value"], [[code([f.name]), meanings[f.name]] for f in fields(Report)])


def each_command(group=None, words=()):
    for name, command in (group or typer.main.get_command(app)).commands.items():
        if hasattr(command, "commands"):
            yield from each_command(command, (*words, name))
        else:
            yield " ".join([*words, name]), command


def commands():
    parts = []
    for name, command in each_command():
        about, example = inspect.cleandoc(command.help).split("\n\nExample: ")
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        said = "".join(f"\n\n`{each.name.upper()}`: {each.help}" for each in arguments)
        parts.append(f"### `{name}`\n\n{about}{said}\n\n```sh\n{example}\n```\n")
    return "\n".join(parts)


def flag_table():
    groups = [each[1] for each in vars(flags).values() if _is_group(each)]
    keys = {f"--{flag.name}": flag.key for group in groups for flag in group}
    takers = {}
    for name, command in each_command():
        for option in (each for each in command.params if each.param_type_name == "option"):
            value = "" if option.is_flag else option.metavar or "VALUE"
            usage = f"{option.opts[0]} {value}".strip()
            takers.setdefault((usage, option.help), []).append(name)
    rows = []
    for (usage, meaning), names in sorted(takers.items()):
        key = keys.get(usage.split()[0])
        rows.append([code([usage]), code([key] if key else []), meaning, ", ".join(names)])
    return table(["Flag", "Key of the spec", "Meaning", "Commands"], rows)


def _is_group(value):
    return isinstance(value, tuple) and len(value) == 2 and isinstance(value[1], tuple)


PARTS = {
    each.__name__: each for each in (spec_keys, check_names, report_keys, commands, flag_table)
}


def filled(text):
    """Return a page's text with each marked part as the code now has it."""
    return MARKED.sub(lambda found: f"{found[1]}\n{PARTS[found[2]]()}\n{found[3]}", text)


if __name__ == "__main__":
    for page in FOLDER.glob("*.md"):
        page.write_text(filled(page.read_text()))
