"""An adapter beside base weights or alone, against what peft itself computes without merging."""

import json
import shutil

import numpy as np
import peft
import pytest
import torch
import transformers

import tritonproof
from tritonproof import InputError
from tritonproof.models.adapter import merge_adapters
from tritonproof.spec.loading import load_spec
from tritonproof.tasks import open_task

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

IDS = torch.arange(3, 27).reshape(2, 12)
INPUTS = {"input_ids": IDS, "attention_mask": torch.ones_like(IDS)}
CLASSIFIER = "AutoModelForSequenceClassification"


def lora(*targets, **options):
    return peft.LoraConfig(r=2, target_modules=list(targets), **options)


@pytest.fixture
def adapt(workshop, tmp_path):
    """Saves a trained-looking adapter in a copy of a tiny model. Returns it and peft's model."""

    def run(config, kind="sentiment", auto_class=CLASSIFIER, seed=0):
        ignored = shutil.ignore_patterns("modules.json")
        folder = tmp_path / "model"
        shutil.copytree(workshop.tiny(kind), folder, ignore=ignored, dirs_exist_ok=True)
        torch.manual_seed(seed)
        base = getattr(transformers, auto_class).from_pretrained(workshop.tiny(kind))
        model = peft.get_peft_model(base, config).eval()
        for weight in (weight for weight in model.parameters() if weight.requires_grad):
            weight.data += 0.2 * torch.randn_like(weight)
        model.save_pretrained(folder)
        return folder, model

    return run


def task_of(folder, **options):
    return open_task(load_spec(folder, options))


CASES = {
    "lora": (lora("query", "value"),),
    "dora": (lora("query", use_dora=True),),
    "ia3": (peft.IA3Config(task_type="SEQ_CLS"),),
    "head that the base lacks": (lora("query", task_type="SEQ_CLS"), "embedder"),
    "causal": (lora("q_proj", task_type="CAUSAL_LM"), "llama", "AutoModelForCausalLM"),
    "tied output": (lora("lm_head"), "gpt2", "AutoModelForCausalLM"),
    "tied embedding": (lora("wte"), "gpt2", "AutoModelForCausalLM"),
    "tied new tokens": (
        lora("c_attn", trainable_token_indices=[4, 5]),
        "gpt2",
        "AutoModelForCausalLM",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_reference_and_merged_model_compute_what_peft_does(adapt, case):
    folder, adapted = adapt(*CASES[case])
    task = task_of(folder)
    assert torch.equal(task.load()(**INPUTS).logits, adapted(**INPUTS).logits)
    model = merge_adapters(task.load())
    assert torch.allclose(model(**INPUTS).logits, adapted(**INPUTS).logits, atol=1e-4)
    with adapted.disable_adapter():
        assert not torch.allclose(model(**INPUTS).logits, adapted(**INPUTS).logits, atol=1e-3)
    assert not [name for name, _ in model.named_parameters() if "lora" in name]
    assert "adapter" in task.checkpoint.warnings[0]


def test_adapter_counts_in_the_identity(workshop, adapt):
    seen = {task_of(workshop.tiny("sentiment")).identity}
    for seed in (0, 1):
        folder, _ = adapt(lora("query"), seed=seed)
        seen.add(task_of(folder).identity)
    config = folder / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"lora_alpha": 1}))
    assert len(seen | {task_of(folder).identity}) == 4


def test_given_peft_model_is_copied_and_keeps_its_token_types(adapt):
    _, adapted = adapt(lora("query", task_type="SEQ_CLS"))
    task = open_task(load_spec(None, {}), adapted)
    assert "token_type_ids" in task.export_example()
    assert torch.allclose(task.load()(**INPUTS).logits, adapted(**INPUTS).logits, atol=1e-4)
    assert [name for name, _ in adapted.named_parameters() if "lora" in name]


