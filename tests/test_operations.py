"""Locks, records, hooks, schedules and secrets; and one bad week from start to end."""

import json
import shutil
import subprocess
import sys
import time
from datetime import UTC, datetime
from io import BytesIO
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from mtl_dask import load
from mtl_dask.errors import LockedError, StorageError
from mtl_dask.pipeline import retraining
from mtl_dask.pipeline.config.spec import Schedule
from mtl_dask.pipeline.jobs.schedule import fire_if_due, next_time
from mtl_dask.pipeline.registry import lock
from mtl_dask.pipeline.registry.workdir import Workdir, write_document
from mtl_dask.storage.folder import Folder
from tests.nights import Chain, command, day, sales

ROOT = Path(__file__).parents[1]


@pytest.fixture(params=["local", "s3"])
def place(request, tmp_path):
    return Folder.at(request.getfixturevalue("s3_url") if request.param == "s3" else tmp_path)


def test_a_bad_week(tmp_path, place, monkeypatch):
    north, south, opened = range(100), range(100, 200), range(200, 240)
    scoring = {"source": "tomorrow.parquet", "out": f"{place}/scores.parquet", "keys": ["day"]}
    chain = Chain(tmp_path, workdir=f"{place}/work", scoring=scoring, out="model")
    (tomorrow := sales(9, range(240), each=1).assign(promo=0.0)).to_parquet(
        tmp_path / "tomorrow.parquet"
    )

    def land(number, stores, seed=0, **changes):
        rows = sales(number, stores, each=8, seed=seed)
        rows = rows.assign(promo=rows.index % 2 * 1.0).assign(**changes)
        chain.drop(f"{day(number)}-{stores[0]}", rows)

    def night(number, code=0):
        result = command("run", chain.file, "--as-of", day(number), "--json-logs")
        assert (result.code, result.err) == (code, "")
        return [json.loads(line) for line in result.out.splitlines()][-1]["record"]

    def assert_scored_by(version, new_stores):
        scores = pd.read_parquet(BytesIO(place.read("scores.parquet")))
        assert list(scores) == ["day", "store", "prediction", "new_task", "model_version"]
        assert (set(scores.model_version), scores.new_task.sum()) == ({version}, new_stores)
        known = ~scores.new_task
        np.testing.assert_allclose(
            scores.prediction[known], chain.model(version).predict(tomorrow[known])
        )
        np.testing.assert_array_equal(load(tmp_path / "model").coef_, chain.model(version).coef_)

    for number in (0, 1, 6):
        land(number, north), land(number, south)
    assert night(6)["outcome"] == "promoted"
    assert_scored_by(1, new_stores=40)

    # Monday: the south is late, last Tuesday is restated, 40 stores open, a column is all null,
    # and nobody has noticed that prices are in cents.
    monday = {"promo": None, "price": lambda rows: 100 * rows.price}
    land(7, north, **monday), land(7, opened, **monday), land(1, north, seed=1)
    # The job fires again while it runs, and once more afterwards.
    judge, second = retraining.judge, []
    with monkeypatch.context() as patched:
        patched.setattr(retraining, "judge", lambda *a: second.append(night(7, 4)) or judge(*a))
        record = night(7)
    assert [second[0]["outcome"], record["outcome"]] == ["locked", "promoted"]
    assert [len(record["files"][change]) for change in ("added", "replaced")] == [2, 1]
    assert record["drift"].keys() == {"price", "promo"}
    assert night(7)["outcome"] == "unchanged"
    chain.assert_fitted_on(chain.rows())
    assert_scored_by(2, new_stores=0)

    # The morning after.
    assert command("models", "rollback", f"{place}/work", "--reason", "cents").code == 0
    chain.configure(window={"exclude": [day(7)]})
    assert night(7)["champion"] == 1
    assert_scored_by(1, new_stores=40)

    # Tuesday: Monday's south arrives too. The run undoes neither the rollback nor the exclusion.
    land(7, south, **monday), land(8, north), land(8, south), land(8, opened)
    record = night(8)
    assert (record["outcome"], record["champion"]) == ("pinned", 1)
    chain.assert_fitted_on(chain.rows(without=[7]), version=record["version"])
    assert_scored_by(1, new_stores=40)

    assert command("models", "release", chain.file).code == 0
    record = night(8)
    assert record["outcome"] == "promoted"
    chain.assert_fitted_on(chain.rows(without=[7]))
    assert_scored_by(record["version"], new_stores=0)
    actions = [entry.action for entry in chain.registry.log()]
    assert actions == ["add", "add", "rollback", "add", "add", "release", "add"]
    assert command("models", "prune", chain.file, "--keep", 0, "--grace-hours", 0).code == 0
    assert list(chain.registry.versions()) == [1, record["version"]]


