"""The reference that runs during the export leaves the check less to compute."""

import pytest

import tritonproof
from tritonproof.references import judges
from tritonproof.references.torch_model import TorchReference
from tritonproof.spec.loading import load_spec
from tritonproof.workflows import head_start


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sentiment", "resnet"])
def test_check_finds_the_answers_that_were_computed_ahead(
    workshop, tmp_path, monkeypatch, in_process, kind
):
    runs = []
    real = TorchReference.run_at
    monkeypatch.setattr(TorchReference, "run_at", lambda *a: runs.append(1) or real(*a))

    def runs_of_a_check(name, ahead):
        (tmp_path / name).mkdir()
        monkeypatch.setattr(judges, "cache_folder", lambda _: tmp_path / name)
        if ahead:
            head_start._run_reference(load_spec(workshop.tiny(kind), {}))
        runs.clear()
        tritonproof.check(workshop.tiny(kind), name=name).assert_passed()
        return len(runs)

    assert runs_of_a_check("helped", ahead=True) < runs_of_a_check("alone", ahead=False) / 3