@pytest.mark.parametrize(
    ("lost", "message"),
    [
        ("adapter_config.json", "adapter_config.json is missing"),
        ("adapter_model.safetensors", "adapter_model.safetensors is missing"),
        ("config.json", "adapter without its base model"),
    ],
)
def test_adapter_with_a_file_missing_is_refused(adapt, lost, message):
    folder, _ = adapt(lora("query"))
    (folder / lost).unlink()
    with pytest.raises(InputError, match=message):
        task_of(folder, allow_random_weights=True).load()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((lora("query"), "sentiment", "AutoModel"), "does not fit the weights"),
        ((peft.PromptTuningConfig(task_type="SEQ_CLS", num_virtual_tokens=2),), "virtual tokens"),
        (
            (
                lora("q_proj", task_type="CAUSAL_LM", alora_invocation_tokens=[5]),
                "llama",
                "AutoModelForCausalLM",
            ),
            "cannot be merged",
        ),
    ],
)
def test_adapter_that_cannot_be_applied_is_refused(adapt, root, arguments, message):
    with pytest.raises(InputError, match=message):
        tritonproof.export(adapt(*arguments)[0])
    assert not root.exists()


def test_adapter_does_not_hide_base_weights_that_are_missing(adapt):
    folder, _ = adapt(lora("query"), "embedder")
    with pytest.raises(InputError, match=r"no fitting weights for classifier\.bias"):
        task_of(folder, task="text-classification").load()


@pytest.fixture
def alone(workshop, tmp_path):
    """What peft saves of a three-class head on an encoder that has none, and peft's model."""
    torch.manual_seed(0)
    base = getattr(transformers, CLASSIFIER).from_pretrained(workshop.tiny("masked"), num_labels=3)
    config = lora("query", "value", task_type="SEQ_CLS", modules_to_save=["pooler"])
    model = peft.get_peft_model(base, config).eval()
    for weight in (weight for weight in model.parameters() if weight.requires_grad):
        weight.data += 0.2 * torch.randn_like(weight)
    model.save_pretrained(tmp_path / "lora")
    return tmp_path / "lora", model


def test_adapter_alone_finds_its_base_and_the_width_of_its_head(alone):
    folder, adapted = alone
    task = task_of(folder)
    assert task.name == "text-classification"
    assert torch.equal(task.load()(**INPUTS).logits, adapted(**INPUTS).logits)
    config = folder / "adapter_config.json"
    moved = json.loads(config.read_text()) | {"base_model_name_or_path": "/no/such/model"}
    config.write_text(json.dumps(moved))
    with pytest.raises(InputError, match="under 'base_model_name_or_path'"):
        task_of(folder)


@pytest.mark.slow
def test_adapter_alone_passes_and_differs_from_its_base(workshop, adapt):
    folder, _ = adapt(lora("query", "value", task_type="SEQ_CLS"))
    for path in [path for path in folder.iterdir() if not path.name.startswith("adapter")]:
        path.unlink()
    report = tritonproof.check(folder, name="m")
    assert (report.verdict, "keeps it apart" in str(report)) == ("pass", True)
    assert tritonproof.validate("m", reference=workshop.tiny("sentiment")).verdict == "fail"


def test_adapter_in_a_subfolder_is_named_as_not_applied(adapt):
    folder, _ = adapt(lora("query"))
    (folder / "french").mkdir()
    for path in list(folder.glob("adapter_*")):
        path.rename(folder / "french" / path.name)
    assert "french is not applied" in task_of(folder).checkpoint.warnings[0]


@pytest.mark.slow
def test_check_publishes_the_adapted_model_over_the_base(adapt, deploy):
    import onnxruntime

    served = deploy("sentiment")
    folder, adapted = adapt(lora("query", "value", task_type="SEQ_CLS"))
    assert tritonproof.validate("m", reference=str(folder)).verdict == "fail"
    report = tritonproof.check(folder, name="m")
    assert (report.verdict, report.version) == ("pass", 2)
    inputs = INPUTS | {"token_type_ids": torch.zeros_like(IDS)}
    session = onnxruntime.InferenceSession(served / "2/model.onnx")
    [logits] = session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})
    np.testing.assert_allclose(logits, adapted(**inputs).logits.detach(), atol=1e-4)
