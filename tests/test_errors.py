import pytest

from tritonproof.errors import first_line


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("It broke.\nTry this.\nOr that.", "It broke"),
        ("It broke\n\nHere is a page of advice.", "It broke"),
        (
            "\nIt needs timm. Install it with pip:\n`pip install timm`. Then restart.\nMore.",
            "It needs timm. Install it with pip: `pip install timm`. Then restart",
        ),
        ("Run this:\n\n    pip install a\n\nMore.", "Run this: pip install a"),
        ("A sentence that is\nwrapped over\nthree lines.\nMore.", None),
        ("Errors in loading:\n\tsize mismatch for a.\n\tsize mismatch for b.", None),
        ("It ends with a colon:", "It ends with a colon"),
        ("", "ValueError"),
    ],
)
def test_opening_statement_is_kept_whole(message, expected):
    assert first_line(ValueError(message)) == (expected or " ".join(message.split(".")[0].split()))


@pytest.mark.parametrize("line", ["frame in a stack\n", "item,\n"])
def test_long_dump_is_cut_short(line):
    text = first_line(ValueError("It broke at:\n" + line * 1000))
    assert text.startswith(f"It broke at: {line.strip()}")
    assert len(text) < 1000
