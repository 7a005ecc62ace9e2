"""More rows than memory, and more tasks than one worker can hold."""

import os
import shutil
import time
from functools import partial

import numpy as np

from benchmarks import peers
from benchmarks.harness import Comparison, case
from benchmarks.workloads import HUGE, MILLION, TALL, local_cluster
from mtl_dask import Dataset, MultiTaskPSVR
from mtl_dask.core.threads import thread_count, thread_map


def forget(path):
    """Drop a folder's files from the page cache, and return them."""
    os.sync()
    files = sorted(file for file in path.rglob("*") if file.is_file())
    for file in files:
        with file.open("rb") as stream:
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return files


def worker_state(dask_worker):
    import resource

    spilled = sum(
        value
        for key, value in dask_worker.data.cumulative_metrics.items()
        if key == ("disk-write", "bytes")
    )
    return os.getpid(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, spilled


def watched_fit(workload, path, memory_limit, estimator):
    """The seconds that one fit takes on two workers, and how they fared."""
    with local_cluster(workers=2, memory_limit=memory_limit) as client:
        MultiTaskPSVR().fit(Dataset.open(workload.sized(1e5).zarr(path.parent)))
        before, start = client.run(worker_state), time.perf_counter()
        estimator.fit(Dataset.open(path))
        seconds, after = time.perf_counter() - start, client.run(worker_state)
    restarts = len({state[0] for state in after.values()} - {state[0] for state in before.values()})
    _, peaks, spilled = zip(*after.values(), strict=True)
    error = np.sqrt(np.mean((estimator.coef_ - workload.slopes()[estimator.tasks_]) ** 2))
    return seconds, (
        f"{len(estimator.tasks_):,} tasks, slope error {error:.4f}; workers of {memory_limit} "
        f"peaked at {max(peaks):.0f} MiB, spilled {sum(spilled):.0f} bytes, "
        f"restarted {restarts} times"
    )


@case(slow=True)
def huge(settings):
    workload = HUGE.sized(settings.rows(HUGE.rows))
    path = workload.zarr(settings.data)
    try:
        files = forget(path)
        once = partial(settings.time, repeats=1, warm_up=False)
        reading, _ = once(partial(thread_map, lambda file: len(file.read_bytes()), files))
        forget(path)
        floor, _ = once(partial(peers.floor, path))
        forget(path)
        ours, note = watched_fit(workload, path, "1 GiB", MultiTaskPSVR())
    finally:
        shutil.rmtree(path)
    yield Comparison(f"{workload}, cold", "cold floor", ours, floor, within=1.25)
    yield Comparison(
        f"{workload}, cold", "reading the files, cold", ours, reading, within=1.3, note=note
    )


@case(slow=True)
def million(settings):
    workload = MILLION.sized(settings.rows(MILLION.rows))
    path = workload.zarr(settings.data)
    ours, note = watched_fit(workload, path, "2 GiB", MultiTaskPSVR())
    floor, _ = settings.time(partial(peers.floor, path), repeats=1)
    yield Comparison(f"{workload}, variances learned", "floor", ours, floor, note=note)


@case(slow=True)
def all_cores(settings):
    path, times = TALL.sized(settings.rows(20e6)).zarr(settings.data), []
    for workers in (thread_count(), 1):
        with local_cluster(workers):
            times.append(
                settings.time(lambda: MultiTaskPSVR(nu=1, lam=1).fit(Dataset.open(path)))[0]
            )
    yield Comparison(
        f"{thread_count()} workers", "one worker", *times, faster=0.75 * thread_count()
    )
