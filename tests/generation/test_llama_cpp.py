"""Chat, embeddings, reranking and quantised files on a real llama.cpp."""

import json
import subprocess
from pathlib import Path

import pytest

import tritonproof
from tests.support import chat_model, llama_cpp
from tests.support.llama_cpp import serving, write_bert, write_llama

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not llama_cpp.program(), reason="needs llama.cpp's llama-server"),
]
CASE = "tritonproof-reports/m/case-1.npz"
QUICK = {"max_new_tokens": 8, "long_prompt_tokens": 0}
# Unlike BERT's own tokenizer, its WordPiece keeps a combining accent.
AS_LLAMA_CPP = {"precision": "fp16", "limits": {"exclude": ["accents"]}}
LOAD = {"clients": 2, "window": 0.05, "max_windows": 3, "request_types": ["sync"]}


@pytest.fixture(scope="module")
def chatter(workshop, tmp_path_factory):
    return chat_model.save(workshop, tmp_path_factory.mktemp("chatter"))


def statuses(report):
    return {check["name"]: check["status"] for check in report.checks}


def chatting(model, *flags, file="m.gguf", **changes):
    write_llama(model, file, **changes)
    return serving(file, "-c", 768, *flags)


def test_right_template_passes_and_is_the_reference_for_another_server(chatter):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
    Path("chats.jsonl").write_text(json.dumps({"messages": messages}))
    # Its cache is in half precision.
    given = {"reference": chatter, "precision": "fp16", "task_options": QUICK}
    with chatting(chatter) as right:
        report = tritonproof.validate("m", golden="g.json", update_golden=True, **given, **right)
        assert report.verdict == "pass", str(report)
        checks = ("chat", "streams", "tools", "response-format", "end-tokens", "divergence")
        assert {statuses(report)[name] for name in checks} == {"pass"}, report.checks
        assert (
            tritonproof.validate("m", golden="g.json", precision="fp16", **right).verdict == "pass"
        )
        timed = tritonproof.bench("m", data="chats.jsonl", benchmark=LOAD, **given, **right)
        assert (timed.verdict, timed.benchmark[0]["errors"]) == ("pass", 0), str(timed)

        against = {"reference": right["url"], "data": "chats.jsonl", "precision": "fp16"}
        lossy = chat_model.WRONG_TEMPLATES["lost_system"][0]
        for template, verdict in ((chat_model.TEMPLATE, "pass"), (lossy, "fail")):
            with chatting(chatter, file="other.gguf", template=template) as other:
                report = tritonproof.validate("m", **against, **other)
            assert report.verdict == verdict, str(report)


@pytest.mark.parametrize("mistake", ["another", "doubled_start"])
def test_wrong_template_fails_by_name_in_a_case_that_replays(chatter, mistake):
    template, words = chat_model.WRONG_TEMPLATES[mistake]
    with chatting(chatter, template=template) as wrong:
        report = tritonproof.validate(
            "m", reference=chatter, precision="fp16", task_options=QUICK, **wrong
        )
        assert tritonproof.replay(CASE, **wrong).verdict == "fail"
    assert (report.exit_code, report.diagnosis["stage"]) == (1, "config"), str(report)
    assert words in report.diagnosis["reason"]
    with chatting(chatter) as right:
        assert tritonproof.replay(CASE, **right).verdict == "pass"


def test_missing_end_token_fails_by_name(chatter):
    with chatting(chatter, end_ids=[2]) as wrong:
        report = tritonproof.validate(
            "m", reference=chatter, precision="fp16", task_options=QUICK, **wrong
        )
    assert report.exit_code == 1
    assert "ends on '<pad>' (0), which it passes" in str(report), str(report)


def test_file_with_fewer_bits_than_it_claims_fails(chatter):
    write_llama(chatter, "m.gguf")
    quantise = [llama_cpp.program("llama-quantize"), "m.gguf", "q.gguf", "Q4_0"]
    subprocess.run(quantise, check=True, capture_output=True)
    given = {"reference": chatter, "task_options": QUICK, "ignore": ["chat"]}
    with serving("q.gguf", "-c", 768) as options:
        honest, boastful = (
            tritonproof.validate("m", precision=bits, **given, **options)
            for bits in ("int4", "int8")
        )
    assert honest.verdict == "pass", str(honest)
    assert (boastful.exit_code, statuses(boastful)["divergence"]) == (1, "fail")
    low, high = honest.divergence["kl_interval"]
    assert 0 < low < honest.divergence["kl"] < high


@pytest.fixture(scope="module")
def encoders(tmp_path_factory):
    """An embedder that takes the mean, and a reranker, both with BERT's own kind of tokenizer."""
    import torch
    import transformers
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Normalize

    folder = tmp_path_factory.mktemp("encoders")
    letters = [chr(code) for code in range(33, 127) if not chr(code).isupper()]
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{x}" for x in letters)]
    tokenizer = transformers.BertTokenizer(
        {word: number for number, word in enumerate(words)}, model_max_length=128
    )
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    sizes |= {"num_hidden_layers": 1, "max_position_embeddings": 128, "vocab_size": len(words)}
    torch.manual_seed(0)
    config = transformers.BertConfig(initializer_range=0.2, num_labels=1, **sizes)
    ranker = transformers.BertForSequenceClassification(config)
    # llama.cpp gives both texts of a pair the first type.
    types = ranker.bert.embeddings.token_type_embeddings.weight.data
    for name, model in (("typed", ranker), ("ranker", ranker), ("encoder", ranker.bert)):
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
        types[1] = types[0]
    embedder = SentenceTransformer(str(folder / "encoder"))
    embedder.append(Normalize())
    embedder.save(str(folder / "embedder"))
    return folder


def test_mean_pooling_passes_and_first_token_pooling_fails_by_name(encoders):
    write_bert(encoders / "encoder", "m.gguf")
    given = {"reference": encoders / "embedder", **AS_LLAMA_CPP}
    with (
        serving("m.gguf", "--embeddings", "--pooling", "mean") as right,
        serving("m.gguf", "--embeddings", "--pooling", "cls") as wrong,
    ):
        report = tritonproof.validate("m", golden="g.json", update_golden=True, **given, **right)
        assert report.verdict == "pass", str(report)
        timed = tritonproof.bench("m", benchmark=LOAD, **given, **right)
        assert (timed.verdict, timed.benchmark[0]["errors"]) == ("pass", 0), str(timed)
        assert tritonproof.validate("m", golden="g.json", precision="fp16", **wrong).exit_code == 1
        assert tritonproof.validate("m", reference=right["url"], **wrong).exit_code == 1

        report = tritonproof.validate("m", **given, **wrong)
        assert "it takes the first token, and the model's files say the mean" in str(report)
        assert [tritonproof.replay(CASE, **each).verdict for each in (wrong, right)] == [
            "fail",
            "pass",
        ]


@pytest.mark.parametrize(("model", "verdict"), [("ranker", "pass"), ("typed", "fail")])
def test_reranker_passes_only_if_it_needs_no_token_types(encoders, model, verdict):
    write_bert(encoders / model, "m.gguf", scores_pairs=True)
    with serving("m.gguf", "--reranking") as options:
        report = tritonproof.validate("m", reference=encoders / model, **AS_LLAMA_CPP, **options)
    assert report.verdict == verdict, str(report)
    assert ("the token types are all 0" in str(report)) == (verdict == "fail")
