"""The fitted steps that turn a block's raw columns into the numbers that a model takes."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mtl_dask.features.encoder import Encoder as Encoder
    from mtl_dask.features.settings import FeatureSettings as FeatureSettings
    from mtl_dask.features.summary import Summary as Summary

# Imported on first use, so that checking a pipeline file's settings does not wait for pandas.
_MODULES = {"Encoder": "encoder", "FeatureSettings": "settings", "Summary": "summary"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(name)
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
