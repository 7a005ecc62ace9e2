"""The memory that `run --dry-run` projects, beside the peak of the run itself."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pyarrow.parquet as pq

from benchmarks.cases.files import as_table
from benchmarks.harness import Comparison, case
from benchmarks.workloads import Workload
from mtl_dask.pipeline.loading import load_pipeline
from mtl_dask.pipeline.preview import preview

#: Unlike getrusage, VmHWM does not start from the parent's peak.
RUN = """
import atexit, pathlib, mtl_dask.cli.app
atexit.register(lambda: print(pathlib.Path("/proc/self/status").read_text()))
mtl_dask.cli.app.main()
"""
RUNS = [
    (Workload("small", 5000, 20, 50), {}),
    (Workload("tall", 3_000_000, 10, 500), {"type": "psvr"}),
    (Workload("many", 1_000_000, 24, 30_000), {"type": "psvr"}),
    (Workload("many", 1_000_000, 24, 30_000), {}),
    (Workload("nested", 1_500_000, 8, 150_000), {"groups": ["region"]}),
    (Workload("crossed", 1_000_000, 8, 20_000), {"groups": ["item"]}),
]


@case(slow=True)
def dry_run(settings):
    rows, file, work = (settings.data / name for name in ("rows.parquet", "run.yaml", "work"))
    for workload, model in RUNS:
        workload, rng = workload.sized(settings.rows(workload.rows)), np.random.default_rng(0)
        X, y, task = workload.arrays()
        groups = {"region": task % 100, "item": rng.integers(10_000, size=len(y))}
        y = y + sum(rng.normal(size=10_000)[groups[name]] for name in model.get("groups", ()))
        table = as_table(X, y, task)
        for name in model.get("groups", ()):
            table = table.append_column(name, [groups[name]])
        pq.write_table(table, rows, row_group_size=100_000)
        data = {"source": str(rows), "task": "task", "target": "y", "settle_seconds": 0}
        fields = {"name": "memory", "data": data, "model": model, "workdir": str(work)}
        file.write_text(json.dumps(fields))
        shutil.rmtree(work, ignore_errors=True)
        projected = preview(load_pipeline(file), None).memory
        status = subprocess.check_output([sys.executable, "-c", RUN, "run", file], text=True)
        peak = int(status.split("VmHWM:")[1].split()[0]) * 1024
        name = f"`--dry-run`, {workload}, {model.get('type', 'default')}"
        yield Comparison(name, "the run's peak", projected / 2**20, peak / 2**20, unit="MiB")
