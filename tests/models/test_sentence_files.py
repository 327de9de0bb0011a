"""Our embeddings against those of the real sentence-transformers, from the same files."""

import json
import shutil

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import tritonproof
from tritonproof import InputError
from tritonproof.spec.loading import load_spec
from tritonproof.tasks import open_task
from tritonproof.tasks.text.text_task import Text

TEXTS = ["The river Rises in the hills and runs to the sea.", "Short", "", "the long one " * 40]
PROMPT = {"prompts": {"query": "Find The text: "}, "default_prompt_name": "query"}
MODES = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


@pytest.fixture
def save(workshop, tmp_path):
    """Saves a tiny model with the library itself. `steps` makes the modules after the pooling."""

    def run(kind="embedder", pooling=(), steps=lambda m: [], encoder=(), safe=True, **options):
        torch.manual_seed(0)
        first = modules.Transformer(str(workshop.tiny(kind)), **dict(encoder))
        pool = modules.Pooling(first.get_embedding_dimension(), **dict(pooling))
        model = SentenceTransformer(modules=[first, pool, *steps(modules)], **options)
        for weight in (weight for step in list(model)[2:] for weight in step.parameters()):
            torch.nn.init.normal_(weight, std=0.3)
        model.save(str(tmp_path / "model"), create_model_card=False, safe_serialization=safe)
        return tmp_path / "model"

    return run


def change(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def batch_of(task):
    examples = [Text(str(number), text) for number, text in enumerate(TEXTS)]
    codec = task.own_codec(examples)
    return codec.collate(codec.encode(examples))


def assert_same_vectors(folder, **options):
    task = open_task(load_spec(folder, options))
    assert task.name == "feature-extraction"
    with torch.no_grad():
        inputs = {name: torch.tensor(array) for name, array in batch_of(task).items()}
        ours = task.load()(**inputs)["sentence_embedding"].numpy()
    theirs = SentenceTransformer(str(folder), device="cpu").encode(TEXTS, batch_size=1)
    np.testing.assert_allclose(ours, theirs, atol=2e-5, rtol=1e-4)


CASES = {
    "every mode": {"pooling": {"pooling_mode": MODES}},
    "truncate_dim": {"truncate_dim": 8, "steps": lambda m: [m.Normalize()]},
    "default prompt": PROMPT,
    "prompt that is not the default": {"prompts": PROMPT["prompts"]},
    "include_prompt": PROMPT | {"pooling": {"pooling_mode": MODES, "include_prompt": False}},
    "include_prompt with no prompt": {"pooling": {"include_prompt": False}},
    "nothing left but the prompt": PROMPT
    | {"kind": "llama", "pooling": {"pooling_mode": ["cls", *MODES[2:]], "include_prompt": False}},
    "residuals": {
        "steps": lambda m: [m.Dense(32, 32, use_residual=True), m.Dense(32, 8, use_residual=True)]
    },
    "layer norm and dropout": {"steps": lambda m: [m.LayerNorm(32), m.Dropout(0.5)]},
    "pickled weights with an activation that has its own": {
        "steps": lambda m: [m.Dense(32, 8, bias=False, activation_function=torch.nn.PReLU())],
        "safe": False,
    },
    "length in the tokenizer": {"encoder": {"max_seq_length": 12}},
}


@pytest.mark.parametrize("case", CASES)
def test_vector_is_the_librarys(save, case):
    assert_same_vectors(save(**CASES[case]))


def test_older_file_name_is_read_and_lower_casing_reaches_the_prompt(save):
    folder = save(**PROMPT)
    (folder / "sentence_bert_config.json").unlink()
    settings = {"max_seq_length": 20, "do_lower_case": True}
    (folder / "sentence_roberta_config.json").write_text(json.dumps(settings))
    assert_same_vectors(folder)


def test_causal_model_with_no_files_pools_its_last_token(workshop):
    assert_same_vectors(workshop.tiny("llama"), task="feature-extraction")


def test_embedding_model_with_a_language_models_config_is_not_taken_for_a_generator(save):
    folder = save("llama", {"pooling_mode": "lasttoken"})
    change(folder / "config.json", architectures=["LlamaForCausalLM"])
    assert_same_vectors(folder)


def test_left_padding_does_not_move_the_prompt_or_the_weights(save):
    folder = save("llama", {"pooling_mode": MODES, "include_prompt": False}, **PROMPT)
    model = open_task(load_spec(folder, {})).load()
    ids = torch.arange(5, 25)[None]
    padded = torch.nn.functional.pad(ids, (3, 0))
    plain, shifted = (model(input_ids=i, attention_mask=(i > 0).long()) for i in (ids, padded))
    assert torch.allclose(plain["sentence_embedding"], shifted["sentence_embedding"], atol=1e-4)


def test_setting_that_changes_the_graph_changes_the_identity(save):
    folder = save(pooling={"include_prompt": False})
    seen = {open_task(load_spec(folder, {})).identity}
    for values in ({"truncate_dim": 8}, PROMPT):
        change(folder / "config_sentence_transformers.json", **values)
        seen.add(open_task(load_spec(folder, {})).identity)
    assert len(seen) == 3


def test_loaded_model_is_told_to_give_its_folder(save):
    with pytest.raises(InputError, match="give its folder"):
        tritonproof.export(SentenceTransformer(str(save()), device="cpu"))


@pytest.mark.parametrize(
    ("file", "values", "message"),
    [
        ("sentence_bert_config.json", {"config_args": {"is_causal": False}}, "'config_args'"),
        ("sentence_bert_config.json", {"modality_config": {"message": {}}}, "chat template"),
        ("sentence_bert_config.json", {"transformer_task": "fill-mask"}, "'transformer_task'"),
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "SparseEncoder"),
        ("config_sentence_transformers.json", {"default_prompt_name": "lost"}, "damaged.*lost"),
        ("config_sentence_transformers.json", {"truncate_dim": "8"}, "truncate_dim is '8'"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "pools by 'median'"),
        ("1_Pooling/config.json", {"newer_setting": True}, "'newer_setting'"),
        ("2_Normalize/config.json", {"module_input_name": "token_embeddings"}, "module_input_name"),
        ("modules.json", [{"type": "custom_st.Transformer", "path": ""}], "custom code"),
        ("modules.json", [{"type": "sentence_transformers.Transformer", "path": ""}], "a Pooling"),
    ],
)
def test_setting_that_is_not_rebuilt_is_refused(workshop, tmp_path, file, values, message):
    folder = shutil.copytree(workshop.tiny("embedder"), tmp_path / "model")
    (folder / file).parent.mkdir(exist_ok=True)
    (folder / file).write_text(json.dumps(values))
    with pytest.raises(InputError, match=message):
        open_task(load_spec(folder, {}))


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_published_graph_gives_the_librarys_vectors(save, root, precision):
    import onnxruntime

    folder = save(
        pooling={"pooling_mode": MODES, "include_prompt": False},
        steps=lambda m: [m.Dense(192, 16, use_residual=True), m.Normalize()],
        truncate_dim=8,
        **PROMPT,
    )
    report = tritonproof.check(folder, precision=precision)
    report.assert_passed()
    assert "default prompt 'Find The text: '" in str(report)
    session = onnxruntime.InferenceSession(root / "model/1/model.onnx")
    [ours] = session.run(None, batch_of(open_task(load_spec(folder, {}))))
    theirs = SentenceTransformer(str(folder), device="cpu").encode(TEXTS)
    np.testing.assert_allclose(ours, theirs, atol=1e-4 if precision == "fp32" else 2e-2)
