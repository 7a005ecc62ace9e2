"""A Delta table is its current rows, which `deltalake` itself gives as the oracle."""

import base64
import json
import struct
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, Field, Schema, convert_to_deltalake, write_deltalake

from mtl_dask import Dataset, MultiTaskPSVR, ingest
from mtl_dask.errors import DataError, SettingsError, StorageError
from mtl_dask.storage.folder import Folder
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
    assert_rows(Dataset.from_files(plain, **ROLES), current_rows(plain))

    mapped, by_name = tmp_path / "mapped", {"delta.columnMapping.mode": "name"}
    write_deltalake(mapped, sales(), configuration=by_name, partition_by="store")
    assert_rows(ingest(mapped, tmp_path / "store", **ROLES), sales())
    rename(mapped, "unit_price", "price")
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
    delete_by_vector(table, add, gone)
    for data in (Dataset.from_files(table, **ROLES), ingest(table, store, **ROLES)):
        assert_rows(data, sales().drop(gone))
        (block,) = data.blocks()
        assert block.origin == str(table / add["path"])
        assert list(block.positions) == sales().drop(gone).index.tolist()


def current_rows(table):
    return DeltaTable(table).to_pandas(engine="datafusion")


def live_files(table):
    """The add actions that no later commit has undone."""
    adds = {}
    for entry in sorted(table.glob("_delta_log/*.json")):
        actions = [json.loads(line) for line in entry.read_text().splitlines()]
        for action in actions:
            if "remove" in action:
                del adds[action["remove"]["path"]]
        adds |= {action["add"]["path"]: action["add"] for action in actions if "add" in action}
    return list(adds.values())


def delete_by_vector(table, add, rows):
    remove = {"path": add["path"], "dataChange": True, "deletionTimestamp": 1}
    remove["deletionVector"] = add.get("deletionVector")
    commit(
        table, {"remove": remove}, {"add": add | {"deletionVector": inline_deletion_vector(rows)}}
    )


def rename(table, old, new):
    metadata = logged(table, "metaData")
    schema = json.loads(metadata["schemaString"])
    next(field for field in schema["fields"] if field["name"] == old)["name"] = new
    commit(table, {"metaData": metadata | {"schemaString": json.dumps(schema)}})


@pytest.mark.parametrize("partitions", [[], ["region"], ["region", "store"]], ids=len)
@pytest.mark.parametrize("mapping", ["none", "name", "id"])
def test_random_histories_give_the_rows_that_deltalake_gives(tmp_path, mapping, partitions):
    rng = np.random.default_rng([len(partitions), *mapping.encode()])
    table, store = tmp_path / "a b%" / "t", tmp_path / "store"
    configuration = {"delta.enableDeletionVectors": "true", "delta.columnMapping.mode": mapping}
    write_deltalake(table, sales(), partition_by=partitions, configuration=configuration)

    def append():
        rows = sales(seed=rng.integers(1, 2**32))
        if "price" in current_rows(table):
            rows = rows.rename(columns={"unit_price": "price"})
        write_deltalake(table, rows, mode="append")

    def delete_some_rows_of_a_file():
        counted = [(json.loads(add["stats"])["numRecords"], add) for add in live_files(table)]
        count, add = max(counted, key=lambda pair: pair[0])
        delete_by_vector(table, add, np.unique(rng.integers(count, size=3)).tolist())

    changes = [
        append,
        append,
        delete_some_rows_of_a_file,
        delete_some_rows_of_a_file,
        lambda: DeltaTable(table).delete(f"visits % 7 = {rng.integers(7)}"),
        lambda: DeltaTable(table).update({"region": "'north'"}, predicate="visits > 40"),
        lambda: DeltaTable(table).optimize.compact(),
        lambda: DeltaTable(table).create_checkpoint(),
    ]
    if mapping != "none":
        changes.append(lambda: rename(table, "unit_price", "price"))
    for change in rng.permutation(changes):
        change()
        expected = current_rows(table)
        assert_rows(Dataset.from_files(table, **ROLES), expected)
        assert_rows(ingest(table, store, **ROLES), expected)
        if partitions:
            one = Dataset.from_files(table / "region=Köln", **ROLES)
            assert_rows(one, expected[expected.region == "Köln"])


