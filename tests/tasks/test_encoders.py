"""The tasks that classify, tag and embed."""

import json
import shutil
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from transformers.image_utils import load_image

import tritonproof
from tests.support import surgery
from tritonproof import InputError
from tritonproof.data.records import Record
from tritonproof.processing.images import read_picture
from tritonproof.runners.torch_runner import TorchRunner
from tritonproof.spec.loading import load_spec
from tritonproof.tasks import load_examples, open_task
from tritonproof.tasks.finishing.entities import entities_of
from tritonproof.tasks.labels import Labels
from tritonproof.tasks.vision.images import made_up_picture, picture_of
from tritonproof.validation.tensors import data

big = pytest.mark.slow


def examples_of(model, **options):
    spec = load_spec(model, options)
    return load_examples(open_task(spec), spec)


def _channels_reversed(graph):
    text = "order = Constant<value_ints = [2, 1, 0]>()\nbgr = Gather<axis = 1>(pixel_values, order)"
    return surgery.before(graph, text, pixel_values="bgr")


def _types_ignored(graph):
    return surgery.before(graph, "none = Mul(input_ids, zero)", token_type_ids="none")


def _mask_ignored(graph):
    return surgery.before(graph, "all = Max(attention_mask, one)", attention_mask="all")


def _tanh_gelu(graph):
    return surgery.set_attribute(graph, "Gelu", "approximate", "tanh")


@pytest.mark.parametrize(
    ("kind", "task", "measure", "fault"),
    [
        ("sentiment", "text-classification", "accuracy", _tanh_gelu),
        pytest.param(
            "reranker", "text-classification", "best_passage_agreement", _types_ignored, marks=big
        ),
        pytest.param("tagger", "token-classification", "f1", _mask_ignored, marks=big),
        pytest.param(
            "embedder", "feature-extraction", "neighbour_agreement", _mask_ignored, marks=big
        ),
        pytest.param(
            "resnet", "image-classification", "top5_agreement", _channels_reversed, marks=big
        ),
        pytest.param("vit", "image-classification", "top1_agreement", _tanh_gelu, marks=big),
    ],
)
def test_task_passes_its_export_and_catches_a_fault(workshop, deploy, kind, task, measure, fault):
    folder = deploy(kind)
    report = tritonproof.validate("m", golden="g.json", update_golden=True)
    assert (report.verdict, report.reference["task"]) == ("pass", task), str(report)
    assert measure in report.metrics["served"] | report.agreement
    assert min(report.agreement.values()) > 99.9

    (folder / "1/manifest.json").unlink()
    surgery.edit_file(folder / "1/model.onnx", fault)
    report = tritonproof.validate("m", reference=workshop.tiny(kind), golden="g.json")
    assert (report.verdict, report.diagnosis["stage"]) == ("fail", "export"), str(report)
    # Golden examples go one at a time, with no padding for a mask to hide.
    assert report.checks[-1]["status"] == ("pass" if fault is _mask_ignored else "fail")


@pytest.mark.slow
def test_onnx_file_from_elsewhere_is_published_only_against_its_own_reference(workshop, root, cli):
    files = workshop.export_of("sentiment") / "m/1"
    arguments = ("check", files / "model.onnx", "--name", "theirs")
    assert "--reference" in cli(*arguments).err
    assert cli(*arguments, "--reference", workshop.tiny("sentiment", 1)).code == 1
    assert not (root / "theirs").exists()
    assert cli(*arguments, "--reference", workshop.tiny("sentiment")).code == 0
    assert (root / "theirs/1/model.onnx.data").read_bytes() == (
        files / "model.onnx.data"
    ).read_bytes()


@pytest.mark.usefixtures("in_process")
def test_student_whose_reference_is_a_file_is_held_to_its_teacher_too(workshop, deploy):
    graph = deploy("sentiment") / "1/model.onnx"
    model = workshop.tiny("sentiment")
    options = {"task": "text-classification", "tokenizer": str(model), "margin": 0.5}
    report = tritonproof.validate(
        "m", reference=graph, teacher=model, data="generated", limit=40, **options
    )
    assert (report.verdict, report.quality["name"]) == ("pass", "teacher"), str(report)
    assert report.quality["size"] is None


