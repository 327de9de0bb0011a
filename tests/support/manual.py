"""Follow a page of the manual from top to bottom, as a reader would."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

PROJECT = Path(__file__).parents[2]


def environment():
    kept = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    return kept | {"PATH": f"{Path(sys.executable).parent}:{kept['PATH']}"}


def follow(page, cli, own=None):
    """Save the page's files, run its commands, and return what each of those printed.

    A command must end with the code in its comment, or else with 0. A `text` block must be in the
    output before it. `own` maps the page's hosts and large models to the test's.
    """
    outputs = []
    for language, text in re.findall(r"```(\w*)\n(.*?)```", (PROJECT / page).read_text(), re.S):
        for theirs, ours in (own or {}).items():
            text = text.replace(theirs, str(ours))
        if language == "sh":
            lines = text.replace("\\\n", "").splitlines()
            outputs += [_run(line, cli) for line in lines if line and not line.startswith("#")]
        elif language == "text":
            for line in text.splitlines():
                pattern = ".*".join(map(re.escape, line.split("...")))
                assert re.search(f"(?m)^{pattern}$", outputs[-1]), line
        elif named := re.match(r"# (\w+\.\w+)\n", text):
            Path(named[1]).write_text(text)
    return outputs


def _run(line, cli):
    program, *words = shlex.split(line, comments=True)
    if program == "tritonproof":
        done = cli(*map(os.path.expanduser, words))
        code, out, err = done.code, done.out, done.err
    else:
        done = subprocess.run(line, shell=True, env=environment(), capture_output=True, text=True)
        code, out, err = done.returncode, done.stdout, done.stderr
    stated = re.search(r"# exits with (\d)$", line)
    assert code == (int(stated[1]) if stated else 0), f"$ {line}\n{out}\n{err}"
    return out


def verdicts(outputs):
    """Return the first word of each output that starts with a verdict."""
    firsts = (each.partition(" ")[0] for each in outputs)
    return [word for word in firsts if word in ("PASS", "FAIL", "INCONCLUSIVE", "UNCHECKED")]
