"""Detached runs on `dask scheduler` and `dask worker` processes, with mutual TLS and S3."""

import signal
import socket
import ssl
import threading
from collections import Counter
from pathlib import Path

import dask.config
import psutil
import pytest

from mtl_dask.cluster.checks import Places
from mtl_dask.cluster.connection import connected
from mtl_dask.cluster.settings import ClusterSettings
from mtl_dask.errors import ClusterError, SettingsError
from mtl_dask.pipeline.jobs import status as jobs
from mtl_dask.storage.folder import Folder
from tests.clusters import (
    PATIENCE,
    TlsCluster,
    assert_closed_to_strangers,
    assert_same_model,
    command,
    listening,
    proxy,
    state,
    write_pipeline,
)


@pytest.fixture
def tls(tls_scheduler):
    """With one worker of one thread, which a driver that was a task would leave none of."""
    if len(tls_scheduler.processes) == 1:
        tls_scheduler.add_worker("first")
        tls_scheduler.wait_for_workers("first")
    with dask.config.set(tls_scheduler.settings):
        yield tls_scheduler


def worker_of(cluster):
    (name,) = cluster.processes.keys() - {"scheduler"}
    return name


def test_a_submitted_run_outlives_its_submitter_and_its_workers(tls, s3_url, s3_options, tmp_path):
    disconnected, killed, requests = threading.Event(), [], Counter()

    def kill_a_writer_and_then_a_reader(request):
        if len(killed) == 2 or "/store/" not in request.path or not (name := tls.sender(request)):
            return
        requests[name, request.command] += 1
        # Well into the scan, with some of its segments written or read.
        if request.command == ("PUT", "GET")[len(killed)] and requests[name, request.command] == 9:
            disconnected.wait(PATIENCE)
            tls.kill(name)
            killed.append(name)
            tls.add_worker(f"after-{name}")

    with proxy(s3_options, kill_a_writer_and_then_a_reader) as options:
        pipeline = write_pipeline(tmp_path / "cluster.yaml", s3_url, options, large=True)
        submitted = tls.mtl_dask("submit", pipeline, "--scheduler", tls.file)
        assert submitted.returncode == 0, submitted.stderr
        run = submitted.stdout.strip()
        assert state(pipeline, run)["state"] == "running"
        disconnected.set()
        followed = command("logs", f"{s3_url}/work", run, "--follow")
        assert followed.exit_code == 0, followed.output
        assert "Promoted version 1, of 1,600 rows" in followed.stdout
        assert len(killed) == 2

        undisturbed = write_pipeline(tmp_path / "threads.yaml", tmp_path)
        command("run", undisturbed)
        assert_same_model(pipeline, undisturbed)

    assert command("status", f"{s3_url}/work").stdout.split() == [run, "promoted", "version", "1"]
    work = Folder.at(f"{s3_url}/work")
    everything = [tls.logs().encode(), submitted.stderr.encode(), *map(work.read, work.names())]
    assert not any(s3_options["secret_access_key"].encode() in text for text in everything)


def test_a_client_without_our_certificate_is_refused(tls, tmp_path):
    host, port = tls.address.removeprefix("tls://").split(":")
    context = ssl.create_default_context(cafile=tls.certs / "client" / "ca.pem")
    context.check_hostname, context.verify_flags = False, ssl.VERIFY_DEFAULT

    def greeting():
        with context.wrap_socket(socket.create_connection((host, port), 60)) as connection:
            return connection.recv(1)

    with pytest.raises(ssl.SSLError, match="CERTIFICATE_REQUIRED"):
        greeting()
    context.load_cert_chain(tls.certs / "client" / "cert.pem", tls.certs / "client" / "key.pem")
    assert greeting()

    def connect(address=tls.address):
        with connected(ClusterSettings(address=address, connect_timeout=0.5), Places()):
            pass

    none = dask.config.set(dict.fromkeys(tls.settings))
    with none, pytest.raises(ClusterError, match="needs a certificate"):
        connect()
    foreign = TlsCluster(tmp_path).settings
    with dask.config.set(foreign), pytest.raises(ClusterError, match="no TLS connection"):
        connect()
    with pytest.raises(ClusterError, match="refused this client"):
        connect(f"tcp://{host}:{port}")


def test_the_script_listens_on_loopback_and_serves_no_page(tls):
    for process in tls.processes.values():
        assert_closed_to_strangers(listening(process.pid))


