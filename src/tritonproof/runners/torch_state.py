"""Keep a torch module from being changed by the inputs that it is run on."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class StateGuard:
    """Puts back what a forward pass changed, so that every input meets a fresh model.

    BigBird, for one, switches to full attention for good when it sees a short input.
    """

    def __init__(self, module: Any, changed: set[str]) -> None:
        """`changed` receives the dotted name of each attribute that has to be put back."""
        self._module = module
        self._buffers = {name: buffer.clone() for name, buffer in module.named_buffers()}
        self._changed = changed

    @contextmanager
    def restoring(self) -> Iterator[None]:
        """Restore the module's attributes, children and buffers when the block ends."""
        tables = [
            (name, table, dict(table))
            for name, module in self._module.named_modules()
            for table in (vars(module), module._modules, module._buffers)
            if isinstance(table, dict)
        ]
        buffers = [(name, each, each._version) for name, each in self._module.named_buffers()]
        try:
            yield
        finally:
            for name, table, before in tables:
                for key in (key for key, value in before.items() if table.get(key) is not value):
                    # Filling an empty cache changes no answer, and emptying it costs only time.
                    if before[key] is not None and not _equal(table.get(key), before[key]):
                        self._changed.add(f"{name}.{key}".lstrip("."))
                    table[key] = before[key]
            for name, buffer, version in buffers:
                if buffer._version != version and name in self._buffers:
                    buffer.copy_(self._buffers[name])
                    self._changed.add(name)


def _equal(one: object, other: object) -> bool:
    return isinstance(one, str | int | float) and type(one) is type(other) and one == other
