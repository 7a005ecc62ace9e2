"""A Delta table is its current rows, which `deltalake` itself gives as the oracle."""

import base64
import json
import struct
import sys

import numpy as np
import pandas as pd
import pytest
from deltalake import DeltaTable, write_deltalake

from mtl_dask import Dataset, MultiTaskPSVR, ingest
from mtl_dask.errors import DataError, SettingsError, StorageError
from tests import nights
from tests.files import as_frame, sales

ROLES = {"task": "store", "target": "units"}


def assert_rows(source, expected):
    def ordered(frame):
        return frame[sorted(frame)].sort_values(["units", "visits"], ignore_index=True)

    assert source.n_rows == len(expected)
    pd.testing.assert_frame_equal(ordered(as_frame(source)), ordered(expected), check_dtype=False)


def commit(table, *actions):
    version = DeltaTable(table).version() + 1
    (table / f"_delta_log/{version:020}.json").write_text("\n".join(map(json.dumps, actions)))


def logged(table, kind):
    lines = (table / f"_delta_log/{0:020}.json").read_text().splitlines()
    return next(action[kind] for action in map(json.loads, lines) if kind in action)


@pytest.mark.parametrize("place", ["disk", "s3"])
def test_fit_and_ingest_follow_overwrites_deletes_and_compaction(place, tmp_path, request):
    table, store, options, theirs = str(tmp_path / "sales"), tmp_path / "store", {}, None
    if place == "s3":
        table = request.getfixturevalue("s3_url") + "/sales"
        options = request.getfixturevalue("s3_options")
        theirs = {k: v for k, v in options.items() if k != "client_options"}

    def check():
        current = DeltaTable(table, storage_options=theirs).to_pandas(engine="datafusion")
        assert_rows(Dataset.from_files(table, **ROLES, storage_options=options), current)
        assert_rows(ingest(table, store, **ROLES, storage_options=options), current)

    def write(frame, mode):
        write_deltalake(table, frame, mode=mode, partition_by="region", storage_options=theirs)

    write(sales().assign(units=lambda rows: 100 * rows.units), "error")
    check()
    write(sales(), "overwrite")
    write(sales(seed=1), "append")
    check()
    DeltaTable(table, storage_options=theirs).delete("visits < 10")
    DeltaTable(table, storage_options=theirs).optimize.compact()
    check()


def test_partitions_keep_their_types_and_can_be_read_alone(tmp_path, client, monkeypatch):
    monkeypatch.setattr("mtl_dask.io.formats.pieces.SMALL_BYTES", 0)
    frame = sales().assign(
        store=lambda rows: rows.store.map({1: "01", 2: "1", 3: "a b/%", 4: "NA"})
    )
    for rows in (frame.assign(units=0.0), frame):
        write_deltalake(tmp_path / "t", rows, mode="overwrite", partition_by="store")
    model = MultiTaskPSVR(nu=1, lam=1).fit(Dataset.from_files(tmp_path, **ROLES))
    expected = MultiTaskPSVR("store", nu=1, lam=1).fit(frame.drop(columns="units"), frame.units)
    assert model.tasks_.tolist() == ["01", "1", "NA", "a b/%"]
    np.testing.assert_allclose(model.predict(frame), expected.predict(frame), atol=1e-6)
    for part in ("t/store=01", "t/store=01/*.parquet", "*/store=0*/*"):
        assert_rows(Dataset.from_files(tmp_path / part, **ROLES), frame[frame.store == "01"])
    assert_rows(Dataset.from_files(tmp_path / "t/**/*.parquet", **ROLES), frame)


def test_added_and_renamed_columns_are_followed(tmp_path):
    write_deltalake(plain := tmp_path / "plain", sales())
    write_deltalake(plain, sales(seed=1).assign(extra=1.5), mode="append", schema_mode="merge")
    assert_rows(
        Dataset.from_files(plain, **ROLES), DeltaTable(plain).to_pandas(engine="datafusion")
    )

    mapped, by_name = tmp_path / "mapped", {"delta.columnMapping.mode": "name"}
    write_deltalake(mapped, sales(), configuration=by_name, partition_by="store")
    assert_rows(ingest(mapped, tmp_path / "store", **ROLES), sales())
    metadata = logged(mapped, "metaData")
    renamed = metadata["schemaString"].replace('"unit_price"', '"price"')
    commit(mapped, {"metaData": metadata | {"schemaString": renamed}})
    expected = sales().rename(columns={"unit_price": "price"})
    assert_rows(ingest(mapped, tmp_path / "store", **ROLES), expected)


def test_a_folder_is_taken_as_it_is_named(tmp_path):
    write_deltalake(tmp_path / "t", sales())
    table = (tmp_path / "t").rename(tmp_path / "run #2 100%25")
    assert_rows(Dataset.from_files(table, **ROLES), sales())


