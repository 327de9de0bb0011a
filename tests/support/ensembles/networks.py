"""Tiny checkpoints with random weights, each beside an ONNX file from a team's own export."""

import json
import string
import warnings
from collections import Counter

import numpy as np

from tritonproof.tasks.sample_text import random_texts, sample_text
from tritonproof.tasks.vision.images import made_up_picture

TAGS = ["O", "B-PER", "I-PER", "B-ORG", "I-ORG", "B-LOC", "I-LOC"]
ANIMALS = ["heron", "badger", "otter", "adder", "newt", "stoat", "crow", "mole"]
_SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_SIZES |= {"intermediate_size": 64, "initializer_range": 0.2}
_BERT = _SIZES | {"model_type": "bert", "max_position_embeddings": 128}
_DISTILBERT = {"model_type": "distilbert", "dim": 32, "n_layers": 1, "n_heads": 2}
_DISTILBERT |= {"hidden_dim": 64, "initializer_range": 0.2, "max_position_embeddings": 512}
_RESNET = {"model_type": "resnet", "embedding_size": 8, "hidden_sizes": [16], "depths": [1]}
_VIT = _SIZES | {"model_type": "vit", "image_size": 32, "patch_size": 8}

# The ending of the auto class, the config, and the labels.
NETWORKS = {
    "moods": ("ForSequenceClassification", _BERT, ["negative", "neutral", "positive", "mixed"]),
    "nli": ("ForSequenceClassification", _BERT, ["entailment", "neutral", "contradiction"]),
    "distilbert": ("ForSequenceClassification", _DISTILBERT, ["NEGATIVE", "POSITIVE"]),
    "tagger": ("ForTokenClassification", _BERT, TAGS),
    "encoder": ("", _BERT, []),
    "reader": ("ForQuestionAnswering", _BERT | {"max_position_embeddings": 512}, []),
    "resnet": ("ForImageClassification", _RESNET, ANIMALS),
    "vit": ("ForImageClassification", _VIT, ANIMALS),
}
_PROCESSORS = {
    "resnet": {
        "image_processor_type": "ConvNextImageProcessor",
        "size": {"shortest_edge": 32},
        "crop_pct": 0.8,
        "resample": 3,
        "image_mean": [0.485, 0.456, 0.406],
        "image_std": [0.229, 0.224, 0.225],
    },
    "vit": {"image_processor_type": "ViTImageProcessor", "size": {"height": 32, "width": 32}},
}


def network(workshop, name):
    """Return the folder that holds the checkpoint as `reference`, and `model.onnx`."""
    return workshop.once(f"network-{name}", lambda folder: _save(folder, name))


def _save(folder, name):
    import torch
    import transformers

    ending, values, labels = NETWORKS[name]
    reference = folder / "reference"
    reference.mkdir(parents=True)
    random = np.random.default_rng(0)
    if name in _PROCESSORS:
        (reference / "preprocessor_config.json").write_text(json.dumps(_PROCESSORS[name]))
        processor = transformers.AutoImageProcessor.from_pretrained(reference, backend="pil")
        batch = processor([made_up_picture(random) for _ in range(32)], return_tensors="pt")
    else:
        tokenizer = _cased_tokenizer(values["max_position_embeddings"])
        tokenizer.save_pretrained(reference)
        values = values | {"vocab_size": len(tokenizer)}
        texts = [random_texts(32, random, 20) for _ in range(2 if name == "nli" else 1)]
        batch = tokenizer(*texts, padding=True, truncation=True, return_tensors="pt")
        if name == "distilbert":
            del batch["token_type_ids"]
    named = {"id2label": dict(enumerate(labels))} if labels else {}
    config = transformers.AutoConfig.for_model(**values, **named)
    torch.manual_seed(0)
    auto_class = getattr(transformers, f"AutoModel{ending}")
    model = auto_class.from_config(config, attn_implementation="eager").eval()
    if labels:
        _balance(model, batch)
    model.save_pretrained(reference)
    if name == "encoder":
        _add_mean_pooling(reference)
    _export(model, dict(batch), folder / "model.onnx")


def _cased_tokenizer(max_length):
    """Return a WordPiece tokenizer that keeps case and accents, and spells rare words out."""
    from transformers import BertTokenizer

    common = Counter(word for word in sample_text().split() if word.isalpha()).most_common(200)
    letters = string.ascii_letters + string.digits + "áâçèéíïöûüÅßř"
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.punctuation, *letters]
    pieces += [*(f"##{letter}" for letter in letters), *(word for word, _ in common)]
    vocabulary = {piece: number for number, piece in enumerate(dict.fromkeys(pieces))}
    return BertTokenizer(vocab=vocabulary, do_lower_case=False, model_max_length=max_length)


def _balance(model, batch):
    """Centre and spread the logits. A random head gives nearly every input the same label."""
    import torch

    head = [module for module in model.modules() if isinstance(module, torch.nn.Linear)][-1]
    with torch.no_grad():
        logits = model(**batch).logits
        logits = logits[batch["attention_mask"] == 1] if logits.ndim == 3 else logits
        scale = 1.5 / logits.std(0)
        head.weight *= scale[:, None]
        head.bias.copy_((head.bias - logits.mean(0)) * scale)


def _add_mean_pooling(reference):
    kinds = {"": "Transformer", "1_Pooling": "Pooling", "2_Normalize": "Normalize"}
    modules = [{"path": p, "type": f"sentence_transformers.models.{k}"} for p, k in kinds.items()]
    (reference / "modules.json").write_text(json.dumps(modules))
    (reference / "1_Pooling").mkdir()
    (reference / "1_Pooling/config.json").write_text('{"pooling_mode_mean_tokens": true}')


def _export(model, batch, path):
    """Use torch's older exporter, which takes a second and owes nothing to tritonproof."""
    import torch

    class Flat(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, *tensors):
            inputs = dict(zip(batch, tensors, strict=True))
            if "attention_mask" in inputs:
                # The tracer would freeze the branches by which transformers widens a mask.
                hidden = 1.0 - inputs["attention_mask"][:, None, None].float()
                inputs["attention_mask"] = hidden * torch.finfo(torch.float32).min
            outputs = self.model(**inputs)
            return tuple(outputs[name] for name in ranks)

    with torch.no_grad():
        ranks = {n: each.ndim for n, each in model(**batch).items() if n != "pooler_output"}
    by_token = [name for name in ranks if ranks[name] == 3 or name.endswith("_logits")]
    by_token += [name for name in batch if name != "pixel_values"]
    axes = {n: {0: "batch"} | ({1: "length"} if n in by_token else {}) for n in [*batch, *ranks]}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            Flat().eval(),
            tuple(batch.values()),
            path,
            input_names=list(batch),
            output_names=list(ranks),
            dynamic_axes=axes,
            opset_version=17,
            dynamo=False,
        )
