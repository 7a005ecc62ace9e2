"""python -m benchmarks [CASE ...]: print a Markdown table of ratios."""

import argparse
import importlib
import pkgutil
import tempfile
from pathlib import Path

from benchmarks import cases
from benchmarks.harness import CASES, HEADER, Settings


def main():
    for module in pkgutil.iter_modules(cases.__path__):
        importlib.import_module(f"{cases.__name__}.{module.name}")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--data", type=Path, help="keep generated data here, for later runs")
    parser.add_argument("--public", type=Path, default=Path(__file__).parents[2] / "shared/data")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--scale", type=float, default=1.0, help="share of the stated rows")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"no case called {', '.join(unknown)}")

    with tempfile.TemporaryDirectory() as scratch:
        data = options.data or Path(scratch)
        data.mkdir(parents=True, exist_ok=True)
        settings = Settings(data, options.public, options.repeats, options.scale)
        print(HEADER)
        for name in options.cases or [name for name, (_, slow) in CASES.items() if not slow]:
            for comparison in CASES[name][0](settings):
                print(comparison.row(), flush=True)


if __name__ == "__main__":
    main()
