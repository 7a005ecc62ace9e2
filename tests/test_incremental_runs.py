"""Whatever happened to the files, a run gives the model that a fit from scratch gives."""

import errno
import os
import shutil
import threading
from itertools import count

import numpy as np
import pandas as pd
import pytest

from mtl_dask import MultiTaskPSVR
from mtl_dask.errors import DataError
from mtl_dask.estimators.base import as_estimator
from mtl_dask.pipeline.opening import open_model
from mtl_dask.pipeline.training import intake
from mtl_dask.storage import disk, local
from tests.nights import Chain, assert_same_model, command, day, sales

NO_GATE = {"enabled": False}


def test_a_night_accumulates_only_its_own_rows(tmp_path):
    chain = Chain(tmp_path, window={"days": 6})
    chain.land(*range(6))
    assert chain.run(5).rows_accumulated == 6 * 400
    for number in range(6, 10):
        chain.land(number)
        record = chain.run(number)
        assert (record.outcome, record.rows, record.rows_accumulated) == ("promoted", 2400, 400)
    chain.assert_fitted_on(chain.rows(4))
    assert len(list(tmp_path.glob("work/cache/*"))) <= 2 * (2 * 6 - 1)
    os.utime(chain.path(day(8)))
    assert chain.run(9).outcome == "unchanged"
    assert list(chain.registry.versions()) == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("kind", ["psvr", "mtl-feat"])
def test_cached_moments_follow_the_means_that_fill_gaps(tmp_path, kind):
    chain = Chain(tmp_path, model={"type": kind}, gate=NO_GATE)
    for number in range(4):
        frame = sales(number)
        chain.drop(number, frame.assign(price=(frame.price + number).mask(frame.index % 7 == 0)))
        assert chain.run(number).rows_accumulated == 400
    chain.configure(workdir="cold")
    warm = chain.folder / "work"
    assert chain.run(3).rows_accumulated == 1600
    assert_same_model(as_estimator(open_model(str(warm))[0]), chain.model())


def test_moments_cached_without_folds_do_not_serve_a_fit_that_needs_them(tmp_path):
    model = {"type": "psvc", "class_weight": "balanced"}
    chain = Chain(tmp_path, model=model | {"nu": 1, "lam": 1}, gate=NO_GATE)
    frame = sales(0)
    chain.drop(0, frame.assign(units=frame.units > 11))
    chain.run(0)
    chain.configure(model=model)
    assert chain.run(0).rows_accumulated == 400


def test_moments_larger_than_their_rows_are_not_cached(tmp_path):
    chain = Chain(tmp_path)
    for number in range(2):
        chain.drop(number, sales(number, range(2000), each=1))
        assert chain.run(number).rows_accumulated == 2000 * (number + 1)
    chain.assert_fitted_on(chain.rows())
    assert max(path.stat().st_size for path in tmp_path.glob("work/cache/*")) < 5000


@pytest.mark.parametrize("seed", range(3))
def test_files_late_restated_and_deleted_as_gaps_levels_and_columns_change(tmp_path, seed):
    rng = np.random.default_rng(seed)
    half_life, classify = (None, 3, None)[seed], seed == 2
    chain = Chain(tmp_path, window={"days": 5, "half_life_days": half_life}, gate=NO_GATE)

    def file(number):
        frame = sales(number, range(rng.integers(3), 4), each=150, seed=rng.integers(99))
        frame["price"] = (frame.price * rng.choice([1, 100])).mask(
            rng.random(len(frame)) < rng.choice([0, 0.2, 1])
        )
        frame["sky"] = rng.choice(rng.choice(["sun", "rain", "snow", "fog", None], 3), len(frame))
        frame["units"] = frame.units > 10 if classify else frame.units
        return frame.assign(extra=rng.normal(size=len(frame))) if number == 5 else frame

    for number in range(8):
        chain.drop(f"{number}-a", file(number))
        earlier = rng.integers(number + 1)
        chain.drop(f"{earlier}-{rng.choice(['a', 'late'])}", file(earlier))
        if number % 3 == 2:
            chain.path(f"{number - 1}-a").unlink()
        chain.run(number)
        rows = chain.rows(number - 4)
        age = (pd.Timestamp(day(number)) - rows.day).dt.days
        chain.assert_fitted_on(rows, weight=half_life and 0.5 ** (age / half_life), tolerance=1e-5)


