"""Reaching a Dask cluster, and running on it."""
