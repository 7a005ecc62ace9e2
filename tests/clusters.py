"""Real Dask processes on loopback, started as an operator would, and a proxy that misbehaves."""

import http.client
import json
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import dask.config
import pandas as pd
import psutil
from distributed import Client
from typer.testing import CliRunner

from mtl_dask.cli.app import app
from mtl_dask.io.formats.pieces import SMALL_BYTES
from mtl_dask.model import coefficient_table
from mtl_dask.pipeline.opening import open_model
from mtl_dask.storage.folder import Folder
from tests.files import sales

ROOT = Path(__file__).parents[1]
SCRIPT = ROOT / "cluster" / "tls-cluster"
#: In seconds, for what takes a few on an idle machine.
PATIENCE = 180


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.05)
    return result


def listening(pid):
    """The addresses that a process and its descendants listen on."""
    process = psutil.Process(pid)
    found = set()
    for each in (process, *process.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            found |= {c.laddr for c in each.net_connections() if c.status == psutil.CONN_LISTEN}
    return found


def http_status(port, path):
    """None if the port speaks no HTTP."""
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
    try:
        connection.request("GET", path)
        return connection.getresponse().status
    except (OSError, http.client.HTTPException):
        return None
    finally:
        connection.close()


def assert_closed_to_strangers(addresses):
    assert {address.ip for address in addresses} == {"127.0.0.1"}
    pages = ("/health", "/metrics", "/json/identity.json", "/info/main/workers.html")
    assert {http_status(a.port, page) for a in addresses for page in pages} == {None, 404}


def command(*arguments):
    """The command, in this process."""
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def state(pipeline, run=None):
    return json.loads(
        command("status", pipeline, *filter(None, [run]), "--json", "--last", 1).stdout
    )


def write_pipeline(path, place, options=None, days=4, large=False, **sections):
    """A pipeline whose data is written now under a path or URL."""
    # Small files are read where the run is driven. A column that no one reads makes them large.
    padding = "x" * (large * SMALL_BYTES // days // 400 + 1)
    for day in range(days):
        rows = sales(400, day).assign(padding=padding)
        content = rows.to_parquet(compression=None, use_dictionary=False, write_statistics=False)
        Folder.at(f"{place}/drops", options).write(f"{day}.parquet", content)
    data = {"task": "store", "target": "units", "time": "day", "settle_seconds": 0}
    data["features"] = ["unit_price", "visits", "region"]
    fields = {
        "name": "demand",
        "data": {"source": f"{place}/drops/*.parquet", **data},
        "model": {"type": "psvr"},
        "workdir": f"{place}/work",
        "report": False,
        "storage_options": options,
    }
    path.write_text(json.dumps(fields | sections))
    return path


def assert_same_model(pipeline, other):
    ours, theirs = (coefficient_table(open_model(str(path))[0]) for path in (pipeline, other))
    pd.testing.assert_frame_equal(ours, theirs, rtol=1e-6)


class TlsCluster:
    def __init__(self, folder):
        self.folder, self.processes = folder, {}
        self.file, self.certs = folder / "scheduler.json", folder / "certs"
        self.env = os.environ | {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "MTL_DASK_CERTS": str(self.certs),
            "NO_PROXY": "127.0.0.1",
        }
        subprocess.run([SCRIPT, "certificates"], env=self.env, check=True, capture_output=True)

    def __enter__(self):
        self._start("scheduler", "scheduler", "--port", "0", "--scheduler-file", self.file)
        return self

    def __exit__(self, *_):
        for name in list(self.processes):
            self.kill(name)

    @property
    def address(self):
        wait_for(lambda: self.file.exists() and self.file.read_text().endswith("}"))
        return json.loads(self.file.read_text())["address"]

    @property
    def settings(self):
        """What a client needs, as Dask's settings."""
        files = {"ca-file": "ca", "client.cert": "cert", "client.key": "key"}
        return {
            f"distributed.comm.tls.{key}": str(self.certs / "client" / f"{name}.pem")
            for key, name in files.items()
        }

    def add_worker(self, name, site=None):
        """`site` is a folder whose modules come before the installed ones."""
        flags = ["--name", name, "--nthreads", "1", "--no-nanny"]
        paths = os.pathsep.join(map(str, filter(None, (site, os.environ.get("PYTHONPATH")))))
        self._start(name, "worker", self.address, *flags, PYTHONPATH=paths)

    def wait_for_workers(self, *names):
        with self.client() as client:
            present = lambda: client.scheduler_info(n_workers=-1)["workers"].values()  # noqa: E731
            wait_for(lambda: {worker["name"] for worker in present()} == set(names))

    @contextmanager
    def client(self):
        with dask.config.set(self.settings), Client(self.address, set_as_default=False) as client:
            yield client

    def kill(self, name):
        process = self.processes.pop(name)
        process.send_signal(signal.SIGKILL)
        process.wait()

    def mtl_dask(self, *arguments):
        """The command, in a process of its own that has the client's certificate."""
        command = [SCRIPT, "client", sys.executable, "-m", "mtl_dask", *map(str, arguments)]
        return subprocess.run(
            command, env=self.env, capture_output=True, text=True, timeout=PATIENCE
        )

    def sender(self, request):
        """The name of the process that sent a request to the proxy, if it is one of these."""
        for name, process in list(self.processes.items()):
            with suppress(psutil.NoSuchProcess):
                ours = psutil.Process(process.pid).net_connections()
                if request.client_address in [connection.laddr for connection in ours]:
                    return name
        return None

    def logs(self):
        return "".join(path.read_text() for path in self.folder.glob("*.log"))

    def _start(self, name, *arguments, **env):
        with (self.folder / f"{name}.log").open("w") as log:
            self.processes[name] = subprocess.Popen(
                [SCRIPT, *arguments], env=self.env | env, cwd=self.folder, stdout=log, stderr=log
            )


class _Forwarding(BaseHTTPRequestHandler):
    def forward(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = self.server.meddle(self)
        if fault == "drop":
            return
        if fault == "forbidden":
            self.send_error(403)
            return
        if fault != "unavailable":
            upstream = http.client.HTTPConnection(self.server.upstream)
            upstream.request(self.command, self.path, body, dict(self.headers))
            reply = upstream.getresponse()
            content = reply.read()
            upstream.close()
        if fault in ("unavailable", "done, but unavailable"):
            self.send_error(503)
            return
        self.send_response_only(reply.status)
        for header in reply.getheaders():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(content[: len(content) // 2] if fault == "cut" else content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward

    def log_message(self, *_):
        pass


@contextmanager
def proxy(s3_options, meddle):
    """Storage options that lead through a proxy. `meddle(request)` may wait, or name a fault."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Forwarding) as server:
        server.upstream, server.meddle = urlsplit(s3_options["endpoint"]).netloc, meddle
        server.handle_error = lambda *_: None  # A killed process leaves its request unanswered.
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield s3_options | {"endpoint": f"http://127.0.0.1:{server.server_port}"}
        finally:
            server.shutdown()
