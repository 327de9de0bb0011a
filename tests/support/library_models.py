"""Tiny models over the heads, label schemes, padding sides and processors of transformers.

Each comes with what its own library answers for one input, in the names of a raw export's outputs.
"""

import io
import json
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import soundfile
import tokenizers
import torch
import transformers
from PIL import Image

from tests.support import zoo
from tritonproof.tasks.vision.images import made_up_picture

LIMIT = 24
WORDS = "the a is was new york city rome john smith lives in and of film good bad , .".split()  # noqa: SIM905
SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
SIZES |= {"intermediate_size": 32, "initializer_range": 0.4}


@dataclass(frozen=True)
class LibraryModel:
    # Writes the model into a folder.
    save: Callable
    # From that folder to a function that answers one input.
    judge: Callable
    input: str = "text"
    options: dict = field(default_factory=dict)


def word_pieces():
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS, "##s", "##ed"]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    return transformers.BertTokenizer(vocab=vocabulary, model_max_length=LIMIT)


def byte_pairs(template="<s> $A </s>", **options):
    """A tokenizer like RoBERTa's and GPT-2's, which does not mark the pieces of a word."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=300,
        special_tokens=["<s>", "<pad>", "</s>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([" ".join(WORDS)], trainer)
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single=template, pair=f"{template} $B", special_tokens=[("<s>", 0), ("</s>", 2)]
    )
    options = {"model_max_length": LIMIT, "eos_token": "</s>"} | options
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **options)


def model(kind, make_processor, labels=None, **settings):
    def save(folder):
        processor = make_processor()
        model_class = getattr(transformers, kind)
        config = dict(settings)
        if isinstance(processor, transformers.PreTrainedTokenizerBase):
            config["vocab_size"] = len(processor)
        if labels:
            config["id2label"] = dict(enumerate(labels.split()))
        torch.manual_seed(0)
        model_class(model_class.config_class(**config)).save_pretrained(folder)
        processor.save_pretrained(folder)

    return save


def bert(head, labels=None, **settings):
    sizes = SIZES | {"max_position_embeddings": LIMIT}
    return model(f"Bert{head}", word_pieces, labels, **sizes, **settings)


def ranked(task, count, **options):
    def judge(folder):
        pipeline = transformers.pipeline(task, str(folder))

        def answer(given):
            best = pipeline(_opened(given), top_k=count, **options)
            answers = {key: [each[key] for each in best] for key in ("label", "score")}
            return answers if pipeline.model.config.num_labels > 1 else {"score": answers["score"]}

        return answer

    return judge


def _opened(given):
    if isinstance(given, str):
        return given
    if given.startswith(b"RIFF"):
        return soundfile.read(io.BytesIO(given), dtype="float32")[0]
    return Image.open(io.BytesIO(given))


def classes(count):
    return ranked("text-classification", count, truncation=True)


def entities(folder):
    pipeline = transformers.pipeline("ner", str(folder), aggregation_strategy="first", stride=3)

    def answer(text):
        found = pipeline(text)
        places = [[each["entity_group"], each["start"], each["end"]] for each in found]
        return {"places": places, "score": [each["score"] for each in found]}

    return answer


def served_entities(outputs):
    found = json.loads(outputs["entities"][0])
    places = [[each["label"], each["start"], each["end"]] for each in found]
    return {"places": places, "score": [each["score"] for each in found]}


def cross_encoder(folder):
    from sentence_transformers import CrossEncoder

    predict = CrossEncoder(str(folder)).predict
    return lambda pair: {"score": predict([pair]).tolist()}


def sentence_model(folder):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    bert("Model")(folder / "encoder")
    steps = [modules.Transformer(str(folder / "encoder"), max_seq_length=16)]
    steps += [modules.Pooling(16, "weightedmean", include_prompt=False), modules.Dense(16, 6)]
    prompts = {"prompts": {"query": "the film is "}, "default_prompt_name": "query"}
    SentenceTransformer(modules=steps, **prompts).save(str(folder), create_model_card=False)


def embedding(folder):
    from sentence_transformers import SentenceTransformer

    encode = SentenceTransformer(str(folder)).encode
    return lambda text: {"embedding": encode(text).tolist()}


def filled(folder):
    pipeline = transformers.pipeline("fill-mask", str(folder))

    def answer(text):
        [best] = pipeline(text, top_k=1, tokenizer_kwargs={"truncation": True})
        return {"label": [best["token_str"]], "score": [best["score"]]}

    return answer


def tagger(save):
    return LibraryModel(save, entities, options={"task_options": {"stride": 3}})


def pictures(processor, count, **settings):
    sizes = SIZES | {"image_size": 32, "patch_size": 8}
    save = model("ViTForImageClassification", processor, "a b c", **sizes, **settings)
    return LibraryModel(save, ranked("image-classification", count), "image")


_HEAD = "ForSequenceClassification"
_GPT2 = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": LIMIT, "initializer_range": 0.4}
_GPT2 |= {"bos_token_id": 0, "eos_token_id": 2}
_XLNET = {"d_model": 16, "n_layer": 1, "n_head": 2, "d_inner": 32, "initializer_range": 0.4}
_ROBERTA = SIZES | {"max_position_embeddings": LIMIT + 2}
_IDENTITY = {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}
_CONVBERT = SIZES | {"embedding_size": 16, "max_position_embeddings": LIMIT, "pad_token_id": 0}
_SQUARE = {"height": 32, "width": 32}

MODELS = {
    "classes-within-limits": LibraryModel(
        bert(_HEAD, "no maybe yes"), classes(1), options={"limits": {"max_length": 8}}
    ),
    "several-labels": LibraryModel(
        bert(_HEAD, "toxic rude spam", problem_type="multi_label_classification"), classes(3)
    ),
    "one-number": LibraryModel(bert(_HEAD, "stars", problem_type="regression"), classes(1)),
    "three-numbers": LibraryModel(bert(_HEAD, "x y z", problem_type="regression"), classes(3)),
    "cross-encoder": LibraryModel(bert(_HEAD, "score", **_IDENTITY), cross_encoder, "pair"),
    "last-token-with-no-pad-token": LibraryModel(
        model(f"GPT2{_HEAD}", lambda: byte_pairs("$A"), "no yes", pad_token_id=2, **_GPT2),
        classes(1),
    ),
    "left-padding-and-any-length": LibraryModel(
        model(
            f"XLNet{_HEAD}",
            lambda: byte_pairs("$A </s> <s>", padding_side="left", model_max_length=None),
            "no yes",
            pad_token_id=1,
            **_XLNET,
        ),
        classes(1),
    ),
    "sees-its-padding": LibraryModel(
        model(f"ConvBert{_HEAD}", word_pieces, "no yes", **_CONVBERT), classes(1)
    ),
    "tags-with-no-prefix": tagger(bert("ForTokenClassification", "O PER LOC")),
    "tags-that-end": tagger(bert("ForTokenClassification", "O B-PER I-PER E-PER S-LOC")),
    "tags-on-byte-pairs": tagger(
        model(
            "RobertaForTokenClassification",
            lambda: byte_pairs(pad_token="<pad>"),
            "O B-PER I-PER B-LOC I-LOC",
            **_ROBERTA,
        )
    ),
    "mask": LibraryModel(bert("ForMaskedLM"), filled, "masked"),
    "sentence-vector": LibraryModel(sentence_model, embedding),
    "picture-numbers": pictures(
        lambda: transformers.ViTImageProcessorPil(size=_SQUARE), 3, problem_type="regression"
    ),
    "cropped-picture": pictures(
        lambda: transformers.CLIPImageProcessorPil(size={"shortest_edge": 40}, crop_size=_SQUARE), 1
    ),
    "sound-classes": LibraryModel(
        lambda folder: zoo.save(folder, "keywords", 0), ranked("audio-classification", 1), "audio"
    ),
}


def inputs_for(kind, random):
    """Return seeded inputs of many lengths. Some texts are several times what a model takes."""
    if kind == "image":
        picture = made_up_picture(random, 57, 41)
        grey = np.asarray(picture.convert("L"))
        forms = [(picture, "PNG"), (picture, "JPEG"), (picture.quantize(16), "PNG")]
        forms += [(Image.fromarray(grey.astype("u2")), "PNG")]
        forms += [(Image.fromarray(grey.astype("i4")), "TIFF")]
        return [_file(lambda file, p=p, k=k: p.save(file, k)) for p, k in forms]
    if kind == "audio":
        sounds = (random.uniform(-0.5, 0.5, count) for count in (4000, 9000))
        return [_file(lambda f, s=s: soundfile.write(f, s, 16_000, format="WAV")) for s in sounds]
    words = [*WORDS, "films", "Rome,", "lived", "café", "🚂"]
    texts = [" ".join(random.choice(words, count)) for count in (1, 3, 5, 9, 14, 30, 70)]
    if kind == "pair":
        return list(zip(texts, texts[::-1], strict=True))
    return [f"the [MASK] {text}" for text in texts] if kind == "masked" else texts


def _file(write):
    file = io.BytesIO()
    write(file)
    return file.getvalue()
