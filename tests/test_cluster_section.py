"""A pipeline's `cluster:` section, and the clusters that it starts."""

import os

import dask.config
import psutil
import pytest

from mtl_dask.cluster.checks import Places
from mtl_dask.cluster.connection import connected
from mtl_dask.cluster.settings import ClusterSettings
from mtl_dask.errors import ClusterError, SettingsError
from mtl_dask.pipeline.loading import build_pipeline, load_pipeline
from tests.clusters import ROOT, assert_closed_to_strangers, listening, wait_for


def section(given, base=ROOT):
    return build_pipeline(
        {"name": "p", "data": {"source": "x"}, "out": "y", "cluster": given}, base
    )


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"adress": "tls://a:1"}, "cluster.adress: unknown key; did you mean 'address'"),
        ({"address": "tls://a:1", "workers": 2}, "address is for a running cluster"),
        ({"workers": 2, "adapt": {"maximum": 3}}, "but not both"),
        ({"adapt": {"minimum": 4, "maximum": 3}}, "cluster.adapt: minimum is above maximum"),
        ({"type": "slurm"}, "cluster.type: .*dask_jobqueue.SLURMCluster"),
        ({"worker_timeout": 0}, "cluster.worker_timeout: .*greater than 0"),
        ("tls://me:hunter2@a:1", "^cluster.address: a scheduler's address holds no credentials"),
    ],
)
def test_a_wrong_section_is_refused(given, message):
    with pytest.raises(SettingsError, match=message) as error:
        section(given)
    assert "hunter2" not in str(error.value)


def test_the_flag_replaces_the_cluster_and_keeps_its_timeouts(tmp_path):
    assert section("s.json", tmp_path).cluster.address == str(tmp_path / "s.json")
    queue = section({"type": "a.Cluster", "options": {"token": "hunter2"}, "connect_timeout": 5})
    assert "hunter2" not in repr(queue) + queue.model_dump_json()
    assert queue.cluster.timeout("worker") > queue.cluster.at("local").timeout("worker")
    assert queue.cluster.at("a:1") == ClusterSettings(address="a:1", connect_timeout=5)


class OpenCluster:
    def __init__(self, token=None):
        raise RuntimeError(f"no room\nthe arguments were {token}")


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        ({"type": "absent.Cluster"}, SettingsError, "absent.Cluster cannot be imported"),
        ({"type": f"{__name__}.OpenCluster"}, SettingsError, "takes no certificates"),
        ({"options": {"security": False}}, SettingsError, "set cluster.unauthenticated"),
        (
            {"type": f"{__name__}.OpenCluster", "unauthenticated": True, "options": {"token": "s"}},
            ClusterError,
            "OpenCluster cluster: no room$",
        ),
    ],
)
def test_a_cluster_that_cannot_be_started_safely_is_not(given, error, message):
    with pytest.raises(error, match=message), connected(ClusterSettings(**given), Places()):
        pass


def test_a_local_cluster_is_closed_to_strangers_and_ends_with_the_run():
    before = listening(os.getpid())
    with connected(ClusterSettings(workers=1, worker_timeout=180), Places()) as client:
        assert client.scheduler.address.startswith("tls://127.0.0.1:")
        worker = client.submit(os.getpid).result()
        assert worker != os.getpid()
        assert_closed_to_strangers(listening(os.getpid()) - before)
    assert not psutil.pid_exists(worker)


def test_a_task_that_kills_its_workers_is_explained():
    def work():
        with connected(ClusterSettings(workers=1, worker_timeout=180), Places()) as client:
            client.submit(os._exit, 1).result()

    fragile = dask.config.set({"distributed.scheduler.allowed-failures": 0})
    with fragile, pytest.raises(ClusterError, match="died on one task, the last being tls://127"):
        work()


def test_the_slurm_example_scales_up_from_nothing(tmp_path, monkeypatch):
    """Through dask-jobqueue, with an `sbatch` that runs the job's script on this machine."""
    pytest.importorskip("dask_jobqueue")
    commands = {
        "sbatch": 'cp "$1" ~/job; set -m; bash ~/job >~/log 2>&1 & echo $!',
        "scancel": 'kill -- "-$1"',
    }
    for name, line in commands.items():
        (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{line}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("HOME", str(tmp_path))
    example = load_pipeline(ROOT / "cluster" / "slurm.yaml").cluster
    flags = [*example.options["worker_extra_args"], "--host", "127.0.0.1"]
    options = example.options | {
        "scheduler_options": {"host": "127.0.0.1"},
        "worker_extra_args": flags,
    }
    changes = {"options": options, "adapt": {"maximum": 1}, "worker_timeout": 180}

    with connected(ClusterSettings(type=example.type, **changes), Places()) as client:
        worker = client.submit(os.getpid).result()
        assert_closed_to_strangers(listening(psutil.Process(worker).ppid()))
        (key,) = tmp_path.glob(".dask-jobqueue.worker.key.*")
        assert key.stat().st_mode & 0o077 == 0
    script = (tmp_path / "job").read_text()
    for expected in (
        "#SBATCH -p normal",
        "--cpus-per-task=8",
        "--lifetime 110m",
        "tls://127.0.0.1",
    ):
        assert expected in script
    wait_for(lambda: not psutil.pid_exists(worker) or psutil.Process(worker).status() == "zombie")
