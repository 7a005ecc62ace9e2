"""python -m benchmarks.reproduce [STUDY ...]: write each study's tables and plots."""

import argparse
import time
import warnings
from pathlib import Path

from benchmarks.reproduce import landmine, office, school, srbct, synthetic, timing, yeast
from benchmarks.reproduce.page import Page
from benchmarks.reproduce.protocol import Settings
from mtl_dask.errors import StorageError
from mtl_dask.estimators.search import GridEdgeWarning

STUDIES = {
    study.__name__.rpartition(".")[2]: study
    for study in (landmine, office, school, timing, srbct, yeast, synthetic)
}
#: A copy of the original files beside the repository, which spares downloading them.
BESIDE = Path(__file__).parents[3] / "shared" / "data" / "originals"


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.reproduce")
    parser.add_argument("studies", nargs="*", help=f"of {', '.join(STUDIES)}; by default all")
    parser.add_argument(
        "--short",
        action="store_true",
        help="one draw, few sizes, small grids; never downloads, and skips what it has no data for",
    )
    parser.add_argument("--draws", type=int, help="how many random draws to average over")
    parser.add_argument("--out", type=Path, default=Path("build/reproduction"))
    parser.add_argument(
        "--cache",
        type=Path,
        default=BESIDE if BESIDE.is_dir() else None,
        help="the folder of the data sets' original files",
    )
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.studies if name not in STUDIES]:
        parser.error(f"there is no study {unknown[0]!r}")
    if options.draws is not None and options.draws < 1:
        parser.error("--draws must be at least 1")
    settings, failed = Settings(options.short, options.cache, options.draws), False
    for name in options.studies or STUDIES:
        page, wall, cpu = Page(options.out, name), time.perf_counter(), time.process_time()
        try:
            with warnings.catch_warnings():
                # The grids are the paper's, wherever their best points lie.
                warnings.simplefilter("ignore", GridEdgeWarning)
                STUDIES[name].run(settings, page)
        except StorageError as error:
            print(f"{name}: skipped, as {error}", flush=True)
            failed |= not options.short
            continue
        path = page.write(STUDIES[name].__doc__)
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
        print(f"{name}: {path} ({wall:.0f} s, {cpu:.0f} s of CPU)", flush=True)
    return int(failed)


if __name__ == "__main__":
    raise SystemExit(main())
