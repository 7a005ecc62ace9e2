"""Readers of the files that users keep: Parquet, CSV, svmlight and zarr."""
