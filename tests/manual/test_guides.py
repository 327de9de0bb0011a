"""The commands of the README and of each guide, on tiny models and servers on loopback."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import joblib
import jsonschema
import numpy as np
import pandas
import pytest
import trustme
import yaml
from sklearn.linear_model import LinearRegression

from tests.support import chat_model, detectors, llama_cpp, upgrade
from tests.support import deployments as deploy
from tests.support.manual import PROJECT, follow, verdicts
from tests.support.poplar import poplar_server, sdk_python
from tests.support.stock import secured_triton, stock_triton

pytestmark = pytest.mark.slow

DISTILBERT = "distilbert/distilbert-base-cased-distilled-squad"
READS_TEXT = """
def logits(self, texts):
    from tokenizers import Tokenizer
    tokenizer = Tokenizer.from_file(str(HERE / "tokenizer.json"))
    tokenizer.enable_truncation(%d)
    rows = []
    for each in tokenizer.encode_batch(texts):
        feed = {"input_ids": each.ids, "attention_mask": each.attention_mask}
        feed["token_type_ids"] = each.type_ids
        rows.append(self.session.run(None, {n: np.array([v]) for n, v in feed.items()})[0][0])
    return np.array(rows)
"""
PLAIN = """
def answer(self, feed):
    return {"logits": self.logits([text.decode() for text in feed["text"][:, 0]])}
"""
ODD = """
def answer(self, feed):
    rows = self.logits([json.loads(body)["review"] for body in feed["body"][:, 0]])
    return {"verdict": np.array([[";".join(map(str, row.tolist()))] for row in rows], object)}
