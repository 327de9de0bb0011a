"""Run the reference in a second process while the model is traced, which takes only one core.

That process only fills the cache of reference outputs. The check asks for each output as ever, so
whatever becomes of the process can cost only time.
"""

import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from tritonproof.spec import Spec
from tritonproof.workflows.passes.sources import Sources

# A smaller model's reference has finished before a second process has imported torch.
_LEAST_BYTES = 40 << 20
# A larger one would add too much to the memory that an export takes.
_MOST_BYTES = 600 << 20
_WEIGHT_SUFFIXES = (".safetensors", ".bin")


@contextmanager
def reference_ahead(spec: Spec, sources: Sources | None) -> Iterator[Callable[[], None]]:
    """Start that process where it would help, and yield a function that ends it."""
    if not (sources and _would_help(spec, sources)):
        yield lambda: None
        return
    # The current folder is kept off its path, as it is off the command's.
    command = [sys.executable, "-P", "-m", __name__]
    quiet = subprocess.DEVNULL
    environment = {"OMP_NUM_THREADS": str(len(os.sched_getaffinity(0)) - 1), **os.environ}
    process = subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, env=environment, bufsize=0
    )
    with process:
        try:
            assert process.stdin
            with suppress(BrokenPipeError):
                pickle.dump(spec, process.stdin)
            yield process.kill
        finally:
            process.kill()


def _would_help(spec: Spec, sources: Sources) -> bool:
    is_plain = spec.interface == "tensors" and not (spec.reference or spec.reference_first)
    if not (spec.cache and is_plain and sources.exported and len(os.sched_getaffinity(0)) > 1):
        return False
    files = sources.exported.config.parent.iterdir()
    size = max((f.stat().st_size for f in files if f.suffix in _WEIGHT_SUFFIXES), default=0)
    return _LEAST_BYTES <= size <= _MOST_BYTES


def _run_reference(spec: Spec) -> None:
    from tritonproof.model_repository import config as configs
    from tritonproof.plan import Plan
    from tritonproof.references.judges import open_judge
    from tritonproof.tasks import load_examples
    from tritonproof.tasks.base import TensorTask
    from tritonproof.triton.model import signature_of
    from tritonproof.validation.tensors.modality import TensorModality

    judge = open_judge(spec)
    task = judge.task
    if not isinstance(task, TensorTask):
        return
    config = configs.derive("ahead", {}, task.own_signature(), configs.checked_overrides(spec))
    plan = Plan("ahead", spec, judge, load_examples(task, spec), folder=None)
    with plan.opened() as modality:
        assert isinstance(modality, TensorModality)
        modality.run_probes_ahead(signature_of(config))


def _end_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


if __name__ == "__main__":
    import gc

    # Importing torch makes millions of lasting objects, and this process is short-lived.
    gc.set_threshold(200_000)
    given = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    _run_reference(given)
