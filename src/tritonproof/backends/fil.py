"""Serve a forest of trees as Triton's `fil` backend does on a CPU, which is through Treelite."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tritonproof.backends.refusal import Refusal, Unsupported, refuse_any
from tritonproof.triton.config_fields import (
    Conflict,
    Fields,
    backend_dims,
    names_of,
    parameters_of,
    type_of,
)

LIBRARY = "treelite"
INPUT = "input__0"
OUTPUT = "output__0"
DEFAULT_THRESHOLD = 0.5
_FILES = {
    "xgboost": "xgboost.model",
    "xgboost_json": "xgboost.json",
    "xgboost_ubj": "xgboost.ubj",
    "lightgbm": "model.txt",
    "treelite_checkpoint": "checkpoint.tl",
}
_SWITCHES = ("predict_proba", "is_classifier", "xgboost_allow_unknown_field")
# Treelite's number for a task with more than two classes.
_MULTI_CLASS = 2
_READ_TREES = 100


def file_name(config: Fields) -> str:
    """Return the name of the file that the backend opens."""
    return config.get("default_model_filename") or _FILES.get(_format(config), _FILES["xgboost"])


def is_classifier(config: Fields) -> bool | None:
    """Return what the config says under the parameter's name, or under its name before 25.09."""
    parameters = parameters_of(config)
    for name in ("output_class", "is_classifier"):
        if parameters.get(name) in ("true", "false"):
            return parameters[name] == "true"
    return None


def conflicts(config: Fields) -> Iterator[Conflict]:
    """Find what the backend refuses in a config, whatever the file holds."""
    parameters = parameters_of(config)
    if _format(config) not in _FILES:
        problem = f"the parameter 'model_type' is '{_format(config)}'"
        yield Conflict(problem, f"Use one of {', '.join(_FILES)}")
    for name in _SWITCHES:
        if parameters.get(name, "true") not in ("true", "false"):
            problem = f"the parameter '{name}' is '{parameters[name]}'"
            yield Conflict(problem, 'Set it to "true" or "false", in lower case')
    if is_classifier(config) is None:
        yield Conflict("the parameter 'is_classifier' is missing", 'Set it to "true" or "false"')
    elif is_classifier(config) and _threshold(config) is None:
        problem = "a classifier's parameter 'threshold' is missing, or no number"
        yield Conflict(problem, f'Set it to "{DEFAULT_THRESHOLD}"')
    for side, name in (("input", INPUT), ("output", OUTPUT)):
        if not config.get(side):
            yield Conflict(f"the config lists no {side}, and FIL completes none", f"Add '{name}'")
        elif (name, "FP32") not in ((each.get("name"), type_of(each)) for each in config[side]):
            problem = f"there is no {side} '{name}' of TYPE_FP32, so every request will fail"
            yield Conflict(problem, "Give it that name and type", "warning")


class Model:
    """A file under its config."""

    def __init__(self, path: Path, config: Fields) -> None:
        refuse_any(conflicts(config))
        if "treeshap_output" in names_of(config, "output"):
            raise Unsupported("Shapley values, as in 'treeshap_output', are not computed")
        self._forest = _read(path, config)
        self._is_classifier = is_classifier(config)
        self._threshold = _threshold(config)
        self._gives_probabilities = parameters_of(config).get("predict_proba") == "true"
        self._dims = {entry["name"]: backend_dims(entry) for entry in config["output"]}
        header = self._forest.get_header_accessor()
        if header.get_field("num_target") != 1:
            problem = "the model has several targets, which FIL does not serve"
            raise Refusal(problem, "Serve one model for each", blames_file=True)
        if self._gives_probabilities and header.get_field("task_type") == _MULTI_CLASS:
            has_vectors = header.get_field("leaf_vector_shape")[1] > 1
            header.set_field("postprocessor", "identity_multiclass" if has_vectors else "softmax")

    def run(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        """Answer one batch, or raise ValueError where the backend would fail or overrun memory."""
        import treelite

        if INPUT not in feed or OUTPUT not in self._dims or feed[INPUT].dtype != np.float32:
            raise ValueError(f"FIL takes only '{INPUT}' and gives '{OUTPUT}', both of TYPE_FP32")
        rows = len(feed[INPUT])
        columns = self._forest.num_feature
        if feed[INPUT].size < rows * columns:
            raise ValueError(f"the model has {columns} features, and '{INPUT}' has fewer")
        # The backend steps through memory by the model's count of features, and not the config's.
        table = feed[INPUT].ravel()[: rows * columns].reshape(rows, columns)
        scores = treelite.gtil.predict(self._forest, table).reshape(rows, -1)
        # It leaves out every axis of size 1, so dims [1] come as one number for each row.
        shape = [size for size in self._dims[OUTPUT] if size > 1]
        values = self._finished(scores, math.prod(shape))
        if values.size != rows * math.prod(shape):
            raise ValueError(
                f"'{OUTPUT}' has dims {self._dims[OUTPUT]}, and the model gives "
                f"{values.size // rows} for each row. Check the parameter predict_proba"
            )
        return {OUTPUT: values.astype(np.float32).reshape(rows, *shape)}

    def thresholds(self) -> list[float]:
        """Return the value at which each inner node of the first trees splits."""
        found = []
        for number in range(min(self._forest.num_tree, _READ_TREES)):
            tree = self._forest.get_tree_accessor(number)
            found += tree.get_field("threshold")[tree.get_field("cleft") >= 0].tolist()
        return found

    def _finished(self, scores: Any, width: int) -> Any:
        is_binary = scores.shape[1] == 1
        if not self._is_classifier:
            return scores
        if self._gives_probabilities:
            return np.hstack([1 - scores, scores]) if is_binary and width == 2 else scores
        return scores > self._threshold if is_binary else scores.argmax(axis=1)


def _format(config: Fields) -> str:
    return parameters_of(config).get("model_type", "xgboost")


def _threshold(config: Fields) -> float | None:
    try:
        return float(parameters_of(config).get("threshold", ""))
    except ValueError:
        return None


def _read(path: Path, config: Fields) -> Any:
    import treelite

    kind = _format(config)
    is_lenient = parameters_of(config).get("xgboost_allow_unknown_field") == "true"
    try:
        if kind == "xgboost":
            return treelite.frontend.load_xgboost_model_legacy_binary(path)
        if kind == "lightgbm":
            return treelite.frontend.load_lightgbm_model(path)
        if kind == "treelite_checkpoint":
            return treelite.Model.deserialize(path)
        choice = "json" if kind == "xgboost_json" else "ubjson"
        return treelite.frontend.load_xgboost_model(
            path, format_choice=choice, allow_unknown_field=is_lenient
        )
    except (treelite.TreeliteError, UnicodeDecodeError) as error:
        problem = f"Treelite cannot read it as {kind} ({str(error).strip().splitlines()[0]})"
        fix = "Check the parameter model_type, or save it again"
        raise Refusal(problem, fix, blames_file=True) from error
