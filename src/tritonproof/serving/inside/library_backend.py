"""A Python-based Triton backend for one of the modules in `tritonproof.backends`.

The embedded server has a copy of this file for each, in a folder of that backend's name.
"""

import json
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

import triton_python_backend_utils as triton

from tritonproof.backends.refusal import Refusal, Unsupported, refuse_any
from tritonproof.serving.inside.hosting import Host, default_batch_size
from tritonproof.triton.config_fields import Fields
from tritonproof.triton.warmup_rules import warmup_conflicts

_FOLDER = Path(__file__).parent
_BACKEND = import_module(f"tritonproof.backends.{_FOLDER.name}")
# It goes last, so that the server's own NumPy is the one that is used.
sys.path.append(str((_FOLDER / "library").resolve()))


class TritonPythonModel:
    """One instance of a model. Triton looks this class and its methods up by name."""

    @staticmethod
    def auto_complete_config(model_config: Any) -> Any:
        """Fill in what the config leaves out, if the native backend does."""
        config = model_config.as_dict()
        if hasattr(_BACKEND, "completed"):
            config.update(_BACKEND.completed(_model_file(config), config, default_batch_size()))
        return model_config

    def initialize(self, arguments: dict[str, str]) -> None:
        """Open the file, and refuse a config that the native backend would refuse."""
        config = json.loads(arguments["model_config"])
        try:
            # Triton would find these by running the samples, but it can crash when one fails.
            refuse_any(warmup_conflicts(config, None))
            self._host = Host(config, _BACKEND.Model(_model_file(config), config).run)
        except (Refusal, Unsupported) as error:
            raise triton.TritonModelException(str(error)) from None

    def execute(self, requests: list[Any]) -> list[Any] | None:
        """Answer a batch of requests with one run of the model."""
        return self._host.execute(requests)


def _model_file(config: Fields) -> Path:
    # Triton's idea of the model's folder already includes any folders in the file's name.
    return Path(triton.get_model_dir(), _BACKEND.file_name(config).rpartition("/")[2])
