"""One feed's nights in a work directory, and how good each night's model turned out to be."""

import shutil
from dataclasses import dataclass

import pandas as pd

from mtl_dask import evaluate
from mtl_dask.errors import DataError
from mtl_dask.estimators.base import as_estimator
from mtl_dask.model import Model
from mtl_dask.pipeline.loading import build_pipeline
from mtl_dask.pipeline.opening import open_workdir
from mtl_dask.pipeline.registry.versions import Registry
from mtl_dask.pipeline.runner import run_pipeline

#: A model is scored on so many clean deliveries after its night.
FUTURE = 4


@dataclass
class Night:
    number: int
    promoted: bool
    #: Why the check of the scoring input stopped the scores, if it did.
    withheld: str
    reason: str
    #: The RMSE or log loss of its model on clean future rows.
    loss: float
    model: Model


class Replay:
    def __init__(self, feed, folder):
        self.feed, self.folder = feed, folder
        (folder / "drops").mkdir(parents=True)
        data = {"source": str(folder / "drops"), "task": "task", "target": "y", "time": "date"}
        fields = {
            "name": "drill",
            "data": data | {"settle_seconds": 0},
            "window": {"days": feed.window_days},
            "scoring": {"source": str(folder / "next.parquet"), "out": str(folder / "out.parquet")},
            "workdir": str(folder / "work"),
            "report": False,
        }
        self.pipeline = build_pipeline(fields)

    def deliver(self, number, rows=None):
        rows = self.feed.deliveries[number] if rows is None else rows
        path = self.folder / "drops" / f"{self.feed.dates[number]}.parquet"
        if len(rows):
            rows.to_parquet(path, index=False)
        else:
            path.unlink(missing_ok=True)

    def run(self, number):
        """The rows to score are always clean."""
        feed, withheld = self.feed, ""
        feed.deliveries[number + 1].drop(columns="y").to_parquet(self.folder / "next.parquet")
        try:
            run_pipeline(self.pipeline, as_of=feed.dates[number])
        except DataError as error:
            if "no scores are published" not in (withheld := str(error)):
                raise
        registry = Registry(open_workdir(self.pipeline.workdir).registry)
        state = registry.state()
        promoted = state.latest == state.champion
        model = registry.model(state.latest)
        reason = "" if promoted else registry.log()[-1].reason
        return Night(number, promoted, withheld, reason, self.loss(model, number), model)

    def save(self, folder):
        shutil.copytree(self.folder, folder)

    def restore(self, folder):
        """To the same place, since a store knows its files by their addresses."""
        shutil.rmtree(self.folder)
        shutil.copytree(folder, self.folder)

    def loss(self, model, number):
        future = pd.concat(self.feed.deliveries[number + 1 : number + 1 + FUTURE])
        try:
            scores = evaluate(as_estimator(model), future.drop(columns="y"), future.y).overall
        except DataError:
            return float("inf")
        return scores["rmse" if model.classes is None else "log_loss"]
