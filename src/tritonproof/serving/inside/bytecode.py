"""Keep the embedded server's Python from writing `__pycache__` into the user's repository.

That Python ignores PYTHONDONTWRITEBYTECODE. Its own packages are still cached, since they are
installed without being compiled.
"""

import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

# The runtimes and the backends' libraries all lie in the cache folder.
_CACHE = Path(sys.prefix).resolve().parents[1]
_write = SourceFileLoader.set_data


def _write_in_cache(loader: Any, path: str, *arguments: Any, **keywords: Any) -> None:
    if Path(path).resolve().is_relative_to(_CACHE):
        _write(loader, path, *arguments, **keywords)


SourceFileLoader.set_data = _write_in_cache  # type: ignore[method-assign, assignment]
