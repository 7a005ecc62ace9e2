"""Fit a proximal estimator with the ν and λ that a search finds best."""

from dataclasses import replace
from functools import partial
from typing import Any

from sklearn.base import clone, is_classifier

from mtl_dask.engine.source import Source
from mtl_dask.errors import SettingsError
from mtl_dask.estimators.inputs import fit_encoded
from mtl_dask.estimators.passes import OnePass
from mtl_dask.estimators.proximal import ProximalEstimator
from mtl_dask.features import Encoder
from mtl_dask.features.fitting import fit_encoder
from mtl_dask.model import Model
from mtl_dask.moments.statistics import Statistics
from mtl_dask.selection.search import GridSearch, SearchResult
from mtl_dask.selection.settings import SearchSettings


def tune(
    estimator: Any,
    source: Source,
    settings: SearchSettings,
    validation: Source | None = None,
    encoder: Encoder | None = None,
) -> tuple[ProximalEstimator, SearchResult]:
    """A fitted copy of the estimator, and all the scores.

    The source has its tasks, and keeps `settings.columns`. `validation` takes the place of folds.
    """
    require_searchable(estimator)
    best, results = clone(estimator), []
    source, features = clone(best).set_params(task_column=None).training_rows(source, None, None)
    names = ("nu", "lam") if best.pooling == "partial" else ("nu",)
    fixed = {name: getattr(best, name) for name in names if not getattr(settings, name)}
    axes = {name: [float(value)] for name, value in fixed.items() if value != "auto"}
    settings = settings.model_copy(update=axes)

    def fit(source: Source, encoder: Encoder) -> Model:
        structure = best.objective(encoder).structure
        accumulate = partial(_statistics, best.one_pass(encoder))
        search = GridSearch(settings, structure, is_classifier(best), best.class_weight, accumulate)
        result, statistics = search.run(source, encoder, validation)
        results.append(result)
        best.set_params(**result.best_params)
        if statistics is None:
            return best.fit_model(source, encoder)
        return best.solve(statistics, encoder)

    if encoder is None and validation is None:
        best.model_ = fit_encoded(fit, source, features)
    else:
        best.model_ = fit(source, encoder or fit_encoder(source, features))
    return best, results[-1]


def require_searchable(estimator: Any) -> None:
    if not isinstance(estimator, ProximalEstimator):
        name = type(estimator).__name__
        raise SettingsError(f"a search tunes MultiTaskPSVR or MultiTaskPSVC, not {name}")
    estimator._validate_params()
    if estimator.groups:
        raise SettingsError(
            f"the variances of groups={estimator.groups!r} are learned from the data, not "
            "searched: fit the estimator directly, or search without groups"
        )
    if estimator.covariance not in ("auto", "isotropic"):
        raise SettingsError(
            f"covariance={estimator.covariance!r} is learned from the data, not searched: "
            'fit it directly, or search with covariance="isotropic"'
        )


def _statistics(one_pass: OnePass, rows: Source, folds: int) -> Statistics:
    return replace(one_pass, folds=folds).scan(rows)
