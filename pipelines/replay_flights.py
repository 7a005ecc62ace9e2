"""Land the flights of 2013 one day at a time, and run nightly.yaml after each.

It goes on from the last day that has landed.
"""

import argparse
from datetime import date, timedelta
from pathlib import Path

import pandas as pd
from fetch_flights import DATA, flights_file

from mtl_dask.pipeline.loading import load_pipeline
from mtl_dask.pipeline.runner import run_pipeline

LANDED = DATA / "nightly" / "landed"


def land(rows: pd.DataFrame, path: Path) -> None:
    hidden = path.with_name(f".{path.name}")
    rows.to_parquet(hidden, index=False)
    hidden.rename(path)


def replay(days: int) -> None:
    flights = pd.read_csv(flights_file())
    flights["date"] = pd.to_datetime(flights[["year", "month", "day"]]).dt.date
    pipeline = load_pipeline(Path(__file__).with_name("nightly.yaml"))
    LANDED.mkdir(parents=True, exist_ok=True)
    first = len(list(LANDED.glob("2013-*.parquet")))
    print("day         outcome    rows in window  new tasks  RMSE  task means' RMSE")
    for day in (date(2013, 1, 1) + timedelta(n) for n in range(first, min(first + days, 364))):
        land(flights[flights.date == day], LANDED / f"{day}.parquet")
        tomorrow = flights[flights.date == day + timedelta(1)].drop(columns="arr_delay")
        land(tomorrow, LANDED.with_name("tomorrow.parquet"))
        record = run_pipeline(pipeline, as_of=day)
        ours, theirs = (
            record.scores.get(name, {}).get("rmse") for name in ("multi-task", "task-mean")
        )
        print(
            f"{day}  {record.outcome:<9}  {record.rows:>14,}  {record.scoring['new_task_rows']:>9}"
            f"  {ours:4.1f}  {f'{theirs:.1f}' if theirs else '':>16}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--days", type=int, default=14)
    replay(parser.parse_args().days)
