"""No scheduler, no workers, unfit nodes, and storage that comes and goes."""

import errno
import shutil
import signal
import socket
import time
from collections import Counter
from contextlib import nullcontext
from functools import partial
from itertools import count, cycle
from pathlib import Path

import dask.config
import numpy as np
import pytest

import mtl_dask
from mtl_dask import Dataset, MultiTaskPSVR
from mtl_dask.cluster import connection, node
from mtl_dask.cluster.checks import Places, check_nodes
from mtl_dask.cluster.connection import connected
from mtl_dask.cluster.settings import ClusterSettings
from mtl_dask.engine import retry
from mtl_dask.engine.executor import current_client
from mtl_dask.engine.scan import scan
from mtl_dask.engine.source import Part, Source
from mtl_dask.errors import ClusterError, DataError
from mtl_dask.io.streaming import computed_tables
from mtl_dask.storage.folder import Folder
from tests.clusters import (
    PATIENCE,
    assert_same_model,
    command,
    proxy,
    state,
    write_pipeline,
)
from tests.files import sales


@pytest.fixture
def tls(tls_scheduler, monkeypatch):
    """A scheduler with no workers."""
    monkeypatch.setattr(connection, "WATCH_SECONDS", 0.1)
    with dask.config.set(tls_scheduler.settings):
        yield tls_scheduler
    for name in tls_scheduler.processes.keys() - {"scheduler"}:
        tls_scheduler.kill(name)
    tls_scheduler.wait_for_workers()


