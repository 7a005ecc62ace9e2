"""Generated multi-task data of any size, and public data sets."""

from mtl_dask.datasets.generated import Generated, make_tasks
from mtl_dask.datasets.grocery import load_grocery
from mtl_dask.datasets.public import (
    PublicData,
    fetch_landmine,
    fetch_office_caltech,
    fetch_school,
    fetch_srbct,
    fetch_yeast,
)

__all__ = [
    "Generated",
    "PublicData",
    "fetch_landmine",
    "fetch_office_caltech",
    "fetch_school",
    "fetch_srbct",
    "fetch_yeast",
    "load_grocery",
    "make_tasks",
]
