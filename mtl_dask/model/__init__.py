"""A fitted model: the only prediction code, and its stored form."""

from mtl_dask.model.archive import is_model, read_model, require_room_for_model, write_model
from mtl_dask.model.deferred import Deferred
from mtl_dask.model.linear import Model
from mtl_dask.model.products import Coefficients
from mtl_dask.model.table import coefficient_table, feature_table
from mtl_dask.model.uncertainty import Uncertainty

__all__ = [
    "Coefficients",
    "Deferred",
    "Model",
    "Uncertainty",
    "coefficient_table",
    "feature_table",
    "is_model",
    "read_model",
    "require_room_for_model",
    "write_model",
]
