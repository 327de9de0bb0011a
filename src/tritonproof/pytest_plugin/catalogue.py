"""Collect the models of a pytest session from flags, the ini file and markers."""

from collections.abc import Iterable
from pathlib import Path

import pytest

from tritonproof.errors import InputError, did_you_mean
from tritonproof.pytest_plugin.options import PluginSettings
from tritonproof.spec import Spec
from tritonproof.spec.layouts import each_layout
from tritonproof.spec.loading import anchored, derived_name, is_spec_file, load_spec, merged
from tritonproof.spec.suite import is_suite, load_specs, load_suite


class Catalogue:
    """The spec of each model in a session, by the model's name."""

    def __init__(self, settings: PluginSettings, home: Path) -> None:
        self._settings = settings
        self._home = home
        self._known: dict[str, Spec] = {}
        specs = (spec for path in settings.specs for spec in load_specs(path, settings.overrides))
        self.configured = self._register(specs)

    def __getitem__(self, name: str) -> Spec:
        return self._known[name]

    @property
    def selected(self) -> list[str]:
        """Return the names of the models that --triton-model and --triton-tag leave in."""
        return [name for name, spec in self._known.items() if self._wanted(name, spec)]

    def from_marker(self, marker: pytest.Mark, folder: Path) -> list[str]:
        """Register the models that a `triton` marker names, and return the selected names.

        The marker's arguments are spec files or models, relative to the test's `folder`. Its
        keywords are keys of a spec.
        """
        given = {key: value for key, value in self._settings.overrides.items() if value is not None}
        options = merged(anchored(marker.kwargs, folder), anchored(given, folder))
        specs = []
        for source in marker.args or [None]:
            if is_spec_file(source):
                specs += load_specs(folder / str(source), options)
            elif isinstance(source, Spec):
                specs.append(load_spec(source, options))
            else:
                specs.append(load_spec(None, anchored({"model": source}, folder) | options))
        return self._register(specs)

    def require_selection(self, required: bool) -> None:
        """Raise InputError for an unknown name or tag, or a selection that holds no model.

        Otherwise a misspelt name would leave a green run that tested nothing.
        """
        tags = {tag for spec in self._known.values() for tag in spec.tags}
        for kind, asked, known in (
            ("model", self._settings.names, self._known),
            ("tag", self._settings.tags, tags),
        ):
            for word in asked:
                if word not in known:
                    raise InputError(f"There is no {kind} '{word}'. {did_you_mean(word, known)}")
        if required and not self._known:
            raise InputError("There is no model to test. Name one with --triton-spec FILE.")
        if self._known and not self.selected:
            raise InputError("No model has both that name and that tag. Leave one of them out.")

    def shared_settings(self) -> Spec:
        """Return the session's repository, URL and server, on which all its models must agree."""
        values: dict[str, object] = {}
        for key in ("repository", "url", "server"):
            specs = (self._known[name] for name in self.selected)
            stated = [getattr(spec, key) for spec in specs if key in spec.model_fields_set]
            if any(value != stated[0] for value in stated):
                raise InputError(
                    f"The models disagree on '{key}', and a session has only one. "
                    "Make them equal, or pick one model with --triton-model."
                )
            values |= {key: stated[0]} if stated else {}
        spec = load_spec(None, self._settings.overrides | {"update_golden": None}).model_copy(
            update=values
        )
        if spec.url or "repository" in spec.model_fields_set:
            return spec
        return spec.model_copy(update={"repository": self._home / spec.repository})

    def in_session(self, name: str, shared: Spec) -> Spec:
        """Return a model's spec, with what `shared_settings` gave laid over it."""
        settings = {key: getattr(shared, key) for key in shared.model_fields_set}
        return self._known[name].model_copy(update=settings | {"name": name})

    def uncovered(self) -> list[str]:
        """Name the repository's models that a whole suite neither lists, runs nor excuses."""
        from tritonproof.workflows.gate.listing import uncovered_models

        settings = self._settings
        suites = [load_suite(path, settings.overrides) for path in settings.specs if is_suite(path)]
        shared = self.shared_settings()
        if not suites or settings.names or settings.tags or shared.url:
            return []
        excused = {name for suite in suites for name in suite.excused}
        return uncovered_models(shared.repository, self._known, excused)

    def _register(self, specs: Iterable[Spec]) -> list[str]:
        names = []
        for spec in (layout for each in specs for layout in each_layout(each)):
            if not spec.golden:
                # The flag is for the whole session, and not every model has such a file.
                spec = spec.model_copy(update={"update_golden": False})
            name = derived_name(spec)
            if self._known.setdefault(name, spec).model_dump() != spec.model_dump():
                raise InputError(f"Two different models are named '{name}'. Give each a 'name'.")
            names += [name] if self._wanted(name, spec) else []
        return list(dict.fromkeys(names))

    def _wanted(self, name: str, spec: Spec) -> bool:
        names = self._settings.names
        tags = self._settings.tags
        return (not names or name in names) and (not tags or bool(set(tags) & set(spec.tags)))