def test_a_worker_that_may_not_read_the_data_is_named(tls, s3_url, s3_options, tmp_path):
    name = worker_of(tls)
    with proxy(s3_options, lambda request: tls.sender(request) == name and "forbidden") as options:
        pipeline = write_pipeline(tmp_path / "pipeline.yaml", s3_url, options, days=1)
        with pytest.raises(ClusterError, match=f"^worker {name} at tls:.* cannot use {s3_url}"):
            command("submit", pipeline, "--scheduler", tls.address)
        found = state(pipeline)
    assert (found["state"], found["detail"].split()[:2]) == ("failed", ["worker", name])
    assert s3_options["secret_access_key"] not in found["detail"] + tls.logs()


@pytest.mark.skipif(not Path("/proc/self/cwd").exists(), reason="it needs Linux's /proc")
@pytest.mark.parametrize("use", ["reads", "writes"])
def test_a_path_that_is_another_disk_on_a_worker_is_noticed(tls, tmp_path, monkeypatch, use):
    # One path that leads each process to a folder of its own, as on machines that share no disk.
    place = Folder("/proc/self/cwd/data")
    monkeypatch.chdir(tmp_path)
    place.write("rows.csv", b"")
    (tls.folder / "data").mkdir(exist_ok=True)
    refused = pytest.raises(ClusterError, match=f"^worker {worker_of(tls)} .* does not see {place}")
    with refused, connected(ClusterSettings(address=tls.address), Places(**{use: [place]})):
        pass
    assert [path.name for path in (tmp_path / "data").iterdir()] == ["rows.csv"]


def test_a_cancelled_run_commits_nothing_and_frees_the_cluster(tls, s3_url, s3_options, tmp_path):
    reading, cancelled = threading.Event(), threading.Event()

    def hold_the_worker(request):
        if "/store/" in request.path and tls.sender(request):
            reading.set()
            cancelled.wait(PATIENCE)

    with proxy(s3_options, hold_the_worker) as options:
        pipeline = write_pipeline(tmp_path / "p.yaml", s3_url, options, 1, cluster=tls.address)
        run = command("submit", pipeline).stdout.strip()
        assert reading.wait(PATIENCE)
        assert command("cancel", pipeline).stdout.split()[:2] == [run, "cancelled"]
        cancelled.set()
        assert "error: the run was cancelled" in command("logs", pipeline).stdout
        assert not Folder.at(f"{s3_url}/work/registry").names()
        with pytest.raises(SettingsError, match="nothing to cancel"):
            command("cancel", pipeline, run)
        assert command("run", pipeline).exit_code == 0
        assert state(pipeline)["state"] == "promoted"


def test_a_run_whose_process_was_killed_shows_as_failed(s3_url, s3_options, tmp_path, monkeypatch):
    reading, over = threading.Event(), threading.Event()

    def hold_the_reader(request):
        if request.command == "GET" and request.path.endswith(".parquet"):
            reading.set()
            over.wait(PATIENCE)

    with proxy(s3_options, hold_the_reader) as options:
        pipeline = write_pipeline(tmp_path / "pipeline.yaml", s3_url, options, days=1)
        run = command("submit", pipeline).stdout.strip()
        assert reading.wait(PATIENCE)
        found = state(pipeline, run)
        assert found["state"] == "running"
        driver = psutil.Process(found["pid"])
        assert s3_options["secret_access_key"] not in " ".join(driver.cmdline())
        driver.send_signal(signal.SIGKILL)
        over.set()
        monkeypatch.setattr(jobs, "SILENCE_SECONDS", 1)
        followed = command("logs", pipeline, "--follow")
    assert followed.exit_code == 1
    assert "failed     no sign of life since" in followed.stderr


# It ends the module's scheduler, so it comes last.
def test_a_run_whose_scheduler_died_shows_as_failed(tls, s3_url, s3_options, tmp_path):
    def kill_the_scheduler(request):
        if "/store/" in request.path and "scheduler" in tls.processes and tls.sender(request):
            tls.kill("scheduler")

    with proxy(s3_options, kill_the_scheduler) as options:
        hooks = {"failed": "echo $MTL_DASK_RUN_ID >> failures"}
        pipeline = write_pipeline(tmp_path / "pipeline.yaml", s3_url, options, 1, hooks=hooks)
        run = command("submit", pipeline, "--scheduler", tls.address).stdout.strip()
        assert command("logs", pipeline, "--follow").exit_code == 1
        found = state(pipeline, run)
    assert found["detail"] == f"the connection to the scheduler at {tls.address} was lost"
    assert (found["state"], found["record"]["outcome"]) == ("failed", "failed")
    assert (tmp_path / "failures").read_text().split() == [run]
