"""The light scorer: one row, many rows, and from a new process to its first answer."""

import statistics
import subprocess
import sys
import time
import timeit

import numpy as np
import pandas as pd

from benchmarks.harness import Comparison, case
from mtl_dask import MultiTaskPSVR, MultiTaskRegressor
from mtl_dask.serving import Scorer

ROW = {"product": 17, "category": "tea", "store": 3, "date": "2024-03-01", "price": 2.5}
#: A child's ru_maxrss would start at its parent's.
PEAK = "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"


def sales(rows):
    rng = np.random.default_rng(0)
    product = rng.integers(200, size=rows)
    frame = pd.DataFrame(
        {
            "product": product,
            "category": np.array(["tea", "coffee", "milk", "juice", "water"])[(product + 3) % 5],
            "store": rng.integers(20, size=rows),
            "date": pd.Timestamp("2023-01-01") + pd.to_timedelta(rng.integers(500, size=rows), "D"),
            "price": rng.lognormal(1, 0.3, rows),
        }
    )
    level = rng.normal(2, 0.5, 200)[product] + rng.normal(0, 0.2, 20)[frame.store]
    return frame, rng.poisson(np.exp(level - np.log(frame.price)))


def started(settings, *programs):
    """The median seconds and megabytes of each program, run in turns."""

    def run(program):
        start = time.perf_counter()
        peak = subprocess.check_output([sys.executable, "-c", f"{program}\n{PEAK}"])
        return time.perf_counter() - start, int(peak) / 1024

    runs = [[run(program) for program in programs] for _ in range(2 * settings.repeats + 1)]
    return np.median(runs, axis=0)


def microseconds(work, calls):
    times = timeit.repeat(work, timer=time.process_time, number=calls, repeat=7)
    return statistics.median(times) / calls * 1e6


@case
def scorer(settings):
    frame, y = sales(10_000)
    terms = {"curves": ["date"], "task_curves": False, "interactions": False}
    models = {
        "linear": MultiTaskPSVR("product", nu=1.0, lam=1.0),
        "poisson": MultiTaskRegressor(
            "product",
            ["category", "store"],
            family="poisson",
            slopes=["log_price"],
            features={"derive": {"log_price": "ln(price)"}, "drop": ["price"]},
            **terms,
        ),
    }
    one, many = (
        pd.DataFrame([ROW]).astype({"date": "datetime64[us]"}),
        sales(settings.rows(10**6))[0],
    )
    arrays = {name: column.to_numpy() for name, column in many.items()}
    for name, model in models.items():
        model.fit(frame, y).save(folder := settings.data / f"scorer-{name}")
        light = Scorer.load(folder)
        np.testing.assert_allclose(light.predict(ROW), model.predict(one), rtol=1e-9)
        ours = microseconds(lambda light=light: light.predict(ROW), 2000)
        theirs = microseconds(lambda model=model: model.predict(one), 10)
        note = f"the estimator takes {theirs:,.0f} µs"
        yield Comparison(f"One row, {name}", "the target", ours, 20, within=1, unit="µs", note=note)

    ours, found = settings.time(lambda: light.predict(arrays), 3)
    theirs, expected = settings.time(lambda: model.predict(many), 3)
    np.testing.assert_allclose(found, expected, rtol=1e-9)
    yield Comparison(f"{len(many):,} rows as arrays", "the estimator", ours, theirs)

    program = f"from mtl_dask.serving import Scorer\nScorer.load({str(folder)!r}).predict({ROW})"
    ours, theirs = started(settings, program, "import numpy")
    yield Comparison("Start to first answer", "import numpy", ours[0], theirs[0], within=2)
    yield Comparison("Its peak memory", "import numpy", ours[1], theirs[1], within=2, unit="MB")
