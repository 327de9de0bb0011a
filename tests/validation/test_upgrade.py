"""One deployment is compared with another, on recorded requests and across replicas."""

import base64
import json
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import tritonproof
from tests.support import deployments as deploy
from tests.support import sequences, surgery
from tests.support.ensembles import correct
from tests.support.ensembles.faults import SCRIPT_FAULTS
from tests.support.modules import failed, statuses
from tests.support.upgrade import relay_to, script, server_pair, token_requests, vectors
from tritonproof import InputError

pytestmark = pytest.mark.slow

CROSSES_REPLIES = """
def answer_all(self, feeds):
    time.sleep(0.01)
    answers = [self.answer(feed) for feed in feeds]
    alike = len({feed["x"].shape for feed in feeds}) == 1
    return answers[::-1] if alike else answers
"""


@pytest.fixture(scope="module")
def pair(workshop, tmp_path_factory):
    with server_pair(workshop, tmp_path_factory.mktemp("upgrade")) as servers:
        servers.plant(
            "same",
            lambda root: deploy.onnx_model(root, workshop.graph(), "same"),
            lambda root: deploy.onnx_model(root, workshop.graph(), "same", max_batch_size=16),
        )
        servers.plant("tanh", script("tanh", "np.tanh(x)"))
        yield servers


def replays(report, cli):
    return cli(*report.diagnosis["replay"].split()[1:]).code


