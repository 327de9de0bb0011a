"""Models on the real Triton with the signatures of its vLLM backend and of TensorRT-LLM."""

import shutil
from functools import partial
from types import SimpleNamespace

import pytest

import tritonproof
from tests.support import surgery, zoo
from tests.support.models import vocabulary
from tests.support.stock import stock_triton
from tests.support.triton_engines import MAX_MODEL_LEN, write_engines

pytestmark = pytest.mark.slow

PARTS = ("prompt-ids", "prefill", "decode", "text")
NO_WHEELS = shutil.ignore_patterns("wheels")
CASE = "tritonproof-reports/{}/case-1.npz"


@pytest.fixture(scope="module")
def engines(workshop, tmp_path_factory):
    folder = tmp_path_factory.mktemp("engines")
    right = workshop.export_of("gpt2") / "m/1"
    pointer = write_engines(folder / "repository", right)

    def serve(change):
        """Make the engines serve the model with that much added to one weight."""
        version = folder / f"changed-{change}" if change else right
        if not version.exists():
            shutil.copytree(right, version, ignore=NO_WHEELS)
            added = surgery.added((3, 5), change)
            edit = partial(surgery.change_tensor, name="h.1.mlp.c_proj.weight", change=added)
            surgery.edit_file(version / "decoder-1.onnx", edit)
        pointer.write_text(str(version))

    with stock_triton(folder / "repository") as server:
        urls = {
            name: f"{name}://127.0.0.1:{getattr(server.ports, name)}" for name in ("grpc", "http")
        }
        yield SimpleNamespace(serve=serve, urls=urls, pointer=pointer)


@pytest.fixture
def options(engines, workshop):
    engines.serve(0)
    return {"reference": workshop.tiny("gpt2"), "task_options": {"max_new_tokens": 8}}


def statuses(report):
    return {check["name"]: check["status"] for check in report.checks}


@pytest.mark.parametrize(
    ("name", "protocol", "compared", "change"),
    [
        ("vllm", "grpc", {"prompt-ids", "decode", "text"}, 0.02),
        ("vllm", "http", {"prompt-ids", "decode", "text"}, 0.02),
        ("ensemble", "grpc", set(PARTS), 0.02),
        # JSON keeps no shapes, so the prompt's logits cannot be read from a stream over HTTP.
        ("ensemble", "http", {"decode", "text"}, 0.02),
        # With text alone, only a change that alters some text can show.
        ("early", "http", {"text"}, 3.0),
        ("llmapi", "grpc", {"text"}, 3.0),
    ],
)
def test_engine_passes_and_fails_with_a_changed_weight_in_a_case_that_replays(
    engines, options, name, protocol, compared, change
):
    url = engines.urls[protocol]
    report = tritonproof.validate(name, url=url, **options)
    assert report.verdict == "pass", str(report)
    assert {part for part in PARTS if statuses(report)[part] == "pass"} == compared
    assert ("streaming" in str(report.checks)) == (name != "early")
    assert f"The engine holds {MAX_MODEL_LEN} of the model's 400 tokens." in report.notes

    engines.serve(change)
    report = tritonproof.validate(name, url=url, **options)
    assert report.exit_code == 1, str(report)
    assert {statuses(report)[part] for part in compared & {"prefill", "decode"}} <= {"fail"}
    assert tritonproof.replay(CASE.format(name), url=url).verdict == "fail"
    engines.serve(0)
    assert tritonproof.replay(CASE.format(name), url=url).verdict == "pass"


@pytest.mark.parametrize(("name", "change"), [("vllm", 0.5), ("ensemble", 0.5), ("early", 8.0)])
def test_golden_file_holds_an_engine_with_no_reference(engines, options, name, change):
    given = {"url": engines.urls["grpc"], "golden": "g.json", **options}
    assert tritonproof.validate(name, update_golden=True, **given).verdict == "pass"
    for other in ("vllm", "ensemble", "early"):
        assert tritonproof.validate(other, golden_only=True, **given).verdict == "pass"
    engines.serve(change)
    assert tritonproof.validate(name, golden_only=True, **given).verdict == "fail"


@pytest.mark.parametrize("name", ["vllm", "ensemble", "early"])
def test_bench_times_an_engine_and_checks_its_text(engines, options, name):
    load = {"clients": 2, "window": 0.05, "max_windows": 3}
    bench = partial(tritonproof.bench, name, url=engines.urls["grpc"], benchmark=load, **options)
    report = bench()
    [level] = report.benchmark
    assert report.verdict == "pass", str(report)
    assert level["tokens_per_second"] > level["throughput"]
    assert (level["first_token_ms"]["p50"] is None) == (name == "early")
    engines.serve(30.0)
    assert bench().verdict == "fail"


def test_ensemble_that_drops_the_spaces_of_streamed_tokens_fails_only_in_a_stream(
    engines, options, workshop, tmp_path
):
    import tokenizers
    from transformers import PreTrainedTokenizerFast

    words = [*vocabulary(), *(f"w{n}" for n in range(zoo.VOCABULARY_SIZE))][: zoo.VOCABULARY_SIZE]
    pieces = {f"\u2581{word}": number for number, word in enumerate(words)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(pieces, "\u2581[UNK]"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    backend.decoder = tokenizers.decoders.Metaspace()
    reference = shutil.copytree(options["reference"], tmp_path / "reference")
    PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(reference)
    served = tmp_path / "served"
    shutil.copytree(workshop.export_of("gpt2") / "m/1", served, ignore=NO_WHEELS)
    backend.save(str(served / "tokenizer.json"))
    engines.pointer.write_text(str(served))
    options["reference"] = reference
    report = tritonproof.validate("ensemble", url=engines.urls["grpc"], **options)
    assert report.diagnosis["trigger"].startswith("Only in a stream"), str(report)
    report = tritonproof.validate(
        "ensemble", url=engines.urls["grpc"], ignore=["stream"], **options
    )
    assert (report.verdict, statuses(report)["decode"]) == ("pass", "pass"), str(report)


def test_what_cannot_be_asked_of_an_engine_is_bad_input_and_no_failure(engines, options):
    url = engines.urls["grpc"]
    with pytest.raises(tritonproof.InputError, match="Name the ensemble"):
        tritonproof.validate("ensemble_engine", url=url, **options)
    options["task_options"]["num_beams"] = 2
    with pytest.raises(tritonproof.InputError, match="--option num_beams=1"):
        tritonproof.validate("vllm", url=url, **options)
