import codecs
import gzip
import json
from pathlib import Path

import pytest

from tritonproof import InputError
from tritonproof.data import json_files
from tritonproof.data.sources import read_records
from tritonproof.spec import DataSpec
from tritonproof.tasks.text.question_answering.examples import COLUMNS, Question, read_questions

ROWS = [
    {
        "id": "a",
        "question": "Où?",
        "context": "À Kraków.\u2028Oui.",
        "answers": {"text": ["Kraków"]},
    },
    {"id": "b", "question": "When?", "context": "In 1931.", "answers": {"text": ["1931"]}},
]
EXPECTED = [Question(r["id"], r["question"], r["context"], (*r["answers"]["text"],)) for r in ROWS]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
PARAGRAPHS = [
    {"context": r["context"], "qas": [r | {"answers": [{"text": r["answers"]["text"][0]}]}]}
    for r in ROWS
]


def read(content, name="data.jsonl", **data):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_questions(read_records(f"./{name}", DataSpec(**data), COLUMNS))


FORMS = {
    "lines": LINES,
    "array": json.dumps(ROWS, indent=2),
    "squad": json.dumps({"version": "1.1", "data": [{"paragraphs": PARAGRAPHS}]}),
    "wrapped rows": json.dumps({"data": ROWS}),
    "bom": codecs.BOM_UTF8 + LINES.encode(),
    "joined files": b"".join(codecs.BOM_UTF8 + json.dumps(row).encode() + b"\n" for row in ROWS),
    "crlf and blank lines": "\r\n" + LINES.replace("\n", "\r\n  \r\n"),
    "utf-16": LINES.encode("utf-16"),
    "gzip": gzip.compress(LINES.encode()),
    "headings": LINES.replace('"question"', '"Question "').replace('"text"', '"TEXT"'),
    "plain answers": LINES.replace('{"text": ["1931"]}', "1931").replace('"answers"', '"answer"'),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_questions(form):
    assert read(FORMS[form]) == EXPECTED


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (LINES + '{"question": "x", "context": "y"\n' + LINES, r"data.jsonl:3: not valid JSON"),
        (LINES + "\n{'question': 1}", r"data.jsonl:4:2: not valid JSON"),
        (LINES + '{"question": "x"}', r"data.jsonl:3: the field 'context' is missing"),
        ('{"question": " ", "context": "y"}', r"data.jsonl:1: 'question' must be text"),
        ('{"question": "x", "question": "z"}', r"data.jsonl:1: .*'question' twice"),
        ('{"question": "\\ud800", "context": "y"}', r"surrogate"),
        ('{"question": "x", "context": "y", "answers": [1.5]}', r"cannot read the answer 1.5"),
        ('{"data": [{"paragraphs": [{"qas": [{}]}]}]}', r"data\[0\] paragraphs\[0\]: the field"),
        ("[1]", r"item 1: expected an object"),
        ("[" * 100_000, r"nested too deeply"),
        (b'{"question": "a\x81b"}', r"data.jsonl:1: byte 0x81 .* as UTF-8"),
        (gzip.compress(LINES.encode())[:-9], r"Cannot read"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_bad_data_is_refused_with_its_place(content, message):
    with pytest.raises(InputError, match=message):
        read(content)


def test_size_limit_counts_the_unpacked_bytes(monkeypatch):
    monkeypatch.setattr(json_files, "MAX_BYTES", 1 << 20)
    with pytest.raises(InputError, match="more than 1 MiB"):
        read(gzip.compress(b" " * (2 << 20)), "data.jsonl.gz")


def test_one_unanswerable_question_makes_the_set_version_2():
    questions = read(
        LINES
        + '{"question": "x", "context": "y", "answers": []}\n{"question": "x", "context": "y"}'
    )
    assert all(question.version_2 for question in questions)
    assert [question.labelled for question in questions] == [True, True, True, False]


def test_data_set_is_read_by_config_and_split(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    folder = tmp_path / "set"
    folder.mkdir()
    for name, row in zip("ab", ROWS, strict=True):
        (folder / f"{name}.jsonl").write_text(json.dumps(row))
    configs = [
        {"config_name": n, "data_files": [{"split": "test", "path": f"{n}.jsonl"}]} for n in "ab"
    ]
    (folder / "README.md").write_text(f"---\n{json.dumps({'configs': configs})}\n---\n")
    records = read_records(str(folder), DataSpec(config="b", split="test"), COLUMNS)
    assert read_questions(records) == EXPECTED[1:]
    with pytest.raises(InputError, match="split 'validation'"):
        list(read_records(str(folder), DataSpec(config="b"), COLUMNS))
