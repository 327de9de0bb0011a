"""The examples, and the commands in the docs."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import jsonschema
import numpy as np
import pytest
import typer
import yaml

import tritonproof
from tritonproof.cli.main import app
from tritonproof.spec.loading import load_spec
from tritonproof.spec.schema import json_schema

PROJECT = Path(__file__).parents[1]
PAGES = [PROJECT / "README.md", *sorted(PROJECT.glob("docs/**/*.md"))]
EXAMPLES = sorted(PROJECT.glob("examples/*.yaml"))
ENVIRONMENT = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}


def commands(text):
    lines = re.findall(r"(?m)^[ #]*(?:tritonproof|scripts/run) (.+)", text.replace("\\\n", ""))
    return [shlex.split(line, comments=True) for line in lines]


def blocks(page, language):
    return "".join(re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S))


@pytest.mark.parametrize("page", [*PAGES, *EXAMPLES], ids=lambda page: page.name)
def test_every_command_parses_and_every_link_leads_somewhere(page):
    for words in commands(page.read_text() if page in EXAMPLES else blocks(page, "sh")):
        command = typer.main.get_command(app)
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        command.make_context("tritonproof", words)
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.+)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_ci_recipe_runs_as_written(workshop, cli):
    shutil.copytree(workshop.tiny("sentiment"), "my-model")
    shutil.copytree(workshop.export_of("sentiment"), "model_repository")
    Path("dev.csv").write_text("text,label\nGood,positive\nBad,negative\n")
    for words in commands(blocks(PROJECT / "docs/ci.md", "sh")):
        result = cli(*words)
        assert result.code == 0, (words, result)
    assert json.loads(Path("reports/report.json").read_text())["verdict"] == "pass"
    written = yaml.safe_load(Path("release.yaml").read_text())
    jsonschema.validate(written, json.loads(Path("tritonproof.schema.json").read_text()))
    assert "exists already" in cli("init", "./my-model", "--output", "release.yaml").err


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_example_loads_and_fits_the_schema(example):
    assert load_spec(example, {}).model
    values = yaml.safe_load(example.read_text())
    jsonschema.validate(values, json_schema())
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(values | {"precison": "fp16"}, json_schema())


def test_every_key_of_the_spec_is_in_the_docs():
    text, schema = "".join(page.read_text() for page in PAGES), json_schema()
    keys = {key for part in (schema, *schema["$defs"].values()) for key in part["properties"]}
    assert [key for key in sorted(keys) if not re.search(rf"[`.{{ ]{key}[`,:}}]", text)] == []


def test_shell_completes_and_no_color_is_respected():
    def run(*words, **variables):
        return subprocess.run(
            ["tritonproof", *words], env=ENVIRONMENT | variables, capture_output=True, text=True
        ).stdout

    completing = {
        "_TRITONPROOF_COMPLETE": "complete_bash",
        "COMP_WORDS": "tritonproof check --stag",
        "COMP_CWORD": "2",
    }
    assert run(**completing).split() == ["--stages"]
    colour = re.compile(r"\x1b\[(\d+;)*3\dm")
    assert colour.search(run("--help", FORCE_COLOR="1", TERM="xterm"))
    assert not colour.search(run("--help", FORCE_COLOR="1", TERM="xterm", NO_COLOR="1"))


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
        env=ENVIRONMENT,
        capture_output=True,
        text=True,
    )
    print(result.stdout)
    assert (result.returncode, "of the teacher's" in result.stdout) == (0, True), result.stderr
    report = tritonproof.check(workshop.tiny("sentiment"), teacher="./teacher", data="dev.jsonl")
    print(report)
    assert (report.verdict, report.quality["name"]) == ("fail", "teacher")
