"""Audio files as people save them, and the scores of transcripts."""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile

from tritonproof import InputError
from tritonproof.decoding.audio import read_audio
from tritonproof.spec.loading import load_spec
from tritonproof.tasks import load_examples, open_task
from tritonproof.tasks.audio import sound_examples, sounds
from tritonproof.tasks.audio.word_errors import word_accuracy, word_error_rate
from tritonproof.tensors import alternatives_of
from tritonproof.validation.tensors.outputs import Expectation, compare_outputs


def tone(rate, channels=1):
    wave = 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate // 2) / rate)
    return np.stack([wave] * channels, axis=1)


def examples_in(workshop, data, kind="ctc"):
    spec = load_spec(workshop.tiny(kind), {"data": data})
    return load_examples(open_task(spec), spec)


@pytest.mark.parametrize("rate", [8000, 16_000, 22_050, 96_000])
@pytest.mark.parametrize(
    ("kind", "subtype", "channels"),
    [("WAV", "PCM_U8", 1), ("WAV", "FLOAT", 2), ("WAVEX", "PCM_24", 6), ("FLAC", "PCM_16", 2)],
)
def test_every_form_of_a_file_gives_the_same_sound(rate, kind, subtype, channels):
    samples = read_audio(sounds.saved(tone(rate, channels), rate, kind, subtype), 16_000, 1)
    assert len(samples) == 8000
    assert np.abs(samples - tone(16_000)[:, 0])[200:-200].max() < 0.01


def test_float_file_is_the_same_at_any_time():
    content = sounds.saved(tone(8000), 8000, "WAV", "FLOAT")
    assert content[content.index(b"PEAK") + 12 :][:4] == bytes(4)
    assert soundfile.info(io.BytesIO(content)).frames == 4000


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no WAV or FLAC"),
        (b"RIFF" + bytes(60), "no WAV or FLAC"),
        (sounds.saved(np.zeros(0), 8000), "no sound"),
        (sounds.saved(np.zeros(8000 * 121), 8000), "longer than 120 seconds"),
        (sounds.saved(np.full(9, np.nan), 8000, "WAV", "FLOAT"), "NaN"),
        (sounds.saved(np.full((9, 2), 3e38), 8000, "WAV", "FLOAT"), "too large"),
    ],
    ids=["empty", "cut", "no samples", "long", "nan", "huge"],
)
def test_unusable_file_is_named_with_its_cause(workshop, tmp_path, content, message):
    (tmp_path / "bad.wav").write_bytes(content)
    [example] = examples_in(workshop, tmp_path)
    with pytest.raises(InputError, match=rf"bad\.wav: .*{message}"):
        sound_examples.samples_of(example, 16_000)


TRANSCRIPTS = {
    "a.txt": "Hello\r\nthere".encode("utf-16"),
    "1-2.trans.txt": b"a Hello there\nb other\n",
    "metadata.csv": b"\xef\xbb\xbffile_name;Transcription\r\na.WAV;Hello there\r\n",
    "metadata.jsonl": b'{"file_name": "a.WAV", "text": "Hello there"}',
}


@pytest.mark.parametrize("name", TRANSCRIPTS)
def test_folder_gives_each_sound_its_transcript(workshop, tmp_path, name):
    (tmp_path / "a.WAV").write_bytes(sounds.saved(tone(8000), 8000))
    (tmp_path / name).write_bytes(TRANSCRIPTS[name])
    [example] = examples_in(workshop, tmp_path)
    assert (example.label, len(sound_examples.samples_of(example, 16_000))) == ("Hello there", 8000)


def test_table_may_hold_the_sounds_or_their_paths(workshop, tmp_path):
    content = sounds.saved(tone(8000), 8000, "FLAC")
    (tmp_path / "a.flac").write_bytes(content)
    (tmp_path / "list.jsonl").write_text(json.dumps({"audio_filepath": "a.flac", "text": "Hi"}))
    rows = [{"audio": {"bytes": content, "path": "gone.flac"}, "sentence": "Hi"}]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    for name in ("list.jsonl", "rows.parquet"):
        [example] = examples_in(workshop, tmp_path / name)
        assert (example.content(), example.label) == (content, "Hi")


def test_folders_name_the_classes_of_sounds(workshop, tmp_path):
    for name in ("dog", "fish"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "a.wav").write_bytes(sounds.saved(tone(8000), 8000))
    assert [each.label for each in examples_in(workshop, tmp_path, "keywords")] == [1, 3]


def test_whisper_refuses_a_sound_that_it_would_cut(workshop, tmp_path):
    (tmp_path / "long.wav").write_bytes(sounds.saved(np.zeros(16_001), 16_000))
    with pytest.raises(InputError, match="longer than 1 seconds"):
        examples_in(workshop, tmp_path, "whisper")


def test_vowel_signs_tell_words_apart():
    assert (word_accuracy("दिन", "दान"), word_accuracy("दिन।", "दिन")) == (0, 1)


def test_word_error_rate_is_pooled_over_words_and_ignores_case_and_punctuation():
    spoken = ["The cat sat, didn’t it?", "Yes."]
    assert word_error_rate(spoken, ["THE CAT SAT DIDN'T IT", "no"]) == pytest.approx(1 / 6)
    assert word_accuracy("yes", "no no no") == 0


@pytest.mark.parametrize(("served", "passes"), [("A CAT", True), ("A COT", True), ("A DOT", False)])
def test_transcript_may_differ_only_as_far_as_its_near_ties_explain(served, passes):
    own = {"t": np.array(["A CAT"]), alternatives_of("t"): np.array(['{"edits": 1}'])}
    errors = compare_outputs(Expectation(own, np.ones(1, bool)), {"t": np.array([served])})
    assert (errors.problem is None) == passes


@pytest.mark.parametrize(
    ("settings", "opening"),
    [
        ({}, ((501, 502, 503), (506,))),
        ({"language": "french"}, ((502,), (505,), (506,))),
        ({"task": "translate"}, ((501, 502, 503), (504,), (506,))),
        ({"forced_decoder_ids": [[1, None], [2, 505]]}, ((501, 502, 503), (505,), (506,))),
        ({"forced_decoder_ids": [[1, 503], [2, 504], [3, 506]]}, ((503,), (504,), (506,))),
    ],
)
def test_whisper_opens_with_the_language_and_job_of_its_config(workshop, settings, opening):
    path = shutil.copytree(workshop.tiny("whisper"), Path("model")) / "generation_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    assert open_task(load_spec("./model", {})).facts.opening_ids == opening
