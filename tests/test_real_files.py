"""Files and arrays as other tools write them mean what their formats say, or are refused."""

from datetime import datetime, time
from decimal import Decimal
from uuid import UUID

import boto3
import dask.array as da
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse as sp
import xarray as xr
import zarr

from mtl_dask import Dataset, MultiTaskPSVR, ingest, load
from mtl_dask.errors import DataError, SkippedFileWarning
from mtl_dask.io.formats import pieces
from tests.files import as_frame, assert_same_rows, sales
from tests.nights import command

ROLES = {"task": "store", "target": "units"}
FRAME = sales()


def fixed():
    return MultiTaskPSVR(nu=1e6, lam=1)


@pytest.fixture(params=["small", "large"])
def read(request, tmp_path, monkeypatch):
    if request.param == "large":
        monkeypatch.setattr(pieces, "SMALL_BYTES", 0)
        monkeypatch.setattr(pieces, "RANGE_BYTES", 500)

    def read(frame, **options):
        frame.to_csv(tmp_path / "sales.csv", index=False)
        return Dataset.from_files(tmp_path / "sales.csv", **ROLES | options)

    return read


@pytest.mark.filterwarnings("error::mtl_dask.errors.SkippedFileWarning")
def test_parquet_is_read_under_any_usual_name_and_other_data_is_named(tmp_path):
    for name in ("a.parquet", "b.parquet.gzip", "20240101_00001_abcde_bucket-00000", "part-0.c000"):
        FRAME.to_parquet(tmp_path / name)
    for name in ("README", "notes.txt", "schema.yaml", "_SUCCESS"):
        (tmp_path / name).write_text("nothing to see here")
    assert_same_rows(Dataset.from_files(tmp_path, **ROLES), pd.concat([FRAME] * 4))
    assert Dataset.from_files(tmp_path / "part-0.c000", **ROLES).n_rows == 60
    FRAME.to_parquet(tmp_path / "a.parquet.bak")
    FRAME.to_json(tmp_path / "c.jsonl", date_format="iso")
    with pytest.warns(SkippedFileWarning, match=r"a.parquet.bak and 1 more"):
        assert Dataset.from_files(tmp_path, **ROLES).n_rows == 240


@pytest.mark.parametrize("encoding", ["DELTA_BYTE_ARRAY", "DELTA_LENGTH_BYTE_ARRAY"])
def test_delta_encoded_text_is_read(tmp_path, encoding):
    options = {"use_dictionary": False, "column_encoding": {"region": encoding}}
    FRAME.to_parquet(tmp_path / "a.parquet", **options)
    assert_same_rows(Dataset.from_files(tmp_path, **ROLES), FRAME)


def test_int96_timestamps_are_exact(tmp_path):
    when = [datetime(2024, 1, 1, 0, 0, 0, 5), datetime(9999, 12, 31), datetime(1, 1, 1)]
    table = pa.table({"store": [1] * 3, "until": when, "units": [1.0] * 3})
    options = {"use_deprecated_int96_timestamps": True, "store_schema": False}
    pq.write_table(table, tmp_path / "a.parquet", **options)
    (block,) = Dataset.from_files(tmp_path, **ROLES).blocks()
    assert block.columns["until"].tolist() == when


@pytest.mark.parametrize(
    ("ids", "kind"),
    [
        ([UUID(int=1), UUID(int=2**127)], pa.uuid()),
        ([Decimal(7), Decimal(10**20)], pa.decimal128(38, 0)),
    ],
)
def test_uuids_and_wide_decimals_are_ids_and_unused_columns_do_not_matter(tmp_path, ids, kind):
    (drops := tmp_path / "drops").mkdir()
    for number, label in enumerate(ids):
        labels = pa.array([getattr(label, "bytes", label)] * 60, kind)
        unused = {"key": labels, "tags": [[number / 2 or 1]] * 60, "at": [time(9)] * 60}
        columns = {"store": labels, "x": FRAME.visits, "units": FRAME.units, **unused}
        pq.write_table(pa.table(columns), drops / f"{number}.parquet")
    model, flags = tmp_path / "model", ["--task", "store", "--target", "units", "--holdout", 0]
    assert command("fit", drops, *flags, "--drop", "key,tags,at", "--out", model).code == 0
    stored = ingest(drops, tmp_path / "store", **ROLES, keep=["key", "tags", "at"])
    for fitted in (load(model), fixed().fit(stored)):
        assert fitted.tasks_.tolist() == sorted(map(str, ids))
    out = tmp_path / "scores.parquet"
    assert (
        command("predict", model, drops / "1.parquet", "--keep", "key,tags", "--out", out).code == 0
    )
    scores = pq.read_table(out).to_pylist()[0]
    assert (str(scores["key"]), scores["tags"], scores["new_task"]) == (str(ids[1]), [0.5], False)
    with pytest.raises(DataError, match="'tags' holds list"):
        Dataset.from_files(drops / "0.parquet", task="tags", target="units", features="x")


