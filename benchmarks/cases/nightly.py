"""One new day in a 90-day window, against the same run in an empty work directory."""

import shutil
import statistics
import time
from datetime import date, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness import Comparison, case
from benchmarks.workloads import Workload
from mtl_dask.pipeline.loading import build_pipeline
from mtl_dask.pipeline.opening import open_model
from mtl_dask.pipeline.runner import run_pipeline

DAYS, DAILY_ROWS = 90, 200_000


def day(number):
    return date(2024, 1, 1) + timedelta(number)


def write_day(folder, number, rows):
    if (path := folder / f"{day(number)}.parquet").exists():
        return path
    slopes, rng = Workload("tall", rows, 64, 200).slopes(), np.random.default_rng([2, number])
    X, task = rng.standard_normal((64, rows), np.float32), rng.integers(200, size=rows)
    y = np.einsum("ji,ij->i", X, slopes[task]) + rng.standard_normal(rows, np.float32)
    columns = {"day": pa.repeat(day(number), rows), "task": task, "y": y}
    table = pa.table(columns | {f"x{j}": column for j, column in enumerate(X)})
    pq.write_table(table, path, use_dictionary=False)
    return path


@case(slow=True)
def nightly(settings):
    yield from nights_of(settings, "psvr", tolerance=1e-8)


@case(slow=True)
def nightly_default(settings):
    # Its variances set out from the champion's, and stop at a looser tolerance.
    yield from nights_of(settings, "regressor", tolerance=1e-3)


def nights_of(settings, model, tolerance):
    rows = settings.rows(DAILY_ROWS)
    (folder := settings.data / f"nightly-{rows}").mkdir(exist_ok=True)
    # One night pays for imports and JIT.
    last = DAYS + settings.repeats
    files = [str(write_day(folder, number, rows)) for number in range(last + 1)]

    def run(workdir, number):
        source = files[number - DAYS + 1 : number + 1]
        data = {"source": source, "task": "task", "target": "y", "time": "day", "settle_seconds": 0}
        fields = {
            "name": "nightly",
            "data": data,
            "window": {"days": DAYS},
            "model": {"type": model},
        }
        start = time.perf_counter()
        record = run_pipeline(build_pipeline(fields | {"workdir": workdir}), as_of=day(number))
        assert record.outcome == "promoted"
        return time.perf_counter() - start, record

    work = folder / "work"
    shutil.rmtree(work, ignore_errors=True)
    nights = [run(str(work), number) for number in range(DAYS - 1, last + 1)][2:]
    ours = open_model(str(work))[0]
    shutil.rmtree(work)
    theirs, whole = run(str(work), last)
    np.testing.assert_allclose(
        ours.coefficients.slopes, open_model(str(work))[0].coefficients.slopes, atol=tolerance
    )
    shutil.rmtree(work)

    work, stages = f"Nightly run, {rows:,} new rows", nights[-1][1].seconds
    note = ", ".join(f"{stage} {seconds:.2f}" for stage, seconds in stages.items())
    note += f"; at most {max(record.rows_accumulated for _, record in nights):,} rows accumulated"
    median = statistics.median(seconds for seconds, _ in nights)
    yield Comparison(work, "from scratch", median, theirs, faster=20, note=note)
    median = statistics.median(seconds - record.seconds["report"] for seconds, record in nights)
    theirs -= whole.seconds["report"]
    yield Comparison(f"{work}, less the report", "from scratch", median, theirs)
