"""Break one step of publishing, and check what is left."""

import multiprocessing

from tests.support.publishing import SCENARIOS, break_at, publish
from tests.support.stock import added_amount, stock_triton
from tritonproof.model_repository import upkeep
from tritonproof.model_repository.layout import ModelFolder, model_names
from tritonproof.model_repository.lint import lint

WAYS = ("kill", "full", "error")

# A plain fork would copy gRPC's threads in mid-flight.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(
    [
        "__main__",
        "obstore",
        "onnx",
        "tests.support.bucket_crashes",
        "tritonproof.model_repository.upkeep",
        "tritonproof.serving.embedded",
        "tritonproof.tasks.text.question_answering.examples",
    ]
)


def crash(root, scenario, step, how):
    """False if the scenario has fewer steps than that."""
    root.mkdir(parents=True)
    for _ in range(SCENARIOS[scenario][0]):
        publish(root)
    process = PROCESSES.Process(target=break_at, args=(root, scenario, step, how))
    process.start()
    process.join()
    assert process.exitcode != 99, "it raised an error that is not ours"
    return process.exitcode != 0


def assert_sound(root, scenario, with_triton):
    folders = upkeep.folders(root, None)
    for folder in folders:
        assert upkeep.verify(folder)["problems"] == []
        assert lint(folder) == []
    before = SCENARIOS[scenario][0]
    after = before + {"first model": 1, "next version": 1, "rollback": -1}.get(scenario, 0)
    assert (ModelFolder(root, "adder").current_version() or 0) in (before, after)
    if with_triton:
        with stock_triton(root) as server:
            for folder in folders:
                assert added_amount(server.client, folder.name) == folder.current_version()


def assert_next_run_recovers(root, scenario):
    folder = ModelFolder(root, "other" if scenario == "second model" else "adder")
    present, served = folder.versions(), folder.current_version()
    version = publish(root, folder.name)
    assert version > max(present, default=0)
    assert folder.current_version() == version
    if scenario == "next version":
        assert folder.versions() == [*range(1, served + 1), version]
    assert not [path for path in root.parent.rglob("*") if "stag" in path.name]
    assert set(model_names(root)) <= {"adder", "other"}
