"""Read a suite, which is one file that lists many models and the settings that they share."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from tritonproof.errors import InputError
from tritonproof.spec.fields import Spec
from tritonproof.spec.loading import anchored, load_spec, merged, spec_from
from tritonproof.spec.section import Section, parse_section
from tritonproof.spec.yaml_file import KeyPath, Origin, read_yaml


class _Suite(Section):
    spec_version: Literal[1] = 1
    defaults: dict[str, Any] = Field(default_factory=dict)
    # Each is a spec, or the path of one.
    models: Annotated[list[Any], Field(min_length=1)]


def load_specs(path: Path, options: Mapping[str, Any]) -> list[Spec]:
    """Return the specs in a suite, or the one spec in any other spec file.

    A model's entry overrides the suite's defaults, and `options` override both.
    """
    values, origin = read_yaml(path)
    if "models" not in values:
        return [load_spec(path, options)]
    suite = parse_section(_Suite, values, origin)
    defaults = anchored(suite.defaults, path.parent)
    specs = []
    for index, entry in enumerate(suite.models):
        if isinstance(entry, str):
            own, where = read_yaml(path.parent / entry)
            own = anchored(own, (path.parent / entry).parent)
        elif isinstance(entry, Mapping):
            own = anchored(entry, path.parent)
            where = Origin(path, _under(origin, ("defaults",)) | _under(origin, ("models", index)))
        else:
            where_it_is = origin.prefix(("models", index))
            raise InputError(f"{where_it_is}write each model as 'model: ...', or as a spec's path.")
        specs.append(spec_from(merged(defaults, own), where, options))
    return specs


def _under(origin: Origin, parent: KeyPath) -> dict[KeyPath, int]:
    depth = len(parent)
    return {key[depth:]: line for key, line in origin.lines.items() if key[:depth] == parent}
