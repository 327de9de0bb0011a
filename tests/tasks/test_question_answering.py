import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.models import vocabulary, word_tokenizer
from tritonproof.data.json_files import read_json
from tritonproof.tasks.text.question_answering.examples import read_questions, sample_questions
from tritonproof.tasks.text.question_answering.scoring import score_answer
from tritonproof.tasks.text.question_answering.spans import END, START, SpanPicker
from tritonproof.tasks.text.question_answering.windows import WindowSplitter

WORDS = list(vocabulary())[4:]


@pytest.fixture(scope="module")
def tokenizer():
    return word_tokenizer()


@pytest.mark.parametrize(
    ("prediction", "answers", "version_2", "exact", "f1"),
    [
        ("The  Eiffel tower!", ["eiffel Tower"], False, 1, 1),
        ("red red fox", ["a red dog", "blue"], False, 0, 0.4),
        ("", [], True, 1, 1),
        ("something", [], True, 0, 0),
        ("", ["something"], True, 0, 0),
        ("the", ["."], False, 1, 0),
        ("the", ["."], True, 1, 1),
    ],
)
def test_scores_follow_the_official_rules(prediction, answers, version_2, exact, f1):
    assert score_answer(prediction, answers, version_2) == {"exact_match": exact, "f1": f1}


@pytest.mark.parametrize(
    ("data", "predictions", "official"),
    [
        ("squad-dev-v1.1.json", "predictions-v1.1-bert-ensemble.json", (86.206, 92.196)),
        ("squad-dev-v2.0.json", "predictions-v2.0-bert-single.json", (78.742, 81.775)),
    ],
)
def test_scorer_gives_the_official_figures(public_data, data, predictions, official):
    answers = json.loads((public_data / predictions).read_text())
    questions = read_questions(read_json(public_data / data))
    scores = [score_answer(answers[q.id], q.answers, q.version_2) for q in questions]
    means = [100 * np.mean([score[name] for score in scores]) for name in ("exact_match", "f1")]
    assert means == pytest.approx(official, abs=5e-4)


@given(st.integers(1, 40), st.integers(1, 300), st.integers(16, 64), st.integers(0, 8))
def test_windows_fit_overlap_and_cover_the_context(tokenizer, asked, words, length, stride):
    context = " ".join(WORDS[:words])
    windows = WindowSplitter(tokenizer, length, stride, True).windows(
        " ".join(WORDS[:asked]), context
    )
    shown = [[context[a:b] for a, b in window.offsets] for window in windows]
    assert shown[0] + [word for words in shown[1:] for word in words[stride:]] == WORDS[:words]
    for window, text in zip(windows, shown, strict=True):
        assert window.size <= length
        assert (
            tokenizer.convert_ids_to_tokens(window.arrays["input_ids"][window.first : -1]) == text
        )
        assert window.arrays["token_type_ids"].tolist() == [0] * window.first + [1] * (
            len(text) + 1
        )


def logits(window, **peaks):
    """Zero but for `start` and `end`, each {position: value}."""
    arrays = {START: np.zeros(window.size), END: np.zeros(window.size)}
    for name, side in ((START, "start"), (END, "end")):
        for position, value in peaks.get(side, {}).items():
            arrays[name][position] = value
    return arrays


@pytest.fixture
def two_windows(tokenizer):
    # [CLS] q [SEP] then w0..w7, and w6..w11.
    return WindowSplitter(tokenizer, 12, 2, True).windows("q", " ".join(f"w{n}" for n in range(12)))


def test_best_span_is_in_order_in_the_context_and_across_windows(two_windows):
    first, second = two_windows
    outputs = [
        logits(first, start={1: 99, 6: 5}, end={1: 99, 4: 9, 7: 2}),
        logits(second, start={5: 5}, end={6: 5}),
    ]
    assert SpanPicker(30, 0).answers(two_windows, outputs, False)[0] == "w8 w9"
    assert SpanPicker(1, 0).answers(two_windows, outputs, False)[0] == "w1"


def test_no_answer_needs_every_window_to_beat_the_threshold(two_windows):
    first, second = two_windows
    outputs = [logits(first, start={0: 20}), logits(second, start={0: 7, 5: 2}, end={5: 3})]
    assert SpanPicker(30, 0).answers(two_windows, outputs, True)[0] == ""
    assert SpanPicker(30, 2.5).answers(two_windows, outputs, True)[0] == "w8"
    assert SpanPicker(30, 0).answers(two_windows, outputs, False)[0] == "w8"
    assert SpanPicker(30, 0, allow_no_answer=False).answers(two_windows, outputs, True)[0] == "w8"


def test_sample_has_long_unanswerable_and_non_ascii_cases(tokenizer):
    questions = sample_questions()
    splitter = WindowSplitter(tokenizer, 384, 128, True)
    assert len(questions) == 12
    assert any(len(splitter.windows(q.question, q.context)) > 1 for q in questions)
    assert any(q.answers == () for q in questions)
    assert any(not answer.isascii() for q in questions for answer in q.answers)
    assert all(answer in q.context for q in questions for answer in q.answers)
