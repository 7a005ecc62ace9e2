"""Training time: the paper's Fig. 4 and Table 3

Milliseconds for one fit with given parameters, on rows in memory, as the median of five after a
warm-up. The paper's times are from an Intel Core i3-2130 and its authors' own programs.
"""

import pandas as pd
from sklearn.base import clone

from benchmarks import harness
from benchmarks.reproduce import landmine, school
from benchmarks.reproduce.page import summary
from benchmarks.reproduce.protocol import AS_PUBLISHED, Rows
from mtl_dask import MultiTaskPSVR
from mtl_dask.datasets import fetch_landmine, fetch_school

TIME = "Milliseconds"
#: Parameters that validation often chooses, and the paper's time at 20 rows.
FIG_4 = {
    "B_PSVM": ({"nu": 0.25}, 8),
    "B_MTPSVM": ({"nu": 8, "lam": 512}, 9),
    "MTL-FEAT": ({"gamma": 3}, 162),
    "GMTL-FEAT": ({"gamma": 10}, 278),
    "MED": ({"C": 0.1, "alpha": 30}, 789),
}
TABLE_3 = {20: 39, 30: 48, 40: 57, 50: 61, 60: 72, 70: 82}


def measure(settings):
    fields, pupils = (Rows.of(settings.load(fetch)) for fetch in (fetch_landmine, fetch_school))
    clock = harness.Settings(None, None, repeats=len(settings.draws(5)))

    def milliseconds(estimator, rows):
        return 1000 * clock.time(lambda: estimator.fit(rows.data))[0]

    estimators = landmine.PROXIMAL | {name: each for name, (each, _) in landmine.OTHERS.items()}
    for count in settings.some(landmine.SIZES):
        train = landmine.split(fields, count, 0).train
        for name, (parameters, _) in FIG_4.items():
            estimator = clone(estimators[name]).set_params(**parameters)
            yield {"method": name, landmine.ROWS: count, TIME: milliseconds(estimator, train)}
    for share in settings.some(TABLE_3):
        train, _ = school.random_split(pupils, share, 0)
        estimator = MultiTaskPSVR(nu=0.25, lam=512, **AS_PUBLISHED)
        yield {"method": "MTPSVR", school.SHARE: share, TIME: milliseconds(estimator, train)}


def run(settings, page):
    results = page.record(measure(settings))
    fields, pupils = (
        results.dropna(subset=size).astype({size: int}) for size in (landmine.ROWS, school.SHARE)
    )
    table = summary(fields, TIME, "method", landmine.ROWS, digits=1)
    table.insert(0, "Paper, 20 rows", [paper for _, paper in FIG_4.values()])
    page.table("Landmine, by training rows per task", table)
    page.plot("Time against training rows", {"Fig. 4": fields}, landmine.ROWS, TIME, yscale="log")
    measured = summary(pupils, TIME, school.SHARE, digits=1)
    page.table("School", pd.DataFrame({"Paper": TABLE_3, "Measured": measured}, measured.index))
