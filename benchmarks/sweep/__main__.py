"""python -m benchmarks.sweep SEED ...: the default estimators on real tables that nobody chose.

Each seed gives about 200 problems. The ratio is the held-out loss over that of the better of each
task's mean and one penalised GLM.
"""

import argparse
import warnings

import pandas as pd

from benchmarks.sweep.problems import draw, tables
from benchmarks.sweep.trial import trial

COLUMNS = ["table", "target", "family", "seed", "ratio", "covered", "stepped_down", "error"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", nargs="+", type=int, metavar="SEED")
    parser.add_argument("--out", help="a CSV file for the figures of every problem")
    options = parser.parse_args()
    found = []
    for seed in options.seeds:
        with warnings.catch_warnings(action="ignore"):
            problems = [problem for table in tables() if (problem := draw(*table, seed))]
        found += [trial(problem) | {"seed": seed} for problem in problems]
    figures = pd.DataFrame(found, columns=[*COLUMNS, "converged", "seconds"])
    if options.out:
        figures.to_csv(options.out, index=False)
    is_poor = figures.error.notna() | (figures.ratio > 1.25) | (figures.covered < 0.8)
    print(figures.loc[is_poor, COLUMNS].round(2).to_string(index=False), end="\n\n")
    print("| Figure | Value | Goal |\n|---|---|---|")
    for row in summary(figures):
        print(f"| {' | '.join(map(str, row))} |")


def summary(figures):
    def count(is_so):
        return f"{is_so.sum()} ({is_so.mean():.1%})"

    yield "Problems", len(figures), ""
    yield "Errors", figures.error.notna().sum(), 0
    yield "Over twice the baseline's loss", (figures.ratio > 2).sum(), 0
    yield "Over 1.25 times", count(figures.ratio > 1.25), "At most 1%"
    yield "The worst ratio", f"{figures.ratio.max():.2f}", ""
    yield "The median ratio", f"{figures.ratio.median():.3f}", "At most 0.84"
    yield "90% intervals that hold under 80%", count(figures.covered < 0.8), "At most 1.5%"
    yield "Not converged", figures.converged.eq(False).sum(), ""
    for forms, times in figures.stepped_down[figures.stepped_down != ""].value_counts().items():
        yield f"Stepped down to {forms}", times, ""
    seconds = figures.seconds
    yield "Seconds of a fit: median; most", f"{seconds.median():.2f}; {seconds.max():.1f}", ""


if __name__ == "__main__":
    main()
