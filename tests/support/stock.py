"""The real Triton, started by hand, as someone who has never heard of tritonproof would."""

import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from tritonproof.serving import embedded
from tritonproof.serving.launch import Launch, Ports
from tritonproof.serving.managed import ManagedServer
from tritonproof.serving.process import ServerProcess
from tritonproof.spec import ServerSpec
from tritonproof.triton.model import TritonModel


def stock_triton(root, *flags):
    """With no flags it loads every model at start, and exits if one fails."""
    spec = ServerSpec(unrestricted=True)
    return ManagedServer.start(embedded.launcher(spec), Path(root), spec, flags)


def added_amount(client, name="adder"):
    """Which version of the adder answers."""
    model = TritonModel(client, name)
    [x] = model.signature.inputs
    return int(model.run({x.name: np.zeros((1, 1), np.float32)})["y"].item())


@contextmanager
def secured_triton(root, *flags):
    """For flags that would lock our own readiness check out. Yields the ports."""
    launcher, ports = embedded.launcher(ServerSpec()), Ports.choose(ServerSpec())

    def command(folder):
        # Triton removes its folder in /tmp only if it is given time to stop.
        return replace(launcher.command(Launch(Path(root), ports, folder, flags)), grace=10)

    process = ServerProcess(command, None)
    try:
        wait_until(lambda: "Started HTTPService" in "".join(process.log.lines()))
        yield ports
    finally:
        process.stop()


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return result
