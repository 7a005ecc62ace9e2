"""Signals, locks, limits and clocks: no wait is endless, and no failure is silent."""

import errno
import fcntl
import json
import os
import re
import signal
import subprocess
import sys
import time
from datetime import UTC, datetime, timedelta
from importlib.metadata import version

import numpy as np
import pytest
import zarr
from distributed import Client

from mtl_dask import Dataset, MultiTaskPSVR
from mtl_dask.cluster import connection, starting
from mtl_dask.cluster.checks import Places
from mtl_dask.cluster.settings import ClusterSettings
from mtl_dask.core.limits import require_memory
from mtl_dask.core.memory_quota import memory_quotas
from mtl_dask.engine import waiting
from mtl_dask.errors import ClusterError, DataError, LimitError, LockedError, StorageError, one_line
from mtl_dask.pipeline.config.spec import Hooks, Schedule
from mtl_dask.pipeline.hooks import call_hooks
from mtl_dask.pipeline.jobs.schedule import fire_if_due
from mtl_dask.pipeline.registry.lock import locked
from mtl_dask.pipeline.registry.record import Outcome, Record
from mtl_dask.pipeline.registry.workdir import Workdir, write_document
from mtl_dask.storage.folder import Folder
from mtl_dask.storage.model_files import read_document
from tests.clusters import PATIENCE, command, wait_for
from tests.files import sales


def test_the_version():
    assert command("--version").stdout == f"mtl-dask {version('mtl-dask')}\n"


@pytest.fixture
def group(tmp_path):
    X = np.random.default_rng(0).normal(size=(100, 2))
    zarr.save_group(tmp_path / "rows.zarr", X=X, y=X[:, 0])
    return str(tmp_path / "rows.zarr")


def test_fits_inside_tasks_that_take_every_thread(client, group):
    def fit(nu):
        return MultiTaskPSVR(nu=nu, lam=1).fit(Dataset.open(group)).coef_

    penalties = [1.0, 2.0, 3.0]
    found = [future.result(PATIENCE) for future in client.map(fit, penalties)]
    np.testing.assert_allclose(found, [fit(nu) for nu in penalties])


@pytest.fixture
def paused(monkeypatch):
    """A real worker whose process is past its memory limit from the start."""
    monkeypatch.setattr(waiting, "POLL_SECONDS", 0.05)
    monkeypatch.setattr(connection, "WATCH_SECONDS", 0.05)
    monkeypatch.setenv("MTL_DASK_RECOVERY_TIMEOUT", "1")
    loopback = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": "127.0.0.1:0"}
    with Client(n_workers=1, processes=False, memory_limit="20MB", **loopback) as client:
        wait_for(lambda: not client.sync(client.scheduler.ncores_running))
        yield client


def test_a_fit_does_not_wait_for_ever_on_paused_workers(paused, group):
    with pytest.raises(ClusterError, match=r"all 1 worker.*paused for lack of memory for 1 s"):
        MultiTaskPSVR(nu=1, lam=1).fit(Dataset.open(group))


def test_nor_does_any_other_wait_of_a_command(paused):
    settings = ClusterSettings(address=paused.scheduler.address, recovery_timeout=2)
    with (
        pytest.raises(ClusterError, match="paused for lack of memory for 2 s"),
        connection.connected(settings, Places()) as client,
    ):
        client.submit(int, "7").result(PATIENCE)


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/job/step", {"job/memory.max": "5000", "job/step/memory.max": "max"}),
        ("0::/a.service", {"a.service/memory.high": "5000", "b.service/memory.max": "10"}),
        ("5:cpu:/\n4:memory:/job/step", {"memory/job/memory.limit_in_bytes": "5000"}),
    ],
)
def test_the_limit_of_a_control_group_or_one_above_it(tmp_path, membership, files):
    assert memory_quotas(tmp_path) == []
    root = Folder.at(tmp_path)
    root.write("proc/self/cgroup", membership.encode())
    for name, limit in files.items():
        root.write(f"sys/fs/cgroup/{name}", f"{limit}\n".encode())
    assert memory_quotas(tmp_path) == [5000]