def test_a_window_cuts_through_a_file_whose_dates_are_text(tmp_path):
    chain = Chain(tmp_path, window={"days": 4, "exclude": [day(3)]}, gate=NO_GATE)
    rows = pd.concat(map(sales, range(8)))
    chain.drop("all", rows.assign(day=rows.day.astype(str)))
    for last in (4, 6):
        chain.run(last)
        chain.assert_fitted_on(chain.rows(last - 3, last, without=[3]))


def test_balanced_classes_with_changing_gaps_equal_a_cold_start(tmp_path):
    model = {"class_weight": "balanced"}
    warm, cold = (Chain(tmp_path / name, model=model, gate=NO_GATE) for name in "ab")
    for number in range(3):
        frame = sales(number, each=400)
        frame = frame.assign(units=frame.units > 11, price=frame.price.mask(frame.index % 7 == 0))
        warm.drop(number, frame), cold.drop(number, frame)
        warm.run(number)
    cold.run(2)
    assert_same_model(warm.model(), cold.model())


def test_a_warm_start_gives_the_cold_answer_sooner(tmp_path):
    model = {"type": "dirty-classifier", "lambda_b": 0.01, "lambda_s": 0.004, "tol": 1e-10}
    chain, steps = Chain(tmp_path, model=model, gate=NO_GATE), []
    for number, stores in enumerate([range(5), range(5), range(1, 7)]):
        frame = sales(number, stores).assign(sky=["sun", "rain", "fog"][number])
        chain.drop(number, frame.assign(units=frame.units > 10, price=frame.price * (1 + number)))
        chain.run(number)
        steps.append(chain.model().n_iter_)
    chain.assert_fitted_on(chain.rows(), tolerance=1e-3)
    assert steps[1] < steps[0]


def test_a_damaged_cache_costs_only_time(tmp_path):
    chain = Chain(tmp_path)
    chain.land(0, 1)
    chain.run(1)
    for path in tmp_path.glob("work/cache/*"):
        path.write_bytes(path.read_bytes()[:-300] + bytes(300))
    chain.land(2)
    assert chain.run(2).rows_accumulated == 1200
    chain.assert_fitted_on(chain.rows())


def test_a_file_replaced_in_the_middle_of_a_run(tmp_path, monkeypatch):
    chain, update_store = Chain(tmp_path), intake.update_store
    chain.land(0, 1)

    def replace_first(*arguments, **options):
        monkeypatch.undo()
        chain.drop(day(1), sales(1, each=50, seed=9))
        return update_store(*arguments, **options)

    monkeypatch.setattr(intake, "update_store", replace_first)
    assert chain.run(1).rows == 650
    chain.assert_fitted_on(chain.rows())


def test_unfinished_parquet_waits_and_its_earlier_rows_stand(tmp_path):
    chain = Chain(tmp_path)
    chain.land(0, 1)
    chain.run(1)
    chain.land(2, 3)
    rows = chain.rows(0, 2)
    for number in (1, 3):
        os.truncate(chain.path(day(number)), 900)
    assert len(chain.run(3).files["unfinished"]) == 2
    chain.assert_fitted_on(rows)
    os.utime(chain.path(day(3)), (0, 0))
    with pytest.raises(DataError, match=f"{day(3)}.parquet cannot be read"):
        chain.run(3)
    chain.land(1, 3)
    chain.run(3)
    chain.assert_fitted_on(chain.rows())


def test_a_growing_csv_file_waits(tmp_path):
    chain, done = Chain(tmp_path, {"source": "drops", "settle_seconds": 0.5}), threading.Event()
    chain.land(0)
    sales(1).to_csv(growing := tmp_path / "drops/growing.csv", index=False)

    def grow():
        while not done.wait(0.01):
            with growing.open("a") as file:
                file.write(f"{day(1)},1,2.0,0.5,11.0\n")

    (writer := threading.Thread(target=grow)).start()
    try:
        assert chain.run(1).files["unfinished"] == [str(growing)]
    finally:
        done.set()
        writer.join()
    chain.assert_fitted_on(sales(0))


