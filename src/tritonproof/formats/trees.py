"""Find the forests behind a model on the FIL backend, and run them in process."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from tritonproof.backends import fil
from tritonproof.core.artifact import Artifact
from tritonproof.core.constants import Constant
from tritonproof.formats.backend_runner import BackendRunner, loading_with
from tritonproof.formats.graph_constants import tree_thresholds
from tritonproof.model_repository.config import Config
from tritonproof.model_repository.dependencies import members
from tritonproof.model_repository.layout import ModelFolder
from tritonproof.tensors import Signature
from tritonproof.triton.config_fields import parameters_of
from tritonproof.triton.model import signature_of

# Each undoes a usual mistake in the parameters that say what a forest answers.
_OTHER_PARAMETERS = (
    {"threshold": str(fil.DEFAULT_THRESHOLD)},
    {"predict_proba": "true"},
    {"predict_proba": "false", "is_classifier": "true", "threshold": str(fil.DEFAULT_THRESHOLD)},
    {"is_classifier": "false"},
)


@dataclass(frozen=True)
class TreeArtifact(Artifact):
    """A forest of XGBoost, LightGBM or Treelite. Only its config says what it answers."""

    runtime = "Treelite"
    library = "treelite"

    path: Path
    config: Config

    def load(self, like: Signature) -> BackendRunner:
        with loading_with(self.library):
            model = fil.Model(self.path, self.config)
        return BackendRunner(model.run, signature_of(self.config))

    def constants(self) -> Iterator[Constant]:
        with loading_with(self.library):
            thresholds = fil.Model(self.path, self.config).thresholds()
        return tree_thresholds(thresholds, self.label)

    def rivals(self) -> list[Artifact]:
        own = parameters_of(self.config)
        own.pop("output_class", None)
        own["is_classifier"] = str(fil.is_classifier(self.config)).lower()
        rivals: list[Artifact] = []
        for others in _OTHER_PARAMETERS:
            changes = [f'{name} "{new}"' for name, new in others.items() if own.get(name) != new]
            if changes:
                parameters = {name: {"string_value": text} for name, text in (own | others).items()}
                label = f"the same file with {' and '.join(changes)}"
                config = self.config | {"parameters": parameters}
                rivals.append(replace(self, label=label, config=config))
        return rivals


def tree_artifacts(folder: ModelFolder, version: int | None) -> Iterator[Artifact]:
    """Yield every forest that the model, or one of its steps, has on the FIL backend."""
    for member, number in members(folder, version):
        config = member.config()
        if config.get("backend") == "fil":
            file = member.version_path(number or 0) / fil.file_name(config)
            label = file.relative_to(folder.root).as_posix()
            yield TreeArtifact(label, member.name, member == folder, file, config)
