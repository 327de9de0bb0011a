from pathlib import Path

import pytest

from tritonproof import InputError
from tritonproof.text_files import read_text

WESTERN = [
    "é",
    "5 €\n",
    "£5\n",
    "it’s\n",
    "“a”\n",
    "25°C",
    "¿Qué? ¡Sí!",
    "Ærø å",
    "naïve…\n",
    "text,label\nÀ côté,1\n",
    '{"page": "<meta charset=utf-8> Où?"}\n',
    "x\n" * 150_000 + "é\n",
]
ANY = [*WESTERN, "", "a", "a+AGE- ~{b~}", "# coding: latin-1\né", "a 日本語 😀\n", "a Привет\n"]


def read(content, encoding=None):
    Path("file").write_bytes(content)
    return read_text(Path("file"), 1 << 22, encoding)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_unicode_is_read_with_no_warning(encoding, caplog):
    assert [read(text.encode(encoding)) for text in ANY] == ANY
    assert not caplog.records


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16_needs_no_byte_order_mark(encoding, caplog):
    texts = ["text\né", "model: a", "text\nПривет, мир\n", '{"text": "日本語のテキスト"}']
    assert [read(text.encode(encoding)) for text in texts] == texts
    assert read("\ufeffé".encode(encoding)) == "é"
    assert not caplog.records


@pytest.mark.parametrize("text", WESTERN, ids=lambda text: text[-12:])
def test_windows_1252_is_read_with_a_warning_that_names_it(text, caplog):
    assert read(text.encode("cp1252")) == text
    [warning] = caplog.messages
    assert "read as Windows-1252" in warning


def test_named_encoding_gets_no_warning(caplog):
    assert read("é".encode("cp1252"), "cp1252") == "é"
    assert not caplog.records


def test_control_characters_do_not_make_a_file_unreadable():
    assert read("\x1b[1mé\x1b[0m\r\n\x1a".encode()) == "\x1b[1mé\x1b[0m\n"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"text\na\x81b", "file:2: byte 0x81 is not valid"),
        ("ab".encode("utf-16-le"), "full of zero bytes"),
        (bytes(50), "full of zero bytes"),
    ],
)
def test_undecodable_file_is_refused_with_a_fix(content, message):
    with pytest.raises(InputError, match=f"{message}.*--data-encoding"):
        read(content)
