"""Score rows with a saved model, with NumPy and the standard library alone."""

from mtl_dask.serving.scorer import Scorer

__all__ = ["Scorer"]
