"""mtl-dask models"""

from datetime import timedelta
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mtl_dask.cli.common import Json, Where, in_brief, print_scores, print_table
from mtl_dask.cli.parsing import StrictCommand
from mtl_dask.cli.run import print_period

if TYPE_CHECKING:
    from mtl_dask.pipeline.registry.versions import Entry, Registry
    from mtl_dask.pipeline.registry.workdir import Workdir

models = typer.Typer(name="models", help="The versions in a work directory.", no_args_is_help=True)

Number = Annotated[int, typer.Argument(metavar="VERSION")]
Reason = Annotated[str, typer.Option(metavar="TEXT", help="For the audit log.")]

_SHOWN = 10


def _optional(default: str) -> Any:
    return typer.Argument(metavar="[VERSION]", help=f"Default: {default}.")


@models.command("list", cls=StrictCommand)
def list_versions(where: Where, as_json: Json = False) -> None:
    """List the versions, with their accuracy on the rows that came while they served."""
    from mtl_dask.pipeline.registry.versions import Registry
    from mtl_dask.pipeline.training.trials import OURS

    workdir = _workdir(where)
    registry, realised = Registry(workdir.registry), _realised(workdir)
    state, rows = registry.state(), []
    champion_role = "champion, pinned" if state.pinned else "champion"
    for number, version in registry.versions().items():
        lineage = registry.lineage(version)
        role = champion_role if version == state.champion else ""
        facts = {name: lineage[name] for name in ("created", "as_of", "rows", "tasks")}
        score = list(lineage["scores"].get(OURS, {}).items())[:1]
        row = {"version": number, "role": role, "outcome": version.outcome, **facts} | dict(score)
        rows.append(row | {"realised": realised.get(number)})
    if as_json:
        _print_json(rows)
        return
    header = list(dict.fromkeys(n for row in rows for n in row if n != "realised")) or ["version"]
    print_table(header, ([row.get(name) for name in header] for row in rows))
    _print_realised([row["realised"] for row in rows if row["realised"]])


@models.command(cls=StrictCommand)
def show(
    where: Where,
    number: Annotated[int | None, _optional("the champion")] = None,
    as_json: Json = False,
) -> None:
    """Show a version's lineage, once its checksums have been verified."""
    from mtl_dask.pipeline.registry.differences import flattened
    from mtl_dask.pipeline.registry.versions import DOCUMENTS, Registry

    workdir = _workdir(where)
    registry = Registry(workdir.registry)
    version = registry.find(number)
    lineage = registry.lineage(version)
    for name in lineage["checksums"]:
        registry.model(version, name)
    for name in DOCUMENTS:
        registry.document(version, name)
    realised = _realised(workdir).get(version.number)
    own = {"version": version.number, "outcome": version.outcome}
    facts: dict[str, Any] = own | {"model": str(registry.place(version) / "model")} | lineage
    if as_json:
        _print_json(facts | {"realised": realised})
        return
    hidden = {"format", "format_version", "scores", "search", "gate", "segments", "checksums"}
    hidden |= {"held_out_period", *(f"{name}_sha256" for name in DOCUMENTS)}
    facts["drifted_features"] = facts.pop("drift", {})
    facts["files"] = [file["address"] for file in facts["files"]]
    for name, value in flattened({name: v for name, v in facts.items() if name not in hidden}):
        if value is not None:
            print(f"{name}: {in_brief(value) if isinstance(value, list) else value}")
    print_scores(lineage["scores"], lineage["held_out_rows"])
    print_period(lineage.get("held_out_period", ""))
    _print_realised([realised] if realised else [])
    # A version of format 1 has bare comparisons in their place.
    if checks := [check for check in lineage["gate"] if "status" in check]:
        print("\nThe gate")
        for check in checks:
            print(f"{check['check']}: {check['status']}: {check['detail']}")


