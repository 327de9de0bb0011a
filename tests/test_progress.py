import logging
import re
import time

import pytest

from tritonproof import progress


@pytest.fixture
def lines(monkeypatch, caplog, tmp_path):
    monkeypatch.setenv("TRITONPROOF_CACHE", str(tmp_path))
    monkeypatch.setattr(progress, "SECONDS_BEFORE_FIRST_LINE", 0.01)
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0.01)
    caplog.set_level(logging.INFO, "tritonproof")
    return caplog


def wait_for(lines, pattern):
    deadline = time.monotonic() + 20
    while not any(re.fullmatch(pattern, line) for line in lines.messages):
        assert time.monotonic() < deadline, lines.messages
        time.sleep(0.01)


def test_count_is_shown_with_an_estimate_while_one_request_blocks(lines):
    with progress.counting("Comparing", 1000, "examples") as advance:
        wait_for(lines, r"Comparing: 0 of 1000 examples, \d+ s so far")
        advance(1)
        wait_for(lines, r"Comparing: 1 of 1000 examples, \d+ s so far, about \d+ s left")


def test_step_with_no_count_is_estimated_from_its_last_time(lines):
    with progress.waiting("Exporting", about="a"):
        wait_for(lines, r"Exporting: \d+ s so far")
        time.sleep(0.5)
    with progress.waiting("Exporting", about="a"):
        wait_for(lines, r"Exporting: \d+ s so far, about \d+ s left")