"""


@pytest.fixture
def my_model(workshop):
    Path("dev.csv").write_text("text,label\nGood,positive\nBad,negative\n")
    return Path(shutil.copytree(workshop.tiny("sentiment"), "my-model"))


def guide(name, cli, own=None):
    return verdicts(follow(f"docs/guides/{name}.md", cli, own))


def test_each_guide_has_a_test_here():
    names = {page.stem for page in PROJECT.glob("docs/guides/*.md")}
    assert {f"test_{name}_guide" for name in names} <= globals().keys()


def test_readme_shows_the_failure_that_its_example_has(workshop, cli):
    shutil.copytree(PROJECT / "examples/shop", "examples/shop")
    outputs = follow("README.md", cli, {DISTILBERT: workshop.model()})
    assert verdicts(outputs) == ["PASS", "FAIL", "FAIL"]
    readme = (PROJECT / "README.md").read_text()
    for words in (
        "Only past 300 words",
        "300 is in split/1/model.py, line 20",
        "wrong step: split",
    ):
        assert words in readme
        assert words in outputs[1]
    assert "1 fail, 1 pass, 2 covered" in outputs[2]


def test_export_guide(my_model, cli):
    assert guide("export", cli)[:3] == ["PASS"] * 3
    assert json.loads(Path("reports/report.json").read_text())["verdict"] == "pass"
    written = yaml.safe_load(Path("release.yaml").read_text())
    jsonschema.validate(written, json.loads(Path("tritonproof.schema.json").read_text()))
    assert "exists already" in cli("init", "./my-model", "--output", "release.yaml").err


def test_deployment_guide(workshop, my_model, cli):
    import onnx

    graph = onnx.load(workshop.export_of("sentiment") / "m/1/model.onnx")
    longest = json.loads((my_model / "config.json").read_text())["max_position_embeddings"]
    models = {
        "reviews": (PLAIN, "text", deploy.entries(["logits"], "FP32")),
        "odd": (ODD, "body", deploy.entries(["verdict"], "STRING", [1])),
    }
    for name, (answer, given, outputs) in models.items():
        sides = {"input": deploy.entries([given], "STRING", [1]), "output": outputs}
        deploy.python_model(Path("models"), graph, READS_TEXT % longest, answer, name=name, **sides)
        shutil.copy(my_model / "tokenizer.json", f"models/{name}/1")
    assert guide("deployment", cli) == ["PASS", "PASS"]

    detectors.edit(Path("models/odd/1/model.py"), "row.tolist()", "row.astype(float).round(3)")
    odd = ["validate", "odd", "--repository=models", "--reference=./my-model", "--codec=codec.py"]
    advice = "tolerances: {logits: 1e-3}"
    assert advice in cli(*odd).out
    Path("rounded.yaml").write_text(advice)
    assert cli(*odd, "--spec=rounded.yaml").code == 0


def test_gate_guide(cli, monkeypatch):
    shutil.copytree(PROJECT / "examples/shop/models/shipping", "checkout/models/shipping")
    monkeypatch.chdir("checkout")
    git = ["git", "-c", "user.name=a", "-c", "user.email=a@example.com"]
    for words in ("init", "add .", "commit -m base", "update-ref refs/remotes/origin/main HEAD"):
        subprocess.run([*git, *words.split()], check=True, capture_output=True)
    detectors.edit(Path("models/shipping/1/model.py"), "0.01 * kilometres", "kilometres / 100")
    assert guide("gate", cli) == ["PASS", "PASS"]


def test_upgrade_guide(cli, monkeypatch):
    for side in ("old", "new", "models"):
        upgrade.script("ranker", "x * 2", version_policy={"all": {}})(Path(side))
    shutil.copytree("models/ranker/1", "models/ranker/2")
    rows = np.random.default_rng(0).random((8, 4)).tolist()
    requests = [{"x": {"content": row, "shape": [4]}} for row in rows]
    Path("requests.json").write_text(json.dumps({"data": requests}))
    authority = trustme.CA()
    authority.cert_pem.write_to_path("old-ca.pem")
    issued = authority.issue_cert("localhost")
    issued.cert_chain_pems[0].write_to_path("server.pem")
    issued.private_key_pem.write_to_path("server.key")
    tls = [
        f"--grpc-server-cert={Path.cwd()}/server.pem",
        f"--grpc-server-key={Path.cwd()}/server.key",
    ]
    for name in ("OLD_TOKEN", "NEW_TOKEN"):
        monkeypatch.setenv(name, "open-sesame")
    with (
        stock_triton(Path("old").absolute()) as old,
        stock_triton(Path("new").absolute()) as new,
        secured_triton(Path("old").absolute(), "--grpc-use-ssl=1", *tls) as secured,
    ):
        own = {
            "grpc://old:8001": old.url,
            "grpcs://old:443": f"grpcs://localhost:{secured.grpc}",
            "grpc://new:8001": new.url,
            "grpcs://new:443": new.url,
            "ranker-headless:8001": f"localhost:{new.ports.grpc}",
        }
        assert guide("upgrade", cli, own) == [*["PASS"] * 4, "UNCHECKED", "PASS"]


@pytest.mark.skipif(not llama_cpp.program(), reason="needs llama.cpp's llama-server")
def test_chat_guide(workshop, cli):
    model = chat_model.save(workshop, Path("my-model").absolute())
    llama_cpp.write_llama(model, "m.gguf")
    Path("chats.jsonl").write_text(json.dumps({"messages": [{"role": "user", "content": "Hi"}]}))
    with (
        llama_cpp.serving("m.gguf", "-c", 768) as old,
        llama_cpp.serving("m.gguf", "-c", 768) as new,
    ):
        own = {f"http://{host}:8000/v1": new["url"] for host in ("host", "new")}
        assert guide("chat", cli, own | {"http://old:8000/v1": old["url"]}) == ["PASS", "PASS"]


def test_detectors_guide(workshop, cli):
    built = detectors.built(workshop)
    shutil.copytree(built / "models", "models")
    own = {
        "reference.py:build": detectors.REFERENCE,
        "coco/annotations/instances_val2017.json": built / "data/instances.json",
    }
    assert guide("detectors", cli, own) == ["PASS"]


def test_tables_guide(cli):
    table = pandas.DataFrame(np.random.default_rng(0).random((20, 2)), columns=["age", "income"])
    table["label"] = table["age"] - 2 * table["income"]
    table.to_csv("loans.csv", index=False)
    joblib.dump(LinearRegression().fit(table[["age", "income"]], table["label"]), "pipeline.joblib")
    sides = {"input": deploy.entries("x", "FP32", [2]), "output": deploy.entries("y", "FP32", [1])}
    upgrade.script("loans", "x[:, :1] - 2 * x[:, 1:]", **sides)(Path("models"))
    assert guide("tables", cli) == ["PASS"]


def test_pytest_guide(my_model, cli):
    [output] = follow("docs/guides/pytest.md", cli)
    assert " passed" in output.splitlines()[-1]


def test_speed_guide(my_model, cli):
    assert cli("export", "./my-model").code == 0
    assert guide("speed", cli) == ["PASS", "PASS"]


def test_scale_guide(my_model, bucket, cli):
    assert guide("scale", cli, {"s3://models/prod": bucket}) == ["PASS", "PASS"]


def test_ipus_guide(workshop, tmp_path, cli):
    python = sdk_python(tmp_path / "python", sys.executable)
    server = poplar_server(tmp_path, python)
    backends = f"--backend-directory={server['backend_directory']}"
    own = {
        "./my-model": workshop.model(),
        "[1, 1]": "[1, 3]",
        "~/poplar-venv/bin/python": python,
        "~/triton-21.05/bin/tritonserver": f"{server['binary']} {backends}",
    }
    assert guide("ipus", cli, own) == ["PASS"]