def test_a_killed_holder_leaves_no_lock(place):
    script = (
        "import sys; from mtl_dask.pipeline.registry.lock import locked, Folder\n"
        "with locked(Folder.at(sys.argv[1])): print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script, str(place)], **pipes) as holder:
        assert holder.stdout.readline()
        with pytest.raises(LockedError), lock.locked(place):
            pass
        holder.kill()
    with lock.locked(place) as confirm:
        confirm()


def test_a_lease_is_renewed_and_one_from_a_lost_machine_expires(s3_url, monkeypatch):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 0.6)
    place, first = Folder.at(s3_url), "leases/0000000001.json"
    write_document(place, first, "lease", {"host": "lost", "pid": 1, "expires": time.time() + 60})
    with pytest.raises(LockedError), lock.locked(place):
        pass
    write_document(place, first, "lease", {"host": "lost", "pid": 1, "expires": time.time()})
    with lock.locked(place):
        (name,) = place.names()
        expires, deadline = json.loads(place.read(name))["expires"], time.time() + 30
        while json.loads(place.read(name))["expires"] == expires:
            assert time.time() < deadline


def test_a_run_that_stalls_past_its_lease_cannot_overwrite_its_successor(
    tmp_path, s3_url, monkeypatch
):
    chain, judge = Chain(tmp_path, workdir=s3_url), retraining.judge
    chain.land(0)

    def stall(*arguments):
        verdict = judge(*arguments)
        with monkeypatch.context() as later:
            later.setattr(retraining, "judge", judge)
            later.setattr(lock, "_is_live", lambda *_: False)
            chain.land(1)
            assert chain.run().outcome == "promoted"
        return verdict

    monkeypatch.setattr(retraining, "judge", stall)
    assert chain.run().outcome == "locked"
    assert list(chain.registry.versions()) == [1]
    chain.assert_fitted_on(chain.rows())


def test_each_outcome_has_a_record_and_calls_its_hook(tmp_path):
    hook = 'echo "$MTL_DASK_RUN_OUTCOME" >> calls; cat > last.json'
    chain = Chain(tmp_path, hooks=dict.fromkeys(["promoted", "unchanged", "failed"], hook))
    assert command("run", chain.file).code == 1
    assert "there is no data" in json.loads((tmp_path / "last.json").read_text())["reason"]
    chain.land(0)
    records = [chain.run(), chain.run()]
    assert (tmp_path / "calls").read_text().split() == ["failed", "promoted", "unchanged"]
    workdir = Workdir.open(Folder.at(tmp_path / "work"))
    assert [workdir.read_record(record.id) for record in records] == records
    assert len(workdir.runs.children()) == 3


@pytest.mark.parametrize(("hook", "said"), [("exit 7", "status 7"), ("sleep 60", "stopped after")])
def test_a_broken_hook_does_not_change_the_outcome(tmp_path, hook, said):
    seconds = 0.1 if "sleep" in hook else 60
    chain = Chain(tmp_path, hooks={"promoted": hook, "timeout_seconds": seconds})
    chain.land(0)
    code, _, err = command("run", chain.file)
    assert code == 0
    assert said in err


def test_a_work_directory_belongs_to_one_pipeline(tmp_path):
    chain = Chain(tmp_path)
    chain.land(0)
    chain.run()
    for change, message in (({"name": "b"}, "of 'demand'"), ({"workdir": "work/store"}, "holds")):
        chain.configure(**change)
        with pytest.raises(StorageError, match=message):
            chain.run()


