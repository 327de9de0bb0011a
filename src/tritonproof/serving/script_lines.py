"""Learn which lines of a server's scripts have run. `inside/line_counter.py` counts them."""

import json
import os
import shutil
import socket
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import BinaryIO

FOLDER_VARIABLE = "TRITONPROOF_LINE_COUNTER"
PATH_FILE = "tritonproof-lines.pth"
# Python runs this when it starts. It leaves the path as it was.
PATH_FILE_TEXT = (
    f"import os, sys; folder = os.environ.get('{FOLDER_VARIABLE}'); folder and "
    "(sys.path.append(folder), __import__('tritonproof_line_counter'), sys.path.remove(folder))\n"
)
_ANSWER_SECONDS = 10
_MOST_INSTANCES = 1024
# No request could reach these.
_NOT_FOR_REQUESTS = (r"def (finalize|auto_complete_config)\(", r"if __name__ ==", "TYPE_CHECKING")


def counter_folder(run_folder: Path) -> Path:
    """Return the folder that holds the counter of the server with this run folder."""
    return run_folder / "lines"


def coverage_package() -> Path:
    """Return our own copy of `coverage`, which the server's Python is lent."""
    found = find_spec("coverage")
    assert found
    assert found.origin
    return Path(found.origin).parent


def write_counter(run_folder: Path, link_package: bool = True) -> Path:
    """Make the counter's folder. Without the link, it has a folder to mount the package on."""
    folder = counter_folder(run_folder)
    folder.mkdir()
    source = Path(__file__).parent / "inside/line_counter.py"
    shutil.copyfile(source, folder / "tritonproof_line_counter.py")
    if link_package:
        (folder / "coverage").symlink_to(coverage_package())
    else:
        (folder / "coverage").mkdir()
    return folder


class CountedLines:
    """Implements `ScriptLines`, by asking each process that runs a script."""

    def __init__(self, listener: socket.socket, repository: Path, closing: ExitStack) -> None:
        self._listener = listener
        self._repository = repository
        self._closing = closing
        self._processes: list[tuple[socket.socket, BinaryIO]] = []
        self._reached: dict[str, set[int]] = defaultdict(set)

    def newly_run(self) -> set[tuple[str, int]]:
        with suppress(BlockingIOError):
            while True:
                process = self._closing.enter_context(self._listener.accept()[0])
                process.settimeout(_ANSWER_SECONDS)
                answers = self._closing.enter_context(process.makefile("rb"))
                self._processes.append((process, answers))
        answers_of = {each: _answer_of(*each) for each in self._processes}
        self._processes = [each for each, answer in answers_of.items() if answer is not None]
        run = set()
        for answer in filter(None, answers_of.values()):
            for name, lines in answer.items():
                self._reached[name].update(lines)
                run |= {(name, line) for line in lines}
        return run

    def unreached(self) -> dict[str, list[int]]:
        from coverage import Coverage, CoverageException

        self.newly_run()
        analyser = Coverage(None, config_file=False)
        analyser.set_option("report:exclude_lines", list(_NOT_FOR_REQUESTS))
        missing = {}
        for name, lines in sorted(self._reached.items()):
            path = (self._repository / name).resolve()
            with suppress(CoverageException, OSError):
                analyser.get_data().add_lines({str(path): lines})
                missing[name] = analyser.analysis2(str(path))[3]
        return missing


def _answer_of(process: socket.socket, answers: BinaryIO) -> dict[str, list[int]] | None:
    """A process ends when its model is unloaded, or once it has completed a config."""
    try:
        process.sendall(b"?")
        return json.loads(answers.readline())
    except (OSError, ValueError):
        return None


@contextmanager
def listening(run_folder: Path, repository: Path) -> Iterator[CountedLines | None]:
    """Count the lines of the scripts that load during the block, if this server can."""
    path = counter_folder(run_folder) / "socket"
    with ExitStack() as closing:
        listener = closing.enter_context(socket.socket(socket.AF_UNIX))
        try:
            folder = os.open(path.parent, os.O_RDONLY)
            closing.callback(os.close, folder)
            listener.bind(f"/proc/self/fd/{folder}/{path.name}")
        except OSError:
            # It has no counter, or another of pytest's workers is listening.
            lines = None
        else:
            closing.callback(path.unlink, missing_ok=True)
            # A container may run as another user. The run folder keeps this machine's users out.
            path.chmod(0o666)
            listener.listen(_MOST_INSTANCES)
            listener.setblocking(False)
            lines = CountedLines(listener, repository, closing)
        yield lines