RNG = np.random.default_rng(0)
X = RNG.normal(size=(200, 2)).round(3)
Y = X @ [2, -1]


@pytest.mark.filterwarnings("ignore:Consolidated metadata", "ignore:saving variable")
@pytest.mark.parametrize("version", [2, 3])
def test_arrays_that_xarray_packed_are_decoded(tmp_path, version):
    def write(name, y, encoding):
        arrays = {"X": (("row", "f"), X), "y": ("row", y), "task": ("row", np.arange(200) % 2)}
        xr.Dataset(arrays).to_zarr(tmp_path / name, encoding=encoding, zarr_format=version)
        return tmp_path / name

    packing = {"dtype": "int16", "scale_factor": 0.001, "add_offset": 5, "_FillValue": -32768}
    path = write("packed", Y, {"X": packing})
    group, lazy = zarr.open_group(path, mode="r"), xr.open_zarr(path)
    for given in [
        (Dataset.open(path),),
        (group["X"], Y),
        (group["X"], da.asarray(Y)),
        (lazy.X, lazy.y),
    ]:
        model = fixed().fit(*given)
        np.testing.assert_allclose([*model.coef_[0], model.intercept_[0]], [2, -1, 0], atol=1e-5)
    path = write("gaps", np.where(np.arange(200) == 5, np.nan, Y), {"y": {"_FillValue": -9999.0}})
    with pytest.raises(DataError, match="'y' holds NaN in row 5"):
        fixed().fit(Dataset.open(path))


@pytest.mark.parametrize("form", [np.asanyarray, lambda a: da.from_array(a, 50, asarray=False)])
def test_masked_values_are_never_fitted(form):
    np.testing.assert_allclose(fixed().fit(form(np.ma.array(X)), Y).coef_, [[2, -1]], atol=1e-5)
    with pytest.raises(DataError, match="'x1' holds NaN in row 3"):
        fixed().fit(form(np.ma.array(X, mask=np.arange(400) == 7)), Y)
    with pytest.raises(DataError, match="'y' holds NaN in row 3"):
        fixed().fit(X, form(np.ma.array(Y, mask=np.arange(200) == 3)))
    with pytest.raises(DataError, match=r"task label is missing .* row 0"):
        fixed().fit(Dataset.from_arrays(X, Y, form(np.ma.masked_equal(np.arange(200), 0))))


@pytest.mark.parametrize("form", [sp.csr_array, sp.csc_matrix, sp.bsr_array])
@pytest.mark.parametrize(
    ("array", "value"), [("indices", 10**6), ("indices", -1), ("indptr", 10**6), ("indptr", -5)]
)
def test_sparse_indices_out_of_range_are_refused(form, array, value):
    matrix = form(X)
    model = fixed().fit(matrix, Y)
    getattr(matrix, array)[1] = value
    chunk = da.from_array(X, -1).map_blocks(lambda _: matrix, meta=sp.csr_array((0, 0)))
    for use in (
        lambda: fixed().fit(matrix, Y),
        lambda: model.predict(matrix),
        lambda: fixed().fit(chunk, Y),
    ):
        with pytest.raises(DataError, match="sparse matrix is damaged"):
            use()


def identities(source):
    return [(block.origin, int(row)) for block in source.blocks() for row in block.positions]


def test_rows_have_the_same_file_and_number_in_place_and_in_a_store(read, tmp_path):
    group = zarr.open_group(tmp_path / "tasks.zarr", mode="w")
    for name in ("a/X", "a/y", "b/X", "b/y"):
        group.create_array(name, data=X if name.endswith("X") else Y)
    expected = [(str(tmp_path / "tasks.zarr"), row) for row in range(400)]
    assert identities(Dataset.open(tmp_path / "tasks.zarr")) == expected
    assert identities(ingest(tmp_path / "tasks.zarr", tmp_path / "arrays")) == expected

    data = read(FRAME.assign(units=FRAME.units.mask(FRAME.index == 9)), incomplete="skip")
    expected = [(str(tmp_path / "sales.csv"), row) for row in range(60) if row != 9]
    assert identities(data) == expected
    stored = ingest(tmp_path / "sales.csv", tmp_path / "table", **ROLES, incomplete="skip")
    assert identities(stored) == expected


