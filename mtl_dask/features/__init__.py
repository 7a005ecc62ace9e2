"""The fitted steps that turn a block's raw columns into the numbers that a model takes."""

from mtl_dask.features.encoder import Encoder

__all__ = ["Encoder"]
