import gzip
import os

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse as sp
from sklearn.datasets import dump_svmlight_file

from mtl_dask import Dataset, MultiTaskPSVC, MultiTaskPSVR, ingest
from mtl_dask.errors import DataError, StorageError
from mtl_dask.io.files import FileChangedError
from mtl_dask.io.formats import parquet, pieces
from tests.files import as_frame, assert_same_rows, sales

ROLES = {"task": "store", "target": "units"}


@pytest.fixture(params=["files", "store"])
def read(request, tmp_path):
    """Frames as one file each: read in place, or ingested one at a time."""

    def read(*frames, suffix="parquet", **options):
        (folder := tmp_path / "drops").mkdir()
        for number, frame in enumerate(frames):
            getattr(frame, f"to_{suffix}")(folder / f"day{number}.{suffix}", index=False)
            if request.param == "store":
                data = ingest(folder, tmp_path / "store", **ROLES, **options)
        return data if request.param == "store" else Dataset.from_files(folder, **ROLES, **options)

    return read


CHANGES = {
    "none": lambda frame: frame,
    "reordered": lambda frame: frame[frame.columns[::-1]],
    "number added": lambda frame: frame.assign(rain=np.arange(len(frame)) / 2),
    "text added": lambda frame: frame.assign(sky="clear"),
    "int becomes float": lambda frame: frame.assign(visits=frame.visits + 0.5),
    "numbers all null": lambda frame: frame.assign(visits=None),
    "text all null": lambda frame: frame.assign(region=np.nan),
    "dates all null": lambda frame: frame.assign(day=None),
    "other categories": lambda frame: frame.assign(region=frame.region.replace("north", "east")),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize(("suffix", "odd"), [("parquet", 0), ("parquet", 1), ("csv", 0)])
def test_files_of_different_days_are_widened(read, change, suffix, odd):
    frames = [sales(seed=0), sales(seed=1)]
    frames[odd] = CHANGES[change](frames[odd])
    data = read(*frames, suffix=suffix)
    assert "visits" in data.schema.numeric
    assert ("region" in data.schema.categorical, data.schema.dates) == (True, ("day",))
    found, expected = as_frame(data), pd.concat(frames, ignore_index=True)
    assert sorted(found) == sorted(expected)
    for name in expected:
        assert found[name].isna().equals(expected[name].isna())
        assert found[name].dropna().tolist() == expected[name].dropna().tolist()


def test_categories_are_encoded_by_value_not_by_each_files_codes(read):
    frames = [sales(seed=0), sales(seed=1)]
    for frame, levels in zip(frames, (["a", "c"], ["a", "b"]), strict=True):
        frame["region"] = pd.Categorical.from_codes(frame.visits % 2, levels)
    whole = pd.concat(frames).astype({"region": str})
    expected = MultiTaskPSVR(task_column="store", nu=1, lam=1)
    expected.fit(whole.drop(columns="units"), whole.units)
    model = MultiTaskPSVR(nu=1, lam=1).fit(read(*frames))
    assert model.coef_names_.tolist() == expected.coef_names_.tolist()
    np.testing.assert_allclose(model.coef_, expected.coef_, atol=1e-9)


def test_numbers_that_become_text_name_both_files_and_the_column(read):
    with pytest.raises(DataError, match=r"'visits' holds int64 in .*day0.* string in .*day1"):
        read(sales(), sales().astype({"visits": str}))


def test_a_file_without_the_target_is_named(read):
    with pytest.raises(DataError, match=r"day1.parquet has no column 'units'"):
        read(sales(), sales().drop(columns="units"))


def test_ids_stay_exact_when_another_day_saves_them_as_floats(read):
    data = read(sales().assign(store=2**53 + 1), sales().assign(store=7.0))
    assert as_frame(data).store.unique().tolist() == [2**53 + 1, 7]


def test_a_padded_id_in_a_later_file_makes_all_ids_text(read):
    data = read(sales().assign(store="1"), sales().assign(store="01"), suffix="csv")
    assert as_frame(data).store.unique().tolist() == ["1", "01"]


def test_ids_saved_as_floats_in_one_text_file_are_the_same_tasks(read):
    data = read(sales().assign(store="7"), sales().assign(store="7.0"), suffix="csv")
    assert as_frame(data).store.unique().tolist() == [7]


def test_a_header_in_another_case_is_the_same_column(read):
    frames = [sales(seed=0), sales(seed=1)]
    shouted = frames[1].rename(columns=lambda name: name.upper().replace("_", " "))
    assert_same_rows(read(frames[0], shouted, suffix="csv"), pd.concat(frames))


def test_a_day_without_rows_changes_nothing(read):
    assert_same_rows(read(sales(), sales()[:0], suffix="csv"), sales())


@pytest.mark.parametrize("ids", [["01", "1", "a/b c"], [3, 20, 2**53 + 1]])
def test_hive_partition_keys_are_columns(tmp_path, ids):
    frame = sales().assign(store=np.resize(ids, 60), row=range(60))
    pq.write_to_dataset(pa.table(frame), tmp_path / "sales", ["store", "region"])
    (tmp_path / "sales" / "_SUCCESS").touch()
    for location in ("sales", "sales/*/*/*.parquet", "sales/**/*.parquet", "sales/store=*"):
        found = as_frame(Dataset.from_files(tmp_path / location, **ROLES)).sort_values("row")
        assert found.store.tolist() == frame.store.tolist()
        assert found.region.tolist() == frame.region.tolist()


def test_row_groups_become_parts_and_a_huge_one_streams(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "BLOCK_BYTES", 1000)
    sales().to_parquet(tmp_path / "a.parquet", row_group_size=7)
    sales().sample(frac=1, random_state=0).to_parquet(tmp_path / "b.parquet")
    data = Dataset.from_files(tmp_path, **ROLES)
    assert [part.rows for part in data.parts] == [14, 14, 14, 18, 60]
    assert [len(block) for block in data.parts[-1].read()] == [20, 20, 20]
    assert_same_rows(data, pd.concat([sales(), sales().sample(frac=1, random_state=0)]))


def test_each_listing_is_fresh_and_takes_each_file_once(tmp_path):
    sales().to_parquet(tmp_path / "a[1].parquet")
    (tmp_path / "README.txt").write_text("notes")
    assert Dataset.from_files([tmp_path, tmp_path / "a[1].parquet"], **ROLES).n_rows == 60
    sales().to_csv(tmp_path / "b.csv", index=False)
    assert_same_rows(Dataset.from_files(tmp_path, **ROLES), pd.concat([sales()] * 2))
    with pytest.raises(StorageError, match=r"no data at .*\.tsv"):
        Dataset.from_files(tmp_path / "*.tsv", **ROLES)


def test_a_file_that_changes_after_listing_is_detected(tmp_path):
    sales(seed=0).to_parquet(path := tmp_path / "a.parquet")
    data = Dataset.from_files(path, **ROLES)
    sales(seed=1).to_parquet(path)
    with pytest.raises(FileChangedError, match=r"a\.parquet"):
        as_frame(data)


def test_small_files_are_opened_once_however_often_they_are_read(tmp_path, monkeypatch):
    days = [sales(), sales(seed=1).assign(visits=0.5)]
    for number, frame in enumerate(days):
        frame.to_parquet(tmp_path / f"{number}.parquet")
    opened, real = [], pa.OSFile
    monkeypatch.setattr(pa, "OSFile", lambda path: opened.append(path) or real(path))
    data = Dataset.from_files(tmp_path, **ROLES)
    for _ in range(2):
        assert_same_rows(data, pd.concat(days))
    assert sorted(opened) == sorted(map(str, tmp_path.iterdir()))


def test_a_small_file_of_very_many_rows_is_not_held(tmp_path):
    pq.write_table(pa.table({"store": [1] * 10**6, "units": [1.0] * 10**6}), tmp_path / "a.parquet")
    before = pa.total_allocated_bytes()
    data = Dataset.from_files(tmp_path, **ROLES)
    assert pa.total_allocated_bytes() - before < 10**6
    assert sum(map(len, data.blocks())) == 10**6


def test_a_file_still_being_written_is_named(tmp_path):
    sales().to_parquet(path := tmp_path / "a.parquet")
    os.truncate(path, 500)
    with pytest.raises(DataError, match=r"a\.parquet cannot be read as parquet"):
        Dataset.from_files(tmp_path, **ROLES)


@pytest.mark.parametrize("zero_based", [False, True])
@pytest.mark.parametrize("small_bytes", [0, 10**6])
def test_svmlight_stays_sparse_with_qid_as_the_task(tmp_path, monkeypatch, zero_based, small_bytes):
    monkeypatch.setattr(pieces, "SMALL_BYTES", small_bytes)
    monkeypatch.setattr(pieces, "RANGE_BYTES", 700)
    rng = np.random.default_rng(0)
    dense = rng.integers(1, 9, (80, 12)) * (rng.random((80, 12)) < 0.3)
    dense[:40, [0, 10, 11]] = 0
    y, task = rng.integers(1, 3, 80), rng.integers(0, 3, 80)
    (folder := tmp_path / "in").mkdir()
    for name, opener, rows in [("a.svm", open, slice(40)), ("b.svm.gz", gzip.open, slice(40, 80))]:
        with opener(folder / name, "wb") as file:
            dump_svmlight_file(
                dense[rows], y[rows], file, zero_based=zero_based, query_id=task[rows]
            )
        stored = ingest(folder, tmp_path / "store")
    arrays = Dataset.from_arrays(dense, y, task)
    expected = MultiTaskPSVC(nu=1, lam=1).fit(arrays)
    for data in (Dataset.from_files(folder), stored):
        assert sp.issparse(next(iter(data.parts[0].read())).X)
        model = MultiTaskPSVC(nu=1, lam=1).fit(data)
        np.testing.assert_allclose(model.coef_, expected.coef_, atol=1e-9)
        np.testing.assert_array_equal(model.predict(data), expected.predict(arrays))


def test_a_model_from_csv_scores_the_same_rows_as_a_frame_and_as_parquet(shared_data, tmp_path):
    roles, frame = {"task": "school", "target": "score"}, pd.read_csv(shared_data / "school.csv")
    frame.to_parquet(tmp_path / "school.parquet")
    model = MultiTaskPSVR().fit(Dataset.from_files(shared_data / "school.csv", **roles))
    scores = model.predict(Dataset.from_files(tmp_path / "school.parquet", **roles)).compute()
    np.testing.assert_array_equal(scores, model.predict(frame))
    assert np.corrcoef(scores, frame.score)[0, 1] > 0.6
