import errno
import itertools
import json
import logging
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import crashes
from tests.support import deployments as deploy
from tests.support.publishing import publish
from tests.support.stock import added_amount, stock_triton
from tritonproof import EnvironmentProblem, InputError
from tritonproof.model_repository.layout import ModelFolder, model_names
from tritonproof.model_repository.lock import locked


@pytest.mark.parametrize(
    ("scenario", "how"),
    [("first model", "error"), ("next version", "kill"), ("prune", "kill"), ("rollback", "full")],
)
def test_break_at_any_step_leaves_the_last_good_version_servable(tmp_path, scenario, how):
    # Every step is verified. After a kill, one step, by seed, also gets a real Triton.
    # benchmarks/crashes.py does it for every step and every way.
    chosen = random.Random(scenario).randint(5, 9) if how == "kill" else None
    for step in itertools.count(1):
        root = tmp_path / str(step) / "repository"
        if not crashes.crash(root, scenario, step, how):
            break
        crashes.assert_sound(root, scenario, with_triton=step == chosen)
        crashes.assert_next_run_recovers(root, scenario)
    assert step > 9


def test_stock_triton_refuses_a_stray_folder_so_the_check_above_can_fail(root):
    publish(root)
    (root / ".staging").mkdir()
    with pytest.raises(EnvironmentProblem, match="failed to load all models"), stock_triton(root):
        pass


def test_root_that_is_a_mount_point_is_staged_from_inside(root, monkeypatch):
    renames = []

    def within_one_mount(real):
        def call(source, target, **options):
            if Path(source).is_relative_to(root) != Path(target).is_relative_to(root):
                raise OSError(errno.EXDEV, "Invalid cross-device link")
            renames.append(model_names(root))
            return real(source, target, **options)

        return call

    for name in ("rename", "link"):
        monkeypatch.setattr(os, name, within_one_mount(getattr(os, name)))
    publish(root)
    renames.clear()
    publish(root, "other")
    assert model_names(root) == ["adder", "other"]
    assert {tuple(names) for names in renames} == {("adder",)}


def test_rollback_restores_the_config_of_that_signature(root, cli):
    publish(root), publish(root)
    assert json.loads(cli("repo", "rollback", "adder", "--json").out)["to"] == 1
    with stock_triton(root) as server:
        assert added_amount(server.client) == 1
    assert "no earlier version" in cli("repo", "rollback", "adder").err
    assert "* 1" in cli("repo", "list").out


def test_prune_keeps_what_is_served_and_no_number_is_used_twice(root, cli):
    for _ in range(4):
        publish(root)
    cli("repo", "rollback", "adder", "--to", 2)
    (root / "adder/1/manifest.json").unlink()
    [result] = json.loads(cli("repo", "prune", "--keep", 0, "--json").out)["models"]
    assert (result["removed"], result["kept"]) == ([3, 4], [1, 2])
    assert publish(root) == 5


def test_verify_finds_a_changed_file_and_rollback_refuses_it(root, cli):
    publish(root), publish(root)
    assert cli("repo", "verify").code == 0
    (root / "adder/1/model.onnx").write_bytes(b"changed")
    result = cli("repo", "verify", "--json")
    assert (result.code, json.loads(result.out)["ok"]) == (1, False)
    assert "Version 1 is damaged" in cli("repo", "rollback", "adder").err


@pytest.mark.parametrize("content", [None, b"", b"\0" * 500, b'{"form'])
def test_verify_finds_a_lost_manifest(root, cli, content):
    publish(root)
    path = root / "adder/1/manifest.json"
    path.unlink() if content is None else path.write_bytes(content)
    assert cli("repo", "verify").code == 1


def test_version_that_an_ensemble_pins_stays_served(root):
    publish(root)
    deploy.ensemble(root, [deploy.step("adder", ["x1"], ["y"], version=1)])
    with pytest.raises(InputError, match="ensemble 'qa' asks for version 1"):
        publish(root)
    assert ModelFolder(root, "adder").versions() == [1]


def test_hand_edit_is_never_lost(root, cli):
    publish(root), publish(root)
    config = root / "adder/config.pbtxt"
    config.write_text(edited := config.read_text() + "# tuned on Friday\n")
    with pytest.raises(InputError, match=r"\+# tuned on Friday"):
        publish(root)
    assert cli("repo", "rollback", "adder").code == 2
    assert config.read_text() == edited
    assert publish(root, overwrite=True) == 3
    assert (root / "adder/config.pbtxt.edited-1").read_text() == edited


def test_manifest_from_a_later_release_is_refused_and_not_misread(root, cli):
    publish(root)
    path = root / "adder/1/manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 2}))
    assert "Upgrade" in cli("repo", "verify").out


@pytest.mark.parametrize("name", ["../escape", "/etc", "..", "a/b"])
def test_name_cannot_lead_outside(root, cli, workshop, name):
    publish(root)
    assert cli("repo", "prune", name).code == 2
    assert cli("validate", name).code == 2
    assert cli("export", workshop.model(), "--name", name).code == 2
    assert [path.name for path in root.parent.iterdir()] == [root.name]


def test_waiter_names_the_holder_gives_up_in_time_and_outlives_a_dead_one(root, caplog):
    script = (
        "import sys, pathlib\n"
        "from tritonproof.model_repository import layout, lock\n"
        "with lock.locked(layout.ModelFolder(pathlib.Path(sys.argv[1]), 'adder'), 1):\n"
        "    print(flush=True); sys.stdin.read()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    caplog.set_level(logging.INFO, "tritonproof")
    with subprocess.Popen([sys.executable, "-c", script, root], **pipes) as holder:
        holder.stdout.readline()
        refusal = pytest.raises(EnvironmentProblem, match=f"after 0.6 s, by process {holder.pid} ")
        with refusal, locked(ModelFolder(root, "adder"), 0.6):
            pass
        assert f"Waiting for process {holder.pid} " in caplog.text
        assert publish(root, "other") == 1
        holder.kill()
    assert publish(root) == 1


@pytest.mark.slow
def test_concurrent_exports_of_one_spec_export_once(root, workshop):
    processes = 8
    command = [sys.executable, "-m", "tritonproof", "export", workshop.model(), "--name", "qa"]
    running = [
        subprocess.Popen(command, stderr=subprocess.PIPE, text=True) for _ in range(processes)
    ]
    logs = "".join(process.communicate()[1] for process in running)
    assert [process.returncode for process in running] == [0] * processes
    assert (logs.count("Exporting"), logs.count("Reusing")) == (1, processes - 1)
    assert ModelFolder(root, "qa").versions() == [1]
