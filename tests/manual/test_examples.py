"""The specs and the scripts in examples/."""

import json
import subprocess
from pathlib import Path

import jsonschema
import numpy as np
import pytest
import yaml

import tritonproof
from tests.support.manual import PROJECT, environment
from tritonproof.spec.loading import load_spec
from tritonproof.spec.schema import json_schema

EXAMPLES = sorted(PROJECT.glob("examples/*.yaml"))


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_example_loads_and_fits_the_schema(example):
    assert load_spec(example, {}).model
    values = yaml.safe_load(example.read_text())
    jsonschema.validate(values, json_schema())
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(values | {"precison": "fp16"}, json_schema())


@pytest.mark.big
def test_distilled_student_keeps_its_teachers_quality_and_a_random_one_does_not(workshop):
    import torch
    import transformers

    random, good, bad = np.random.default_rng(0), ["tide", "water", "mill"], ["gate", "day", "next"]
    labels = random.integers(2, size=600).tolist()
    texts = [" ".join(random.choice([*(good if label else bad), "the"], 8)) for label in labels]
    for name, part in (("train", slice(300)), ("dev", slice(300, 600))):
        rows = zip(texts[part], labels[part], strict=True)
        Path(f"{name}.jsonl").write_text(
            "".join(json.dumps({"text": t, "label": n}) + "\n" for t, n in rows)
        )
    tokenizer = transformers.AutoTokenizer.from_pretrained(workshop.tiny("sentiment"))
    config = transformers.AutoConfig.from_pretrained(
        workshop.tiny("sentiment"), num_hidden_layers=3
    )
    torch.manual_seed(0)
    teacher = transformers.AutoModelForSequenceClassification.from_config(config)
    batch, optimiser = (
        tokenizer(texts[:300], padding=True, return_tensors="pt"),
        torch.optim.Adam(teacher.parameters(), 3e-3),
    )
    for _ in range(30):
        optimiser.zero_grad()
        teacher(**batch, labels=torch.tensor(labels[:300])).loss.backward()
        optimiser.step()
    teacher.save_pretrained("teacher")
    tokenizer.save_pretrained("teacher")

    words = [PROJECT / "examples/distillation/run.sh", "./teacher", "train.jsonl", "dev.jsonl"]
    result = subprocess.run(
        [*words, "--layers", "1", "--rate", "3e-3", "--epochs", "6"],
        env=environment(),
        capture_output=True,
        text=True,
    )
    print(result.stdout)
    assert (result.returncode, "of the teacher's" in result.stdout) == (0, True), result.stderr
    report = tritonproof.check(workshop.tiny("sentiment"), teacher="./teacher", data="dev.jsonl")
    print(report)
    assert (report.verdict, report.quality["name"]) == ("fail", "teacher")
