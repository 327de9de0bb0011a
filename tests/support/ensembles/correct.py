"""Correct ensembles for each task. Each takes raw input, and has tensor names of its own."""

from dataclasses import replace

from tests.support.ensembles.networks import NETWORKS, network
from tests.support.ensembles.repository import Member, Wire, chain

IDS, MASK, SEGMENTS = (Wire(name, "INT64", (-1,)) for name in ("ids", "mask", "segments"))
TOKENS = (IDS, MASK, SEGMENTS)
BERT_INPUTS = (
    IDS.named("input_ids"),
    MASK.named("attention_mask"),
    SEGMENTS.named("token_type_ids"),
)
OFFSETS = Wire("offsets", "INT32", (-1, 2))
WORDS = Wire("words", "INT32", (-1,))
PLANES = Wire("planes", "FP32", (3, 32, 32))

# By name: the network, and a function from that network's folder to the ensemble.
ENSEMBLES = {}


def around(network_name):
    def register(build):
        ENSEMBLES[build.__name__] = (network_name, build)
        return build

    return register


def build(workshop, name):
    """Return the named ensemble, and the folder of its reference."""
    network_name, make = ENSEMBLES[name]
    folder = network(workshop, network_name)
    return make(folder), folder / "reference"


def _texts(*names):
    inside = ("first", "second")
    return tuple(Wire(own, "STRING", (1,), name) for own, name in zip(inside, names, strict=False))


def _tokeniser(name, tokenizer, texts, outputs=TOKENS, max_length=128):
    files = {"tokenizer.json": tokenizer}
    return Member(name, texts, outputs, "tokenise", {"max_length": max_length}, files=files)


def _net(name, folder, inputs, *outputs):
    return Member(name, inputs, outputs, files={"model.onnx": folder / "model.onnx"})


def _labels(network_name):
    return NETWORKS[network_name][2]


def _logits(network_name):
    return Wire("logits", "FP32", (len(_labels(network_name)),), "raw")


def _picker(name, network_name, outputs, top=1):
    settings = {"labels": _labels(network_name), "top": top}
    return Member(name, (_logits(network_name).exposed,), outputs, "pick_classes", settings)


def _classifier_steps(prefix, folder, network_name, texts):
    return (
        _tokeniser(f"{prefix}_tokenise", folder / "reference/tokenizer.json", texts),
        _net(f"{prefix}_net", folder, BERT_INPUTS, _logits(network_name)),
    )


@around("moods")
def reviews(folder):
    """One text gives a label and its score."""
    texts = _texts("REVIEW")
    outputs = (Wire("names", "STRING", (1,), "MOOD"), Wire("sureness", "FP32", (1,), "CERTAINTY"))
    steps = _classifier_steps("reviews", folder, "moods", texts)
    return chain("reviews", texts, outputs, *steps, _picker("reviews_pick", "moods", outputs))


@around("moods")
def tickets(folder):
    """One text gives only a label. The tokenizer and the network are an ensemble inside it."""
    texts = _texts("body")
    outputs = (Wire("names", "STRING", (1,), "queue"),)
    steps = _classifier_steps("tickets", folder, "moods", texts)
    inner = chain("tickets_scorer", texts, [_logits("moods")], *steps)
    return chain("tickets", texts, outputs, inner, _picker("tickets_pick", "moods", outputs))


@around("nli")
def claims(folder):
    """A pair of texts gives probabilities."""
    texts = _texts("PREMISE", "HYPOTHESIS")
    outputs = (Wire("shares", "FP32", (3,), "OUTPUT0"),)
    steps = _classifier_steps("claims", folder, "nli", texts)
    return chain("claims", texts, outputs, *steps, _picker("claims_pick", "nli", outputs))


@around("tagger")
def mentions(folder):
    """One text gives its entities in JSON."""
    texts = _texts("doc")
    outputs = (Wire("found", "STRING", (1,)),)
    logits = Wire("logits", "FP32", (-1, len(_labels("tagger"))), "raw")
    tokenizer = folder / "reference/tokenizer.json"
    read = (*texts, OFFSETS, WORDS, logits.exposed)
    steps = (
        _tokeniser("mentions_tokenise", tokenizer, texts, (*TOKENS, OFFSETS, WORDS)),
        _net("mentions_net", folder, BERT_INPUTS, logits),
        Member("mentions_group", read, outputs, "group_entities", {"labels": _labels("tagger")}),
    )
    return chain("mentions", texts, outputs, *steps)


def embedding_ensemble(graph, tokenizer, width, max_length):
    """Return the ensemble `search` around any BERT encoder's ONNX file."""
    texts = _texts("QUERY")
    outputs = (Wire("vec", "FP32", (width,)),)
    states = Wire("last_hidden_state", "FP32", (-1, width), "states")
    steps = (
        _tokeniser("search_tokenise", tokenizer, texts, max_length=max_length),
        Member("search_net", BERT_INPUTS, (states,), files={"model.onnx": graph}),
        Member("search_pool", (states.exposed, MASK), outputs, "pool"),
    )
    return chain("search", texts, outputs, *steps)


@around("encoder")
def search(folder):
    """One text gives a pooled vector."""
    return embedding_ensemble(folder / "model.onnx", folder / "reference/tokenizer.json", 32, 128)


@around("reader")
def helpdesk(folder):
    """A question and a passage give the answer. Its windows are the network's batch."""

    def unbatched(member):
        def widened(wires):
            texts = ("first", "second", "reply")
            return tuple(w if w.name in texts else replace(w, dims=(-1, *w.dims)) for w in wires)

        sides = {"inputs": widened(member.inputs), "outputs": widened(member.outputs)}
        return replace(member, max_batch_size=0, **sides)

    texts = _texts("QUERY", "PASSAGE")
    outputs = (Wire("reply", "STRING", (1,)),)
    starts, ends = (Wire(f"{side}_logits", "FP32", (-1,), f"{side}s") for side in ("start", "end"))
    files = {"tokenizer.json": folder / "reference/tokenizer.json"}
    read = (texts[1], OFFSETS, starts.exposed, ends.exposed)
    steps = (
        Member("helpdesk_split", texts, (*TOKENS, OFFSETS), "split_passage", files=files),
        _net("helpdesk_net", folder, BERT_INPUTS, starts, ends),
        Member("helpdesk_pick", read, outputs, "pick_answer"),
    )
    return chain("helpdesk", texts, outputs, *map(unbatched, steps))


@around("resnet")
def photos(folder):
    """An image file gives the best three labels with their scores."""
    files = (Wire("upload", "STRING", (1,)),)
    outputs = (Wire("names", "STRING", (3,), "species"), Wire("sureness", "FP32", (3,), "scores"))
    steps = (
        Member("photos_decode", files, (PLANES,), "decode_files"),
        _net("photos_net", folder, (PLANES.named("pixel_values"),), _logits("resnet")),
        _picker("photos_pick", "resnet", outputs, top=3),
    )
    return chain("photos", files, outputs, *steps)


@around("vit")
def camera(folder):
    """A decoded picture of any size gives logits."""
    frames = (Wire("frame", "UINT8", (-1, -1, 3)),)
    steps = (
        Member("camera_scale", frames, (PLANES,), "scale_frames"),
        _net("camera_net", folder, (PLANES.named("pixel_values"),), _logits("vit")),
    )
    return chain("camera", frames, [_logits("vit")], *steps)
