"""Metrics of fitted estimators, on data of any size."""

from collections.abc import Mapping
from typing import Any, overload

from sklearn.utils.validation import check_is_fitted

from mtl_dask.engine.source import Source
from mtl_dask.errors import SettingsError
from mtl_dask.estimators.base import MultiTaskEstimator
from mtl_dask.estimators.inputs import as_source
from mtl_dask.metrics import scores as metrics
from mtl_dask.metrics.scores import Scores


@overload
def evaluate(
    estimators: MultiTaskEstimator, X: Any, y: Any = None, sample_weight: Any = None
) -> Scores: ...
@overload
def evaluate(
    estimators: Mapping[str, Any], X: Any, y: Any = None, sample_weight: Any = None
) -> dict[str, Scores]: ...
def evaluate(estimators: Any, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
    """The metrics of a fitted estimator, overall and per task, from one pass over the rows.

    X is a `Dataset`, or an array or frame with y. A dict of estimators gives a dict of scores,
    from the same single pass, and `Scores.minus` then compares any two of them.
    """
    if not isinstance(estimators, Mapping):
        return evaluate({"": estimators}, X, y, sample_weight)[""]
    if not estimators:
        raise SettingsError("there is no model to evaluate")
    fitted: dict[str, Any] = {
        name: getattr(each, "best_estimator_", each) for name, each in estimators.items()
    }
    for estimator in fitted.values():
        check_is_fitted(estimator)
    first = next(iter(fitted.values()))
    if all(each.model_.schema == first.model_.schema for each in fitted.values()):
        source = first._conformed_source(X, y, sample_weight)
    elif isinstance(X, Source) and X.schema.task is not None:
        source = as_source(X, y, sample_weight, None)
    else:
        columns = (each.task_column for each in fitted.values() if each.task_column is not None)
        source = as_source(X, y, sample_weight, next(columns, None))
    return metrics.evaluate(source, {name: each.model_ for name, each in fitted.items()})
