import codecs
from pathlib import Path

import pytest

from tritonproof import InputError, Spec
from tritonproof.spec.loading import derived_name, inherit, load_spec, reference_of

CLEAN = "model: org/módel\nmargin: 0.95\ntolerances:\n  start_logits: 1e-3\n"


def write(text, name="spec.yaml"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return name


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "model: a\npercision: fp16",
            r"spec.yaml:2: unknown key 'percision'. Did you mean 'precision'",
        ),
        ("limits:\n  max_lenght: 3", r"spec.yaml:2: unknown key 'limits.max_lenght'.*'max_length'"),
        ("max_length: 3", r"Did you mean 'limits.max_length'"),
        ("model: a\n\nprecision: fp9", r"spec.yaml:3: 'precision' should be 'fp32'.*got 'fp9'"),
        ("model: a\nmodel: b", r"spec.yaml:2: 'model' is already set on line 1"),
        ("model: a\n\tname: b", r"spec.yaml:2: not valid YAML"),
        ("", r"spec.yaml:1: a spec is a list of 'key: value'"),
        ("name: ../outside", r"spec.yaml:1: 'name' should be up to 128 letters"),
        ("tolerances: {a: .nan}", r"'tolerances.a' should be a finite number"),
        ("spec_version: 2", r"'spec_version' should be 1"),
        ("model: !!python/object/apply:os.getcwd []", r"not valid YAML"),
        ("a: " + "[" * 5000, r"nests deeper than 32"),
        ("a: &a [*a]", r"nests deeper than 32"),
        (b"name: a\nmodel: b\x81c", r"spec.yaml:2: byte 0x81 is not valid"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_mistake_is_named_with_its_line(text, message):
    with pytest.raises(InputError, match=message):
        load_spec(write(text), {})


def test_aliases_cannot_explode():
    lines = ["a0: &a0 [x, x]"] + [f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]" for n in range(1, 9)]
    with pytest.raises(InputError, match="expands to over"):
        load_spec(write("\n".join(lines)), {})


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-16-le"),
    ],
    ids=["bom", "crlf", "utf-16", "utf-16-no-bom"],
)
def test_spec_reads_the_same_however_it_was_saved(saved):
    spec = load_spec(write(saved), {})
    assert (spec.model, spec.margin, spec.tolerances) == (
        "org/módel",
        0.95,
        {"start_logits": 0.001},
    )


def test_numbers_keep_their_meaning():
    spec = load_spec(write("triton_release: 24.10\nseed: 010\nconfig_overrides: {eps: 1e-5}"), {})
    assert (spec.triton_release, spec.seed, spec.config_overrides) == ("24.10", 10, {"eps": 1e-5})


def test_paths_are_relative_to_the_spec_and_flags_to_the_caller(tmp_path):
    (tmp_path / "specs/weights").mkdir(parents=True)
    path = write(
        "model: weights\ndata: dev.json\nrepository: ../repo\nreport_dir: a", "specs/a.yaml"
    )
    spec = load_spec(path, {"report_dir": "b"})
    assert spec.model == str(tmp_path / "specs/weights")
    assert spec.data.source == str(tmp_path / "specs/dev.json")
    assert (spec.repository, spec.report_dir) == (tmp_path / "repo", tmp_path / "b")


def test_flag_overrides_one_field_and_its_mistake_blames_no_line():
    path = write("model: org/m\nseed: 3\ndata: {source: org/set, split: test}")
    spec = load_spec(path, {"seed": 0, "data": {"config": "en"}, "limit": None})
    assert (spec.seed, spec.data.split, spec.data.config) == (0, "test", "en")
    assert load_spec(path, {"data": "generated"}).data.split is None
    with pytest.raises(InputError, match=r"^'seed'"):
        load_spec(path, {"seed": -1})


def test_secrets_stay_out_of_errors_and_reprs():
    with pytest.raises(InputError) as raised:
        load_spec(write("server:\n  headers: Bearer hunter22"), {})
    assert "hunter22" not in str(raised.value)
    assert "hunter22" not in repr(Spec(server={"headers": {"authorization": "hunter22"}}))


def test_another_reference_drops_the_overrides_of_the_exported_model():
    stored = {
        "model": "org/a",
        "revision": "abc",
        "config_overrides": {"x": 1},
        "precision": "fp16",
    }
    own = reference_of(inherit(load_spec(None, {}), stored))
    other = reference_of(inherit(load_spec(None, {"reference": "org/b"}), stored))
    assert (own.model, own.revision, own.config_overrides) == ("org/a", "abc", {"x": 1})
    assert (other.model, other.revision, other.config_overrides) == ("org/b", None, {})
    assert other.precision == "fp16"


@pytest.mark.parametrize(
    ("model", "name"),
    [("org/bert-1.2", "bert-1.2"), ("/x/my model/", "my-model"), ("/x/tiny/config.json", "tiny")],
)
def test_name_is_derived_from_the_model(model, name):
    assert derived_name(Spec(model=model)) == name
