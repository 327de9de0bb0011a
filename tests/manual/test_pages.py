"""The pages of the manual, and `--help`."""

import re
import shlex
import subprocess

import pytest
import typer

from scripts import write_reference
from tests.support.manual import PROJECT, environment
from tritonproof.cli.main import app

PAGES = [PROJECT / "README.md", *sorted(PROJECT.glob("docs/**/*.md"))]
OTHER_PAGES = [PROJECT / "CHANGELOG.md", *sorted(PROJECT.glob("examples/*/README.md"))]
EXAMPLES = sorted(PROJECT.glob("examples/*.yaml"))


def commands(text):
    lines = re.findall(r"(?m)^[ #]*(?:tritonproof|scripts/run) (.+)", text.replace("\\\n", ""))
    return [shlex.split(line, comments=True) for line in lines]


def blocks(page, language):
    return "".join(re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S))


@pytest.mark.parametrize(
    "page", [*PAGES, *OTHER_PAGES, *EXAMPLES], ids=lambda page: str(page.relative_to(PROJECT))
)
def test_every_command_parses_and_every_link_leads_somewhere(page):
    for words in commands(page.read_text() if page in EXAMPLES else blocks(page, "sh")):
        command = typer.main.get_command(app)
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        command.make_context("tritonproof", words)
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.+)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_shell_completes_and_no_color_is_respected():
    def run(*words, **variables):
        return subprocess.run(
            ["tritonproof", *words], env=environment() | variables, capture_output=True, text=True
        ).stdout

    completing = {
        "_TRITONPROOF_COMPLETE": "complete_bash",
        "COMP_WORDS": "tritonproof check --stag",
        "COMP_CWORD": "2",
    }
    assert run(**completing).split() == ["--stages"]
    colour = re.compile(r"\x1b\[(\d+;)*3\dm")
    assert colour.search(run("--help", FORCE_COLOR="1", TERM="xterm"))
    assert not colour.search(run("--help", FORCE_COLOR="1", TERM="xterm", NO_COLOR="1"))


@pytest.mark.parametrize("name", ["cli", "spec", "checks", "reports"])
def test_generated_reference_is_current(name):
    text = (PROJECT / f"docs/reference/{name}.md").read_text()
    assert write_reference.MARKED.search(text)
    assert write_reference.filled(text) == text, "Run scripts/write_reference.py."


def test_manual_stays_short():
    outside = [page for page in PAGES if page.parent.name != "reference"]
    assert sum(len(page.read_text().split()) for page in outside) <= 16_000


def test_help_starts_with_an_example_and_the_flags_that_most_runs_need(cli):
    first, _, rest = cli("check", "--help").out.partition("─ Model ─")
    flags = re.findall(r"(?m)^│ (--[\w-]+)", first)
    assert "Example: tritonproof check" in first
    assert {"--data", "--precision", "--repository"} <= set(flags)
    assert len(flags) <= 13
    assert "--ray" in rest