def test_a_disk_that_fills_at_any_write(tmp_path, monkeypatch):
    chain = Chain(tmp_path / "a", scoring={"source": "drops", "out": "scores.parquet"}, out="model")
    chain.land(0)
    chain.run(0)
    chain.land(1)
    shutil.copytree(chain.folder, tmp_path / "before")
    flush = disk.flush_path
    for room in count():
        writes = count()

        def filling(path, *, deep=False, room=room, writes=writes):
            if deep and next(writes) >= room:
                raise OSError(errno.ENOSPC, "No space left on device")
            flush(path, deep=deep)

        with monkeypatch.context() as patched:
            for module in (disk, local):
                patched.setattr(module, "flush_path", filling)
            code, _, err = command("run", chain.file)
        if code == 0:
            break
        assert (code, err) == (1, "error: [Errno 28] No space left on device\n")
        chain.assert_fitted_on(chain.rows(0, chain.registry.find().number - 1))
        assert chain.run().champion == 2
        chain.assert_fitted_on(chain.rows())
        assert set(pd.read_parquet(chain.folder / "scores.parquet").model_version) == {2}
        shutil.rmtree(chain.folder)
        shutil.copytree(tmp_path / "before", chain.folder)
    assert room > 10


@pytest.mark.parametrize(
    ("checks", "as_of", "message"),
    [
        ({"max_age_days": 1}, 3, r"2 day\(s\) before"),
        ({"min_rows": 801}, 1, "800 rows, and checks.min_rows"),
        ({"min_newest_day_rows": 401}, 1, "400 rows, and checks.min_newest_day_rows"),
        ({}, -1, "no rows up to 2024-03-03"),
    ],
)
def test_checks_fail_even_with_nothing_new(tmp_path, checks, as_of, message):
    chain = Chain(tmp_path)
    chain.land(0, 1)
    chain.run(1)
    chain.configure(checks=checks)
    with pytest.raises(DataError, match=message):
        chain.run(as_of)


def test_rows_without_a_date(tmp_path):
    chain, frame = Chain(tmp_path), sales(0)
    chain.drop("a", frame.assign(day=frame.day.mask(frame.index < 3)))
    with pytest.raises(DataError, match=r"'day' has no value in 3 row\(s\) of .*a.parquet"):
        chain.run()
    chain.drop("b", frame.assign(day=pd.NaT))
    Chain(tmp_path, {"incomplete": "skip"}).run()
    chain.assert_fitted_on(frame[3:])


def test_days_that_are_numbers_cannot_be_windowed(tmp_path):
    chain = Chain(tmp_path)
    chain.drop("a", frame := sales(0).assign(day=7))
    chain.run()
    chain.assert_fitted_on(frame)
    with pytest.raises(DataError, match="holds numbers, not dates"):
        chain.run(0)


def test_on_a_cluster(tmp_path, client):
    chain = Chain(tmp_path, window={"days": 3, "half_life_days": 2})
    for numbers in ((0, 1, 2), (3,)):
        chain.land(*numbers)
        assert chain.run(numbers[-1]).outcome == "promoted"
    rows = chain.rows(1)
    chain.assert_fitted_on(rows, weight=0.5 ** ((rows.day.max() - rows.day).dt.days / 2))


def test_csv_ids_that_become_text(tmp_path):
    chain = Chain(tmp_path, {"source": "drops"}, gate=NO_GATE)
    frames = [sales(0), sales(1).assign(store=lambda rows: rows.store.map("{:02}".format))]
    for number, frame in enumerate(frames):
        frame.to_csv(tmp_path / f"drops/{number}.csv", index=False)
        chain.run()
    chain.assert_fitted_on(pd.concat(frames).astype({"store": str}))


def test_a_store_as_the_source_is_not_copied(tmp_path):
    chain = Chain(tmp_path, {"source": "store"}, window={"days": 2})
    columns = ("--task", "store", "--target", "units", "--time", "day")
    for number in range(3):
        chain.land(number)
        command("ingest", tmp_path / "drops", *columns, "--out", tmp_path / "store")
        assert chain.run(number).outcome == "promoted"
    chain.assert_fitted_on(chain.rows(1))
    assert not (tmp_path / "work/store").exists()


def test_several_targets_as_tasks(tmp_path):
    chain = Chain(tmp_path, {"task": None, "target": ["units", "price"]})
    for number in range(3):
        chain.land(number)
        assert chain.run().outcome == "promoted"
    rows = chain.rows()
    expected = MultiTaskPSVR().fit(rows[["store", "visits"]], rows[["units", "price"]])
    assert_same_model(chain.model(), expected)
