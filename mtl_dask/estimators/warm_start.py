"""What a fit can take over from an earlier model: its terms, or its coefficients as a start."""

from typing import Any

import numpy as np
import pandas as pd

from mtl_dask.core.labels import positive_classes
from mtl_dask.features import Encoder
from mtl_dask.model import Coefficients, Model

#: Terms are chosen anew once more than this share of the rows has come since they were.
NEW_SHARE = 0.5


def has_same_features(old: Encoder, new: Encoder) -> bool:
    return (old.schema, set(old.names), old.groups) == (new.schema, set(new.names), new.groups)


def chooses_terms(model: Model) -> bool:
    kinds = ("slopes", "curves", "task_curves", "interactions")
    may_drift = model.encoder.time is not None and model.parameters["drift"] == "auto"
    return may_drift or (bool(model.encoder.names) and "auto" in map(model.parameters.get, kinds))


def carried_over(
    model: Model, encoder: Encoder, tasks: np.ndarray, classes: np.ndarray | None
) -> Coefficients:
    """Matched by name. A new task starts at the shared model, and a new class or feature at 0."""
    slopes, intercepts = model.coefficients
    known = _task_names(model.encoder, model.tasks)
    task = np.append(_positions(known, _task_names(encoder, tasks)), -1)
    output = _positions(_output_names(model.classes), _output_names(classes))
    feature = _positions(model.encoder.names, encoder.names)
    return Coefficients(
        slopes[np.ix_(task, output, feature)] * np.outer(output >= 0, feature >= 0),
        intercepts[np.ix_(task, output)] * (output >= 0),
    )


def _task_names(encoder: Encoder, tasks: np.ndarray) -> Any:
    return encoder.schema.target if len(encoder.schema.target) > 1 else tasks


def _output_names(classes: np.ndarray | None) -> Any:
    return [0] if classes is None else classes[positive_classes(classes)]


def _positions(known: Any, names: Any) -> np.ndarray:
    return pd.Index(known, dtype=object).get_indexer(pd.Index(names, dtype=object))
