"""Exact multi-task linear models for data larger than memory."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mtl_dask.estimators.backtesting import backtest as backtest
    from mtl_dask.estimators.base import load as load
    from mtl_dask.estimators.dirty import DirtyClassifier as DirtyClassifier
    from mtl_dask.estimators.dirty import DirtyRegressor as DirtyRegressor
    from mtl_dask.estimators.feature_learning import GMTLFeat as GMTLFeat
    from mtl_dask.estimators.feature_learning import GMTLFeatClassifier as GMTLFeatClassifier
    from mtl_dask.estimators.feature_learning import MTLFeat as MTLFeat
    from mtl_dask.estimators.feature_learning import MTLFeatClassifier as MTLFeatClassifier
    from mtl_dask.estimators.logistic import MultiTaskLogistic as MultiTaskLogistic
    from mtl_dask.estimators.med import MED as MED
    from mtl_dask.estimators.mixed import MultiTaskClassifier as MultiTaskClassifier
    from mtl_dask.estimators.mixed import MultiTaskRegressor as MultiTaskRegressor
    from mtl_dask.estimators.proximal import MultiTaskPSVC as MultiTaskPSVC
    from mtl_dask.estimators.proximal import MultiTaskPSVR as MultiTaskPSVR
    from mtl_dask.estimators.scoring import evaluate as evaluate
    from mtl_dask.estimators.search import MultiTaskSearchCV as MultiTaskSearchCV
    from mtl_dask.io.dataset import Dataset as Dataset
    from mtl_dask.io.dataset import ingest as ingest

# Imported on first use, so that the command line starts at once.
_MODULES = {
    "backtest": "estimators.backtesting",
    "Dataset": "io.dataset",
    "DirtyClassifier": "estimators.dirty",
    "DirtyRegressor": "estimators.dirty",
    "evaluate": "estimators.scoring",
    "GMTLFeat": "estimators.feature_learning",
    "GMTLFeatClassifier": "estimators.feature_learning",
    "ingest": "io.dataset",
    "load": "estimators.base",
    "MED": "estimators.med",
    "MTLFeat": "estimators.feature_learning",
    "MTLFeatClassifier": "estimators.feature_learning",
    "MultiTaskClassifier": "estimators.mixed",
    "MultiTaskRegressor": "estimators.mixed",
    "MultiTaskLogistic": "estimators.logistic",
    "MultiTaskPSVC": "estimators.proximal",
    "MultiTaskPSVR": "estimators.proximal",
    "MultiTaskSearchCV": "estimators.search",
}

__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
