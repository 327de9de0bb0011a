"""Find tasks, checks and references by name, among our own and those of installed packages."""

from collections.abc import Mapping
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from tritonproof.errors import EnvironmentProblem, first_line


def registered(group: str, own: Mapping[str, str]) -> dict[str, EntryPoint]:
    """Return our own entries, and then those of the entry point group.

    `own` maps names to `module:attribute`. Another package cannot replace one of ours.
    """
    ours = {name: EntryPoint(name, place, group) for name, place in own.items()}
    return ours | {each.name: each for each in entry_points(group=group) if each.name not in ours}


def load(entry: EntryPoint) -> Any:
    """Import what an entry names, and turn a broken installation into an error with a fix."""
    try:
        return entry.load()
    except (ImportError, AttributeError) as error:
        raise EnvironmentProblem(
            f"Cannot load '{entry.name}' of {entry.group} from {entry.value}: {first_line(error)}. "
            "Install its package again, or remove it."
        ) from error
