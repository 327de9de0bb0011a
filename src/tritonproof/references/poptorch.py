"""The served PopEF executable, run on IPUs through poptorch, as the reference."""

from pathlib import Path
from typing import Any

from tritonproof.references.base import Reference
from tritonproof.runners.poplar.runner import PoptorchRunner
from tritonproof.runners.poplar.sdk import JOB_FILE, find_python
from tritonproof.spec import Spec
from tritonproof.tasks.model_task import ModelTask
from tritonproof.tensors import Arrays


class PoptorchReference(Reference):
    """It is the served executable itself, so it has one precision and is never cached."""

    needs_server_devices = True

    def __init__(self, task: ModelTask, spec: Spec, files: Path | None) -> None:
        super().__init__(task, spec, files)
        if not (files and (files / JOB_FILE).is_file()):
            raise spec.mistake(
                "reference_runtime",
                "poptorch needs a PopEF export of ours in --repository. Use torch otherwise.",
            )
        self._runner = PoptorchRunner(find_python(spec.poplar_python)[0], files, task.save)

    def run(self, inputs: Arrays) -> Arrays:
        return self._runner.run(inputs)

    def release(self, keep: str | None = None) -> None:
        if keep is None:
            self._runner.release()

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"device": "ipu"}
