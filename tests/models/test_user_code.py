"""Two of a user's programs never get each other's modules, whatever those are named."""

import importlib
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import tritonproof
from tritonproof import InputError
from tritonproof.references.judges import open_judge
from tritonproof.spec.loading import load_spec

NET = """import torch
class Net(torch.nn.Module):
    def forward(self, x):
        %s
"""
BUILD = "\ndef build():\n    return Net(), torch.ones(2, 1)"
FACTORY = "import torch\nfrom net import Net" + BUILD
OWN_PATH = "import sys, pathlib\nhere = str(pathlib.Path(__file__).parent / 'src')\n"
SCALED = NET % "return x * SCALE"
LAZY = NET % "import net; return x * net.NUMBER"
# Each program multiplies by SCALE, which only a helper knows.
PROGRAMS = {
    "module": {"factory.py": FACTORY, "net.py": SCALED},
    "package": {
        "factory.py": FACTORY,
        "net/__init__.py": "from .layers import Net",
        "net/layers.py": SCALED,
    },
    "package with no __init__": {
        "factory.py": FACTORY.replace("from net", "from net.layers"),
        "net/layers.py": SCALED,
    },
    "import in forward": {"factory.py": LAZY + BUILD, "net.py": "NUMBER = SCALE"},
    "submodule in forward": {
        "factory.py": "import net\n" + NET % "from net import n; return x * n.NUMBER" + BUILD,
        "net/__init__.py": "",
        "net/n.py": "NUMBER = SCALE",
    },
    "import in a callable": {
        "factory.py": "from importlib import import_module\n"
        "def build():\n    return lambda x: x * import_module('net').NUMBER",
        "net.py": "NUMBER = SCALE",
    },
    "folder that it appends": {
        "factory.py": OWN_PATH + "sys.path.append(here)\n" + LAZY + BUILD,
        "src/net.py": "NUMBER = SCALE",
    },
    "folder that it inserts and removes": {
        "factory.py": OWN_PATH + f"sys.path.insert(0, here)\n{FACTORY}\nsys.path.remove(here)",
        "src/net.py": SCALED,
    },
}


def write(folder, files, scale):
    for name, text in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text.replace("SCALE", str(scale)))
    return f"{folder}/factory.py:build"


def opened(source, **options):
    """Return a function that gives what the model makes of a 1."""
    judge = open_judge(load_spec(source, options))
    run = judge.opaque.run if judge.opaque else judge.task.outputs_for
    return lambda: run({"x": np.ones((1, 1), np.float32)})["output"].item()


@pytest.fixture
def own_net(monkeypatch):
    """The calling program's own module `net`."""
    write("caller", PROGRAMS["module"], 7)
    monkeypatch.syspath_prepend("caller")
    yield importlib.import_module("net")
    del sys.modules["net"]


@pytest.mark.parametrize("kind", PROGRAMS)
def test_each_factory_gets_its_own_helper_and_leaves_nothing_behind(kind):
    path = [each for each in sys.path if "-packages" not in each]
    first, second = (opened(write(f"v{scale}", PROGRAMS[kind], scale)) for scale in (2, 3))
    assert [first(), second(), first()] == [2, 3, 2]
    assert "net" not in sys.modules
    assert [each for each in sys.path if "-packages" not in each] == path


def test_two_specs_name_packages_of_one_name():
    for scale in (2, 3):
        write(
            f"v{scale}", {"net/build.py": SCALED + BUILD, "s.yaml": "model: net.build:build"}, scale
        )
    assert [opened("v2/s.yaml")(), opened("v3/s.yaml")()] == [2, 3]


def test_factories_in_one_folder_do_not_share_a_helpers_settings():
    Path("net.py").write_text("NUMBER = 1")
    for scale in (2, 3):
        Path(f"f{scale}.py").write_text(f"import net\nnet.NUMBER = {scale}\n{LAZY}{BUILD}")
    first, second = opened("f2.py:build"), opened("f3.py:build")
    assert [first(), second()] == [2, 3]


def test_callers_module_of_the_same_name_is_neither_used_nor_replaced(own_net):
    assert opened(write("v2", PROGRAMS["module"], 2))() == 2
    assert sys.modules["net"] is own_net


def test_pickle_gets_the_classes_that_lie_beside_it(own_net):
    write("v2", PROGRAMS["module"], 2)
    torch.save(own_net.Net(), "v2/model.pt")
    np.savez("x.npz", x=np.ones((2, 1), np.float32))
    assert opened("v2/model.pt", trust_remote_code=True, example_inputs="x.npz")() == 2


def test_pickle_whose_module_is_missing_names_it():
    Path("model.pt").write_bytes(b"\x80\x02cnet\nNet\n.")
    with pytest.raises(InputError, match="needs the module 'net'"):
        opened("model.pt", trust_remote_code=True)


def test_helper_is_imported_once_until_it_is_edited():
    files = {"factory.py": FACTORY, "net.py": "with open('log', 'a') as f: f.write('.')\n" + SCALED}
    factory = write("v", files, 2)
    assert [opened(factory)(), opened(factory)(), Path("log").read_text()] == [2, 2, "."]
    assert opened(write("v", files, 3))() == 3


@pytest.mark.slow
def test_export_fails_against_a_reference_whose_helper_differs():
    model, reference = (write(f"v{n}", PROGRAMS["import in forward"], n) for n in (2, 3))
    report = tritonproof.check(model, reference=reference, name="m")
    assert (report.verdict, report.published) == ("fail", False)
