"""The `mtl-dask` command: flags and printing. Heavy imports wait until a command runs."""

from mtl_dask.cli.app import main

__all__ = ["main"]
