import gzip
import io
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from tritonproof import InputError
from tritonproof.data import json_files
from tritonproof.data.sources import read_records
from tritonproof.spec import DataSpec

ROWS = [("Café, “open”", "1"), ('A "b"; c', "0"), ("label", "1")]
CSV = 'text,label\n"Café, “open”",1\n"A ""b""; c",0\nlabel,1\n'
TSV = 'text\tlabel\nCafé, “open”\t1\nA "b"; c\t0\nlabel\t1\n'


def parquet(rows):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table([*zip(*rows, strict=True)], ["Text", "label"]), file)
    return file.getvalue()


def read(name, content, **data):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    records = read_records(f"./{name}", DataSpec(**data), ("text", "label"))
    return [(record.text("text"), record.value("label")) for record in records]


FORMS = {
    "plain.csv": CSV,
    "bom-crlf.csv": "\ufeff" + CSV.replace("\n", "\r\n"),
    "windows.csv": CSV.encode("cp1252"),
    "semicolons.csv": 'sep=;\ntext;label\nCafé, “open”;1\n"A ""b""; c";0\nlabel;1\n',
    "title.csv": "Text\nReviews, May 2026\n,\n" + CSV,
    "blank-rows.csv": CSV.replace("1\n", "1\n\n,\n"),
    "headings.csv": CSV.replace("text,label", " TEXT , Label "),
    "empty-columns.csv": "".join(f",{line},,\n" for line in CSV.splitlines()),
    "joined.csv": CSV.replace("\nlabel,", "\n\ufefftext,label\nlabel,"),
    "packed.csv.gz": gzip.compress(CSV.encode()),
    "plain.tsv": TSV,
    "quoted.tsv": TSV.replace('A "b"; c', '"A ""b""; c"'),
    "excel.txt": TSV.encode("utf-16"),
    "plain.parquet": parquet(ROWS),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_rows(name):
    assert read(name, FORMS[name]) == ROWS


def test_bare_quote_in_tsv_swallows_no_row():
    assert read("d.tsv", 'text\n"a\nb"\n') == [("a\nb", None)]
    assert read("d.tsv", 'text\tlabel\n"a\t1\nb"\t0\n') == [('"a', "1"), ('b"', "0")]


def test_row_that_holds_column_names_is_not_taken_for_the_header():
    assert read("d.csv", "text,topic\na,x\ntext,label\n") == [("a", None), ("text", None)]
    assert len(read("d.txt", "a\tx\nb\tx\ntext\tx\n")) == 3


@pytest.mark.parametrize("cell", ['"[""a b"", ""c""]"', "\"['a b', 'c']\"", "['a b' 'c']"])
def test_cell_may_hold_a_list_as_json_python_or_numpy_writes_it(cell):
    assert read("d.csv", f"text,label\nx,{cell}\n") == [("x", ["a b", "c"])]


def test_plain_text_is_an_example_a_line():
    assert read("d.txt", "\ufefftext \r\n\r\n[a], b\r\n") == [("text", None), ("[a], b", None)]


def test_other_encoding_can_be_named(caplog):
    content = "text\nПривет\n".encode("cp1251")
    read("d.csv", content)
    assert "Windows-1252" in caplog.text
    assert "--data-encoding" in caplog.text
    assert read("d.csv", content, encoding="cp1251") == [("Привет", None)]


@pytest.mark.parametrize(
    ("name", "content", "data", "message"),
    [
        ("d.csv", CSV + "a, b,1\n", {}, "d.csv:5: this row has 3 cells"),
        ("d.csv", CSV + "Total\n", {}, "d.csv:5: this row has 1 cells"),
        ("d.csv", CSV + '"a,1\nb,0\n', {}, "d.csv:5: a quoted cell is not closed"),
        ("d.csv", CSV + ",1\n", {}, "d.csv:5: the field 'text' is missing"),
        ("d.csv", "text,Text\na,b\n", {}, "two columns are named 'text'"),
        ("d.csv", "label,text,,\n1,a, b,\n", {}, "d.csv:2: this row has 4 cells"),
        ("d.txt", "Hello\n".encode("utf-16-le"), {"encoding": "utf-8"}, "full of zero bytes"),
        ("d.csv", "Good,1\n", {}, "no header names a column"),
        ("d.csv", CSV, {"columns": {"label": "lable"}}, "no column 'lable'. Did you mean 'label'"),
        ("d.csv", CSV, {"columns": {"txt": "a"}}, "Did you mean 'text'"),
        ("d.parquet", CSV, {}, "as Parquet"),
        ("d.parquet", parquet([("x" * 100_000, "1")] * 100), {}, "more than 1 MiB"),
    ],
    ids=lambda value: str(value)[-12:] if isinstance(value, str) else "",
)
def test_unclear_table_is_refused_with_its_cause(monkeypatch, name, content, data, message):
    monkeypatch.setattr(json_files, "MAX_BYTES", 1 << 20)
    with pytest.raises(InputError, match=message):
        read(name, content, **data)


def test_line_files_must_match_line_for_line(tmp_path):
    (tmp_path / "val.source").write_text("a\u2028b\r\nc\r\n")
    (tmp_path / "val.target").write_text("x\ny")
    assert [r.fields["target"] for r in read_records(str(tmp_path), DataSpec(), ())] == ["x", "y"]
    (tmp_path / "val.target").write_text("x\ny\nz\n")
    with pytest.raises(InputError, match=r"has 2 lines and .* has 3"):
        list(read_records(str(tmp_path), DataSpec(), ()))
