"""Before any work goes to a node: does it run the same code, and does it see the same data?"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mtl_dask.cluster import node
from mtl_dask.errors import ClusterError, first_line
from mtl_dask.io.formats.patterns import split_pattern
from mtl_dask.storage.disk import staging
from mtl_dask.storage.folder import Folder

_NAMED = 3


@dataclass(frozen=True)
class Places:
    """What the nodes must reach. A place to read may be a pattern."""

    reads: Sequence[Folder] = ()
    writes: Sequence[Folder] = ()


def check_nodes(
    client: Any, workers: Sequence[str], places: Places, *, drives: bool = False
) -> None:
    """Check some workers. If the scheduler's host `drives` the run, it needs the places too."""
    if not workers and not drives:
        return
    answers = _ask(client, workers, True, node.describe)
    _refuse({name: _difference(answer) for name, answer in answers.items()})
    client.run_on_scheduler(node.warm_up)

    # One URL is one place for all. One path may be each node's own disk, which a marker shows.
    looked = [split_pattern(place)[0] for place in places.reads]
    looked += [place for place in places.writes if not place.is_local]
    local = [place for place in places.writes if place.is_local]
    with _markers(local) as markers:
        answers = _ask(client, workers, drives, node.look_at, looked, markers)
    _refuse({name: first_line(a) for name, a in answers.items() if isinstance(a, Exception)})
    here = client.sync(node.look_at, looked, ())
    for number, place in enumerate([*looked, *local]):
        found = {name: answer[number] for name, answer in answers.items()}
        # Data that nobody sees is missing, which is for the reader to say.
        exists = number >= len(looked) or True in (here[number], *found.values())
        _refuse({name: _obstacle(place, seen, exists) for name, seen in found.items()})


def _ask(
    client: Any, workers: Sequence[str], scheduler: bool, question: Callable[..., Any], *args: Any
) -> dict[str, Any]:
    """Each node's answer or error, by the name that its operator knows it by."""
    answers = {}
    if scheduler:
        name = f"the scheduler at {client.scheduler.address}"
        try:
            answers[name] = client.run_on_scheduler(question, *args)
        except (ImportError, AttributeError) as error:
            answers[name] = error
    replies = client.run(question, *args, workers=workers, on_error="return") if workers else {}
    # A worker that has left since is no obstacle.
    present = client.scheduler_info(n_workers=-1)["workers"]
    for address in sorted(replies.keys() & present.keys()):
        given = present[address]["name"]
        name = f"worker {address}" if given == address else f"worker {given} at {address}"
        answers[name] = replies[address]
    return answers


def _difference(theirs: Mapping[str, str] | Exception) -> str | None:
    ours = node.versions()
    if isinstance(theirs, OSError):
        return f"cannot be reached from the scheduler: {first_line(theirs)}"
    if isinstance(theirs, Exception):
        return f"cannot import mtl-dask {ours['mtl-dask']}: {first_line(theirs)}"
    for name, parts in node.AGREEMENT.items():
        if name not in theirs:
            return f"does not have {name} installed"
        if theirs[name].split(".")[:parts] != ours[name].split(".")[:parts]:
            return f"has {name} {theirs[name]}, and this machine has {ours[name]}"
    if theirs[node.SOURCE] != ours[node.SOURCE]:
        build = f"another build of mtl-dask {ours['mtl-dask']}"
        return f"runs {build}: install the same one there, and restart it"
    return None


def _obstacle(place: Folder, seen: bool | str, exists: bool) -> str | None:
    if isinstance(seen, str):
        return f"cannot use {place}: {seen.removeprefix(f'cannot use {place}: ')}"
    if exists and not seen:
        return f"does not see {place}: use a shared file system or an object store"
    return None


@contextmanager
def _markers(places: Sequence[Folder]) -> Iterator[list[Path]]:
    """A new hidden file at each place, or as near above it as there is a folder."""
    with ExitStack() as stack:
        markers = []
        for place in places:
            path = Path(place.address)
            nearest = next(folder for folder in (path, *path.parents) if folder.is_dir())
            markers.append(stack.enter_context(staging(nearest / "marker")))
            markers[-1].touch()
        yield markers


def _refuse(problems: Mapping[str, str | None]) -> None:
    if found := [f"{name} {problem}" for name, problem in problems.items() if problem]:
        more = [f"and {len(found) - _NAMED:,} more"] if len(found) > _NAMED else []
        raise ClusterError("; ".join([*found[:_NAMED], *more]))
