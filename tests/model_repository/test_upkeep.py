"""What prune keeps, where a rollback goes, and what a damaged manifest is called."""

import errno
import json

import pytest

from tests.support.publishing import publish
from tritonproof import InputError


def history(root, cli, count, served, changes=()):
    for _ in range(count):
        publish(root)
    cli("repo", "rollback", "adder", "--to", served)
    for version, values in dict(changes).items():
        path = root / f"adder/{version}/manifest.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | values))


def kept(cli, keep):
    return json.loads(cli("repo", "prune", "--keep", keep, "--json").out)["models"][0]["kept"]


def test_prune_does_not_count_versions_that_only_pytest_served(root, cli):
    history(root, cli, 7, 4, {version: {"released": False} for version in (5, 6, 7)})
    assert kept(cli, 3) == [2, 3, 4, 7]


def test_prune_keeps_the_rollback_target_behind_newer_versions(root, cli):
    history(root, cli, 6, 3)
    assert kept(cli, 3) == [2, 3, 4, 5, 6]
    assert kept(cli, 1) == [2, 3, 6]
    assert json.loads(cli("repo", "rollback", "adder", "--json").out)["to"] == 2


@pytest.mark.parametrize("keep", [3, 0])
def test_prune_keeps_the_newest_pass(root, cli, keep):
    history(root, cli, 6, 6, {1: {"verdict": "pass"}, 2: {"verdict": "pass"}})
    assert kept(cli, keep) == ([2, 4, 5, 6] if keep else [2, 6])


def test_prune_keeps_an_undamaged_pass_too(root, cli):
    history(root, cli, 4, 4, {version: {"verdict": "pass"} for version in (1, 2, 3)})
    (root / "adder/3/model.onnx").write_bytes(b"changed")
    assert kept(cli, 0) == [2, 3, 4]


def test_rollback_prefers_the_newest_earlier_pass(root, cli):
    history(root, cli, 5, 4, {version: {"verdict": "pass"} for version in (1, 2, 5)})
    assert "version 2 (pass)" in cli("repo", "rollback", "adder").out


def test_failed_and_damaged_versions_are_no_rollback_target(root, cli):
    history(root, cli, 5, 5, {4: {"verdict": "fail"}, 2: {"verdict": "fail"}})
    (root / "adder/3/model.onnx").write_bytes(b"changed")
    assert kept(cli, 2) == [1, 3, 5]


def test_rollback_passes_over_a_failed_version_unless_it_is_named(root, cli):
    history(root, cli, 3, 3, {2: {"verdict": "fail"}})
    assert "version 1" in cli("repo", "rollback", "adder").out
    assert "version 2 (fail)" in cli("repo", "rollback", "adder", "--to", 2).out


@pytest.mark.parametrize("content", [None, b"", b'{"form', b"{}"])
def test_damaged_manifest_is_not_called_a_hand_edit(root, cli, content):
    history(root, cli, 2, 2)
    path = root / "adder/2/manifest.json"
    path.unlink() if content is None else path.write_bytes(content)
    with pytest.raises(InputError, match=r"2/manifest\.json is .*damaged") as refusal:
        publish(root)
    said = str(refusal.value) + cli("repo", "rollback", "adder").err + cli("repo", "verify").out
    assert said.count("2/manifest.json") == 3
    assert "did not write" not in said
    assert "by hand" not in said
    assert "* 2   damaged" in cli("repo", "list").out
    assert publish(root, overwrite=True) == 3


def test_version_that_may_not_be_deleted_blocks_no_publish(root, cli, monkeypatch):
    def denied(*_):
        raise PermissionError(errno.EACCES, "Permission denied")

    history(root, cli, 2, 2)
    monkeypatch.setattr("tritonproof.model_repository.staging.move_out", denied)
    assert cli("repo", "prune", "--keep", 0).code == 2
    assert publish(root) == 3
