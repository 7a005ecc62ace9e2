"""Ingest and batch scoring, against plain reading and writing of the same bytes."""

import os
import shutil
import time
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import zarr
from zarr.codecs import Crc32cCodec

from benchmarks.harness import Comparison, case
from benchmarks.workloads import MANY, TALL, Workload, local_cluster
from mtl_dask import Dataset, MultiTaskPSVR, ingest
from mtl_dask.core.threads import thread_map
from mtl_dask.io.scoring import score_files
from mtl_dask.storage.folder import Folder

ROLES = {"task": "task", "target": "y"}


def as_table(X, y, task):
    return pa.table({f"x{j}": column for j, column in enumerate(X.T)} | {"y": y, "task": task})


def parquet_files(workload, folder, plain=True):
    """One file for each chunk. Plain ones, without pyarrow's dictionaries, are fastest to read."""
    folder = folder / f"{workload.name}-{workload.rows}-{'parquet' if plain else 'default-parquet'}"
    chunk = workload.chunks()
    folder.mkdir(exist_ok=True)

    def write(start):
        if not (path := folder / f"{start:010}.parquet").exists():
            pq.write_table(as_table(*chunk(start)), path, use_dictionary=not plain)
        return path

    return folder, thread_map(write, range(0, workload.rows, workload.chunk_rows))


def read(path, columns=None):
    return pq.ParquetFile(path).read(columns, use_threads=False)


def fresh(settings, work):
    """The median time of work that writes a new folder, leaving out the removal of the last."""
    times, out = [], settings.data / "written"
    for _ in range(settings.repeats + 1):
        shutil.rmtree(out, ignore_errors=True)
        os.sync()
        start = time.perf_counter()
        result = work(out)
        times.append(time.perf_counter() - start)
    return np.median(times[1:]), result


def copy_to_zarr(workload, paths, durable, out):
    group, rows = zarr.open_group(out, mode="w"), workload.chunk_rows
    arrays = [
        group.create_array(
            name,
            shape=(workload.rows, *columns),
            chunks=(rows, *columns),
            dtype=dtype,
            compressors=Crc32cCodec(),
            config={"write_empty_chunks": True},
        )
        for name, columns, dtype in [
            ("X", [workload.features], "f4"),
            ("y", [], "f4"),
            ("task", [], "i4"),
        ]
    ]

    def copy(number):
        table = read(paths[number])
        X = (
            table.drop_columns(["y", "task"])
            .combine_chunks()
            .to_batches()[0]
            .to_tensor()
            .to_numpy()
        )
        for array, values in zip(arrays, (X, table["y"], table["task"]), strict=True):
            array[number * rows : number * rows + len(X)] = np.asarray(values)

    thread_map(copy, range(len(paths)))
    if durable:
        os.sync()


@case
def ingest_parquet(settings):
    for workload in (TALL, MANY):
        workload = workload.sized(settings.rows(workload.rows))
        folder, paths = parquet_files(workload, settings.data)
        ours, data = fresh(settings, partial(ingest, folder, **ROLES))
        assert data.n_rows == workload.rows
        for durable, note in [(True, "both wait for the disk"), (False, "only ours waits for it")]:
            theirs, _ = fresh(settings, partial(copy_to_zarr, workload, paths, durable))
            peer = "pyarrow read, zarr write" + ", sync" * durable
            yield Comparison(f"Ingest, {workload}", peer, ours, theirs, within=1.5, note=note)


@case
def batch_scoring(settings):
    for workload in (TALL, MANY):
        workload = workload.sized(settings.rows(workload.rows))
        yield _zarr_scoring(settings, workload)
        for plain in (False, True):
            yield _scoring(settings, workload, plain)


def _zarr_scoring(settings, workload):
    path, out = workload.zarr(settings.data), settings.data / "scores.parquet"
    model, group = (
        MultiTaskPSVR(nu=1, lam=1).fit(Dataset.open(path)),
        zarr.open_group(path, mode="r"),
    )
    ours, _ = settings.time(lambda: score_files(model.model_, [path], Folder.at(out)))
    scores, rows, arrays = pq.read_table(out), workload.chunk_rows, (group["X"], group["task"])
    np.testing.assert_allclose(scores["prediction"], model.predict(Dataset.open(path)))

    def read_and_write():
        thread_map(lambda i: [len(a[i : i + rows]) for a in arrays], range(0, workload.rows, rows))
        pq.write_table(scores, out, use_dictionary=["task"])

    theirs, _ = settings.time(read_and_write)
    work = f"Batch scoring, {workload}, zarr"
    return Comparison(work, "zarr read, pyarrow write", ours, theirs, within=1.3)


