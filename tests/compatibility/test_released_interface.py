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
    # A key that had a few choices may come to take any text.
    lost = [
        line
        for line in RELEASED[part]
        if not {line, re.sub(" may be .*", " may be any text", line)} & present
    ]
    assert lost == []
