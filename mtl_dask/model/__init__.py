"""A fitted model: the only prediction code, and its stored form."""

from mtl_dask.model.archive import is_model, read_model, require_room_for_model, write_model
from mtl_dask.model.linear import Coefficients, Model

__all__ = [
    "Coefficients",
    "Model",
    "is_model",
    "read_model",
    "require_room_for_model",
    "write_model",
]
