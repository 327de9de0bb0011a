import shutil
import signal
import socket
import subprocess
import sys
import uuid
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest

import tritonproof
from tests.support import deployments as deploy
from tests.support.publishing import publish
from tests.support.stock import added_amount, wait_until
from tritonproof import Spec
from tritonproof.errors import LoadRefused
from tritonproof.serving import managed
from tritonproof.serving.inside.supervisor import socket_folder
from tritonproof.serving.launch import Ports
from tritonproof.serving.launchers import open_server
from tritonproof.serving.process import ServerLog
from tritonproof.triton.model import TritonModel


def alive(processes):
    def lives(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return [process for process in processes if lives(process)]


@contextmanager
def serving(root):
    publish(root)
    command = [sys.executable, "-m", "tritonproof", "serve"]
    # A test run in the background inherits an ignored SIGINT.
    listen = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, preexec_fn=listen) as front:
        try:
            *_, log = (front.stdout.readline() for _ in range(4))
            children = psutil.Process(front.pid).children(recursive=True)
            regions = list(Path("/dev/shm").glob(f"{Path(log.split()[-1]).parent.name}*"))
            assert len(children) == 3, "the supervisor, Triton and one stub"
            assert regions
            yield front, children, regions
        finally:
            front.kill()


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_nothing_outlives_a_signal(root, ending):
    with serving(root) as (front, children, regions):
        listening = {c.laddr.ip for c in children[1].net_connections() if c.status == "LISTEN"}
        assert listening <= {"127.0.0.1", "::ffff:127.0.0.1"}
        front.send_signal(ending)
        assert front.wait(30) != 0
        wait_until(lambda: not alive(children) and not any(path.exists() for path in regions), 10)


@pytest.mark.slow
def test_next_run_clears_our_files_only_after_even_the_supervisor_was_killed(root):
    foreign = Path("/dev/shm/triton_python_backend_shm_region_of_someone_else")
    with serving(root) as (front, children, regions):
        children[0].kill()
        front.kill()
        wait_until(lambda: not alive(children), 20)
    foreign.touch()
    with tritonproof.serve():
        assert not any(path.exists() for path in regions)
    assert foreign.exists()
    foreign.unlink()


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_lost_port_race_is_retried_even_against_another_triton(root, monkeypatch, protocol):
    publish(root)
    spec = Spec(server={"protocol": protocol})
    with open_server(spec, root) as rival:
        choose, taken = Ports.choose, [{protocol: getattr(rival.ports, protocol)}]
        monkeypatch.setattr(
            Ports, "choose", lambda s: Ports(**vars(choose(s)) | (taken or [{}]).pop())
        )
        with open_server(spec, root) as server:
            assert not taken
            assert getattr(server.ports, protocol) != getattr(rival.ports, protocol)


def test_socket_that_is_only_bound_is_not_ready(tmp_path):
    log = ServerLog(tmp_path / f"tritonproof-{uuid.uuid4().hex}")
    folder = socket_folder(log.folder.name)
    folder.mkdir()
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(folder / "http"))
        seen = [managed._answers(Ports(None, None), ("http",), log)]
        listener.listen()
        seen.append(managed._answers(Ports(None, None), ("http",), log))
    shutil.rmtree(folder)
    assert seen == [False, True]


def test_chosen_port_in_use_is_named(root, cli):
    publish(root)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        result = cli("serve", "--http-port", port := listener.getsockname()[1])
    assert (result.code, f"port {port} is already in use" in result.err) == (3, True)


@pytest.mark.parametrize(
    ("trouble", "message"),
    [
        ("os.kill(os.getppid(), 9)", "killed by signal 9"),
        ("os._exit(1)", "Stub process"),
        ("time.sleep(600)", "no answer within 3 s"),
    ],
    ids=["server dies", "stub dies", "hang"],
)
def test_trouble_in_mid_run_exits_3_with_the_log(workshop, root, cli, trouble, message):
    method = f"""
    def answer(self, feed):
        if feed["input_ids"].shape[1] > 20:
            print("last words", flush=True)
            {trouble}
        return self.infer(feed)
    """
    deploy.python_model(root, workshop.graph(), method)
    flags = ["--request-timeout", 3, "--report-dir", "out"]
    result = cli("validate", "qa", "--reference", workshop.model(), *flags)
    assert (result.code, message in result.err, "last words" in result.err) == (3, True, True)
    assert '"verdict": "error"' in Path("out/report.json").read_text()


def test_only_the_target_and_what_it_calls_are_loaded(root):
    calling = """
    def answer(self, feed):
        request = triton.InferenceRequest(
            model_name="adder",
            requested_output_names=["y"],
            inputs=[triton.Tensor("x1", feed["x"])],
        )
        return {"y": request.exec().output_tensors()[0].as_numpy()}
    """
    publish(root)
    deploy.identity_model(root, calling)
    deploy.identity_model(root, "raise ValueError('no weights here')", name="broken")
    with open_server(Spec(), root) as server:
        server.load("identity")
        x = np.ones((1, 1), np.float32)
        assert TritonModel(server.client, "identity").run({"x": x})["y"].item() == 2
        with pytest.raises(LoadRefused, match="ValueError: no weights here"):
            server.load("broken")


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_messages_over_4_mib(root, protocol):
    deploy.identity_model(root)
    x = np.arange(3 << 20, dtype=np.float32)[None]
    with open_server(Spec(server={"protocol": protocol}), root) as server:
        server.load("identity")
        assert np.array_equal(TritonModel(server.client, "identity").run({"x": x})["y"], x)


def test_version_that_is_not_current_is_served_with_its_own_config(root):
    publish(root), publish(root)
    with open_server(Spec(), root) as server:
        server.load("adder", 1)
        assert added_amount(server.client) == 1


def test_config_for_a_gpu_runs_on_the_cpu_with_a_note(workshop, root):
    deploy.onnx_model(root, workshop.graph(), instance_group=[{"kind": "KIND_GPU", "count": 1}])
    report = tritonproof.validate("qa", reference=workshop.model())
    assert (report.verdict, report.server["device"]) == ("pass", "cpu")
    assert "asks for a GPU" in str(report)


@pytest.mark.parametrize(
    ("changes", "method", "advice"),
    [
        ({"backend": "tensorrt"}, "", "--launcher docker"),
        ({}, "import absent_one", "--runtime-package"),
    ],
)
def test_what_the_server_lacks_is_no_fault_of_the_model(root, cli, changes, method, advice):
    deploy.identity_model(root, method, **changes)
    result = cli("serve", "identity")
    assert (result.code, advice in result.err) == (3, True)