def test_credentials_are_in_no_output(tmp_path, s3_url, s3_options, monkeypatch):
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    secret, bucket = s3_options["secret_access_key"], Folder.at(s3_url, s3_options)
    bucket.write("drops/a.parquet", sales(0).to_parquet())
    hooks = {"promoted": f"cat > hook.json; false {secret}"}
    settings = {"workdir": f"{s3_url}/work", "storage_options": s3_options, "hooks": hooks}
    chain = Chain(tmp_path, {"source": f"{s3_url}/drops"}, **settings, report=True)
    results = [command("run", chain.file), command("models", "show", chain.file, "--json")]
    assert [result.code for result in results] == [0, 0]
    for source in (s3_url.replace("//", f"//key:{secret}@"), f"{s3_url}/a.csv?Signature={secret}"):
        results.append(command("run", Chain(tmp_path, {"source": source}, **settings).file))
        assert "give credentials in the environment" in results[-1].err
    for wrong in ({"secret_key_typo": secret}, {"client_options": {"allow_http": secret}}):
        options = {"storage_options": s3_options | wrong}
        Chain(tmp_path, {"source": f"{s3_url}/drops"} | options, **settings)
        results.append(command("run", chain.file))
        assert results[-1].code == 1
    chain.file.write_text(f"storage_options: {{key: {secret}, key: {secret}}}")
    results.append(command("run", chain.file))
    assert secret not in repr(results) + (tmp_path / "hook.json").read_text()
    assert any(name.endswith("report.html") for name in bucket.names())
    assert not [name for name in bucket.names() if secret.encode() in bucket.read(name)]


def test_a_schedule_catches_up_once(tmp_path):
    schedule, workdir = (
        Schedule(cron="0 3 * * *", timezone="Asia/Tokyo"),
        Workdir(Folder.at(tmp_path)),
    )

    def fires(*moment, action=lambda: None):
        fired = []
        fire_if_due(
            schedule, workdir, lambda: fired.append(action()), datetime(*moment, tzinfo=UTC)
        )
        return len(fired)

    assert [fires(2024, 3, 1, hour) for hour in (12, 17, 18, 19)] == [0, 0, 1, 0]
    with pytest.raises(ZeroDivisionError):
        fires(2024, 3, 9, action=lambda: 1 / 0)
    assert [fires(2024, 3, 9), fires(2024, 3, 9, 1)] == [1, 0]


@pytest.mark.parametrize(("cron", "start"), [("30 2 * * *", (3, 9)), ("30 1 * * *", (11, 2))])
def test_a_nightly_time_fires_once_when_the_clocks_change(cron, start):
    schedule, times = (
        Schedule(cron=cron, timezone="America/New_York"),
        [datetime(2024, *start, tzinfo=UTC)],
    )
    for _ in range(3):
        times.append(next_time(schedule, times[-1].astimezone(UTC)))
    assert [each.day - start[1] for each in times[1:]] == [0, 1, 2]


def test_the_schedule_command_runs_what_was_missed(tmp_path):
    chain = Chain(tmp_path, schedule={"cron": "0 0 1 1 *"})
    chain.land(0)
    assert command("schedule", chain.file, "--next", 2).out.count("-01-01 00:00") == 2
    assert "ended" not in command("schedule", chain.file, "--once").out
    write_document(
        Folder.at(tmp_path / "work"), "schedule.json", "schedule", {"served": "2020-01-01T00:00Z"}
    )
    assert command("schedule", chain.file, "--once").out.count("ended with status 0") == 1
    chain.assert_fitted_on(chain.rows())


def test_kills_at_random_moments(tmp_path):
    soak = [sys.executable, "-m", "benchmarks.soak", "--kills", "5", "--folder", tmp_path]
    assert "5 kills" in subprocess.check_output(soak, cwd=ROOT, text=True, timeout=600)


def test_the_examples(tmp_path):
    shutil.copytree(
        ROOT / "pipelines", tmp_path / "p", ignore=shutil.ignore_patterns("data", "work")
    )
    replay = [sys.executable, tmp_path / "p/replay_flights.py", "--days", "3"]
    assert subprocess.check_output(replay, text=True).count("promoted") == 3
    subprocess.check_call([sys.executable, tmp_path / "p/fetch_flights.py"])
    out = command("run", tmp_path / "p/flights.yaml", "--json-logs").out
    scores = json.loads(out.splitlines()[-1])["record"]["scores"]
    assert scores["multi-task"]["rmse"] < scores["pooled"]["rmse"] < scores["separate"]["rmse"]