def _scoring(settings, workload, plain):
    folder, paths = parquet_files(workload, settings.data, plain)
    model, out = MultiTaskPSVR(nu=1, lam=1), settings.data / "scores.parquet"
    model.fit(Dataset.from_files(folder, **ROLES))
    ours, _ = settings.time(lambda: score_files(model.model_, [folder], Folder.at(out)))
    scores, first = pq.read_table(out), read(paths[0]).to_pandas()
    np.testing.assert_allclose(scores["prediction"][: len(first)], model.predict(first))

    def read_and_write():
        thread_map(
            lambda path: read(path, model.model_.schema.for_scoring().columns).num_rows, paths
        )
        pq.write_table(scores, out, use_dictionary=["task"])

    theirs, _ = settings.time(read_and_write)
    work = f"Batch scoring, {workload}, {'plain' if plain else 'default'} Parquet"
    return Comparison(work, "pyarrow read and write", ours, theirs, within=1.3)


@case
def read_csv(settings):
    workload = MANY.sized(settings.rows(2_000_000))
    if not (path := settings.data / f"many-{workload.rows}.csv").exists():
        pyarrow.csv.write_csv(as_table(*workload.arrays()), path)
    model = MultiTaskPSVR(nu=1, lam=1)
    ours, _ = settings.time(lambda: model.fit(Dataset.from_files(path, **ROLES)))
    theirs, _ = settings.time(lambda: pyarrow.csv.read_csv(path).num_rows)
    yield Comparison(
        f"Fit from CSV, {workload}", "pyarrow reading it into RAM", ours, theirs, within=2
    )


@case
def small_files(settings):
    (folder := settings.data / "small-files").mkdir(exist_ok=True)
    table, files = as_table(*Workload("", 200_000, 16, 10).arrays()), settings.rows(1000)
    for number in range(files):
        pq.write_table(table.slice(200 * number % len(table), 200), folder / f"{number}.parquet")
    model = MultiTaskPSVR(nu=1, lam=1)
    ours, _ = settings.time(lambda: model.fit(Dataset.from_files(folder, **ROLES)))
    theirs, _ = settings.time(lambda: pq.read_table(folder).num_rows)
    work = f"Fit from {files:,} Parquet files of 200 rows"
    yield Comparison(work, "pyarrow reading them into RAM", ours, theirs, within=1.5)


@case
def read_delta(settings):
    from deltalake import DeltaTable, write_deltalake

    workload = MANY.sized(settings.rows(2_000_000))
    if not (path := settings.data / f"many-{workload.rows}-delta").exists():
        table = as_table(*workload.arrays())
        table = table.append_column("day", pa.array(np.arange(len(table)) % 200))
        write_deltalake(path, table, partition_by="day")
    model = MultiTaskPSVR(nu=1, lam=1)
    ours, _ = settings.time(lambda: model.fit(Dataset.from_files(path, **ROLES)))
    theirs, _ = settings.time(lambda: pa.table(DeltaTable(path).scan()).num_rows)
    work = f"Fit from a Delta table of 200 partitions, {workload}"
    yield Comparison(work, "deltalake reading it into RAM", ours, theirs)


@case(slow=True)
def ingest_10_gb_parquet(settings):
    workload = TALL.sized(settings.rows(38_000_000))
    folder, _ = parquet_files(workload, settings.data)
    yield _within_memory(settings, f"{workload}, Parquet", folder, workload.rows)


@case(slow=True)
def ingest_10_gb_csv(settings):
    table, path = as_table(*TALL.chunks()(0)), settings.data / "large.csv"
    body, copies = pa.BufferOutputStream(), settings.rows(220)
    pyarrow.csv.write_csv(table, body, pyarrow.csv.WriteOptions(include_header=False))
    with path.open("wb") as file:
        file.writelines([",".join(table.column_names).encode(), b"\n", *[body.getvalue()] * copies])
    work = f"one CSV file of {path.stat().st_size / 1e9:.1f} GB"
    yield _within_memory(settings, work, path, copies * len(table))
    path.unlink()


def _within_memory(settings, work, source, rows):
    """The peak resident memory of two workers, each limited to 1 GiB."""
    with local_cluster(workers=2, memory_limit="1 GiB") as client:
        workers, start = client.run(os.getpid), time.perf_counter()
        assert ingest(source, settings.data / "large", **ROLES).n_rows == rows
        note = f"{time.perf_counter() - start:.0f} s, no worker restarted"
        assert client.run(os.getpid) == workers
        peak = max(client.run(_peak_gib).values())
    shutil.rmtree(settings.data / "large")
    return Comparison(
        f"Ingest, {work}", "a worker's limit", peak, 1, within=1, unit="GiB", note=note
    )


def _peak_gib():
    # Unlike getrusage, this does not start from the parent's peak.
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 2**20
