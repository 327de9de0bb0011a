"""Small versions to publish, and a publisher that breaks at a chosen step."""

import errno
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import onnx

from tests.support.deployments import entries
from tritonproof.model_repository import config as configs
from tritonproof.model_repository import upkeep
from tritonproof.model_repository.layout import ModelFolder, stage_name
from tritonproof.model_repository.manifest import Manifest, hash_files
from tritonproof.model_repository.storage import open_repository
from tritonproof.model_repository.writer import writing


def folder_in(root, name="adder"):
    return ModelFolder(open_repository(root), name)


def publish(root, name="adder", overwrite=False, varying_signature=True, staged=False):
    """Version N computes x + N. With `varying_signature`, its input is named xN.

    `root` is a folder or a bucket's URL. A `staged` version has a copy of itself for a stage.
    """
    with (
        writing(folder_in(root, name), 30, overwrite) as writer,
        tempfile.TemporaryDirectory() as work,
    ):
        version, candidate = writer.next_version(), ModelFolder(Path(work), name)
        x, folder = f"x{version}" if varying_signature else "x", candidate.version_path(version)
        folder.mkdir(parents=True)
        graph = onnx.parser.parse_model(
            f'<ir_version: 8, opset_import: ["" : 18]> adder (float[n, 1] {x}) => (float[n, 1] y) '
            f"{{ amount = Constant<value_float = {version}.0>() y = Add({x}, amount) }}"
        )
        onnx.save(graph, folder / "model.onnx")
        config = {"backend": "onnxruntime", "max_batch_size": 4, "instance_group": [{"count": 1}]}
        config |= {"input": entries([x], "FP32", [1]), "output": entries("y", "FP32", [1])}
        text = configs.render(configs.pinned_to(config, version))
        facts = {"created": "", "source": {}, "spec": {}, "export_key": "", "libraries": {}}
        manifest = Manifest(
            name=name, version=version, files=hash_files(folder), config=text, **facts
        )
        (folder / "manifest.json").write_text(manifest.to_json())
        (candidate.path / "config.pbtxt").write_text(text)
        if staged:
            stage = Path(work, stage_name(name, version, 1))
            shutil.copytree(folder, stage / "1", ignore=shutil.ignore_patterns("manifest.json"))
            (stage / "config.pbtxt").write_text(configs.render(config))
        writer.publish(candidate, version)
    return version


# Each is what to do beforehand, and what to break.
SCENARIOS = {
    "first model": (0, publish),
    "second model": (1, lambda root: publish(root, "other")),
    "next version": (2, publish),
    "rollback": (2, lambda root: upkeep.roll_back(folder_in(root), None, 30, False)),
    "prune": (3, lambda root: upkeep.prune(folder_in(root), 1, 30)),
}
_WRITES = ("open", "os.rename", "os.link", "os.mkdir", "os.remove", "os.rmdir", "os.fsync", "write")


def _concerns(folder, event, arguments):
    """Leaves out the building of the candidate, which is not part of publishing."""
    relative = event in ("os.remove", "os.rmdir") and not os.fspath(arguments[0]).startswith("/")
    return event == "os.fsync" or relative or str(folder) in str(arguments[:2])


def break_at(root, scenario, step, how):
    """Run in a process of its own. Exits 0 if there were fewer writes than `step`."""
    steps = 0

    def on_event(event, arguments):
        nonlocal steps
        reading = event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if event not in _WRITES or reading or not _concerns(root.parent, event, arguments):
            return
        steps += 1
        if steps == step and how == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        # A full disk stays full.
        if steps == step or (
            steps > step and how == "full" and event in ("open", "os.mkdir", "write")
        ):
            raise OSError(errno.ENOSPC if how == "full" else errno.EIO, "planted")

    def half_write(path, text, **options):
        real_write(path, text[: len(text) // 2], **options)
        sys.audit("write", path)
        return real_write(path, text, **options)

    real_write, real_fsync = Path.write_text, os.fsync
    Path.write_text = half_write
    os.fsync = lambda descriptor: (sys.audit("os.fsync", descriptor), real_fsync(descriptor))
    sys.addaudithook(on_event)
    try:
        SCENARIOS[scenario][1](root)
    except Exception as error:
        os._exit(getattr(error, "exit_code", 3 if isinstance(error, OSError) else 99))
    os._exit(0 if steps < step else 4)