@models.command(cls=StrictCommand)
def diff(
    where: Where,
    old: Number,
    new: Annotated[int | None, _optional("the champion")] = None,
    as_json: Json = False,
) -> None:
    """Compare two versions: settings, scores, files, tasks and coefficients."""
    from mtl_dask.pipeline.registry.differences import differences

    registry = _registry(where)
    versions = registry.find(old), registry.find(new)
    found = differences(registry, *versions)
    if as_json:
        _print_json(found)
        return
    slopes = list(found["shared_coefficients"].items())[:_SHOWN]
    rows = [*found["values"].items(), *((f"coefficient of {name}", pair) for name, pair in slopes)]
    print_table(["", *(f"version {v.number}" for v in versions)], ([n, *pair] for n, pair in rows))
    for kind in ("files", "tasks", "features"):
        for change, items in found[kind].items():
            if items:
                print(f"{kind} {change}: {in_brief(items)}")


@models.command(cls=StrictCommand)
def promote(where: Where, number: Number, reason: Reason = "") -> None:
    """Make a version the champion, whatever the gate said."""
    _print_change(_registry(where).promote(number, reason))


@models.command(cls=StrictCommand)
def rollback(
    where: Where,
    number: Annotated[int | None, _optional("the champion before this one")] = None,
    reason: Reason = "",
) -> None:
    """Go back to an earlier version, and pin it until it is released."""
    _print_change(_registry(where).rollback(number, reason))


@models.command(cls=StrictCommand)
def release(where: Where, reason: Reason = "") -> None:
    """Let runs promote again after a rollback."""
    _print_change(_registry(where).release(reason))


@models.command(cls=StrictCommand)
def log(where: Where, as_json: Json = False) -> None:
    """Print the audit log."""
    entries = _registry(where).log()
    if as_json:
        _print_json(entries)
        return
    for entry in entries:
        line = f"{entry.at}  {entry.by}  {entry.action} {in_brief(entry.versions)}"
        if entry.action == "add" and entry.state.latest:
            line += f": {entry.state.latest.outcome}"
        print(f"{line} ({entry.reason})" if entry.reason else line)


@models.command(cls=StrictCommand)
def prune(
    where: Where,
    keep: Annotated[
        int, typer.Option(metavar="N", min=0, help="The newest versions to keep.")
    ] = 10,
    grace_hours: Annotated[
        int, typer.Option(metavar="N", min=0, help="How long readers may still need a segment.")
    ] = 24,
    history_days: Annotated[
        int,
        typer.Option(
            metavar="N", min=1, max=10**5, help="How long records and realised accuracy are kept."
        ),
    ] = 90,
) -> None:
    """Delete old versions, segments, run records and accuracy, but nothing that is in use."""
    from mtl_dask.pipeline.registry import pruning

    periods = timedelta(hours=grace_hours), timedelta(history_days)
    versions, segments, runs, history = pruning.prune(_workdir(where), keep, *periods)
    print(f"Deleted {len(versions):,} version(s), {segments:,} segment(s) and {runs:,} record(s)")
    if history:
        print(f"Deleted the realised accuracy of {history:,} run(s)")


def _workdir(where: str) -> "Workdir":
    from mtl_dask.pipeline.opening import open_workdir

    return open_workdir(where)


def _registry(where: str) -> "Registry":
    from mtl_dask.pipeline.registry.versions import Registry

    return Registry(_workdir(where).registry)


def _realised(workdir: "Workdir") -> dict[int, dict[str, Any]]:
    from mtl_dask.pipeline.registry.history import History, sums_in
    from mtl_dask.pipeline.tracking.errors import by_version

    figures = by_version(sums_in(History(workdir.history).entries()))
    return {each["version"]: each for each in figures}


def _print_realised(versions: list[dict[str, Any]]) -> None:
    if not versions:
        return
    forms = {"version": "{}", "first_day": "{}", "last_day": "{}", "rows": "{:,}"}
    forms |= {"relative_loss": "{:.3f}", "wape": "{:.1%}", "bias": "{:+.1%}", "coverage": "{:.1%}"}
    header = [name for name in forms if any(name in each for each in versions)]
    print("\nOn the rows that came while it served. The loss is relative to the tasks' means.")
    cells = ([forms[n].format(own[n]) if n in own else None for n in header] for own in versions)
    print_table(header, cells)


def _print_change(entry: "Entry") -> None:
    pin = ", pinned until `mtl-dask models release`" if entry.state.pinned else ""
    print(f"The champion is version {entry.versions[0]}{pin}")
    print("The next run brings the pipeline's scores and saved copy up to date")


def _print_json(value: Any) -> None:
    from mtl_dask.pipeline.registry.workdir import as_json

    print(as_json(value, indent=1).decode())