def test_a_slurm_allocation_limits_the_fit_and_local_workers(monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "256")
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "2")
    with pytest.raises(LimitError, match=r"but 512\.00 MiB is available"):
        require_memory(2**30, "this", "")
    options = starting._options(starting.LocalCluster, ClusterSettings(workers=4))
    assert options["memory_limit"] == 2**27


@pytest.mark.parametrize(
    ("cron", "firings"), [("30 2 * * *", ["01:05"]), ("30 * * * *", ["01:05", "01:30"])]
)
def test_a_catch_up_while_clocks_go_back_fires_once(tmp_path, cron, firings):
    schedule, fired = Schedule(cron=cron, timezone="Europe/Paris"), []
    workdir, now = Workdir.create(Folder.at(tmp_path), "p"), datetime(2026, 10, 24, 12, tzinfo=UTC)
    fire_if_due(schedule, workdir, list, now)
    for minute in range(5, 60):
        now = datetime(2026, 10, 25, 1, tzinfo=UTC) + timedelta(minutes=minute)
        upcoming = fire_if_due(schedule, workdir, lambda at=now: fired.append(f"{at:%H:%M}"), now)
        assert upcoming.timestamp() > now.timestamp()
    assert fired == firings


def test_a_hook_starts_whatever_the_reason_quotes(tmp_path):
    reason = f"row 3 holds \0\x1b[2J{'x' * 200_000}: mend it"
    hooks = Hooks(failed=f'printf %s "$MTL_DASK_RUN_REASON" > {tmp_path}/told')
    call_hooks(hooks, Record("id", "p", outcome=Outcome.FAILED, reason=reason))
    told = (tmp_path / "told").read_text()
    assert re.fullmatch(r"row 3 holds \\x00\\x1b\[2Jx{900,999} … x{900,999}: mend it", told)
    assert one_line(DataError(reason)) == told


#: The real command, on a disk that hangs during the first commit.
STALLING = """
import time
from mtl_dask.cli import main
from mtl_dask.storage import local
def stalling(staged, path, publish=local.publish, **options):
    if path.parent.name == "manifests":
        open("stalled", "w").close()
        time.sleep(600)
    publish(staged, path, **options)
local.publish = stalling
main()
"""


def test_sigterm_cleans_up_and_calls_the_hook_even_if_it_comes_twice(tmp_path):
    sales(200, 0).to_parquet(tmp_path / "rows.parquet")
    hook = f'kill -{signal.SIGTERM:d} $PPID; sleep 0.2; echo "$MTL_DASK_RUN_REASON" > told'
    data = {"source": "rows.parquet", "task": "store", "target": "units", "settle_seconds": 0}
    pipeline = {"data": data, "workdir": "work", "report": False, "hooks": {"failed": hook}}
    pipeline["model"] = {"type": "psvr"}
    (tmp_path / "p.yaml").write_text(json.dumps(pipeline))
    arguments = [sys.executable, "-c", STALLING, "run", "p.yaml"]
    with subprocess.Popen(arguments, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_for(lambda: (tmp_path / "stalled").exists() or process.poll() is not None)
            assert list(tmp_path.rglob("*.partial")), process.stderr.read()
        finally:
            process.terminate()
        errors = process.communicate(timeout=PATIENCE)[1]
    assert process.returncode == 143
    assert errors.endswith("error: the process was told to end (SIGTERM)\n")
    assert "told to end" in (tmp_path / "told").read_text()
    assert list(tmp_path.rglob("*.partial")) == []


def test_a_file_system_without_locks_is_named(tmp_path, monkeypatch):
    def lacking(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(fcntl, "flock", lacking)
    with pytest.raises(StorageError, match="has no file locks: mount"), locked(Folder.at(tmp_path)):
        pass


def test_a_lease_is_taken_early_only_by_one_who_can_see_that_its_holder_died(s3_url):
    place, name = Folder.at(s3_url), "leases/0000000001.json"
    with locked(place):
        ours = read_document(place, name)
    with subprocess.Popen(["true"]) as ended:
        dead = ours | {"pid": ended.pid, "expires": time.time() + 60}
    write_document(place, name, "lease", dead | {"pid_scope": "another container"})
    with pytest.raises(LockedError), locked(place):
        pass
    write_document(place, name, "lease", dead)
    with locked(place):
        assert place.names() == ["leases/0000000002.json"]
