"""The shapes that a model's arrays must have. The kernels index them with no bounds checks."""

from typing import Any

import numpy as np

from mtl_dask.features import Encoder
from mtl_dask.features.basis import Basis
from mtl_dask.features.dates import DATE_COLUMNS
from mtl_dask.formula.operations import require_known
from mtl_dask.model.deferred import resolved
from mtl_dask.model.effects import Effects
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
        columns = outputs + 1 if np.shape(calibration)[-1:] == (outputs + 1,) else 2
        _require_floats("calibration", calibration, outputs, columns)
    if model.task_odds is not None:
        _require_floats("task_odds", model.task_odds, rows, outputs)
    if (uncertainty := resolved(model.uncertainty)) is not None:
        _validate_uncertainty(uncertainty, rows, outputs, features)
    if model.basis is not None:
        _validate_basis(model.basis, features)
    for effects in model.effects:
        _validate_effects(effects, outputs, model.basis.width if model.basis else features)
        if effects.group == model.task_group and len(effects.labels) != len(model.tasks):
            raise ValueError("the tasks' effects should have a row for each task")
    rows_of = {effects.group: len(effects.labels) + 1 for effects in model.effects}
    for drift in filter(None, (*model.drifts, model.closures)):
        if drift.group not in rows_of or model.encoder.time is None:
            raise ValueError(f"{drift.name} needs a time column and the group {drift.group!r}")
        shape, periods = (rows_of[drift.group], outputs), len(drift.starts) + 1
        _require_floats(
            f"the periods of {drift.name}", drift.periods.bounds, len(drift.periods) + 1
        )
        _require_floats(f"the starts of {drift.name}", drift.starts, periods - 1)
        _require_floats(f"the values of {drift.name}", drift.values, shape[0], periods, outputs)
        _require_floats(f"the variance of {drift.name}", drift.variance, *shape)
        _require_floats(f"the step variance of {drift.name}", drift.step_variance, *shape)


def _validate_basis(basis: Basis, features: int) -> None:
    _require_floats("the features' lower bounds", basis.low, features)
    _require_floats("the features' upper bounds", basis.high, features)
    for expansion in basis.expansions:
        for margin in expansion.margins:
            width = len(margin.knots) - 1 if margin.is_spline else len(margin.columns)
            _require_floats(f"the knots of {expansion.name}", margin.knots, len(margin.knots))
            _require_floats(f"the centre of {expansion.name}", margin.centre, width)
            _require_floats(f"the slope of {expansion.name}", margin.slope, width)


def _validate_effects(effects: Effects, outputs: int, features: int) -> None:
    name, rows, columns = f"of {effects.group!r}", len(effects.labels) + 1, effects.columns
    if not np.array_equal(columns, np.intersect1d(columns, np.arange(features))):
        raise ValueError(f"the columns {name} should be sorted positions of features")
    _require_floats(f"slopes {name}", effects.coefficients.slopes, rows, outputs, len(columns))
    _require_floats(f"intercepts {name}", effects.coefficients.intercepts, rows, outputs)
    _require_floats(f"variance {name}", effects.variance, rows, outputs)
    if effects.bounds is not None:
        _require_floats(f"bounds {name}", effects.bounds, rows, 2)


def _validate_encoder(encoder: Encoder) -> None:
    schema = encoder.schema
    for _, expression in schema.derived:
        require_known(expression)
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
