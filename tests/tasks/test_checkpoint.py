import shutil

import pytest
import torch

import tritonproof
from tritonproof import InputError
from tritonproof.spec.loading import load_spec
from tritonproof.tasks import open_task


def task_of(model, **options):
    return open_task(load_spec(model, options))


def first_weight(task):
    return next(task.load().parameters())


@pytest.fixture
def folder(workshop, tmp_path):
    return shutil.copytree(workshop.model(), tmp_path / "model")


@pytest.fixture
def config_only(workshop, tmp_path):
    (tmp_path / "bare").mkdir()
    shutil.copy(workshop.model("distilbert") / "config.json", tmp_path / "bare")
    return tmp_path / "bare"


@pytest.mark.slow
def test_config_alone_passes_with_a_warning_and_no_token_types(config_only):
    report = tritonproof.check(config_only, data="generated", limit=5)
    assert (report.verdict, report.examples) == ("pass", 5)
    assert "random weights" in str(report).splitlines()[0]
    assert "All weights are random (seed 0)" in str(report)
    assert (
        "token_type_ids"
        not in (config_only.parent / "model_repository/bare/config.pbtxt").read_text()
    )


def test_random_weights_follow_their_own_seed(config_only):
    assert torch.equal(
        first_weight(task_of(config_only)), first_weight(task_of(config_only, seed=9))
    )
    other = task_of(config_only, weights_seed=1)
    assert not torch.equal(first_weight(task_of(config_only)), first_weight(other))
    assert other.checkpoint.identity != task_of(config_only).checkpoint.identity


def test_missing_weights_are_refused_unless_allowed(folder):
    deeper = {"config_overrides": {"num_hidden_layers": 5}}
    with pytest.raises(InputError, match=r"no fitting weights for bert\.encoder\.layer\.4"):
        first_weight(task_of(folder, **deeper))
    task = task_of(folder, allow_random_weights=True, **deeper)
    assert len(task.load().bert.encoder.layer) == 5


def test_caveat_says_how_much_is_random(folder, config_only):
    allowed = {"allow_random_weights": True}
    deeper = {"config_overrides": {"num_hidden_layers": 5}}
    assert task_of(config_only).checkpoint.caveat == "random weights"
    assert task_of(folder, **allowed, **deeper).checkpoint.caveat == "partly random weights"
    whole = task_of(folder, **allowed).checkpoint
    assert (whole.caveat, whole.warnings) == (None, [])


def test_weights_under_another_name_are_not_taken_for_a_bare_config(folder):
    (folder / "model.safetensors").rename(folder / "best.pt")
    with pytest.raises(InputError, match=r"best\.pt looks like weights"):
        first_weight(task_of(folder))


def test_trained_model_needs_its_tokenizer(folder):
    (folder / "tokenizer.json").unlink()
    with pytest.raises(InputError, match="no tokenizer files"):
        task_of(folder)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"config_overrides": {"layer_norm_ep": 1}}, "Did you mean 'layer_norm_eps'"),
        ({"task": "question_answer"}, "Did you mean 'question-answering'"),
        ({"task_options": {"strid": 1}}, "Did you mean 'stride'"),
        ({"task_options": {"max_length": 513}}, "at most 512 tokens"),
        ({"task_options": {"max_length": 64, "stride": 64}}, "no room"),
    ],
)
def test_bad_setting_is_explained(folder, options, message):
    with pytest.raises(InputError, match=message):
        task_of(folder, **options)


def test_roberta_holds_512_tokens_in_514_positions(workshop):
    assert task_of(workshop.model("roberta"), task_options={"max_length": 512})
    with pytest.raises(InputError, match="at most 512 tokens"):
        task_of(workshop.model("roberta"), task_options={"max_length": 513})
