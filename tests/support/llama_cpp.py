"""A real llama.cpp server on loopback, and the GGUF files of our models for it."""

import json
import shutil
import subprocess
import sys
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import gguf
import numpy as np
import transformers

from tests.support.stock import wait_until
from tritonproof.serving.launch import Ports
from tritonproof.spec import ServerSpec


def program(name="llama-server"):
    """Return the program's path, on PATH or where `.ci/run` installs it, or None."""
    return shutil.which(name) or shutil.which(name, path=Path(sys.prefix, "llama/bin"))


@contextmanager
def serving(file, *flags):
    """Serve the file, and yield the options that point tritonproof at it."""
    port = Ports.choose(ServerSpec()).http
    url = f"http://127.0.0.1:{port}"
    log = Path(f"llama-{port}.log")
    command = [program(), "-m", file, "-t", 1, "-np", 1, "--host", "127.0.0.1", "--port", port]

    def is_ready():
        assert process.poll() is None, log.read_text()[-3000:]
        try:
            return urllib.request.urlopen(f"{url}/health").status == 200
        except OSError:
            return False

    with log.open("w") as output:
        process = subprocess.Popen(list(map(str, [*command, *flags])), stdout=output, stderr=output)
    try:
        wait_until(is_ready, 180)
        yield {"url": f"{url}/v1", "server": {"protocol": "openai"}}
    finally:
        process.kill()
        process.wait()


def write_llama(folder, path, dtype=np.float32, **changes):
    """`changes` may give another `template`, or other `end_ids`."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    config = model.config
    writer = _writer(path, "llama", config)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])

    stored = json.loads(tokenizer.backend_tokenizer.to_str())
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(changes.get("splitting", "gpt-2"))
    _add_tokens(writer, tokenizer, lambda token: token)
    writer.add_token_merges([" ".join(pair) for pair in stored["model"]["merges"]])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_add_bos_token(tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id)
    ends = changes.get("end_ids", np.ravel(model.generation_config.eos_token_id).tolist())
    for add, token in zip((writer.add_eos_token_id, writer.add_eot_token_id), ends, strict=False):
        add(token)
    if template := changes.get("template", tokenizer.chat_template):
        writer.add_chat_template(template)

    weights = {name: each.detach().numpy() for name, each in model.named_parameters()}
    for name, array in weights.items():
        if "q_proj" in name or "k_proj" in name:
            # llama.cpp rotates neighbouring pairs, and transformers the two halves of a head.
            halves = array.reshape(-1, 2, config.head_dim // 2, array.shape[1])
            weights[name] = halves.swapaxes(1, 2).reshape(array.shape)
    _finish(writer, gguf.MODEL_ARCH.LLAMA, config, weights, dtype)


def write_bert(folder, path, scores_pairs=False):
    """Write an encoder with a WordPiece vocabulary, or a reranker."""
    auto = (
        transformers.AutoModelForSequenceClassification if scores_pairs else transformers.AutoModel
    )
    model = auto.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    writer = _writer(path, "bert", model.config)
    writer.add_layer_norm_eps(model.config.layer_norm_eps)
    writer.add_causal_attention(False)
    writer.add_token_type_count(model.config.type_vocab_size)

    def spelt(token):
        """llama.cpp marks a word's start, where WordPiece marks the rest."""
        return (
            token
            if token[0] == "[" != token
            else token[2:]
            if token[:2] == "##"
            else f"\u2581{token}"
        )

    writer.add_tokenizer_model("bert")
    _add_tokens(writer, tokenizer, spelt)
    writer.add_bos_token_id(tokenizer.cls_token_id)
    writer.add_sep_token_id(tokenizer.sep_token_id)
    if scores_pairs:
        # It puts an end token after each text of a pair, and a separator between them.
        writer.add_eos_token_id(tokenizer.sep_token_id)
        writer.add_add_eos_token(True)
        writer.add_add_sep_token(False)
    writer.add_unk_token_id(tokenizer.unk_token_id)
    writer.add_pad_token_id(tokenizer.pad_token_id)
    writer.add_mask_token_id(tokenizer.mask_token_id)
    weights = {
        name.removeprefix("bert."): each.detach().numpy()
        for name, each in model.named_parameters()
        if scores_pairs or "pooler" not in name
    }
    heads = {"pooler.dense": "classifier.dense", "classifier": "classifier.out_proj"}
    for name in list(weights):
        layer, _, kind = name.rpartition(".")
        weights[f"{heads.get(layer, layer)}.{kind}"] = weights.pop(name)
    _finish(writer, gguf.MODEL_ARCH.BERT, model.config, weights, np.float32)


def _writer(path, architecture, config):
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    return writer


def _add_tokens(writer, tokenizer, spelt):
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    special = {number for number, each in tokenizer.added_tokens_decoder.items() if each.special}
    kinds = gguf.TokenType
    writer.add_token_list(list(map(spelt, tokens)))
    writer.add_token_types(
        [kinds.CONTROL if n in special else kinds.NORMAL for n in range(len(tokens))]
    )


def _finish(writer, architecture, config, weights, dtype):
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    for name, array in weights.items():
        own = names.get_name(name, try_suffixes=[".weight", ".bias"])
        writer.add_tensor(own, array.astype(dtype) if array.ndim > 1 else array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
