"""Exact multi-task linear models for data larger than memory."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mtl_dask.data.dataset import Dataset as Dataset
    from mtl_dask.data.dataset import ingest as ingest
    from mtl_dask.estimators.base import load as load
    from mtl_dask.estimators.dirty import DirtyClassifier as DirtyClassifier
    from mtl_dask.estimators.dirty import DirtyRegressor as DirtyRegressor
    from mtl_dask.estimators.logistic import MultiTaskLogistic as MultiTaskLogistic
    from mtl_dask.estimators.proximal import MultiTaskPSVC as MultiTaskPSVC
    from mtl_dask.estimators.proximal import MultiTaskPSVR as MultiTaskPSVR
    from mtl_dask.estimators.scoring import evaluate as evaluate
    from mtl_dask.estimators.search import MultiTaskSearchCV as MultiTaskSearchCV

# Imported on first use, so that the command line starts at once.
_MODULES = {
    "Dataset": "data.dataset",
    "DirtyClassifier": "estimators.dirty",
    "DirtyRegressor": "estimators.dirty",
    "evaluate": "estimators.scoring",
    "ingest": "data.dataset",
    "load": "estimators.base",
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
