"""What a scan asks of the scheduler, however many chunks there are."""

import pickle
import threading
import time

import dask.config
import pytest
import zarr
from dask.tokenize import tokenize

from mtl_dask import Dataset
from mtl_dask.engine.scan import RUN_BYTES, add_reduction, plan_runs, run_graph, scan
from mtl_dask.engine.source import Part, Source


class Cluster:
    def __init__(self, workers):
        self.nthreads = lambda: dict.fromkeys(range(workers), 4)


class Untouchable:
    """Stands for a part, and fails whoever hashes or unpickles it."""

    nbytes = 1

    def __dask_tokenize__(self):
        raise AssertionError("hashed")

    def __reduce__(self):
        return pytest.fail, ("unpickled",)


def test_the_graph_of_100_000_chunks_is_small(tmp_path):
    group, height = zarr.open_group(tmp_path, mode="w"), 2**16
    for name, columns in {"X": (64,), "y": (), "task": ()}.items():
        shape, chunks = (100_000 * height, *columns), (height, *columns)
        group.create_array(name, shape=shape, chunks=chunks, dtype="f4" if name != "task" else "i4")
    source = Dataset.open(tmp_path)
    runs = plan_runs(source, Cluster(16))
    graph, keys = run_graph(source, runs, list)
    add_reduction(graph, keys, sum)

    assert [part for run in runs for part in run] == list(source.parts)
    assert len(source.parts) == 100_000
    assert max(sum(part.nbytes for part in run) for run in runs) <= RUN_BYTES
    assert len(graph) < 1_200
    assert len(pickle.dumps(graph)) < 2**20


def test_parts_are_neither_hashed_nor_opened_on_their_way_to_the_workers():
    graph, _ = run_graph(Source(None, []), [[Untouchable()]], list)
    assert tokenize(graph) != tokenize(graph)
    assert pickle.loads(pickle.dumps(graph)).keys() == graph.keys()


def test_the_other_threads_stop_reading_after_an_error():
    failed, read = threading.Event(), []

    def fail():
        raise ValueError("bad data")

    def read_slowly():
        read.append(failed.wait(60))
        return []

    source = Source(None, [Part(fail, 100), *[Part(read_slowly, 1)] * 100])
    with dask.config.set(num_workers=2), pytest.raises(ValueError, match="bad data"):
        scan(source, list, list)
    failed.set()
    time.sleep(0.2)
    assert len(read) <= 1
