"""SRBCT: the poster's first table

Each of the four tumours is a task against the rest. Metrics are means over the tasks, on the 25
published test rows, five of which are none of the four. Support is the number of non-zero weights.
Training rows are drawn in proportion to the tumours, and cross-validation on them sets penalties.
"""

import numpy as np

from benchmarks.reproduce import poster
from benchmarks.reproduce.protocol import Rows, shuffled_ranks
from mtl_dask.datasets import fetch_srbct

PUBLISHED = {"Accuracy": {20: ["0.804", "0.730"], 40: ["0.926", "0.832"], 63: ["0.947", "0.881"]}}


def run(settings, page):
    data = settings.load(fetch_srbct)
    rows, (test,) = Rows.of(data), data.test_rows
    tumours = rows.y[~test]
    rows = rows._replace(y=(rows.y[:, None] == np.unique(tumours)).astype(int))

    def draw(count, seed):
        rank, size = shuffled_ranks(tumours, seed)
        return np.argsort((rank - 0.5) / size, kind="stable")[:count]

    measurements = poster.measure(settings, rows.take(~test), rows.take(test), [20, 40, 63], draw)
    poster.report(page, measurements, PUBLISHED)
