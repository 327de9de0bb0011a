"""Keep Python's type names, such as `<bool>` and `<str>`, out of `--help`."""

from typing import Any

from typer.core import TyperGroup

# What stands after an option that takes a value and has no metavar of its own.
_PLACEHOLDERS = {"<path>": "PATH", "<int>": "N", "<int range>": "N", "<float>": "NUMBER"}


class PlainHelpGroup(TyperGroup):
    """The root command, which relabels the parameters of every command below it.

    A metavar cannot do this alone: Typer ignores it in an argument's type column, and makes
    `--help` and the completion flags itself.
    """

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _relabel(self, ctx)
        return super().parse_args(ctx, args)


def _relabel(command: Any, context: Any) -> None:
    for parameter in command.get_params(context):
        label = ""
        if parameter.param_type_name == "option" and not parameter.is_flag:
            label = _PLACEHOLDERS.get(parameter.display_type(context), "TEXT")
        parameter.display_type = lambda *_, label=label, **__: label
    for inner in getattr(command, "commands", {}).values():
        _relabel(inner, context)