def test_same_model_passes_with_no_torch_and_says_what_changed(pair):
    program = (
        "import sys, tritonproof\n"
        "report = tritonproof.validate('same', url=sys.argv[1], reference=sys.argv[2], "
        "data=sys.argv[3], report_dir='out')\n"
        "print(report)\n"
        "assert not {'torch', 'transformers'} & sys.modules.keys()"
    )
    arguments = [pair.new.server.url, pair.old.server.url, token_requests("requests.json")]
    run = subprocess.run(
        [sys.executable, "-c", program, *arguments], capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    report = json.loads(Path("out/report.json").read_text())
    assert (report["verdict"], report["examples"]) == ("pass", 24)
    change = {"key": "max_batch_size", "reference": "8", "served": "16"}
    assert change in report["changes"]["signature"]
    assert "max_batch_size 8 -> 16" in run.stdout
    assert "What changed" in Path("out/report.html").read_text()
    assert "own spread" in report["tolerances"]["start_logits"]["reason"]
    ran = {check["name"] for check in report["checks"] if check["status"] == "pass"}
    assert {"lengths", "batch-sizes", "neighbours", "repeats", "concurrency", "values"} <= ran


def test_changed_weight_fails_and_replays(pair, workshop, cli):
    changed = surgery.change_linear(
        workshop.graph(), "layer.1.output.dense", surgery.added((3, 5), 0.01)
    )
    pair.plant(
        "weight",
        lambda root: deploy.onnx_model(root, workshop.graph(), "weight"),
        lambda root: deploy.onnx_model(root, changed, "weight"),
    )
    report = pair.compare("weight", data=token_requests("requests.json"))
    assert (report.verdict, replays(report, cli)) == ("fail", 1)
    assert (
        cli("replay", report.diagnosis["replay"].split()[2], "--url", pair.old.server.url).code == 0
    )


@pytest.mark.parametrize(
    ("name", "wrong", "check"),
    [
        ("edited", script("edited", "np.tanh(x.clip(-2, 2))"), "data"),
        ("crossed", script("crossed", "np.tanh(x)", CROSSES_REPLIES), "concurrency"),
    ],
)
def test_changed_script_fails_and_replays(pair, cli, name, wrong, check):
    pair.plant(name, script(name, "np.tanh(x)"), wrong)
    report = pair.compare(name, data=vectors("rows.npz"))
    assert check in failed(report)
    assert replays(report, cli) == 1


def test_fp16_passes_only_when_declared(pair, workshop):
    half = workshop.graph(precision="fp16")
    deploy.onnx_model(pair.new.root, half, "half")
    pair.new.server.load("half")
    options = {"reference": f"{pair.old.server.url}/same/1", "data": token_requests("r.json")}
    assert pair.compare("half", precision="fp16", **options).verdict == "pass"
    report = pair.compare("half", **options)
    assert report.verdict == "fail"
    assert "--precision fp16" in str(report)


def test_raw_text_ensemble_is_compared_with_a_copy_and_the_changed_step_is_named(pair, workshop):
    ensemble, reference = correct.build(workshop, "reviews")
    pair.plant("reviews", ensemble.write)
    texts = ["A warm, funny film", "Dull, and far too long", "Café 東京", "It will do"]
    Path("texts.json").write_text(json.dumps({"data": [{"REVIEW": [text]} for text in texts]}))
    assert pair.compare("reviews", data="texts.json").verdict == "pass"

    changed = SCRIPT_FAULTS["no_special_tokens"].planted(ensemble, "_new")
    changed.write(pair.new.root)
    pair.new.server.load(changed.name)
    old = f"{pair.old.server.url}/reviews"
    report = pair.compare(changed.name, reference=old, data="texts.json")
    assert (report.verdict, report.diagnosis["step"]) == ("fail", "reviews_tokenise_new")

    labels = list(json.loads((reference / "config.json").read_text())["id2label"].values())
    rows = [json.dumps({"text": text, "label": labels[n % 2]}) for n, text in enumerate(texts)]
    Path("labelled.jsonl").write_text("\n".join(rows))
    task = {"task": "text-classification", "tokenizer": reference, "data": "labelled.jsonl"}
    report = pair.compare("reviews", **task)
    assert report.verdict == "pass"
    own = pair.new.validate("reviews", reference=reference, data="labelled.jsonl")
    assert report.metrics == own.metrics != {"reference": {}, "served": {}}


def test_tokenizer_alone_gives_each_sides_metrics(pair, workshop):
    shutil.copytree(
        workshop.model(), "tokenizer", ignore=shutil.ignore_patterns("config.*", "*.s*")
    )
    report = pair.compare(
        "same", task="question-answering", tokenizer="tokenizer", limits={"max_length": 64}
    )
    assert report.verdict == "pass"
    assert report.metrics["served"].keys() == {"exact_match", "f1"}
    with pytest.raises(InputError, match="--tokenizer"):
        pair.compare("same", task="question-answering")


def test_stateful_model_is_compared_with_a_copy(pair, workshop, cli):
    def write(plant, name):
        return lambda root: plant(workshop, root, name)

    pair.plant(
        "keeps", write(sequences.in_triton(), "keeps"), write(sequences.in_script(), "keeps")
    )
    steps = np.random.default_rng(0).normal(size=(4, 5, sequences.WIDTH)).tolist()
    streams = [[{"reading": step} for step in sequence] for sequence in steps]
    Path("streams.json").write_text(json.dumps({"data": streams}))
    options = {"data": "streams.json", "limits": {"max_length": 12}}
    assert pair.compare("keeps", **options).verdict == "pass"
    sequences.STATE_FAULTS["script_crosses_states"](workshop, pair.new.root, "crosses")
    pair.new.server.load("crosses")
    report = pair.compare("crosses", reference=f"{pair.old.server.url}/keeps", **options)
    assert (report.verdict, replays(report, cli)) == ("fail", 1)


def test_reference_that_is_not_repeatable_gets_the_blame(pair):
    noisy = script("noisy", "x + np.random.rand(*x.shape).astype('f')")
    pair.plant("noisy", noisy, script("noisy", "x"))
    report = pair.compare("noisy", data=vectors("rows.npz"))
    assert (report.diagnosis["stage"], failed(report)) == ("reference", {"reference"})
    assert "changes from run to run" in report.summary


def test_record_that_the_reference_refuses_is_named(pair):
    requests = json.loads(Path(token_requests("r.json")).read_text())
    requests["data"][17]["input_ids"]["content"][0] = 10**6
    Path("r.json").write_text(json.dumps(requests))
    with pytest.raises(InputError, match=r"r\.json.*1[78].*the reference refuses it"):
        pair.compare("same", data="r.json")


def test_recorded_batch_that_only_the_old_deployment_takes_fails(pair):
    pair.plant("narrow", script("narrow", "x"), script("narrow", "x", max_batch_size=2))

    def compare(*sizes):
        tensors = (
            {"name": "x", "datatype": "FP32", "shape": [n, 1], "data": [0.5] * n} for n in sizes
        )
        Path("r.jsonl").write_text("\n".join(json.dumps({"inputs": [each]}) for each in tensors))
        return pair.compare("narrow", data="r.jsonl")

    assert "it has 3 rows, and the deployment takes 2" in compare(1, 2, 3).summary
    with pytest.raises(InputError, match=r"r\.jsonl:2: it has 9 rows"):
        compare(1, 9)


def test_requests_may_be_recorded_under_the_old_names(pair):
    answer = "def answer(self, feed):\n    return {'out': np.tanh(feed['features'])}"
    ports = {
        "input": deploy.entries(["features"], "FP32"),
        "output": deploy.entries(["out"], "FP32"),
    }
    deploy.identity_model(pair.new.root, answer, name="renamed", **ports)
    pair.new.server.load("renamed")
    old = f"{pair.old.server.url}/tanh"
    assert pair.compare("renamed", reference=old, data=vectors("rows.npz")).verdict == "pass"


def test_infinity_that_both_sides_give_is_no_fault(pair):
    pair.plant("masked", script("masked", "np.where(x > 0, x, -np.inf)"))
    report = pair.compare("masked", data=vectors("rows.npz"))
    assert (report.verdict, report.agreement) == ("pass", {"closeness": 100})


def test_with_no_data_the_verdict_says_how_weak_it_is(pair):
    report = pair.compare("tanh")
    assert (report.verdict, "made up from the signature" in report.summary) == ("pass", True)


@pytest.mark.parametrize(
    "spelling",
    [
        "grpc://127.0.0.1:{grpc}",
        "grpc://localhost:{grpc}",
        "http://127.0.0.1:{http}",
        "grpc://127.0.0.1:{relayed}",
    ],
)
def test_deployment_proves_nothing_as_its_own_reference(pair, spelling):
    ports = pair.new.server.ports
    with relay_to(ports.grpc) as (relayed, _):
        itself = spelling.format(grpc=ports.grpc, http=ports.http, relayed=relayed)
        report = pair.compare("tanh", reference=itself, data=vectors("rows.npz"))
    assert (report.verdict, "only compared with itself" in report.summary) == ("unchecked", True)


def test_changed_parameter_is_named_and_only_a_known_ones_value_is_shown(pair):
    def with_parameters(token, threads):
        values = {"hf_token": token, "intra_op_thread_count": threads}
        return script("secret", "x", parameters={k: {"string_value": v} for k, v in values.items()})

    pair.plant("secret", with_parameters("hf_SECRETold", "1"), with_parameters("hf_SECRETnew", "2"))
    report = pair.compare("secret", data=vectors("rows.npz"), report_dir="out")
    assert report.verdict == "pass"
    assert "hf_token.string_value *** -> ***" in str(report)
    assert "intra_op_thread_count.string_value 1 -> 2" in str(report)
    assert not [path for path in Path("out").iterdir() if "hf_SECRET" in path.read_text()]


@pytest.mark.parametrize(("shift", "status"), [(0, "pass"), (0.01, "fail")])
def test_recorded_outputs_are_held_against_the_deployment(pair, shift, status):
    rows = np.random.default_rng(0).normal(size=(4, 6)).astype(np.float32)
    answers = np.tanh(rows) + shift * (np.arange(4) == 2)[:, None]
    data = [{"x": {"content": row, "shape": [6]}} for row in rows.tolist()]
    outputs = [{"y": {"content": row, "shape": [6]}} for row in answers.tolist()]
    Path("r.json").write_text(json.dumps({"data": data, "validation_data": outputs}))
    assert statuses(pair.compare("tanh", data="r.json"))["validation-data"] == status


def test_golden_file_is_recorded_from_a_server_alone(pair):
    options = {"data": vectors("rows.npz"), "golden": "old.json"}
    login = pair.old.server.url.replace("//", "//user:open-sesame@")
    pair.plant("kept", script("kept", "np.tanh(x)"), script("kept", "np.tanh(x) * 1.001"))
    assert tritonproof.validate("kept", url=login, update_golden=True, **options).exit_code == 0
    assert "open-sesame" not in Path("old.json").read_text()
    urls = (pair.old.server.url, pair.new.server.url)
    verdicts = [tritonproof.validate("kept", url=url, **options).verdict for url in urls]
    assert verdicts == ["pass", "fail"]


def test_recorded_requests_work_with_torch_and_with_an_onnx_file(pair, workshop):
    onnx.save(workshop.graph(), "model.onnx")
    onnx.save(workshop.graph(seed=1), "other.onnx")
    options = {"data": token_requests("r.json"), "limits": {"max_length": 32}}
    references = (workshop.model(), "model.onnx", "other.onnx")
    verdicts = [pair.compare("same", reference=each, **options).verdict for each in references]
    assert verdicts == ["pass", "pass", "fail"]


def test_two_versions_of_one_repository_are_compared(workshop, root):
    deploy.onnx_model(root, workshop.graph())
    shutil.copytree(root / "qa/1", root / "qa/2")
    onnx.save(workshop.graph(seed=1), root / "qa/1/model.onnx")
    report = tritonproof.validate("qa", reference=root / "qa/1", data=token_requests("r.json"))
    assert (report.verdict, report.version, report.reference["version"]) == ("fail", 2, 1)
    assert report.diagnosis["stage"] == "export"


def test_onnx_file_is_checked_against_a_server_and_published(pair, workshop, root):
    onnx.save(workshop.graph(), "model.onnx")
    login = pair.old.server.url.replace("//", "//user:open-sesame@")
    options = {"reference": f"{login}/same", "data": token_requests("r.json")}
    assert tritonproof.check("model.onnx", name="qa", **options).published
    assert "open-sesame" not in (root / "qa/1/manifest.json").read_text()


def test_old_replica_is_named_whatever_its_place(pair):
    def new_version(root):
        script("fleet", "2 * x")(root)
        (root / "fleet/1").rename(root / "fleet/2")

    pair.plant("fleet", script("fleet", "x"), new_version)
    stale = pair.old.server.url
    current = [pair.new.server.url, f"http://127.0.0.1:{pair.new.server.ports.http}"]
    asked = []

    def reference(x):
        asked.append(x.tobytes())
        return 2 * x

    pair.compare("fleet", url=current[0], reference=reference, data=vectors("rows.npz"))
    calls_for_one = len(asked)
    pair.compare("fleet", url=current, reference=reference, data="rows.npz")
    assert len(asked) <= 2 * calls_for_one
    for place in range(3):
        urls = [*current[:place], stale, *current[place:]]
        report = pair.compare("fleet", url=urls, reference=reference, data="rows.npz")
        assert report.exit_code == 1
        assert [row["url"] for row in report.replicas if row["odd_one_out"]] == [stale]
        assert f"Odd one out: {stale}. It serves version 1, and the rest 2." in str(report)
        assert {row["config"]["max_batch_size"] for row in report.replicas} == {8}


def test_name_expands_to_all_its_addresses(pair, monkeypatch):
    port = pair.new.server.ports.http
    real = socket.getaddrinfo

    def headless(host, *arguments, **options):
        hosts = ("127.0.0.1", "127.0.0.2") if host == "models.test" else (host,)
        return [entry for each in hosts for entry in real(each, *arguments, **options)]

    monkeypatch.setattr(socket, "getaddrinfo", headless)
    url = f"http://models.test:{port}"
    report = pair.compare("tanh", url=url, all_addresses=True, data=vectors("rows.npz"))
    rows = [(row["url"], row["verdict"]) for row in report.replicas]
    assert rows == [(f"http://127.0.0.1:{port}", "pass"), (f"http://127.0.0.2:{port}", "error")]
    assert report.exit_code == 3


def test_neither_sides_header_reaches_the_other_or_a_report(pair, cli):
    pair.plant("secret", script("secret", "x"), script("secret", "x + 1"))
    with (
        relay_to(pair.old.server.ports.http) as (old_port, to_old),
        relay_to(pair.new.server.ports.http) as (new_port, to_new),
    ):
        result = cli(
            *("validate", "secret", "--data", vectors("rows.npz"), "--report-dir", "out"),
            *("--url", f"http://127.0.0.1:{new_port}", "--header", "x-key: key-of-the-new"),
            *("--reference", f"http://me:login-of-the-old@127.0.0.1:{old_port}"),
            *("--reference-header", "x-key: key-of-the-old"),
        )
    login = base64.b64encode(b"me:login-of-the-old")
    assert result.code == 1
    assert (b"key-of-the-old" in to_old, login in to_old, b"of-the-new" in to_old) == (1, 1, 0)
    assert (b"key-of-the-new" in to_new, login in to_new, b"of-the-old" in to_new) == (1, 0, 0)
    written = b"".join(path.read_bytes() for path in Path("out").iterdir())
    written += (result.out + result.err).encode()
    written += "".join(side.server.log_tail() for side in (pair.old, pair.new)).encode()
    assert (b"-of-the-" in written, login in written) == (False, False)


@pytest.mark.parametrize(
    ("reference", "code", "words"),
    [("{url}/absent", 2, "URL/MODEL/VERSION"), ("{url}/a/b/c", 2, "Cannot read the reference")],
)
def test_bad_reference_url_is_bad_input(pair, cli, reference, code, words):
    reference = reference.format(url=pair.old.server.url)
    result = cli("validate", "tanh", "--url", pair.new.server.url, "--reference", reference)
    assert (result.code, words in result.err) == (code, True)