def test_student_is_held_to_its_teacher_on_the_teachers_own_labels(workshop, deploy, tmp_path):
    deploy("sentiment")
    spec = load_spec(workshop.tiny("sentiment"), {"data": "generated", "limit": 60})
    task = open_task(spec)
    model, tokenizer = task.load(), task.checkpoint.tokenizer()
    with Path("d.jsonl").open("w") as file:
        for example in load_examples(task, spec):
            logits = model(
                **tokenizer(example.text, truncation=True, max_length=64, return_tensors="pt")
            ).logits
            print(
                json.dumps(
                    {"text": example.text, "label": model.config.id2label[int(logits.argmin())]}
                ),
                file=file,
            )
    # The same weights under swapped names, so it gets right all that the student gets wrong.
    teacher = shutil.copytree(workshop.tiny("sentiment"), tmp_path / "teacher")
    model.config.id2label, model.config.label2id = {0: "POSITIVE", 1: "NEGATIVE"}, None
    model.config.save_pretrained(teacher)
    report = tritonproof.validate("m", data="d.jsonl", teacher=teacher)
    assert (report.verdict, report.quality["name"], report.quality["size"]) == (
        "fail",
        "teacher",
        1,
    )
    assert [side["accuracy"] for side in report.metrics.values()] == [0, 0, 100]


@pytest.mark.parametrize("label", ["positive", " POSITIVE", "1", "1.0", 1])
def test_label_may_be_a_name_or_a_number(workshop, label):
    Path("d.jsonl").write_text(json.dumps({"Review": "Good", "label": label}))
    [example] = examples_of(
        workshop.tiny("sentiment"), data={"source": "d.jsonl", "columns": {"text": "review"}}
    )
    assert (example.text, example.label) == ("Good", {1})


@pytest.mark.parametrize(
    ("kind", "row", "message"),
    [
        ("sentiment", {"text": "a", "label": "postive"}, "d.jsonl:1: the label 'postive' is none"),
        ("sentiment", {"text": "a", "label": 2}, "Numbers from 0 to 1"),
        ("sentiment", {"sentence": "a", "premise": "b"}, "both 'sentence' and 'premise'"),
        ("tagger", {"tokens": ["a", "b"], "ner_tags": [0]}, "2 words and 1 tags"),
        ("resnet", {"image": "none.png"}, "does not exist"),
    ],
)
def test_unclear_row_is_refused(workshop, kind, row, message):
    Path("d.jsonl").write_text(json.dumps(row))
    with pytest.raises(InputError, match=message):
        examples_of(workshop.tiny(kind), data="d.jsonl")


def test_query_beside_text_is_a_pair_and_a_constant_score_does_not_agree(workshop):
    Path("d.csv").write_text("query,text\nq,a\nq,b\nr,c\n")
    task, examples = (
        open_task(load_spec(workshop.tiny("reranker"), {})),
        examples_of(workshop.tiny("reranker"), data="d.csv"),
    )
    assert (examples[0].text, examples[0].pair) == ("q", "a")
    ours, theirs = (
        [task.predict({"logits": np.array([s])}) for s in side] for side in ([-3, -2, -1], [-2] * 3)
    )
    assert next(iter(task.agreement(examples, ours, theirs).values())) == pytest.approx([1 / 3] * 3)


def test_numbers_that_are_names_are_never_taken_for_positions():
    stars, record = Labels(list("12345")), Record({}, "d.csv:2")
    assert stars.number(1, record, "label") == 0
    with pytest.raises(InputError, match="none of the model's"):
        stars.number(0, record, "label")


