"""Count the lines of a Python model that run, for as long as a validation is listening.

A managed server's Python imports this when it starts. It does nothing until Triton imports a
model's script, and then only if the socket beside this file takes a connection.
"""

import contextlib
import json
import os
import re
import socket
import sys
import threading
from importlib.machinery import SourceFileLoader
from itertools import islice
from pathlib import Path
from typing import Any

_HERE = Path(__file__).parent
# Triton imports a script as a module of the package that is its version's folder.
_SCRIPT_NAME = re.compile(r"\d+\.(?!__init__)")
_MOST_FILES = 2000
_execute = SourceFileLoader.exec_module


def _on_import(loader: Any, module: Any) -> None:
    if _SCRIPT_NAME.match(module.__name__):
        SourceFileLoader.exec_module = _execute  # type: ignore[method-assign]
        # The model must load whatever goes wrong here. Its lines are then reported as unknown.
        with contextlib.suppress(Exception):
            _start(Path(loader.path).parents[1])
    _execute(loader, module)


def _start(model: Path) -> None:
    listener = _connected()
    files = [path for path in islice(model.rglob("*.py"), _MOST_FILES) if _is_own(path, model)]
    if any(path.stem == "coverage" for path in files):
        listener.close()
        return
    names = {str(path.resolve()): path.relative_to(model.parent).as_posix() for path in files}
    folders = {re.sub(r"[][*?]", "?", str(Path(path).parent)) for path in names}
    sys.path.insert(0, str(_HERE))
    try:
        import coverage
    finally:
        sys.path.remove(str(_HERE))
    counter = coverage.Coverage(None, config_file=False, include=[f"{each}/*" for each in folders])
    counter.set_option("run:disable_warnings", ["no-data-collected", "no-ctracer"])
    threading.Thread(target=_answer, args=(listener, counter, names), daemon=True).start()
    counter.start()


def _is_own(path: Path, model: Path) -> bool:
    return "site-packages" not in path.relative_to(model).parts


def _connected() -> socket.socket:
    """Go through a descriptor, since a socket's path may not be over 107 bytes long."""
    folder = os.open(_HERE, os.O_RDONLY)
    listener = socket.socket(socket.AF_UNIX)
    try:
        listener.connect(f"/proc/self/fd/{folder}/socket")
    except OSError:
        listener.close()
        raise
    finally:
        os.close(folder)
    return listener


def _answer(listener: socket.socket, counter: Any, names: "dict[str, str]") -> None:
    """Reply to each byte with the lines that have run since the last, while anyone listens."""
    with listener, contextlib.suppress(Exception):
        try:
            while listener.recv(1):
                data = counter.get_data()
                measured = data.measured_files() & names.keys()
                lines = {names[path]: data.lines(path) for path in measured}
                data.erase()
                listener.sendall(json.dumps(lines).encode() + b"\n")
        finally:
            counter.stop()


SourceFileLoader.exec_module = _on_import  # type: ignore[method-assign, assignment]