def test_sparks_timestamps_are_in_utc(tmp_path):
    frame = sales().assign(day=lambda rows: rows.day.dt.tz_localize("UTC"))
    write_deltalake(table := tmp_path / "t", frame)
    add, spark = logged(table, "add"), table / "spark.parquet"
    frame.to_parquet(spark, use_deprecated_int96_timestamps=True, store_schema=False)
    commit(table, {"add": add | {"path": spark.name, "size": spark.stat().st_size}})
    data = Dataset.from_files(table, **ROLES)
    assert data.schema.zones == (("day", "UTC"),)
    assert_rows(data, pd.concat([sales()] * 2))


def inline_deletion_vector(rows):
    """As the protocol lays it out: a 64-bit Roaring bitmap of one array container, in Z85."""
    bitmap = struct.pack("<IQIIIHHI", 1681511377, 1, 0, 12346, 1, 0, len(rows) - 1, 16)
    bitmap += struct.pack(f"<{len(rows)}H", *rows)
    digits, lower = "0123456789", "abcdefghijklmnopqrstuvwxyz"
    z85 = str.maketrans(
        digits + lower.upper() + lower + "!#$%&()*+-;<=>?@^_`{|}~",
        digits + lower + lower.upper() + ".-:+=^!/*?&<>()[]{}@%$#",
    )
    text = base64.b85encode(bitmap, pad=True).decode().translate(z85)
    sizes = {"sizeInBytes": len(bitmap), "cardinality": len(rows)}
    return {"storageType": "i", "pathOrInlineDv": text, **sizes}


def test_rows_in_a_deletion_vector_are_left_out_and_the_others_keep_their_numbers(tmp_path):
    table, store, gone = tmp_path / "t", tmp_path / "store", [0, 7, 8, 40]
    write_deltalake(table, sales(), configuration={"delta.enableDeletionVectors": "true"})
    assert ingest(table, store, **ROLES).n_rows == 60
    add = logged(table, "add")
    remove = {"path": add["path"], "dataChange": True, "deletionTimestamp": 1}
    commit(
        table, {"remove": remove}, {"add": add | {"deletionVector": inline_deletion_vector(gone)}}
    )
    for data in (Dataset.from_files(table, **ROLES), ingest(table, store, **ROLES)):
        assert_rows(data, sales().drop(gone))
        (block,) = data.blocks()
        assert block.origin == str(table / add["path"])
        assert list(block.positions) == sales().drop(gone).index.tolist()


def test_a_nightly_run_reads_the_current_rows_and_records_the_version(tmp_path):
    chain, table = nights.Chain(tmp_path, {"source": "table"}), tmp_path / "table"
    write_deltalake(table, nights.sales(0).assign(units=1e3))
    write_deltalake(table, nights.sales(0), mode="overwrite")
    assert chain.run(0).rows == 400
    write_deltalake(table, nights.sales(1), mode="append")
    record = chain.run(1)
    assert (record.rows, len(record.files["added"]), record.champion) == (800, 1, 2)
    versions = chain.registry.versions().values()
    lineages = [chain.registry.lineage(version)["tables"] for version in versions]
    assert lineages == [{str(table): 1}, {str(table): 2}]


def test_a_table_that_cannot_be_read_says_why(tmp_path, monkeypatch):
    write_deltalake(table := tmp_path / "t", sales().drop(columns="day"))
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "deltalake", None)
        with pytest.raises(SettingsError, match=r"install 'mtl-dask\[delta\]'"):
            Dataset.from_files(table, **ROLES)
    (table / logged(table, "add")["path"]).unlink()
    with pytest.raises(StorageError, match=r"missing .* version 0 of its Delta table"):
        Dataset.from_files(table, **ROLES)
    features = dict.fromkeys(("readerFeatures", "writerFeatures"), ("fromTheFuture",))
    commit(table, {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **features}})
    with pytest.raises(DataError, match=r"Delta table .*fromTheFuture"):
        Dataset.from_files(table, **ROLES)


@pytest.mark.parametrize(
    ("log", "name"),
    [
        ("metadata/v1.metadata.json", "Iceberg"),
        (".hoodie/hoodie.properties", "Hudi"),
        ("_spark_metadata/0", "Spark stream"),
    ],
)
@pytest.mark.parametrize("location", ["", "t", "t/data", "t/data/day=1", "t/**/*.parquet"])
def test_other_folders_with_a_log_are_refused_by_name(tmp_path, log, name, location):
    for path in (tmp_path / "t" / log, data := tmp_path / "t/data/day=1/a.parquet"):
        path.parent.mkdir(parents=True)
        path.write_text("{}")
    sales().to_parquet(data)
    with pytest.raises(DataError, match=f"/t is .*{name}"):
        Dataset.from_files(tmp_path / location, **ROLES)