def test_rows_of_a_long_text_are_joined_in_order_however_they_were_batched(workshop):
    task = open_task(load_spec(workshop.tiny("tagger"), {}))
    codec, runner = task.own_codec(()), TorchRunner(task.load, ["logits"], "fp32", "cpu")
    examples = task.sample_examples()[-2:]
    batches = data.batches_of(codec, examples)
    batched = data.predict(codec, examples, batches, [runner.run(b.inputs) for b in batches])
    assert list(batched) == [data.predict_alone(codec, runner, each)[0] for each in examples]


def test_entities_are_read_from_any_tagging_scheme():
    expected = {("PER", 0, 2), ("PER", 2, 3), ("LOC", 4, 5)}
    for tags in (
        "B-PER I-PER B-PER O B-LOC",
        "I-PER I-PER B-PER O I-LOC",
        "B-PER E-PER S-PER O S-LOC",
    ):
        assert entities_of(tags.split()) == expected


def test_rotated_grey_and_deep_images_are_read_as_transformers_reads_them(workshop, tmp_path):
    for name in ("cat", "Hound"):
        (tmp_path / "images" / name).mkdir(parents=True)
    upright = made_up_picture(np.random.default_rng(0)).convert("L")
    exif = Image.Exif()
    exif[0x0112] = 6
    upright.rotate(90, expand=True).save("images/cat/turned.PNG", exif=exif)
    Image.fromarray(np.asarray(upright).astype(np.uint16)).save("images/Hound/deep.png")
    Path("images/cat/._turned.png").write_text("junk")
    pictures = examples_of(workshop.tiny("resnet"), data="images")
    assert [picture.label for picture in pictures] == [1, 0]
    for picture in pictures:
        assert np.array_equal(picture_of(picture), upright.convert("RGB"))
        assert np.array_equal(picture_of(picture), load_image(picture.source))
        assert np.array_equal(read_picture(picture.content()), load_image(picture.source))


def test_pooling_is_the_models_own_wherever_the_padding_is(workshop):
    encoder = open_task(load_spec(workshop.tiny("embedder"), {})).load()
    outputs = encoder(
        input_ids=torch.tensor([[0, 1, 9, 2]]), attention_mask=torch.tensor([[0, 1, 1, 1]])
    )
    first = outputs["last_hidden_state"][0, 1]
    assert torch.allclose(outputs["sentence_embedding"][0], first / first.norm())


def test_task_in_the_docs_works_through_its_entry_point(workshop, tmp_path, monkeypatch, deploy):
    page = (Path(__file__).parents[2] / "docs/reference/tasks.md").read_text()
    source = page.partition("## A task of your own")[2].split("```")[1].removeprefix("python")
    (tmp_path / "ratings.py").write_text(source)
    (info := tmp_path / "ratings-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: ratings\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[tritonproof.tasks]\nrating = ratings:Rating\n")
    monkeypatch.syspath_prepend(tmp_path)
    deploy("sentiment")
    Path("d.csv").write_text("text,label\nFine,0.8\n")
    report = tritonproof.validate("m", task="rating", data="d.csv")
    assert (report.verdict, list(report.metrics["served"])) == ("pass", ["closeness"])


def test_a_models_own_code_runs_only_when_trusted(workshop, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules")
    )
    folder = shutil.copytree(workshop.tiny("sentiment"), tmp_path / "model")
    source = f"""
        import transformers
        open({str(tmp_path / "ran")!r}, "w").close()
        class Config(transformers.BertConfig):
            model_type = "own"
        class Model(transformers.BertForSequenceClassification):
            config_class = Config
    """
    (folder / "own.py").write_text(textwrap.dedent(source))
    classes = {"AutoConfig": "own.Config", "AutoModelForSequenceClassification": "own.Model"}
    config = json.loads((folder / "config.json").read_text()) | {
        "model_type": "own",
        "auto_map": classes,
    }
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="--trust-remote-code"):
        open_task(load_spec(folder, {}))
    assert not (tmp_path / "ran").exists()
    assert (
        type(open_task(load_spec(folder, {"trust_remote_code": True})).load()).__name__ == "Model"
    )
