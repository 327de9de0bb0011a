"""A tiny model with random weights, and its tokenizer or processor, for any known architecture."""

import io
import json
import string

from tests.support import zoo
from tritonproof.tasks.sample_text import sample_text

WIDTH = 32
# Each of these is set if the architecture's config has it.
_SIZES = {
    **dict.fromkeys(("hidden_size", "d_model", "n_embd", "dim", "embedding_size"), WIDTH),
    **dict.fromkeys(("word_embed_proj_dim", "pooler_hidden_size", "projection_dim"), WIDTH),
    **dict.fromkeys(("intermediate_size", "d_ff", "ffn_dim", "hidden_dim", "d_inner"), 2 * WIDTH),
    **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim", "moe_intermediate_size"), 2 * WIDTH),
    **dict.fromkeys(("shared_expert_intermediate_size", "ffn_hidden_size"), 2 * WIDTH),
    **dict.fromkeys(("num_hidden_layers", "n_layer", "n_layers", "num_layers"), 2),
    **dict.fromkeys(("encoder_layers", "decoder_layers", "num_decoder_layers"), 1),
    **dict.fromkeys(("num_attention_heads", "n_head", "n_heads", "num_heads"), 2),
    **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), 2),
    **dict.fromkeys(("num_local_experts", "num_experts", "n_routed_experts"), 4),
    **dict.fromkeys(("head_dim", "d_kv", "d_head"), WIDTH // 2),
    **dict.fromkeys(("max_position_embeddings", "n_positions"), 130),
    **dict.fromkeys(("initializer_range", "init_std"), 0.15),
    **dict.fromkeys(("pad_token_id", "decoder_start_token_id"), 0),
    **dict.fromkeys(("bos_token_id", "cls_token_id"), 1),
    **dict.fromkeys(("eos_token_id", "sep_token_id"), 2),
    "num_key_value_heads": 1,
    "num_experts_per_tok": 2,
    "vocab_size": zoo.VOCABULARY_SIZE,
    "image_size": 32,
    "patch_size": 8,
}
_SAMPLES = {"conv_dim": [16] * 7, "num_conv_pos_embeddings": 16, "vocab_size": 30}
_SAMPLES |= {"num_conv_pos_embedding_groups": 2}
_BACKBONE = {"model_type": "resnet", "embedding_size": 8, "hidden_sizes": [8, 8, 16, 16]}
_BACKBONE |= {"depths": [1] * 4}
_STAGES = {"hidden_sizes": [8, 16, 16, 32], "depths": [1] * 4}
_WINDOW = {"sliding_window": 24}
_WHISPER_MARKS = ["startoftranscript", "en", "fr", "de", "translate", "transcribe", "notimestamps"]
_OWN_SIZES = {
    "wav2vec2": _SAMPLES,
    "hubert": _SAMPLES | {"feat_extract_norm": "layer", "do_stable_layer_norm": True},
    "wavlm": _SAMPLES,
    "audio-spectrogram-transformer": {"max_length": 48, "num_mel_bins": 32, "patch_size": 16},
    "whisper": {"max_source_positions": 50, "max_target_positions": 48, "vocab_size": 507}
    | {"decoder_start_token_id": 500, "begin_suppress_tokens": None, "init_std": 0.4},
    "marian": {"vocab_size": 320, "decoder_vocab_size": 320, "max_position_embeddings": 100}
    | {"pad_token_id": 319, "decoder_start_token_id": 319, "eos_token_id": 0, "init_std": 0.4},
    "detr": {"backbone_config": _BACKBONE | {"out_features": ["stage4"]}, "num_queries": 8}
    | {"init_std": 0.3},
    "yolos": {"image_size": [32, 48], "num_detection_tokens": 6},
    "segformer": _STAGES | {"num_attention_heads": [1] * 4, "decoder_hidden_size": 16},
    "resnet": _BACKBONE,
    "convnext": _STAGES | {"patch_size": 4},
    "swin": {"embed_dim": 8, "depths": [2, 1], "num_heads": [1, 2], "window_size": 4}
    | {"patch_size": 4, "num_layers": 2, "hidden_size": 16},
    "mobilenet_v2": {"depth_multiplier": 0.25},
    "longformer": {"attention_window": 16, "pad_token_id": 0},
    "modernbert": {"local_attention": 16},
    "deberta-v2": {"relative_attention": True, "position_buckets": 16}
    | {"pos_att_type": ["p2c", "c2p"]},
    "mpnet": {"pad_token_id": 1},
    "mobilebert": {"intra_bottleneck_size": 16, "true_hidden_size": 16, "embedding_size": 16},
    "gptj": {"rotary_dim": 8},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 24},
    "mistral": _WINDOW,
    "gemma2": _WINDOW,
    "gemma3_text": _WINDOW,
    "starcoder2": _WINDOW,
    "deepseek_v3": {"first_k_dense_replace": 1, "n_group": 2, "topk_group": 1}
    | {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
    | {"v_head_dim": 16, "num_key_value_heads": 2, "head_dim": 8},
}
_NAMES = ["cat", "dog", "bird", "fish"]


def shrunken(config_class, own=()):
    """Return the settings that make a default config tiny, with those of its inner configs."""
    stated = config_class().to_dict()
    sizes = {
        key: size for key, size in _SIZES.items() if key in stated and type(stated[key]) is not list
    }
    for key in ("text_config", "vision_config"):
        if key in config_class.sub_configs:
            sizes[key] = shrunken(config_class.sub_configs[key])
    return sizes | dict(own)


