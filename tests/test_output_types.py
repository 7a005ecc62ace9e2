"""Kept columns of types that only Parquet has."""

from uuid import UUID

import pandas as pd
import pyarrow as pa
import pytest
import zarr

from mtl_dask.errors import SettingsError
from mtl_dask.io.formats.writers import writer_for


def write(path, column):
    table = pa.table({"id": column, "score": [1.0, 2.0]})
    writer_for(path.name)(path, table.schema, [table])
    return path


def test_uuids_are_written_as_text(tmp_path):
    key = UUID(int=2**100)
    ids = pa.array([key.bytes, None], pa.uuid())
    in_csv = pd.read_csv(write(tmp_path / "a.csv", ids))["id"].fillna("")
    in_zarr = zarr.open_group(write(tmp_path / "a.zarr", ids))["id"][:]
    assert list(in_csv) == list(in_zarr) == [str(key), ""]


@pytest.mark.parametrize("name", ["a.csv", "a.zarr"])
def test_lists_ask_for_parquet(tmp_path, name):
    with pytest.raises(SettingsError, match=r"column 'id' holds list.*write Parquet"):
        write(tmp_path / name, pa.array([[1], [2, 3]]))
