import pytest

from tests.support.manual import follow, verdicts


@pytest.mark.slow
def test_every_command_gives_the_exit_code_and_the_lines_that_the_page_shows(cli):
    assert verdicts(follow("docs/tutorial.md", cli)) == ["PASS", "FAIL", "FAIL", "PASS"]
