"""A plain client's answers from a raw export are those of the model's own library."""

import numpy as np
import pytest
import transformers
import tritonclient.grpc as triton

import tritonproof
from tests.support import library_models
from tests.support.ensembles.trials import shared_triton
from tests.support.library_models import MODELS, bert, byte_pairs, model
from tritonproof.exporters.raw.text import steps_for
from tritonproof.spec.loading import load_spec
from tritonproof.tasks import open_task

pytestmark = pytest.mark.filterwarnings("ignore:Tokenizer does not support real words")

INPUTS = {"pair": ["text", "text_pair"], "masked": ["text"]}


@pytest.fixture(scope="module")
def served(workshop, tmp_path_factory):
    with shared_triton(workshop, tmp_path_factory.mktemp("raw") / "models") as shared:
        yield shared


def ask(client, name, columns, rows):
    """Return each row's outputs as lists."""
    table = np.array(rows, object).reshape(len(rows), -1)
    inputs = [
        triton.InferInput(column, [len(rows), 1], "BYTES").set_data_from_numpy(table[:, [number]])
        for number, column in enumerate(columns)
    ]
    result = client.infer(name, inputs)
    outputs = {each.name: result.as_numpy(each.name) for each in result.get_response().outputs}
    return [
        {
            key: [
                each.decode() if isinstance(each, bytes) else each for each in array[row].tolist()
            ]
            for key, array in outputs.items()
        }
        for row in range(len(rows))
    ]


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_answers_equal_the_librarys_alone_and_in_a_batch(workshop, served, name):
    case = MODELS[name]
    folder = workshop.once(f"library-{name}", case.save)
    tritonproof.export(folder, name=name, repository=served.root, interface="raw", **case.options)
    served.server.load(name)
    rows = library_models.inputs_for(case.input, np.random.default_rng(0))
    columns = INPUTS.get(case.input, [case.input])
    with triton.InferenceServerClient(served.server.url.removeprefix("grpc://")) as client:
        most = client.get_model_config(name).config.max_batch_size
        answers = [ask(client, name, columns, [row])[0] for row in rows]
        for start in range(0, len(rows), most):
            answers += ask(client, name, columns, rows[start : start + most])
    assert (most == 1) == (name in ("sees-its-padding", "sound-classes"))

    right = list(map(case.judge(folder), rows))
    for given, own in zip(answers, right * 2, strict=True):
        given = library_models.served_entities(given) if "entities" in given else given
        assert given.keys() == own.keys()
        for key, values in own.items():
            is_number = key in ("score", "embedding")
            assert given[key] == (pytest.approx(values, abs=1e-4) if is_number else values)

    report = tritonproof.validate(name, repository=served.root, url=served.server.url)
    assert (report.verdict, report.ignored) == ("pass", []), str(report)


def chat_embedder(folder):
    bert("Model")(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template = "{% for m in messages %}john is {{ m.content }}{% endfor %}"
    tokenizer.save_pretrained(folder)


@pytest.mark.parametrize(
    ("save", "setting"),
    [
        (
            bert(
                "ForSequenceClassification",
                "a",
                sbert_ce_default_activation_function="torch.nn.Tanh",
            ),
            "activation_fn",
        ),
        (
            model("GPT2ForSequenceClassification", byte_pairs, n_embd=8, n_layer=1, n_head=1),
            "pad_token_id",
        ),
        (chat_embedder, "chat_template"),
    ],
    ids=["activation", "padding", "template"],
)
def test_what_no_script_does_is_refused_by_its_name(tmp_path, root, save, setting):
    save(tmp_path / "model")
    with pytest.raises(tritonproof.InputError, match=setting):
        tritonproof.export(tmp_path / "model", repository=root, interface="raw")


@pytest.mark.parametrize(
    ("folder", "abstains"), [("qa", False), ("tiny-squad2", True), ("shy", True)]
)
def test_model_that_learnt_to_abstain_may_do_so_by_default(tmp_path, folder, abstains):
    bert("ForQuestionAnswering")(tmp_path / folder)
    trained = transformers.AutoModelForQuestionAnswering.from_pretrained(tmp_path / folder)
    # The first token gets by far the best logits, or by far the worst.
    trained.bert.embeddings.word_embeddings.weight.data[2, 0] = 1e4
    trained.qa_outputs.weight.data[:, 0] = 50 if folder == "shy" else -50
    for layer in (trained.bert.encoder.layer[0].attention, trained.bert.encoder.layer[0]):
        layer.output.dense.weight.data[:] = 0
    trained.save_pretrained(tmp_path / folder)
    _, after = steps_for(open_task(load_spec(tmp_path / folder, {"interface": "raw"})))
    assert after.script.allow_no_answer == abstains
