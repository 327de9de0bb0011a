"""Encoders whose probes need more than random ids, or whose reference is not one plain function."""

import numpy as np
import pytest
import torch
import transformers

import tritonproof
from tests.support import zoo
from tritonproof.runners.torch_runner import TorchRunner
from tritonproof.tasks.text.token_probes import TokenSpace
from tritonproof.tasks.text.tokens import TokenLayout
from tritonproof.tensors import Capacity

SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
SMALL |= {"intermediate_size": 64, "pad_token_id": 0, "initializer_range": 0.2}
MODERNBERT = SMALL | {"model_type": "modernbert", "local_attention": 16}
MODERNBERT |= {"max_position_embeddings": 128, "classifier_pooling": "cls"}
MODERNBERT |= dict.fromkeys(("bos_token_id", "cls_token_id", "eos_token_id", "sep_token_id"), 1)
BIGBIRD = SMALL | {"model_type": "big_bird", "block_size": 4, "num_random_blocks": 2}
BIGBIRD |= {"max_position_embeddings": 128}


def classifier(folder, values):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**values, vocab_size=zoo.VOCABULARY_SIZE)
    transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    zoo.byte_tokenizer("<s> $A </s>").save_pretrained(folder)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bart", "t5"])
def test_classifier_that_reads_its_end_token_passes_on_every_probe(tmp_path, kind):
    report = tritonproof.check(classifier(tmp_path / "model", zoo.KINDS[kind][1]))
    assert report.verdict == "pass", str(report)
    assert report.coverage["exercised"]["ids"] == report.coverage["accepted"]["ids"]
    assert "refuses" not in str(report)


@pytest.mark.slow
def test_rows_on_which_attention_kernels_disagree_are_noted_and_the_rest_judged(tmp_path):
    model = classifier(tmp_path / "model", MODERNBERT)
    report = tritonproof.check(model, name="m")
    assert (report.verdict, "attention kernels disagree" in str(report)) == ("pass", True), report
    wider = tritonproof.validate("m", reference=model, config_overrides={"local_attention": 18})
    assert wider.verdict == "fail"


@pytest.mark.slow
def test_export_that_lacks_a_models_sparse_attention_fails_past_its_switch(tmp_path):
    report = tritonproof.check(classifier(tmp_path / "model", BIGBIRD), cache=False)
    assert (report.verdict, "Only past 36 tokens" in str(report)) == ("fail", True), str(report)
    assert "The reference changes itself when it runs" in str(report)


def test_reference_is_put_back_after_each_input():
    class Counting(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(1))
            self.gain, self.activation = 1, torch.nn.Identity()

        def forward(self, x):
            y = self.activation(x) * self.gain + self.total
            self.total += 1
            self.gain, self.activation = 2, torch.nn.ReLU()
            return {"y": y}

    runner = TorchRunner(Counting, None, "fp32", "cpu")
    assert [runner.run({"x": torch.tensor([-3.0]).numpy()})["y"][0] for _ in range(3)] == [-3] * 3
    assert runner.changed == {"total", "gain", "activation"}


def test_probes_cross_each_threshold_and_are_sized_by_their_attention():
    layout = TokenLayout(500, 0, 0, 8192, capacity=Capacity(16), thresholds=(704,))
    space = TokenSpace(layout, np.random.default_rng(0))
    shapes = [p.inputs["input_ids"].shape for each in space.shape_probes().values() for p in each]
    assert {(1, 704), (1, 705)} <= set(shapes)
    assert {rows for rows, length in shapes if length > 2048} == {1}
    assert (space.rows_within(8192, 16_384), space.rows_within(512, 16_384)) == (1, 32)


@pytest.mark.parametrize(("layers", "rows"), [(2, 8), (12, 3), (48, 2)])
def test_full_batch_of_a_large_model_is_one_that_a_cpu_can_answer_in_time(layers, rows):
    config = transformers.BartConfig(encoder_layers=layers, decoder_layers=layers)
    with torch.device("meta"):
        skeleton = transformers.BartForSequenceClassification(config)
    layout = TokenLayout.of(skeleton, zoo.byte_tokenizer("<s> $A </s>"))
    assert TokenSpace(layout, np.random.default_rng(0)).rows_within(1024, 16_384) == rows
