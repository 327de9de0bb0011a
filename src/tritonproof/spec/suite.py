"""Read a suite, which is one file that lists many models and the settings that they share."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from tritonproof.errors import InputError
from tritonproof.spec.fields import Spec
from tritonproof.spec.loading import SUITE_KEYS, anchored, load_spec, merged, spec_from
from tritonproof.spec.locations import Location
from tritonproof.spec.section import Section, parse_section
from tritonproof.spec.yaml_file import KeyPath, Origin, read_yaml


class _Suite(Section):
    spec_version: Literal[1] = 1
    defaults: dict[str, Any] = Field(default_factory=dict)
    # Each is a spec, or the path of one.
    models: Annotated[list[Any], Field(min_length=1)] = Field(default_factory=list)
    # The reason for each model of the repository that is not to be run.
    excused: dict[str, Annotated[str, Field(min_length=1)]] = Field(default_factory=dict)


@dataclass(frozen=True)
class Suite:
    """A suite's settings, with those of the command laid over them."""

    # For a model that has no entry.
    defaults: Spec
    specs: list[Spec]
    excused: Mapping[str, str]

    @property
    def repository(self) -> Location:
        """The one repository that its models are in."""
        specs = (
            each for each in (self.defaults, *self.specs) if "repository" in each.model_fields_set
        )
        first, *others = [*specs] or [self.defaults]
        for spec in (each for each in others if each.repository != first.repository):
            raise spec.mistake("repository", "a suite's models must be in one repository.")
        return first.repository


def is_suite(path: Path) -> bool:
    """Say whether a spec file is a suite."""
    return bool(SUITE_KEYS & read_yaml(path)[0].keys())


def load_specs(path: Path, options: Mapping[str, Any]) -> list[Spec]:
    """Return the specs in a suite, or the one spec in any other spec file."""
    return load_suite(path, options).specs if is_suite(path) else [load_spec(path, options)]


def load_suite(path: Path | None, options: Mapping[str, Any]) -> Suite:
    """Read a suite. A model's entry overrides its defaults, and `options` override both."""
    if path is None:
        return Suite(load_spec(None, options), [], {})
    values, origin = read_yaml(path)
    if not SUITE_KEYS & values.keys():
        raise InputError(
            f"{path} is no suite. Put its keys under 'defaults', or list it in 'models'."
        )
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
    shared = spec_from(defaults, Origin(path, _under(origin, ("defaults",))), options)
    return Suite(shared, specs, suite.excused)


def _under(origin: Origin, parent: KeyPath) -> dict[KeyPath, int]:
    depth = len(parent)
    return {key[depth:]: line for key, line in origin.lines.items() if key[:depth] == parent}
