"""Start a cluster for one run, closed to everyone else."""

import inspect
import pkgutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import dask.config
from dask.system import CPU_COUNT
from distributed import LocalCluster
from distributed.deploy.utils import nprocesses_nthreads
from distributed.security import Security
from distributed.system import MEMORY_LIMIT

from mtl_dask.cluster.settings import LOCAL, ClusterSettings
from mtl_dask.core.limits import machine_memory
from mtl_dask.errors import ClusterError, SettingsError, first_line

#: Dask always opens an HTTP port, which asks for no certificate. With no routes it serves nothing.
_NO_ROUTES: dict[str, Any] = {
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
}
_LOOPBACK = "127.0.0.1:0"
_NO_DASHBOARD = {"dashboard": False, "dashboard_address": _LOOPBACK}


@contextmanager
def started(settings: ClusterSettings) -> Iterator[Any]:
    kind = _resolve(settings.type)
    with ExitStack() as stack:
        given = settings.options | (settings.options.get("scheduler_options") or {})
        if "dashboard_address" not in given:
            stack.enter_context(dask.config.set(_NO_ROUTES))
        options = _options(kind, settings)
        try:
            cluster = stack.enter_context(kind(**options))
            if settings.adapt:
                cluster.adapt(**settings.adapt.model_dump())
            elif settings.workers:
                cluster.scale(settings.workers)
        except Exception as error:
            problem = f"cannot start the {settings.type} cluster: {first_line(error)}"
            raise ClusterError(problem) from None
        yield cluster


def _resolve(name: str) -> Any:
    try:
        return LocalCluster if name == LOCAL else pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise SettingsError(f"cluster.type {name} cannot be imported: {error}") from None


def _options(kind: Any, settings: ClusterSettings) -> dict[str, Any]:
    """The user's arguments, over ours."""
    options, parameters = dict(settings.options), inspect.signature(kind).parameters
    if "security" in parameters and not settings.unauthenticated:
        options["security"] = _security(options.get("security"))
    # A gateway issues certificates of its own.
    elif not (settings.unauthenticated or kind.__module__.startswith("dask_gateway")):
        raise SettingsError(
            f"{settings.type} takes no certificates, so anyone who reaches its scheduler could "
            "run code. If the network keeps them out, set cluster.unauthenticated: true"
        )
    if kind is LocalCluster:
        return _local_options(settings) | options
    if hasattr(kind, "job_cls"):
        return options | _job_queue_options(kind, options)
    return options


def _local_options(settings: ClusterSettings) -> dict[str, Any]:
    size = {"n_workers": settings.workers}
    if settings.adapt:
        size = {"n_workers": settings.adapt.minimum, "threads_per_worker": 1}
    quiet = {} if "dashboard_address" in settings.options else {"scheduler_kwargs": _NO_DASHBOARD}
    return size | quiet | _within_quota(settings)


def _within_quota(settings: ClusterSettings) -> dict[str, Any]:
    """Dask shares out the whole machine among its workers, whatever SLURM or systemd allows."""
    if (memory := machine_memory()) == MEMORY_LIMIT:
        return {}
    workers = settings.adapt.maximum if settings.adapt else settings.workers
    threads = settings.options.get("threads_per_worker")
    if not (workers := workers or settings.options.get("n_workers")):
        workers = max(1, CPU_COUNT // threads) if threads else nprocesses_nthreads()[0]
    return {"memory_limit": memory // workers}


def _job_queue_options(kind: Any, options: dict[str, Any]) -> dict[str, Any]:
    """dask-jobqueue would serve a dashboard on every interface, from each node."""
    site = dask.config.get(f"jobqueue.{options.get('config_name') or kind.job_cls.config_name}", {})

    def given(name: str) -> Any:
        return options.get(name) or site.get(name.replace("_", "-")) or ()

    scheduler = dict(given("scheduler_options"))
    if "dashboard_address" not in scheduler:
        scheduler |= _NO_DASHBOARD
    flags = ["--no-dashboard", "--dashboard-address", _LOOPBACK]
    no_routes = "export DASK_DISTRIBUTED__WORKER__HTTP__ROUTES='[]'"
    return {
        "scheduler_options": scheduler,
        # Each setting has an older name, which ours would hide.
        "worker_extra_args": [*flags, *(given("worker_extra_args") or given("extra"))],
        "job_script_prologue": [no_routes, *(given("job_script_prologue") or given("env_extra"))],
    }


def _security(given: Any) -> Security:
    """Certificates from the options, else from Dask's settings, else made for this run."""
    if isinstance(given, dict):
        return Security(**given, require_encryption=True)
    if given is False:
        raise SettingsError("to do without certificates, set cluster.unauthenticated: true")
    configured = Security(require_encryption=True)
    roles = map(configured.get_tls_config_for_role, ("scheduler", "worker", "client"))
    return configured if all(role["cert"] for role in roles) else Security.temporary()
