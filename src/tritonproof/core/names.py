"""Tell which of a deployment's tensors a name of the task or the reference stands for."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache

from tritonproof.errors import InputError
from tritonproof.tensors import TensorInfo


def pair_by_name(
    names: Sequence[str], offered: Sequence[TensorInfo], mapped: Mapping[str, str]
) -> dict[str, TensorInfo]:
    """Pair what the map settles, and then equal names. Case counts only where it has to."""
    free = [info for info in offered if info.name not in mapped.values()]
    pairs = {}
    for name in names:
        if name in mapped:
            matches = [info for info in offered if info.name == mapped[name]]
        else:
            matches = [info for info in free if info.name == name]
            if not matches:
                others = (info for info in free if info.name not in names)
                matches = [info for info in others if info.name.lower() == name]
        if len(matches) == 1:
            pairs[name] = matches[0]
    return pairs


def ambiguous(side: str, names: Sequence[str], candidates: Sequence[str]) -> InputError:
    """Return the error for inputs or outputs that only a name map can pair."""
    listed = ", ".join(f"'{name}'" for name in candidates)
    flags = " ".join(f"--name-map {name}=NAME" for name in names)
    return InputError(
        f"Cannot tell which {side} is which: the deployment has {listed}. Say so with {flags}."
    )


def plain_name(name: object) -> str:
    """Return a name in lower case, with `_` for each run of spaces, hyphens and underscores."""
    return re.sub(r"[\s_-]+", "_", str(name).strip().lower())


def loose_name(name: object) -> str:
    """Return what is left of a column's name once a converter has made an input's name of it."""
    return re.sub(r"[\W_]+", "_", str(name).strip().lower()).strip("_")


def namesake(name: str, among: Sequence[str]) -> str | None:
    """Return the one of some names that is spelt like `name`, with punctuation if need be."""
    for spelt in (plain_name, loose_name):
        if found := _by_spelling(spelt, tuple(among)).get(spelt(name)):
            return found[0] if len(found) == 1 else None
    return None


@lru_cache(16)
def _by_spelling(spelt: Callable[[str], str], names: tuple[str, ...]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for name in names:
        groups[spelt(name)].append(name)
    return dict(groups)
