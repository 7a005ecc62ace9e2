"""python -m benchmarks.soak: kill nightly runs at random moments, and check what is left.

Between kills, files arrive, are restated and go. Each run is forked from this process, which has
imported and compiled everything, so that kills land in the work and not in the start-up.
"""

import argparse
import multiprocessing
import tempfile
import time
from collections import Counter
from datetime import timedelta
from pathlib import Path

import dask
import numpy as np
import pandas as pd

from mtl_dask import load
from mtl_dask.core.schema import Roles
from mtl_dask.io.files import open_files
from mtl_dask.pipeline.opening import open_workdir
from mtl_dask.pipeline.registry.history import History, sums_in
from mtl_dask.pipeline.registry.pruning import prune
from tests.files import as_frame
from tests.nights import Chain, day, sales

WINDOW = 5


class Soak:
    def __init__(self, folder, seed):
        scoring = {"source": "tomorrow.parquet", "out": "scores.parquet"}
        settings = {"window": {"days": WINDOW}, "gate": {"tolerance": 1}, "out": "model"}
        self.chain = Chain(folder, scoring=scoring, **settings)
        self.rng, self.today = np.random.default_rng(seed), 0
        self.tomorrow = sales(0, each=2)
        self.tomorrow.to_parquet(folder / "tomorrow.parquet")
        #: The rows that the files have held on each day.
        self.history = {}
        #: The rows of each day as they first landed, and the squared error of the champion then.
        self.realised = {}

    def change_files(self):
        self.today += 1
        self.chain.land(self.today)
        if self.today > 1:
            rows = sales(self.today)
            loss = np.square(self.chain.model().predict(rows) - rows.units).sum()
            self.realised[str(day(self.today))] = self.today - 1, len(rows), loss
        earlier = max(1, self.today - self.rng.integers(1, WINDOW))
        if self.rng.random() < 0.5:
            self.chain.drop(day(earlier), sales(earlier, each=60, seed=self.today))
        self.chain.path(day(self.today - WINDOW - 1)).unlink(missing_ok=True)
        self.history[self.today] = self.chain.rows(0, self.today)

    def work(self):
        with dask.config.set(num_workers=2):
            self.chain.run(self.today)
            prune(open_workdir(str(self.chain.file)), 2, timedelta(0), timedelta(1))

    def run(self, seconds=None):
        """Whether it had to be killed."""
        process = multiprocessing.get_context("fork").Process(target=self.work)
        process.start()
        process.join(seconds)
        process.kill()
        process.join()
        assert process.exitcode in (0, -9)
        return process.exitcode != 0

    def check(self):
        """Everything is that of one day's files. Returns how far today's run had come."""
        chain, registry = self.chain, self.chain.registry
        stored = as_frame(open_files([chain.folder / "work/store"], Roles())).units
        days = [n for n, rows in self.history.items() if sorted(rows.units) == sorted(stored)]
        assert days, "the store holds no consistent set of files"
        for version in registry.versions().values():
            registry.model(version), registry.model(version, "trial")
        champion = registry.find()
        as_of = (pd.Timestamp(registry.lineage(champion)["as_of"]).date() - day(0)).days
        rows = self.history[as_of]
        chain.assert_fitted_on(rows[rows.day.dt.date > day(as_of - WINDOW)])
        scores = pd.read_parquet(chain.folder / "scores.parquet")
        (scored_by,) = set(scores.model_version)
        np.testing.assert_allclose(scores.prediction, chain.model(scored_by).predict(self.tomorrow))
        copy = load(chain.folder / "model")
        is_tracked = self.check_accuracy()
        assert is_tracked or as_of < self.today, "a version was fitted on rows that were not scored"
        if self.today not in days:
            return "before the store's commit"
        if not is_tracked:
            return "before the realised accuracy"
        if as_of < self.today:
            return "before the promotion"
        if scored_by != champion.number:
            return "before the scores"
        np.testing.assert_array_equal(copy.coef_, chain.model().coef_)
        return "after the scores"

    def check_accuracy(self):
        """Each day is there once, by the version that served. Returns whether today is."""
        sums = sums_in(History(open_workdir(str(self.chain.file)).history).entries())
        is_tracked = sums.day.iloc[-1] == str(day(self.today))
        expected = list(self.realised.items())[: None if is_tracked else -1]
        assert sums.day.tolist() == [name for name, _ in expected]
        np.testing.assert_allclose(sums[["version", "rows", "loss"]], [own for _, own in expected])
        return is_tracked


def soak(folder, kills, seed):
    case, moments = Soak(folder, seed), Counter()
    for _ in range(2):
        case.change_files()
        case.chain.run(case.today)
    case.check()
    case.change_files()
    start = time.perf_counter()
    case.run()
    seconds = time.perf_counter() - start
    while moments.total() < kills:
        case.change_files()
        # Up to three kills in a row, so that recoveries are interrupted too.
        for _ in range(min(case.rng.integers(1, 4), kills - moments.total())):
            if not case.run(case.rng.uniform(0, seconds)):
                break
            moments[case.check()] += 1
        start = time.perf_counter()
        assert not case.run(600), "a rerun hangs"
        seconds = 0.7 * seconds + 0.3 * 1.3 * (time.perf_counter() - start)
        assert case.check() == "after the scores"
    assert case.chain.registry.state().latest.number == case.today
    print(f"{kills} kills over {case.today} nights: no damage, one version and one score a night")
    for moment, count in moments.most_common():
        print(f"{count:>5} {moment}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", type=Path, help="work here, and leave the result to inspect")
    options = parser.parse_args()
    # A pool of threads would not survive a fork, so this process must start none.
    with tempfile.TemporaryDirectory() as scratch, dask.config.set(num_workers=1):
        soak(options.folder or Path(scratch), options.kills, options.seed)