def save(folder, model_type, head, seed=0):
    """Save the architecture with that head, such as "ForCTC", and all that it needs beside it."""
    import torch
    import transformers

    torch.manual_seed(seed)
    if model_type == "timm_wrapper":
        _save_timm(folder)
        return
    config_class = transformers.CONFIG_MAPPING[model_type]
    sizes = shrunken(config_class, _OWN_SIZES.get(model_type, {}))
    config = config_class.from_dict({k: v for k, v in sizes.items() if k != "model_type"})
    config.id2label = dict(enumerate(_NAMES[: 2 if "Question" in head else None]))
    family = config_class.__name__.removesuffix("Config")
    kind = getattr(transformers, family + head, None)
    model = kind(config) if kind else getattr(transformers, f"AutoModel{head}").from_config(config)
    takes = getattr(model, "input_modalities", "text")
    if model_type == "whisper":
        _save_whisper_files(folder, model)
    elif model_type == "marian":
        _save_marian_files(folder, model)
    elif "audio" in takes:
        _save_audio_files(folder, config)
    elif "text" in takes:
        tokenizer = zoo.byte_tokenizer(
            "<s> $A" if "LM" in head[-6:] and "Masked" not in head else "<s> $A </s>"
        )
        tokenizer.mask_token = tokenizer.convert_ids_to_tokens(zoo.VOCABULARY_SIZE - 1)
        tokenizer.save_pretrained(folder)
    if "image" in takes:
        _image_processor(model_type).save_pretrained(folder)
    if "Detection" in head:
        # With even scores, no object would pass the threshold.
        model.class_labels_classifier.apply(_sharpen)
    model.save_pretrained(folder)


def _sharpen(layer):
    if hasattr(layer, "weight"):
        layer.weight.data *= 3


def _image_processor(model_type):
    import transformers

    if model_type in ("detr", "yolos"):
        kind = getattr(transformers, f"{model_type.title()}ImageProcessorPil")
        return kind(size={"shortest_edge": 64, "longest_edge": 112})
    if model_type == "segformer":
        return transformers.SegformerImageProcessorPil(size={"height": 64, "width": 64})
    crop = {"height": 32, "width": 32}
    return transformers.BitImageProcessorPil(size={"shortest_edge": 36}, crop_size=crop)


def _save_audio_files(folder, config):
    import transformers

    if config.model_type == "audio-spectrogram-transformer":
        transformers.ASTFeatureExtractor(num_mel_bins=32, max_length=48).save_pretrained(folder)
        return
    masks = config.feat_extract_norm == "layer"
    transformers.Wav2Vec2FeatureExtractor(return_attention_mask=masks).save_pretrained(folder)
    tokens = ["<pad>", "<unk>", "|", "'", *string.ascii_uppercase]
    (folder / "vocab.json").write_text(json.dumps({token: n for n, token in enumerate(tokens)}))
    options = {"bos_token": None, "eos_token": None}
    transformers.Wav2Vec2CTCTokenizer(str(folder / "vocab.json"), **options).save_pretrained(folder)


def _save_whisper_files(folder, model):
    import transformers

    transformers.WhisperFeatureExtractor(chunk_length=1).save_pretrained(folder)
    tokenizer = zoo.byte_tokenizer("$A")
    tokenizer.add_tokens([f"<|{mark}|>" for mark in _WHISPER_MARKS], special_tokens=True)
    tokenizer.save_pretrained(folder)
    ids = dict(zip(_WHISPER_MARKS, range(500, 507), strict=True))
    model.generation_config = transformers.GenerationConfig(
        decoder_start_token_id=500,
        eos_token_id=2,
        pad_token_id=0,
        is_multilingual=True,
        lang_to_id={f"<|{code}|>": ids[code] for code in ("en", "fr", "de")},
        task_to_id={job: ids[job] for job in ("translate", "transcribe")},
        no_timestamps_token_id=ids["notimestamps"],
        suppress_tokens=list(range(3, 250)),
        begin_suppress_tokens=[2, *range(250, 400)],
    )


def _save_marian_files(folder, model):
    import sentencepiece
    import transformers

    folder.mkdir(parents=True, exist_ok=True)
    pieces = []
    for side, text in (("source", sample_text()), ("target", sample_text()[::-1])):
        trained = io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(text.split(". ")),
            model_writer=trained,
            vocab_size=200,
            character_coverage=1,
            minloglevel=2,
            num_threads=1,
        )
        (folder / f"{side}.spm").write_bytes(trained.getvalue())
        own = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue())
        pieces += map(own.id_to_piece, range(3, 200))
    spare = (f"▁spare{number}" for number in range(200))
    tokens = [*list(dict.fromkeys(["</s>", "<unk>", ">>fr<<", *pieces, *spare]))[:319], "<pad>"]
    (folder / "vocab.json").write_text(json.dumps({token: n for n, token in enumerate(tokens)}))
    files = (str(folder / name) for name in ("source.spm", "target.spm", "vocab.json"))
    transformers.MarianTokenizer(*files, source_lang="en", target_lang="fr").save_pretrained(folder)
    # The padding token would be a favourite, if the model's own config did not ban it.
    model.final_logits_bias[0, 319] = 9
    model.generation_config.update(bad_words_ids=[[319]], num_beams=3, max_length=14)


def _save_timm(folder):
    import timm

    model = timm.create_model("test_resnet", num_classes=4, zero_init_last=False)
    model.pretrained_cfg |= {"input_size": (3, 64, 64), "crop_pct": 0.8, "num_classes": 4}
    model.pretrained_cfg |= {"mean": (0.4, 0.5, 0.6), "std": (0.2, 0.3, 0.25)}
    timm.models._hub.save_for_hf(
        model, folder, model_config={"label_names": _NAMES}, safe_serialization=True
    )
