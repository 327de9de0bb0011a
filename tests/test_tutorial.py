"""The tutorial, followed from top to bottom as a reader would."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

PAGE = Path(__file__).parents[1] / "docs/tutorial.md"


def run(line):
    """Runs one line in a shell, and holds it to the exit code in its comment, or else to 0."""
    environment = {name: v for name, v in os.environ.items() if not name.startswith("PYTEST_")}
    environment["PATH"] = f"{Path(sys.executable).parent}:{environment['PATH']}"
    result = subprocess.run(line, shell=True, env=environment, capture_output=True, text=True)
    print(f"$ {line}\n{result.stdout}")
    stated = re.search(r"# exits with (\d)$", line)
    assert result.returncode == (int(stated[1]) if stated else 0), result.stderr
    return result.stdout


@pytest.mark.slow
def test_every_command_gives_the_exit_code_and_the_lines_that_the_page_shows():
    output = ""
    shown = []
    for language, text in re.findall(r"```(\w+)\n(.*?)```", PAGE.read_text(), re.S):
        if language == "sh":
            for line in text.splitlines():
                output = run(line)
        elif language == "text":
            for line in text.splitlines():
                pattern = ".*".join(map(re.escape, line.split("...")))
                assert re.search(f"(?m)^{pattern}$", output), line
                shown.append(line)
        else:
            Path(text.splitlines()[0].removeprefix("# ")).write_text(text)
    assert [line[:4] for line in shown if line[:4] in ("PASS", "FAIL")] == [
        *("PASS", "FAIL", "FAIL", "PASS")
    ]