def test_grades_are_a_category_but_a_stray_word_is_an_error(read):
    grades = FRAME.assign(grade=["1", "K", "2", "3"] * 15)
    assert_same_rows(read(grades), grades)
    for stray in (["1", "2", "3"] * 19 + ["1", "2", "K"], [*map(str, range(55)), *"KKKKK"]):
        with pytest.raises(DataError, match="'grade' holds 'K'"):
            as_frame(read(FRAME.assign(grade=stray)))


def test_a_small_delivery_follows_what_the_store_has_settled(tmp_path):
    frame = FRAME.assign(grade=["1", "K", "2", "3"] * 15)
    few = frame[(frame.day.dt.day < 13) & (frame.day.dt.day > 3) & (frame.grade != "K")]
    for name, rows in (("a.csv", frame), ("b.csv", few)):
        rows.to_csv(tmp_path / name, index=False, date_format="%d/%m/%Y")
        stored = ingest(tmp_path / name, tmp_path / "store", **ROLES)
    assert_same_rows(stored, pd.concat([frame, few]))


@pytest.mark.parametrize("label", ["Total", "Grand total:", "TOTAL"])
def test_a_row_of_totals_is_an_error_but_a_firm_called_total_is_not(read, label):
    total = pd.DataFrame({"store": [label], "units": round(FRAME.units.sum(), 1)})
    with pytest.raises(DataError, match=f"last row of .*sales.csv, '{label}', .*'units'"):
        read(pd.concat([FRAME, total]))
    assert read(pd.concat([FRAME, total.assign(units=9.5)])).n_rows == 61


@pytest.mark.parametrize("form", ["%y-%m-%d", "%m/%d/%y", "%d-%b-%y"])
@pytest.mark.parametrize("years", [0, -25])
def test_two_digit_years_need_a_date_format(read, form, years):
    frame = FRAME.assign(day=FRAME.day + pd.DateOffset(years=years))
    written = frame.assign(day=frame.day.dt.strftime(form))
    with pytest.raises(DataError, match=r"'day' of .* two-digit years: set date_format"):
        as_frame(read(written))
    assert_same_rows(read(written, date_format=form), frame)


@pytest.mark.parametrize("read", ["small"], indirect=True)
def test_a_row_past_the_limit_is_refused_by_that_limit(read):
    assert read(FRAME.assign(note=["z" * 900_000] + ["a"] * 59), keep="note").n_rows == 60
    with pytest.raises(DataError, match=r"sales.csv is longer than 1 MiB, the limit"):
        read(FRAME.assign(note=["a"] * 59 + ["z" * 5_000_000]), keep="note")


def test_explain_escapes_and_cuts_labels(tmp_path):
    frame = pd.DataFrame({"c": ["a", "\x1b[2J\x1b]0;hi\x07", "z" * 100_000] * 2})
    fixed().fit(frame, np.arange(6)).save(tmp_path / "model")
    shown = command("explain", tmp_path / "model").out
    assert r"c=\x1b[2J" in shown
    assert "\x1b" not in shown
    assert len(shown) < 3000


def test_a_multipart_object_moved_on_s3_counts_once(tmp_path, s3_url, s3_options):
    s3 = boto3.client("s3", endpoint_url=s3_options["endpoint"])
    bucket = {"Bucket": s3_url.removeprefix("s3://")}

    def upload(key, frame):
        where = bucket | {"Key": key}
        where["UploadId"] = s3.create_multipart_upload(**where)["UploadId"]
        body = frame.to_csv(index=False).encode()
        parts = [
            {"PartNumber": 1, "ETag": s3.upload_part(**where, PartNumber=1, Body=body)["ETag"]}
        ]
        return s3.complete_multipart_upload(**where, MultipartUpload={"Parts": parts})["ETag"]

    before = upload("new/a.csv", FRAME)
    assert ingest(s3_url, tmp_path / "store", **ROLES).n_rows == 60
    s3.copy_object(**bucket, Key="done/a.csv", CopySource=bucket | {"Key": "new/a.csv"})
    s3.delete_object(**bucket, Key="new/a.csv")
    assert s3.head_object(**bucket, Key="done/a.csv")["ETag"] != before
    assert ingest(s3_url, tmp_path / "store", **ROLES).n_rows == 60
    # Another file of the same name and size is no move.
    s3.delete_object(**bucket, Key="done/a.csv")
    upload("later/a.csv", FRAME.assign(store=FRAME.store + 4))
    assert ingest(s3_url, tmp_path / "store", **ROLES).n_rows == 120
