"""The files in cluster/, each before its own ecosystem's checker where that is installed."""

import json
import os
import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path

import jsonschema
import pytest
from ruamel.yaml import YAML

from tests.clusters import ROOT, SCRIPT

FOLDER = ROOT / "cluster"


def read_yaml(path):
    return YAML(typ="safe").load(path)


def checked(checker, *arguments, **env):
    if not shutil.which(checker):
        pytest.skip(f"{checker} is not installed")
    done = subprocess.run(
        [checker, *arguments], env=os.environ | env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def test_the_script_passes_shellcheck():
    checked("shellcheck", SCRIPT)


def test_keys_are_private_and_never_replaced(tmp_path):
    issue = [SCRIPT, "certificates"]
    env = os.environ | {"MTL_DASK_CERTS": "certs"}
    subprocess.run(issue, cwd=tmp_path, env=env, check=True, capture_output=True)
    keys = {path: path.read_bytes() for path in tmp_path.glob("certs/*/key.pem")}
    assert len(set(keys.values())) == 4
    assert not any(path.stat().st_mode & 0o077 for path in keys)
    again = subprocess.run(issue, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert (again.returncode, "exists already" in again.stderr) == (1, True)
    assert keys == {path: path.read_bytes() for path in keys}


def test_the_dockerfile_passes_hadolint():
    checked("hadolint", FOLDER / "Dockerfile")


def test_compose_publishes_no_port_and_gives_each_role_only_its_key():
    flags = ["--file", FOLDER / "compose.yaml", "--profile", "client"]
    done = checked(
        "docker-compose", *flags, "config", "--format", "json", OWNER="1:1", PROJECT="/p"
    )
    services = json.loads(done.stdout)["services"]
    assert services.keys() == {"scheduler", "worker", "client"}
    for role, service in services.items():
        assert "ports" not in service
        assert {volume["target"] for volume in service["volumes"]} == {"/project", f"/certs/{role}"}


def test_the_cron_job_is_valid_and_forbids_overlap():
    path = FOLDER / "kubernetes" / "cronjob.yaml"
    assert read_yaml(path)["spec"]["concurrencyPolicy"] == "Forbid"
    assert "passed" in checked("kubernetes-validate", "--strict", path).stdout


def closed(schema):
    """Kubernetes drops the keys that a schema does not list. Here they are errors."""
    if not isinstance(schema, dict):
        return schema
    strict = {"additionalProperties": False} if "properties" in schema else {}
    return strict | {key: closed(value) for key, value in schema.items()}


def test_the_dask_cluster_fits_the_operators_definition():
    if not (package := find_spec("dask_kubernetes")):
        pytest.skip("dask-kubernetes is not installed")
    (definition,) = Path(package.origin).parent.rglob("crds/daskcluster.yaml")
    schema = read_yaml(definition)["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
    cluster = read_yaml(FOLDER / "kubernetes" / "cluster.yaml")
    jsonschema.validate(cluster["spec"], closed(schema["properties"]["spec"]))
    assert cluster["spec"]["scheduler"]["service"]["type"] == "ClusterIP"


def test_the_timer_passes_systemd_analyze():
    units = [FOLDER / "systemd" / f"mtl-dask@.{kind}" for kind in ("service", "timer")]
    # A key that systemd does not know is only a message.
    assert "mtl-dask" not in checked("systemd-analyze", "verify", *units).stderr
