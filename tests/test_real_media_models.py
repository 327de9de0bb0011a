"""Real models by name, and what they serve for photos and speech against their own libraries."""

import io
import json
import shutil
import subprocess

import numpy as np
import pytest
import soundfile
import soxr
import torch
import transformers
from PIL import Image
from tritonclient import grpc

import tritonproof

pytestmark = pytest.mark.big

SENTENCES = ("The cat is sitting on the table.", "Please open the window and close the door.")


@pytest.fixture
def photos(public_data):
    return sorted((public_data / "images").iterdir())


@pytest.fixture
def speech(tmp_path):
    """Sentences in WAV at 22,050 Hz, the last as stereo FLAC, each with its words beside it."""
    if not shutil.which("espeak-ng"):
        pytest.skip("needs espeak-ng")
    (tmp_path / "speech").mkdir()
    files = [tmp_path / f"speech/{number}.wav" for number in range(len(SENTENCES))]
    for path, words in zip(files, SENTENCES, strict=True):
        subprocess.run(["espeak-ng", "-v", "en-us", "-s", "140", "-w", path, words], check=True)
        path.with_suffix(".txt").write_text(words)
    samples, rate = soundfile.read(files[-1])
    files[-1].unlink()
    files[-1] = files[-1].with_suffix(".flac")
    soundfile.write(files[-1], np.stack([samples, samples], axis=1), rate)
    return files


def heard(path):
    samples, rate = soundfile.read(path, dtype="float32", always_2d=True)
    return soxr.resample(samples.mean(axis=1), rate, 16_000)


def passes(model, **options):
    report = tritonproof.check(model, name="m", **options)
    print(report)
    assert report.verdict == "pass"
    return report


def answers(name, contents):
    """Send each text or file as a client with no tritonproof would, and return the outputs."""
    found = []
    with (
        tritonproof.serve("m") as server,
        grpc.InferenceServerClient(server.grpc_address) as client,
    ):
        for content in contents:
            tensor = grpc.InferInput(name, [1, 1], "BYTES")
            result = client.infer("m", [tensor.set_data_from_numpy(np.array([[content]], object))])
            found.append(
                {o.name: result.as_numpy(o.name)[0] for o in result.get_response().outputs}
            )
    return found


@pytest.mark.parametrize(
    "model",
    [
        "facebook/wav2vec2-base-960h",
        "facebook/dinov2-small",
        pytest.param("facebook/detr-resnet-50", marks=pytest.mark.torchvision),
        pytest.param("timm/resnet18.a1_in1k", marks=pytest.mark.torchvision),
        "distilbert/distilbert-base-uncased",
    ],
)
def test_model_passes_by_name_alone(model):
    passes(model)


def test_wav2vec2_serves_the_transcripts_of_transformers(speech):
    model = "facebook/wav2vec2-base-960h"
    report = passes(model, interface="raw", data=speech[0].parent)
    own = transformers.pipeline("automatic-speech-recognition", model)
    served = answers("audio", [path.read_bytes() for path in speech])
    texts = [each["transcript"][0].decode() for each in served]
    print(texts)
    assert texts == [own(heard(path))["text"] for path in speech]
    assert report.metrics["served"]["wer"] < 60


def test_whisper_serves_the_transcripts_of_transformers(speech):
    name = "openai/whisper-tiny"
    passes(name)
    report = tritonproof.validate("m", data=speech[0].parent, report_dir="reports")
    processor = transformers.AutoProcessor.from_pretrained(name)
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name)
    features = (processor(heard(p), sampling_rate=16_000, return_tensors="pt") for p in speech)
    own = [
        processor.decode(model.generate(**each)[0], skip_special_tokens=True) for each in features
    ]
    print(own, report)
    assert (speech[0].parents[1] / "reports/served.txt").read_text().splitlines() == own
    assert (report.verdict, report.metrics["served"]["wer"] < 40) == ("pass", True)


@pytest.mark.torchvision
def test_detr_serves_the_boxes_of_transformers(photos):
    name = "facebook/detr-resnet-50"
    passes(name, interface="raw", data=photos[0].parent)
    processor = transformers.AutoImageProcessor.from_pretrained(name, backend="pil")
    model = transformers.AutoModelForObjectDetection.from_pretrained(name)
    count = 0
    for path, served in zip(
        photos, answers("image", [p.read_bytes() for p in photos]), strict=True
    ):
        picture = Image.open(path).convert("RGB")
        with torch.no_grad():
            outputs = model(**processor(picture, return_tensors="pt"))
        [own] = processor.post_process_object_detection(outputs, 0.5, [picture.size[::-1]])
        order = own["scores"].argsort(descending=True)
        found = json.loads(served["detections"][0])
        print(path.name, [each["label"] for each in found])
        names = [model.config.id2label[number] for number in own["labels"][order].tolist()]
        assert [each["label"] for each in found] == names
        boxes = np.reshape([list(each["box"].values()) for each in found], (-1, 4))
        assert np.allclose(boxes, own["boxes"][order], atol=0.1)
        count += len(found)
    assert count > 3


@pytest.mark.torchvision
def test_timm_model_serves_the_classes_of_timm(photos):
    import timm

    passes("timm/resnet18.a1_in1k", interface="raw")
    model = timm.create_model("hf-hub:timm/resnet18.a1_in1k", pretrained=True).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    names = timm.data.ImageNetInfo()
    for path, served in zip(
        photos, answers("image", [p.read_bytes() for p in photos]), strict=True
    ):
        with torch.no_grad():
            shares = model(prepare(Image.open(path).convert("RGB"))[None])[0].softmax(0)
        print(path.name, served)
        assert served["label"][0].decode() == names.index_to_description(int(shares.argmax()))
        assert served["score"][0] == pytest.approx(float(shares.max()), abs=1e-4)


def test_dinov2_serves_the_vectors_of_transformers(photos):
    name = "facebook/dinov2-small"
    passes(name, interface="raw")
    processor = transformers.AutoImageProcessor.from_pretrained(name, backend="pil")
    model = transformers.AutoModel.from_pretrained(name)
    files = [path.read_bytes() for path in photos]
    for content, served in zip(files, answers("image", files), strict=True):
        with torch.no_grad():
            own = model(**processor(Image.open(io.BytesIO(content)), return_tensors="pt"))
        assert np.allclose(served["embedding"], own.pooler_output[0], atol=1e-3)


def test_sentiment_model_answers_curl():
    passes("distilbert/distilbert-base-uncased-finetuned-sst-2-english", interface="raw")
    text = {"name": "text", "shape": [1, 1], "datatype": "BYTES", "data": ["A warm, funny film"]}
    with tritonproof.serve("m") as server:
        url = f"http://{server.http_address}/v2/models/m/infer"
        body = json.dumps({"inputs": [text]})
        reply = subprocess.check_output(["curl", "-s", "--noproxy", "*", url, "-d", body])
    outputs = {each["name"]: each["data"] for each in json.loads(reply)["outputs"]}
    assert (outputs["label"], outputs["score"][0] > 0.99) == (["POSITIVE"], True)


@pytest.mark.parametrize(
    "model",
    ["sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilbert-base-cased-distilled-squad"],
)
def test_text_model_passes_with_raw_input(model):
    passes(model, interface="raw")
