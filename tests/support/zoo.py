"""A tiny model with random weights for each task."""

import json

from tritonproof.tasks.sample_text import sample_text

_ENCODER = {"model_type": "bert", "hidden_size": 32, "num_hidden_layers": 1}
_ENCODER |= {"num_attention_heads": 2, "intermediate_size": 64, "max_position_embeddings": 64}
_SEQ2SEQ = {"d_model": 32, "pad_token_id": 0, "eos_token_id": 2}
_TAGS = ["O", "B-PER", "I-PER", "B-ORG", "I-ORG", "B-LOC", "I-LOC"]
_ANIMALS = {"id2label": dict(enumerate(["cat", "dog, hound", *"cdefgh"]))}

# The ending of the auto class, and the config.
KINDS = {
    "sentiment": (
        "ForSequenceClassification",
        _ENCODER | {"id2label": {0: "NEGATIVE", 1: "POSITIVE"}},
    ),
    "reranker": ("ForSequenceClassification", _ENCODER | {"num_labels": 1}),
    "tagger": ("ForTokenClassification", _ENCODER | {"id2label": dict(enumerate(_TAGS))}),
    "embedder": ("", _ENCODER),
    "vit": (
        "ForImageClassification",
        _ENCODER | _ANIMALS | {"model_type": "vit", "image_size": 32, "num_hidden_layers": 2},
    ),
    "resnet": (
        "ForImageClassification",
        _ANIMALS
        | {
            "model_type": "resnet",
            "embedding_size": 8,
            "hidden_sizes": [16],
            "depths": [1],
            "image_size": 32,
        },
    ),
    "gpt2": (
        "ForCausalLM",
        {
            "model_type": "gpt2",
            "n_embd": 32,
            "n_layer": 2,
            "n_head": 2,
            "n_positions": 400,
            "bos_token_id": 1,
            "eos_token_id": 2,
        },
    ),
    "llama": (
        "ForCausalLM",
        _ENCODER
        | {
            "model_type": "llama",
            "hidden_size": 64,
            "num_key_value_heads": 1,
            "num_hidden_layers": 2,
            "max_position_embeddings": 400,
        },
    ),
    "t5": (
        "ForSeq2SeqLM",
        _SEQ2SEQ
        | {
            "model_type": "t5",
            "d_kv": 16,
            "d_ff": 64,
            "num_layers": 1,
            "num_heads": 2,
            "decoder_start_token_id": 0,
            "tie_word_embeddings": False,
        },
    ),
    "bart": (
        "ForSeq2SeqLM",
        _SEQ2SEQ
        | {"model_type": "bart", "init_std": 0.4, "max_position_embeddings": 300}
        | {
            f"{side}coder_{key}": size
            for side in ("en", "de")
            for key, size in (("layers", 1), ("ffn_dim", 64), ("attention_heads", 2))
        },
    ),
}
VOCABULARY_SIZE = 500
# The architecture and its head, for the kinds that are only a shrunken default config.
MORE_KINDS = {
    "masked": ("bert", "ForMaskedLM"),
    "ctc": ("wav2vec2", "ForCTC"),
    "keywords": ("hubert", "ForSequenceClassification"),
    "ast": ("audio-spectrogram-transformer", "ForAudioClassification"),
    "whisper": ("whisper", "ForConditionalGeneration"),
    "marian": ("marian", "MTModel"),
    "dino": ("dinov2", "Model"),
    "detr": ("detr", "ForObjectDetection"),
    "segformer": ("segformer", "ForSemanticSegmentation"),
    "timm": ("timm_wrapper", "ForImageClassification"),
    "clip": ("clip", "Model"),
    "mixtral": ("mixtral", "ForCausalLM"),
    "longformer": ("longformer", "ForQuestionAnswering"),
}


def byte_tokenizer(template):
    import tokenizers
    from transformers import PreTrainedTokenizerFast

    specials = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCABULARY_SIZE,
        special_tokens=list(specials.values()),
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([sample_text()], trainer)
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single=template, pair=f"{template} $B:1 </s>:1", special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    names = ["input_ids", "attention_mask", *["token_type_ids"] * template.endswith("</s>")]
    return PreTrainedTokenizerFast(tokenizer_object=backend, model_input_names=names, **specials)


def save(folder, kind, seed):
    import torch
    import transformers

    if kind not in KINDS:
        from tests.support import architectures

        architectures.save(folder, *MORE_KINDS[kind], seed=seed)
        return
    ending, values = KINDS[kind]
    sizes = {"initializer_range": 0.2} | (
        {} if "Image" in ending else {"vocab_size": VOCABULARY_SIZE}
    )
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(**values, **sizes)
    model = getattr(transformers, f"AutoModel{ending}").from_config(config)
    if "Seq2Seq" in ending:
        model.generation_config.update(
            max_length=20, min_length=6, num_beams=4, no_repeat_ngram_size=2, length_penalty=2.0
        )
        model.generation_config.update(forced_bos_token_id=1 if kind == "bart" else None)
    if kind == "llama":
        # llama.cpp refuses to answer with broken UTF-8, so this one keeps to ASCII.
        tokenizer = byte_tokenizer("$A")
        model.lm_head.weight.data[
            [not tokenizer.decode([n]).isascii() for n in range(len(tokenizer))]
        ] *= 0.01
    model.save_pretrained(folder)
    if "Image" not in ending:
        templates = {"gpt2": "$A", "llama": "<s> $A"}
        byte_tokenizer(templates.get(kind, "<s> $A </s>")).save_pretrained(folder)
    if kind == "embedder":
        steps = {"": "Transformer", "1_Pooling": "Pooling", "2_Normalize": "Normalize"}
        modules = [
            {"name": step, "path": path, "type": f"sentence_transformers.models.{step}"}
            for path, step in steps.items()
        ]
        (folder / "modules.json").write_text(json.dumps(modules))
        (folder / "1_Pooling").mkdir()
        pooling = {"pooling_mode_cls_token": True, "word_embedding_dimension": config.hidden_size}
        (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))
