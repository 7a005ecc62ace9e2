"""Yeast: the poster's second table

Each of the 14 labels is a task. Metrics are means over the tasks, on the 917 published test rows.
Support is the number of non-zero weights. Training rows are drawn at random, and cross-validation
on them sets the penalties.
"""

import numpy as np

from benchmarks.reproduce import poster
from benchmarks.reproduce.protocol import Rows
from mtl_dask.datasets import fetch_yeast

PUBLISHED = {
    "Accuracy": {100: ["0.553", "0.488"], 500: ["0.627", "0.585"], 1500: ["0.698", "0.673"]},
    "Support": {100: [193, 125], 500: [231, 189], 1500: [287, 244]},
}


def run(settings, page):
    data = settings.load(fetch_yeast)
    rows, (test,) = Rows.of(data), data.test_rows
    train = rows.take(~test)

    def draw(count, seed):
        return np.random.default_rng(seed).permutation(len(train.y))[:count]

    measurements = poster.measure(settings, train, rows.take(test), [100, 500, 1500], draw)
    poster.report(page, measurements, PUBLISHED)
