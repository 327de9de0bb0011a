"""Models that are handed over as one file, and pickles that must not run."""

import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import tritonproof
from tritonproof import InputError
from tritonproof.spec.loading import load_spec
from tritonproof.tasks import open_task

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

EXAMPLE = torch.randn(3, 4, generator=torch.Generator().manual_seed(0))


class Marker:
    """Unpickling this makes a file."""

    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def network(seed=0):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2)).eval()


def save_program(module, path):
    batch = ({0: torch.export.Dim("rows")},)
    torch.export.save(torch.export.export(module, (EXAMPLE,), dynamic_shapes=batch), path)


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".pt", ".pt2"])
def test_torchscript_and_exported_programs_pass_and_differ_from_other_weights(suffix):
    np.savez("inputs.npz", EXAMPLE.numpy())
    options = {"example_inputs": "inputs.npz"} if suffix == ".pt" else {}
    for seed, name in enumerate(("net", "other")):
        save = save_program if suffix == ".pt2" else lambda m, p: torch.jit.script(m).save(p)
        save(network(seed), name + suffix)
    tritonproof.check(f"net{suffix}", **options).assert_passed()
    with pytest.raises(InputError, match="name it with --reference"):
        tritonproof.validate("net")
    assert tritonproof.validate("net", reference=f"net{suffix}", **options).verdict == "pass"
    assert tritonproof.validate("net", reference=f"other{suffix}", **options).verdict == "fail"


def test_program_may_take_inputs_by_position_and_by_name():
    class Scaled(torch.nn.Module):
        def forward(self, x, scale):
            return x * scale

    rows = {0: torch.export.Dim("rows")}
    shapes = {"x": rows, "scale": rows}
    program = torch.export.export(Scaled(), (EXAMPLE,), {"scale": -EXAMPLE}, dynamic_shapes=shapes)
    torch.export.save(program, "net.pt2")
    assert len(open_task(load_spec("net.pt2", {})).inputs) == 2


@pytest.mark.parametrize("name", ["weights.pt", "weights.pth", "last.ckpt"])
def test_bare_weights_get_the_factory_to_write(cli, name):
    torch.save(network().state_dict(), name)
    finished = cli("check", name)
    assert (finished.code, "def build():" in finished.err) == (2, True)


def test_pickled_module_is_loaded_only_with_leave():
    module = network()
    module.marker = Marker()
    torch.save(module, "whole.pt")
    np.savez("inputs.npz", EXAMPLE.numpy())
    with pytest.raises(InputError, match="--trust-remote-code"):
        open_task(load_spec("whole.pt", {}))
    assert not Path("ran").exists()
    options = {"trust_remote_code": True, "example_inputs": "inputs.npz"}
    assert open_task(load_spec("whole.pt", options)).name == "module"
    assert Path("ran").exists()


@pytest.mark.parametrize("part", ["sample inputs", "constant"])
def test_exported_program_that_hides_a_pickle_is_not_loaded(part):
    save_program(network(), "clean.pt2")
    torch.save(Marker(), "marker.bin")
    entry = {"path_name": "opaque_obj_0", "use_pickle": False, "is_param": False}
    with zipfile.ZipFile("clean.pt2") as clean, zipfile.ZipFile("net.pt2", "w") as changed:
        for name in clean.namelist():
            content = clean.read(name)
            if part == "sample inputs" and "sample_inputs" in name:
                content = Path("marker.bin").read_bytes()
            if part == "constant" and name.endswith("constants_config.json"):
                content = json.dumps({"config": {"hidden": entry}})
            changed.writestr(name, content)
    with pytest.raises(InputError, match="--trust-remote-code"):
        open_task(load_spec("net.pt2", {}))
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    "content", [b"", b"version https://git-lfs.github.com/spec/v1\n", b"PK\3\4"]
)
def test_damaged_file_is_refused(content):
    Path("net.pt").write_bytes(content)
    with pytest.raises(InputError, match=r"Cannot load .*net\.pt"):
        open_task(load_spec("net.pt", {}))


def test_report_says_when_weights_were_widened(workshop, tmp_path):
    source = workshop.tiny("sentiment")
    kind = transformers.AutoModelForSequenceClassification
    kind.from_pretrained(source, dtype=torch.bfloat16).save_pretrained(tmp_path / "half")
    notes = [
        open_task(load_spec(each, {"tokenizer": source})).checkpoint.warnings
        for each in (source, tmp_path / "half")
    ]
    assert ["bf16" in str(each) for each in notes] == [False, True]
