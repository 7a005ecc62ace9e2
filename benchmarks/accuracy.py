"""python -m benchmarks.accuracy [NAME ...]: held-out loss with no tuning, beside lme4 and LightGBM.

lme4 needs R, as in Debian's r-cran-lme4, and is left out without it.
"""

import argparse
import time
import warnings

import numpy as np

from benchmarks import mixed_peers
from benchmarks.panel import MAIN, OTHER, load_split


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(MAIN | OTHER))
    parser.add_argument("--other", action="store_true", help="the second panel")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", ".*not seen in fit")
    peers = {"lme4": mixed_peers.lme4} if mixed_peers.has_lme4() else {}
    peers["LightGBM"] = mixed_peers.lightgbm
    print(f"| Data | Ours | {' | '.join(peers)} | Over the better peer | Seconds, in that order |")
    print("|---" * (len(peers) + 4) + "|")
    ratios, totals = [], np.zeros(len(peers) + 1)
    for name in options.names or (OTHER if options.other else MAIN):
        split = load_split(name)
        results = [ours(split), *(peer(split) for peer in peers.values())]
        losses, seconds = [split.loss(found) for found, _ in results], [t for _, t in results]
        ratios.append(losses[0] / min(losses[1:]))
        totals += seconds
        cells = [name, *(f"{loss:.4g}" for loss in losses), f"{ratios[-1]:.3f}", _joined(seconds)]
        print(f"| {' | '.join(cells)} |", flush=True)
    mean = np.exp(np.log(ratios).mean())
    print(f"| Geometric mean; total {'| ' * (len(peers) + 1)}| {mean:.3f} | {_joined(totals)} |")


def ours(split):
    # The first fit in a process loads or compiles the kernels.
    X, y = split.training
    split.estimator().fit(X[:3000], y[:3000])
    start = time.perf_counter()
    model = split.estimator().fit(X, y)
    seconds = time.perf_counter() - start
    return split.predict(model), seconds


def _joined(seconds):
    return "; ".join(f"{each:.2g}" for each in seconds)


if __name__ == "__main__":
    main()
