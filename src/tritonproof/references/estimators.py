"""A scikit-learn estimator, or a booster of XGBoost or LightGBM, as the reference."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from tritonproof.core.names import namesake
from tritonproof.models.user_code import UserCode
from tritonproof.references.callables import LONE_OUTPUT, CallableReference
from tritonproof.tensors import Array, Arrays, is_text

# A pipeline in a column transformer in a pipeline in a search is not this deep.
_MAX_DEPTH = 12


class EstimatorReference(CallableReference):
    """Offers the estimator's prediction and, if it has any, its probabilities."""

    runtime = "scikit-learn"
    offers_choice = True

    def __init__(self, model: Any, label: str, examples: Any, code: UserCode | None = None) -> None:
        super().__init__(model, label, examples, code)
        self._model = model
        names = getattr(model, "feature_names_in_", None)
        names = getattr(model, "feature_names", None) if names is None else names
        # LightGBM makes names up for a table that had none.
        is_named = names is not None and len(names) and names[0] != "Column_0"
        self.feature_names = list(names) if is_named else []  # type: ignore[arg-type]
        self.categories = _text_categories(model)
        if hasattr(model, "fit"):
            self.class_names = np.asarray(getattr(model, "classes_", [])).ravel().tolist()

    def _call(self, inputs: Arrays) -> Any:
        model = self._model
        table = self._as_frame(inputs)
        if table is None:
            table = np.hstack(list(map(_as_matrix, inputs.values())))
            if is_text(table) and table.shape[1] == 1 and not hasattr(model, "n_features_in_"):
                # A vectoriser takes a list of documents.
                table = table.ravel()
        if hasattr(model, "inplace_predict"):
            return model.inplace_predict(table)
        if not hasattr(model, "predict"):
            return model.transform(table)
        outputs = {"label" if hasattr(model, "classes_") else LONE_OUTPUT: model.predict(table)}
        if hasattr(model, "predict_proba"):
            outputs["probabilities"] = model.predict_proba(table)
        return outputs

    def _as_frame(self, inputs: Arrays) -> Any:
        """Name the columns as in fitting. A matrix holds those that no input is named for."""
        import pandas

        columns = {}
        others = []
        for name, matrix in zip(inputs, map(_as_matrix, inputs.values()), strict=True):
            feature = namesake(name, self.feature_names)
            if feature and matrix.shape[1] == 1:
                columns[feature] = matrix[:, 0]
            else:
                others.append(matrix)
        left = [name for name in self.feature_names if name not in columns]
        texts = {*self.categories, *self._documents}
        for matrix in others:
            own = [name for name in left if len(others) == 1 or (name in texts) == is_text(matrix)]
            if len(own) != matrix.shape[1] or columns.keys() & own:
                return None
            columns |= zip(own, matrix.T, strict=True)
        given = (name for name in self.feature_names if name in columns)
        return pandas.DataFrame({name: self._with_gaps(name, columns[name]) for name in given})

    def _with_gaps(self, name: str, column: Array) -> Array:
        """A tensor of strings can only spell a gap as "", which pandas reads as NaN."""
        if not is_text(column) or self._takes_empty_text or name in self._documents:
            return column
        return np.where(column == "", np.nan, column.astype(object))

    @cached_property
    def _takes_empty_text(self) -> bool:
        """Whether it was fitted on a table whose gaps had been filled with ""."""
        for part in _parts(self._model):
            missing = getattr(part, "missing_values", None)
            categories = (each for own in getattr(part, "categories_", ()) for each in own)
            if any(isinstance(each, str) and not each for each in (missing, *categories)):
                return True
        return False

    @cached_property
    def _documents(self) -> set[str]:
        """The columns of vectorisers, which take no NaN and are selected with no list."""
        steps = (
            step for part in _parts(self._model) for step in getattr(part, "transformers_", ())
        )
        return {columns for _, _, columns in steps if isinstance(columns, str)}


def _text_categories(model: Any) -> dict[str, list[str]]:
    """An encoder behind an imputer knows no names, so they come from the step that selects them."""
    selections = [(model, getattr(model, "feature_names_in_", ()))]
    for part in _parts(model):
        selections += [(step, names) for _, step, names in getattr(part, "transformers_", ())]
    found: dict[str, list[str]] = {}
    for step, selected in selections:
        for encoder in _parts(step):
            names = getattr(encoder, "feature_names_in_", selected)
            lists = getattr(encoder, "categories_", ())
            if isinstance(names, list | np.ndarray) and len(names) == len(lists):
                found |= {
                    n: [c for c in own if isinstance(c, str)]
                    for n, own in zip(names, lists, strict=True)
                }
    return {name: own for name, own in found.items() if own and isinstance(name, str)}


def _as_matrix(array: Array) -> Array:
    return array.reshape(-1, array.shape[-1] if array.ndim > 1 else 1)


def _parts(value: Any, depth: int = 0) -> Iterator[Any]:
    """Yield an estimator, and every estimator inside it."""
    if depth > _MAX_DEPTH:
        return
    if hasattr(value, "get_params") and not isinstance(value, type):
        yield value
        value = list(vars(value).values())
    if isinstance(value, list | tuple):
        for each in value:
            yield from _parts(each, depth + 1)
