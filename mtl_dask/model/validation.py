"""The shapes that a model's arrays must have. The kernels index them with no bounds checks."""

from typing import Any

import numpy as np

from mtl_dask.features import Encoder
from mtl_dask.features.dates import DATE_COLUMNS
from mtl_dask.model.deferred import resolved
from mtl_dask.model.linear import Model
from mtl_dask.model.uncertainty import Uncertainty
from mtl_dask.moments.cells import packed_size


def validate(model: Model) -> None:
    """Raise a ValueError that names the first part which does not fit the others."""
    _validate_encoder(model.encoder)
    _require_labels("tasks", model.tasks, fewest=1)
    outputs = 1
    if model.classes is not None:
        _require_labels("classes", model.classes, fewest=2)
        outputs = len(model.classes) if len(model.classes) > 2 else 1
    # The last row is the shared model's.
    rows, features = len(model.tasks) + 1, len(model.encoder.names)
    _require_floats("slopes", model.coefficients.slopes, rows, outputs, features)
    _require_floats("intercepts", model.coefficients.intercepts, rows, outputs)
    if (calibration := resolved(model.calibration)) is not None:
        _require_floats("calibration", calibration, outputs, 2)
    if model.task_odds is not None:
        _require_floats("task_odds", model.task_odds, rows, outputs)
    if (uncertainty := resolved(model.uncertainty)) is not None:
        _validate_uncertainty(uncertainty, rows, outputs, features)


def _validate_encoder(encoder: Encoder) -> None:
    schema = encoder.schema
    if encoder.means is not None:
        filled = len(schema.numeric) + len(schema.dates) * len(DATE_COLUMNS)
        _require_floats("means", encoder.means, filled)
    if not set(encoder.flagged) <= {*schema.numeric, *schema.dates}:
        raise ValueError("flagged names a column that is no number or date")
    if not all(0 <= part < len(DATE_COLUMNS) for parts in encoder.date_parts for part in parts):
        raise ValueError("date_parts names an unknown part")
    for vocabulary in encoder.vocabularies:
        _require_floats(f"shares of {vocabulary.name!r}", vocabulary.shares, len(vocabulary.names))
    if encoder.map is not None and encoder.map.matrix is not None:
        width = encoder.map.matrix.shape[-1]
        _require_floats("the map's matrix", encoder.map.matrix, len(schema.numeric), width)


def _validate_uncertainty(uncertainty: Uncertainty, rows: int, outputs: int, features: int) -> None:
    if len(uncertainty.centres) == 1:
        rows = 1
    _require_floats("noise", uncertainty.noise, rows, outputs)
    _require_floats("centres", uncertainty.centres, rows, features)
    _require_floats("covariances", uncertainty.covariances, rows, packed_size(features + 1))
    _require_floats("variances", uncertainty.variances, rows, features + 1)
    _require_floats("deviation_variances", uncertainty.deviation_variances, rows, features + 1)


def _require_labels(name: str, labels: Any, fewest: int) -> None:
    if not isinstance(labels, np.ndarray) or labels.ndim != 1 or len(labels) < fewest:
        raise ValueError(f"{name} should be an array of at least {fewest} label(s)")


def _require_floats(name: str, array: Any, *shape: int) -> None:
    if not isinstance(array, np.ndarray) or array.dtype != np.float64:
        raise ValueError(f"{name} should be an array of float64")
    if array.shape != shape:
        raise ValueError(f"{name} should have the shape {shape}, not {array.shape}")
