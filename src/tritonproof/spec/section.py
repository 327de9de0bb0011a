"""The base class of a spec's sections, and the wording of errors in them."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, ValidationError

from tritonproof.errors import InputError, did_you_mean
from tritonproof.redaction import redact
from tritonproof.spec.yaml_file import KeyPath, Origin, WrittenFloat

_MODEL_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9._+@-]{0,127}")
NAME_RULE = "should be up to 128 letters, digits and . _ + @ -, and start with a letter or digit"
# The values of these keys may be secrets, so no message shows them.
_SECRET_KEYS = ("server", "url", "reference_server", "reference")


def _as_written(value: object) -> object:
    if isinstance(value, WrittenFloat):
        return value.text
    return str(value) if type(value) is int or hasattr(value, "__fspath__") else value


def _as_list(value: object) -> object:
    if isinstance(value, str):
        return [part.strip() for part in value.split(",")]
    return [value] if isinstance(value, int | float) else value


def _device(device: str) -> str:
    if not re.fullmatch(r"cpu|cuda(:\d+)?", device):
        raise ValueError("should be 'cpu', 'cuda' or 'cuda:N'")
    return device


def is_model_name(name: str) -> bool:
    """Say whether a name is safe to use as a model's folder in a repository."""
    return bool(_MODEL_NAME.fullmatch(name))


def _model_name(name: str) -> str:
    if not is_model_name(name):
        raise ValueError(NAME_RULE)
    return name


Device = Annotated[str, AfterValidator(_device)]
# Text that YAML may have read as a number, or that Python gave as a path.
Text = Annotated[str, BeforeValidator(_as_written)]
ModelName = Annotated[Text, AfterValidator(_model_name)]
# Lets `1,4,8` or a single value stand for a list.
CommaList = BeforeValidator(_as_list)


class Section(BaseModel):
    """A frozen group of settings, which refuses unknown keys and numbers that are not finite."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


AnySection = TypeVar("AnySection", bound=Section)


def parse_section(
    section: type[AnySection], values: Mapping[str, Any], origin: Origin, under: KeyPath = ()
) -> AnySection:
    """Validate `values` as a section, or raise an InputError that names the key and its line.

    `under` is the path of keys at which the section stands in the spec.
    """
    try:
        return section.model_validate(values)
    except ValidationError as error:
        # A misspelt key explains the missing one that follows from it.
        problem = min(error.errors(), key=lambda item: item["type"] != "extra_forbidden")
        location = problem["loc"]
        key = (*under, *location)
        dotted = ".".join(map(str, key))
        if "headers" in key[1:-1]:
            # With its colon missing, a header's value is part of its name.
            message = f"'{key[0]}.headers' should hold 'Name: value' pairs, with text for values."
        elif problem["type"] == "extra_forbidden":
            message = f"unknown key '{dotted}'. {_suggest(section, location)}"
        elif problem["type"] == "missing":
            message = f"'{dotted}' is missing. Add it."
        else:
            reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "should")
            given = redact(repr(problem["input"]))
            shown = "" if key and key[0] in _SECRET_KEYS else f" (got {given:.60})"
            message = f"'{dotted}' {reason}{shown}."
        raise InputError(origin.prefix(key) + message) from None


def _suggest(section: type[BaseModel], location: KeyPath) -> str:
    for step in location[:-1]:
        section = _subsections(section).get(str(step), section)
    word = str(location[-1])
    for name, inner in _subsections(section).items():
        if word in inner.model_fields:
            return f"Did you mean '{name}.{word}'?"
    return did_you_mean(word, section.model_fields)


def _subsections(section: type[BaseModel]) -> dict[str, type[BaseModel]]:
    return {
        name: field.annotation
        for name, field in section.model_fields.items()
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel)
    }
