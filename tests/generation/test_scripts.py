"""Generating models behind someone's own script, which takes a prompt and no settings."""

import shlex
from pathlib import Path

import pytest

import tritonproof
from tests.support import deployments as deploy

pytestmark = [pytest.mark.usefixtures("in_process"), pytest.mark.slow]

WHISPER = """
def answer(self, feed):
    import base64, io, soundfile, soxr, transformers

    def read(file):
        frames, rate = soundfile.read(io.BytesIO(file), dtype="float32", always_2d=True)
        samples = frames.mean(axis=1)
        return samples if rate == 16000 else soxr.resample(samples, rate, 16000)

    if not self.state:
        for name in ("ModelForSpeechSeq2Seq", "FeatureExtractor", "Tokenizer"):
            self.state[name] = getattr(transformers, "Auto" + name).from_pretrained({folder!r})
    model, extractor, tokenizer = self.state.values()
    texts = []
    for given in feed["sound"]:
        bands = extractor({samples}, sampling_rate=16000, return_tensors="pt")["input_features"]
        [ids] = model.generate(bands, max_new_tokens=11, force_unique_generate_call=True)
        texts.append(tokenizer.decode(ids, skip_special_tokens=True).strip())
    return {{"said": np.array([[({answer}).encode()] for text in texts], object)}}
"""


@pytest.fixture
def whisper(workshop, root):
    folder = workshop.tiny("whisper")

    def validate(samples, kind="FP32", answer="text", **keys):
        dims = [1] if kind == "STRING" else [-1]
        tensors = {
            "input": deploy.entries(["sound"], kind, dims),
            "output": deploy.entries(["said"], "STRING", [1]),
        }
        method = WHISPER.format(folder=str(folder), samples=samples, answer=answer)
        deploy.python_model(root, None, method, name="m", **tensors)
        options = {"max_new_tokens": 11}
        return tritonproof.validate("m", reference=folder, task_options=options, **keys)

    return validate


@pytest.mark.parametrize(
    ("samples", "kind"),
    [("given", "FP32"), ("read(base64.b64decode(given[0], validate=True))", "STRING")],
    ids=["samples", "base64"],
)
def test_whisper_behind_a_script_passes_with_no_code(whisper, samples, kind):
    report = whisper(samples, kind)
    assert report.verdict == "pass", str(report)


def test_script_that_hears_another_sound_fails_and_its_case_replays(whisper, cli):
    report = whisper("given[::2]")
    assert report.verdict == "fail", str(report)
    replay = shlex.split(report.diagnosis["replay"])[1:]
    assert cli(*replay).code == 1
    whisper("given", report_dir="other")
    assert cli(*replay).code == 0


def test_answer_in_json_is_no_fault_and_a_codec_reads_it(whisper):
    answer = 'json.dumps({"words": text})'
    with pytest.raises(tritonproof.InputError, match=r"(?s)holds JSON.*def encode\(audio\)"):
        whisper("read(given[0])", "STRING", answer)
    decode = 'def decode(said):\n    return {"text": json.loads(said.item())["words"]}\n'
    Path("codec.py").write_text(f"import json\n{decode}")
    report = whisper("read(given[0])", "STRING", answer, codec="codec.py")
    assert report.verdict == "pass", str(report)


TRANSLATOR = """
def answer(self, feed):
    import transformers

    if not self.state:
        for name in ("ModelForSeq2SeqLM", "Tokenizer"):
            self.state[name] = getattr(transformers, "Auto" + name).from_pretrained({folder!r})
    model, tokenizer = self.state.values()
    texts = [each.decode() for each in feed["source"].flat]
    cut = dict(truncation=True, max_length=model.config.max_position_embeddings)
    prompts = [tokenizer({text}, return_tensors="pt", **cut) for text in texts]
    made = [model.generate(**each, max_new_tokens=6) for each in prompts]
    answers = [tokenizer.decode(ids[0], skip_special_tokens=True) for ids in made]
    return {{"target": np.array([[each.encode()] for each in answers], object)}}
"""


@pytest.mark.parametrize(("text", "verdict"), [("text", "pass"), ("text[:9]", "fail")])
def test_script_that_generates_from_text_needs_a_codec(workshop, root, text, verdict):
    folder = workshop.tiny("marian")
    tensors = {
        "input": deploy.entries(["source"], "STRING", [1]),
        "output": deploy.entries(["target"], "STRING", [1]),
    }
    method = TRANSLATOR.format(folder=str(folder), text=text)
    deploy.python_model(root, None, method, name="m", **tensors)
    keys = {"reference": folder, "task_options": {"max_new_tokens": 6}}
    with pytest.raises(tritonproof.InputError, match=r"def encode\(text\)"):
        tritonproof.validate("m", **keys)
    Path("codec.py").write_text('def encode(text):\n    return {"source": text}\n')
    report = tritonproof.validate("m", codec="codec.py", **keys)
    assert report.verdict == verdict, str(report)