@pytest.mark.parametrize("place", ["disk", "s3"])
def test_files_of_one_name_each_keep_their_own_deletion_vector(tmp_path, place, request):
    table = tmp_path / "t"
    pq.write_to_dataset(
        pa.Table.from_pandas(sales()), table, ["region"], basename_template="part-{i}.parquet"
    )
    keys = Schema([Field("region", "string")])
    convert_to_deltalake(table, partition_by=keys, partition_strategy="hive")
    features = {"readerFeatures": ["deletionVectors", "timestampNtz"]}
    features["writerFeatures"] = features["readerFeatures"]
    commit(table, {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **features}})
    for add, rows in zip(live_files(table), ([0, 1], [4], [2, 3, 5]), strict=True):
        count = (sales().region == add["partitionValues"]["region"]).sum()
        delete_by_vector(table, add | {"stats": f'{{"numRecords": {count}}}'}, rows)
    expected, location = current_rows(table), table
    assert len(expected) == 54
    if place == "s3":
        location = Folder.at(request.getfixturevalue("s3_url") + "/a b/t")
        for name in Folder.at(table).names():
            location.write(name, (table / name).read_bytes())
    assert_rows(Dataset.from_files(str(location), **ROLES), expected)


@pytest.mark.parametrize("mapping", ["none", "name"])
def test_a_partition_is_chosen_by_its_value_however_that_is_written(tmp_path, mapping):
    frame = sales().assign(day=lambda rows: rows.day.dt.floor("7D"))
    frame = frame.assign(region=frame.region.replace({"south": "a/b*", "north": None}))
    configuration = {"delta.columnMapping.mode": mapping}
    write_deltalake(
        tmp_path / "t", frame, partition_by=["store", "region", "day"], configuration=configuration
    )
    for location, chosen in {
        "t/store=02": frame.store == 2,
        "t/store=[12]/*/*/*.parquet": frame.store < 3,
        "t/*/region=a%2Fb%2A": frame.region == "a/b*",
        "t/*/region=__HIVE_DEFAULT_PARTITION__": frame.region.isna(),
        "t/**/day=2024-03-07 00%3A00%3A00": frame.day == "2024-03-07",
        "t/store=1/*/day=2024-03-*": (frame.store == 1) & (frame.day.dt.month == 3),
    }.items():
        data = Dataset.from_files(tmp_path / location, **ROLES)
        assert sorted(as_frame(data).units) == sorted(frame.units[chosen])
    with pytest.raises(StorageError, match="there is no data at"):
        Dataset.from_files(tmp_path / "t/store=one", **ROLES)


def test_columns_that_are_mapped_by_id_may_have_any_name_in_a_file(tmp_path):
    table = tmp_path / "t"
    write_deltalake(table, sales(), configuration={"delta.columnMapping.mode": "id"})
    add = logged(table, "add")
    rows = pq.read_table(table / add["path"])

    def add_file(name, fields):
        pq.write_table(pa.table(rows.columns, schema=pa.schema(fields)), table / name)
        commit(table, {"add": add | {"path": name, "size": (table / name).stat().st_size}})

    swapped = zip(rows.schema, reversed(rows.column_names), strict=True)
    add_file("swapped.parquet", [field.with_name(name) for field, name in swapped])
    assert_rows(Dataset.from_files(table, **ROLES), pd.concat([sales()] * 2))
    add_file("plain.parquet", [field.remove_metadata() for field in rows.schema])
    with pytest.raises(DataError, match=r"plain\.parquet has no field ids"):
        Dataset.from_files(table, **ROLES)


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
