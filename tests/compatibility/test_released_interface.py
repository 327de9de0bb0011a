"""A program that was written against a release keeps working."""

import json
import re
from pathlib import Path

import pytest

from tests.compatibility.surface import PARTS

RELEASED = json.loads(Path(__file__).with_name("released-0.1.0.json").read_text())


@pytest.mark.parametrize("part", RELEASED)
def test_nothing_that_was_released_is_lost(part, cli, monkeypatch):
    assert RELEASED[part]
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    present = set(PARTS[part](lambda *words: cli(*words).out))
    assert [line for line in RELEASED[part] if not set(as_wide_or_wider(line)) & present] == []


def as_wide_or_wider(line):
    yield line
    # A key that had a few choices may come to take any text, and an argument may become optional.
    yield re.sub(" may be .*", " may be any text", line)
    yield re.sub(r" requires \(\w+\)", " requires ()", line)
    yield re.sub(r" takes (\w+) at position", r" takes \1=None at position", line)