@pytest.fixture
def nobody():
    """An address that is ours, and at which nothing listens."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"tcp://127.0.0.1:{reserved.getsockname()[1]}"


@pytest.mark.parametrize("name", ["fit", "ingest", "predict", "run", "submit"])
def test_every_command_times_out_without_a_scheduler(name, nobody, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MTL_DASK_CONNECT_TIMEOUT", "0.1")
    pipeline = write_pipeline(tmp_path / "pipeline.yaml", tmp_path, days=1)
    rows = sales()
    MultiTaskPSVR(task_column="store").fit(rows[["store", "visits"]], rows.units).save("model")
    training = ["drops", "--task", "store", "--target", "units", "--out", "new"]
    scoring = ["model", "drops", "--out", "new.csv"]
    arguments = {"fit": training, "ingest": training, "predict": scoring}.get(name, [pipeline])
    with pytest.raises(ClusterError, match=f"no scheduler answered at {nobody} within 0.1 s"):
        command(name, *arguments, "--scheduler", nobody)
    assert not list(tmp_path.glob("new*"))


@pytest.mark.parametrize(
    ("form", "message"),
    [
        ("tcp://127.0.0.1:{}", "no scheduler answered"),
        ("http://127.0.0.1:{}", "unknown address scheme 'http'"),
        ("127.0.0.1:{}/status", "cannot connect to"),
    ],
)
def test_a_dashboards_address_is_not_waited_on_for_ever(form, message):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = form.format(silent.getsockname()[1])
        settings = ClusterSettings(address=address, connect_timeout=0.1)
        with pytest.raises(ClusterError, match=message), connected(settings, Places()):
            pass


def test_a_run_that_never_began_is_recorded_and_announced(tmp_path):
    cluster = {"address": "absent.json", "connect_timeout": 0.1}
    hooks = {"failed": "echo $MTL_DASK_RUN_REASON >> failures"}
    pipeline = write_pipeline(tmp_path / "p.yaml", tmp_path, cluster=cluster, hooks=hooks)
    with pytest.raises(ClusterError, match=f"no scheduler file at {tmp_path}/absent.json") as error:
        command("run", pipeline)
    found = state(pipeline)
    assert (found["state"], found["record"]["reason"]) == ("failed", str(error.value))
    assert (tmp_path / "failures").read_text().splitlines() == [str(error.value)]


def test_a_scheduler_without_workers_is_not_waited_on_for_ever(tls):
    settings = ClusterSettings(address=tls.address, worker_timeout=0.2)
    refused = pytest.raises(ClusterError, match=f"{tls.address} has had no worker for 0.2 s")
    with refused, connected(settings, Places()):
        pass


def test_losing_every_worker_ends_the_wait(tls):
    tls.add_worker("only")
    settings = ClusterSettings(address=tls.address, worker_timeout=PATIENCE, recovery_timeout=2)

    def work():
        with connected(settings, Places()) as client:
            assert current_client() is client
            tls.kill("only")
            client.submit(abs, -1).result(PATIENCE)

    with pytest.raises(ClusterError, match="lost all its workers, and none has come in 2 s"):
        work()
    assert current_client() is None


def test_a_scheduler_that_hangs_ends_the_wait(tls):
    tls.add_worker("only")
    scheduler = tls.processes["scheduler"]
    tls.wait_for_workers("only")
    settings = ClusterSettings(address=tls.address, recovery_timeout=2)

    def work():
        with connected(settings, Places()) as client:
            scheduler.send_signal(signal.SIGSTOP)
            try:
                client.submit(abs, -1).result(PATIENCE)
            finally:
                scheduler.send_signal(signal.SIGCONT)

    with pytest.raises(ClusterError, match=f"{tls.address} has not answered for 2 s"):
        work()


def test_unfit_workers_are_named_even_if_they_join_late(tls, tmp_path):
    (tmp_path / "bare").mkdir()
    (tmp_path / "bare/sitecustomize.py").write_text("import sys; sys.modules['mtl_dask'] = None")
    (tmp_path / "older/mtl_dask-0.0.1.dist-info").mkdir(parents=True)
    (tmp_path / "older/mtl_dask-0.0.1.dist-info/METADATA").write_text("Version: 0.0.1\n")
    copy = shutil.copytree(Path(mtl_dask.__file__).parent, tmp_path / "patched/mtl_dask")
    (copy / "errors.py").write_text((copy / "errors.py").read_text() + "# A change.\n")
    settings = ClusterSettings(address=tls.address, worker_timeout=PATIENCE)

    def work():
        with connected(settings, Places()):
            for name in ("bare", "older", "patched"):
                tls.add_worker(name, tmp_path / name)
            time.sleep(PATIENCE)

    tls.add_worker("sound")
    with pytest.raises(ClusterError, match=r"^worker (bare|older|patched) at tls://127\.0\.0\.1"):
        work()

    tls.wait_for_workers("sound", "bare", "older", "patched")
    with pytest.raises(ClusterError) as error, connected(settings, Places()):
        pass
    problems = {text.split()[0]: text for text in str(error.value).split("worker ")[1:]}
    assert problems.keys() == {"bare", "older", "patched"}
    assert "cannot import mtl-dask" in problems["bare"]
    assert "has mtl-dask 0.0.1, and this machine has" in problems["older"]
    assert "another build of mtl-dask" in problems["patched"]


@pytest.mark.parametrize(
    ("name", "ours", "refused"),
    [("Python", "3.99.0", True), ("zarr", "3.99.0", True), ("pyarrow", "999.0.0", False)],
)
def test_the_scheduler_is_checked_too(tls, monkeypatch, name, ours, refused):
    theirs = node.versions()
    monkeypatch.setattr(node, "versions", lambda: theirs | {name: ours})
    expected = f"the scheduler at {tls.address} has {name} {theirs[name]}, and this machine has"
    outcome = pytest.raises(ClusterError, match=expected) if refused else nullcontext()
    with tls.client() as client, outcome:
        check_nodes(client, [], Places(), drives=True)


def test_a_run_rides_out_an_object_store_that_fails_now_and_then(s3_url, s3_options, tmp_path):
    requests, faults, caused = count(), cycle(["unavailable", "drop", "cut"]), Counter()

    def meddle(request):
        if next(requests) % 7:
            return None
        reads_an_object = request.command == "GET" and "?" not in request.path
        fault = next(faults) if reads_an_object else "unavailable"
        caused[request.command, fault] += 1
        return fault

    with proxy(s3_options, meddle) as options:
        flaky = write_pipeline(tmp_path / "flaky.yaml", s3_url, options)
        assert command("run", flaky).exit_code == 0
        command("run", steady := write_pipeline(tmp_path / "steady.yaml", tmp_path))
        assert_same_model(flaky, steady)
    assert {("PUT", "unavailable"), ("GET", "drop"), ("GET", "cut")} <= caused.keys()


def test_a_commit_whose_answer_is_lost_is_not_taken_for_another_runs(s3_url, s3_options, tmp_path):
    committed = set()

    def meddle(request):
        if request.headers.get("If-None-Match") and request.path not in committed:
            committed.add(request.path)
            return "done, but unavailable"
        return None

    with proxy(s3_options, meddle) as options:
        pipeline = write_pipeline(tmp_path / "pipeline.yaml", s3_url, options, days=1)
        assert command("run", pipeline).exit_code == 0
        assert state(pipeline)["state"] == "promoted"
    assert len(committed) >= 3


def failing(source, errors):
    """The source, whose last part raises each error once."""

    def read():
        if errors:
            raise DataError("the file cannot be read") from errors.pop()
        return source.parts[-1].read()

    return Source(source.schema, [*source.parts, Part(read, 1)])


def test_a_scan_rides_out_a_network_file_system_but_not_bad_data(monkeypatch):
    monkeypatch.setattr(retry, "PAUSES", (0, 0))
    rows = partial(scan, summarise=lambda blocks: sum(map(len, blocks)), merge=sum)
    source = Dataset.from_arrays(np.ones((5, 2)), np.ones(5), task=np.zeros(5, int))
    stale = OSError(errno.ESTALE, "Stale file handle")
    assert rows(failing(source, [stale, OSError(errno.EIO, "Input/output error")])) == 10
    for errors in ([stale] * 3, [OSError(errno.EACCES, "Permission denied")], [ValueError()]):
        with pytest.raises(DataError):
            rows(failing(source, errors))


def test_batch_scoring_rides_out_a_network_file_system_too(monkeypatch):
    monkeypatch.setattr(retry, "PAUSES", (0,))
    source = Dataset.from_arrays(np.arange(5.0)[:, None])
    stale = failing(source, [OSError(errno.ESTALE, "Stale file handle")])
    tables = computed_tables(stale, lambda block: {"x": block.X[:, 0]})
    assert [x for table in tables for x in table["x"].to_pylist()] == [0, 1, 2, 3, 4] * 2


def test_a_missing_object_is_missing_even_if_the_answer_is_cut_off(s3_url, s3_options):
    faults = iter(["cut"])
    with proxy(s3_options, lambda _: next(faults, None)) as options:
        with pytest.raises(FileNotFoundError):
            Folder.at(s3_url, options).read("absent")
        assert next(faults, None) is None
