"""Tiny models built on the spot, and their exports, each made once and shared."""

import shutil
from pathlib import Path

from filelock import FileLock

import tritonproof
from tests.support import zoo
from tritonproof.tasks.sample_text import sample_text

SPECIALS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]"]
VOCABULARY_SIZE = 2000


def vocabulary():
    return {word: i for i, word in enumerate(dict.fromkeys([*SPECIALS, *sample_text().split()]))}


def word_tokenizer():
    """Splits on white space and keeps case, so that a served script can do exactly the same."""
    import tokenizers
    from transformers import PreTrainedTokenizerFast

    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary(), unk_token="[UNK]"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="[PAD]",
        unk_token="[UNK]",
        cls_token="[CLS]",
        sep_token="[SEP]",
        model_input_names=["input_ids", "token_type_ids", "attention_mask"],
    )


def save_model(folder, architecture="bert", seed=0, hidden=32):
    import torch
    import transformers

    sizes = {"hidden_size": hidden, "num_hidden_layers": 4, "num_attention_heads": 2}
    sizes |= {
        "bert": {"intermediate_size": 2 * hidden},
        "distilbert": {"hidden_dim": 2 * hidden},
        "roberta": {"intermediate_size": 2 * hidden, "max_position_embeddings": 514}
        | {"pad_token_id": 1, "type_vocab_size": 1},
    }[architecture]
    # The default range gives flat attention and nearly linear layers, unlike a trained model.
    config = transformers.AutoConfig.for_model(
        architecture, vocab_size=VOCABULARY_SIZE, initializer_range=hidden**-0.5, **sizes
    )
    torch.manual_seed(seed)
    transformers.AutoModelForQuestionAnswering.from_config(config).save_pretrained(folder)
    word_tokenizer().save_pretrained(folder)


class Workshop:
    """Safe to share between processes."""

    def __init__(self, folder, hidden=32):
        self.folder = Path(folder)
        self.hidden = hidden

    def model(self, architecture="bert", seed=0):
        name = f"{architecture}-{seed}"
        return self.once(name, lambda path: save_model(path, architecture, seed, self.hidden))

    def repository(self, architecture="bert", seed=0, **options):
        """One that holds our own export, named 'qa'. Copy it before changing it."""
        name = "-".join(map(str, ["repository", architecture, seed, *options.values()]))
        model = self.model(architecture, seed)
        return self.once(
            "".join(c for c in name if c.isalnum() or c == "-"),
            lambda path: tritonproof.export(model, name="qa", repository=path, **options),
        )

    def graph(self, **options):
        import onnx

        return onnx.load(self.repository(**options) / "qa/1/model.onnx")

    def tiny(self, kind, seed=0):
        return self.once(f"tiny-{kind}-{seed}", lambda path: zoo.save(path, kind, seed))

    def export_of(self, kind, seed=0, **options):
        """A repository with that tiny model as 'm'. Copy it before changing it."""
        name = "".join(c for c in f"export-{kind}-{seed}-{options}" if c.isalnum() or c == "-")
        model = self.tiny(kind, seed)
        return self.once(
            name, lambda path: tritonproof.export(model, name="m", repository=path, **options)
        )

    def once(self, name, build):
        path, done = self.folder / name, self.folder / f"{name}.done"
        with FileLock(self.folder / f"{name}.lock"):
            if not done.exists():
                shutil.rmtree(path, ignore_errors=True)
                build(path)
                done.touch()
        return path
