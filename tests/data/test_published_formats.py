import json
import shutil
from pathlib import Path

import pytest

from tritonproof import InputError
from tritonproof.data.recordings.reading import read_recording
from tritonproof.data.sources import read_records
from tritonproof.spec import DataSpec
from tritonproof.tasks.finishing.entities import entities_of
from tritonproof.tasks.text.question_answering import examples as questions
from tritonproof.tasks.text.text_task import TextTask
from tritonproof.tasks.text.token_classification import TokenClassification

SENTENCES = [
    (
        ["Zoë", "left", '"', "New", "York", "#", ","],
        ["B-PER", "O", "O", "B-LOC", "I-LOC", "O", "O"],
    ),
    (["text", "#tag", "O", ";"], ["O", "O", "B-PER", "O"]),
]


def conll(line="{}\t{}\n", before=""):
    return "\n".join(before + "".join(map(line.format, *each)) for each in SENTENCES)


def read(name, content, columns=TokenClassification.columns):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(read_records(f"./{name}", DataSpec(), columns))


FORMS = {
    "tabs": conll(),
    "spaces": conll("{} {}\n"),
    "aligned": conll("{:8}{}  \n"),
    "conll-2003": "-DOCSTART- -X- -X- O\n\n" + conll("{} NNP I-NP {}\n"),
    "comments": conll(before="# sent_id = 1\n# text = a b\n"),
    "windows": (conll() + "\n\n").replace("\n", "\r\n").encode("utf-16"),
    "spreadsheet": conll().replace("\n\n", "\n\t\n").replace('"', '""""'),
    "all quoted": conll('"{}"\t"{}"\n').replace('"""', '""""').replace("\n\n", '\n""\t""\n'),
    "tags first": conll("{1}\t{0}\n"),
    "heading": "tokens\tner_tags\n" + conll(),
    "numbered": conll("1\t{}\t{}\t-\n"),
    "no last line end": "\n" + conll().rstrip(),
}


@pytest.mark.parametrize("suffix", ["conll", "txt", "tsv"])
@pytest.mark.parametrize("form", FORMS)
def test_conll_reads_the_same_under_any_name(form, suffix):
    records = read(f"dev.{suffix}", FORMS[form])
    assert [(each.fields["tokens"], each.fields["tags"]) for each in records] == SENTENCES


@pytest.mark.parametrize("suffix", ["conll", "txt"])
def test_conll_line_with_no_tag_is_named(suffix):
    with pytest.raises(InputError, match=rf"dev.{suffix}:13: most lines have 2 columns, .* has 1"):
        read(f"dev.{suffix}", conll() + "word\n")


def test_task_that_tags_no_words_gets_the_sentences():
    records = read("dev.txt", conll(), TextTask.columns)
    assert [each.text("text") for each in records] == [" ".join(each) for each, _ in SENTENCES]


def test_short_lines_of_plain_text_are_not_taken_for_conll():
    content = "Thank you\nPlan B\n\nNot OK\nSee you\n"
    assert [each.fields["text"] for each in read("d.txt", content)] == [
        line for line in content.splitlines() if line
    ]


@pytest.mark.parametrize("name", ["dev.conll", "dev.txt"])
def test_wnut_17_has_its_published_counts(public_data, name):
    shutil.copy(public_data / "wnut17-dev.conll", name)
    records = list(read_records(f"./{name}", DataSpec(), TokenClassification.columns))
    assert len(records) == 1009
    assert sum(len(record.fields["tokens"]) for record in records) == 15_733
    assert sum(len(entities_of(record.fields["tags"])) for record in records) == 836


QUOTED = '"It works, mostly."'
GLUE = {
    "cola": ("", "gj04\t1\t\t{0}\n", "sentence", None, "1"),
    "sst-2": ("sentence\tlabel\n", "{0} \t1\n", "sentence", None, "1"),
    "mrpc": (
        "\ufeffQuality\t#1 ID\t#2 ID\t#1 String\t#2 String\n",
        "1\t7\t8\t{0}\tYes\n",
        *("sentence1", "sentence2", "1"),
    ),
    "qqp": (
        "id\tqid1\tqid2\tquestion1\tquestion2\tis_duplicate\n",
        "0\t7\t8\t{0}\tYes\t1\n",
        *("question1", "question2", "1"),
    ),
    "mnli": (
        "index\tgenre\tsentence1\tsentence2\tlabel1\tgold_label\n",
        "0\tslate\t{0}\tYes\tentailment\tneutral\n",
        *("sentence1", "sentence2", "neutral"),
    ),
    "qnli": (
        "index\tquestion\tsentence\tlabel\n",
        "0\t{0}\tYes\tentailment\n",
        *("question", "sentence", "entailment"),
    ),
    "rte": (
        "index\tsentence1\tsentence2\tlabel\n",
        "0\t{0}\tYes\tentailment\n",
        *("sentence1", "sentence2", "entailment"),
    ),
}


@pytest.mark.parametrize("texts", [[QUOTED, "Plain"], [QUOTED, 'He said "no', '"Why?"']])
@pytest.mark.parametrize("name", GLUE)
def test_glue_has_known_columns_and_keeps_its_quotes(name, texts):
    heading, row, first, second, label = GLUE[name]
    records = read("dev.tsv", heading + "".join(map(row.format, texts)), TextTask.columns)
    assert [record.text(first) for record in records] == texts
    assert {record.value("label") for record in records} == {label}
    assert {record.fields.get(second) for record in records} == {second and "Yes"}


def test_mrqa_header_is_no_example():
    qas = [{"qid": "q1", "question": "Who?", "answers": ["Ada"], "question_tokens": [["Who", 0]]}]
    lines = [{"header": {"dataset": "Ours", "split": "dev"}}, {"context": "Ada did.", "qas": qas}]
    records = read("dev.jsonl", "\n".join(map(json.dumps, lines)), questions.COLUMNS)
    expected = questions.Question("q1", "Who?", "Ada did.", ("Ada",))
    assert questions.read_questions(records) == [expected]


def test_perf_analyzers_openai_payloads_are_prompts():
    parts = [{"type": "text", "text": "Why?"}]
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": parts}]
    bodies = [{"messages": chat, "max_tokens": 4}, {"prompt": "Once"}, {"prompt": ["Twice"]}]
    entries = [{"payload": [body], "session_id": ["a"], "delay": [10]} for body in bodies]
    records = read("in.json", json.dumps({"data": entries}), ("prompt",))
    assert records[0].fields["messages"] == chat
    assert [each.text("prompt") for each in records[1:]] == ["Once", "Twice"]
    assert read_recording(DataSpec(source="in.json")) is None
