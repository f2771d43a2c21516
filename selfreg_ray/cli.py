"""The `selfreg` command: thin wrappers over the Python API, which each imports when it runs."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import selfreg_ray
from selfreg_ray.errors import InputError, SearchError
from selfreg_ray.interrupts import ending_promptly

app = typer.Typer(
    help="Search hyperparameters for vision models that must work on images unlike their "
    "training data. Start with: selfreg auto SOURCE --target DIR",
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)


def _option(text: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=text, **more)


Spec = Annotated[str, typer.Argument(help="A YAML file, or the name of a shipped spec.")]
RunUrl = Annotated[str, typer.Argument(help="A run's folder or URL.")]
ModelUrl = Annotated[str, typer.Argument(help="A folder that `selfreg export` wrote.")]
Storage = Annotated[str, _option("Folder or URL that holds runs.")]
Name = Annotated[str | None, _option("The run's name. Default: the spec's.")]
Trials = Annotated[int | None, _option("Trials in all.")]
Set = Annotated[list[str] | None, _option("Override the spec.", "--set", metavar="KEY=VALUE")]
Address = Annotated[str | None, _option("Join a Ray cluster: auto or HOST:PORT.")]
OwnMethod = Annotated[str | None, _option("Your own methods, if used: FILE.py:Class,...")]
OwnBackbone = Annotated[str | None, _option("Your own backbone, if used: FILE.py:Class.")]
AcceptChanges = Annotated[
    bool, _option("Go on although your code or weights have changed.", "--accept-changes")
]
AcceptLoss = Annotated[bool, _option("Train again what lost files held.", "--accept-loss")]
TrialId = Annotated[str | None, _option("A trial's id. Default: the winner.")]
Json = Annotated[bool, _option("Print JSON.", "--json")]


def _overrides(assignments: list[str] | None) -> dict[str, Any]:
    from selfreg_ray.spec.load import parse_overrides

    return parse_overrides(assignments or [])


def _print_json(value: Any) -> None:
    print(json.dumps(value, indent=1, ensure_ascii=False))


def _print_result(run: Any) -> None:
    from selfreg_ray.views import text

    text.print_status(run)
    text.print_next_steps(run)


def _version(asked: bool) -> None:
    if asked:
        print(f"selfreg {selfreg_ray.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, _option("Print the version.", "--version", callback=_version, is_eager=True)
    ] = False,
) -> None:
    pass


@app.command()
def auto(
    source: Annotated[list[str], typer.Argument(help="Labelled images; several for domains.")],
    target: Annotated[str | None, _option("Unlabelled images that it must work on.")] = None,
    labelled: Annotated[str | None, _option("A few labelled images of the target.")] = None,
    test: Annotated[str | None, _option("Labelled images to score the winner on.")] = None,
    time: Annotated[str, _option("For everything: 90s, 10m, 2h.")] = "10m",
    storage: Storage = "runs",
    name: Name = None,
    set_: Set = None,
    address: Address = None,
    dry_run: Annotated[bool, _option("Print the spec, and search nothing.", "--dry-run")] = False,
) -> None:
    """Find the best classifier for your folders in the given time, of whichever method."""
    how: dict[str, Any] = {"target": target, "labelled": labelled, "test": test, "time": time}
    how |= {"storage": storage, "name": name, "address": address, "dry_run": dry_run}
    result = selfreg_ray.auto(source, overrides=_overrides(set_), **how)
    (print if dry_run else _print_result)(result)


@app.command()
def init(method: Annotated[str, typer.Argument(help="A method, or FILE.py:Class.")]) -> None:
    """Print a commented spec to start from."""
    from selfreg_ray.methods.template import template

    print(template(method))


@app.command()
def schema() -> None:
    """Print the spec's JSON Schema, for editors."""
    from selfreg_ray.methods.json_schema import json_schema

    _print_json(json_schema())


@app.command()
def shipped() -> None:
    """List the specs and cluster files that come with the package."""
    from selfreg_ray.spec import load

    print(*load.shipped_specs().values(), *sorted(load.shipped("clusters").iterdir()), sep="\n")


@app.command()
def check(
    spec: Spec,
    set_: Set = None,
    as_json: Json = False,
    address: Annotated[
        str | None, _option("Also try a cluster's nodes: auto, HOST:PORT or its dashboard's URL.")
    ] = None,
    storage: Storage = "runs",
    sheet: Annotated[
        str | None, _option("PNG file for sample images. Default: SPEC-samples.png.")
    ] = None,
) -> None:
    """Validate a spec and its data, time a few steps, and forecast the search."""
    where: dict[str, Any] = {"overrides": _overrides(set_), "address": address, "storage": storage}
    if address and address.startswith(("http://", "https://")):
        from selfreg_ray.runtime.submission import submit_check

        submit_check(spec, **where)
        return
    forecast = selfreg_ray.check(spec, sheet=sheet or f"{Path(spec).stem}-samples.png", **where)
    print(forecast.model_dump_json(indent=1) if as_json else forecast)


@app.command()
def search(
    spec: Spec,
    storage: Storage = "runs",
    name: Name = None,
    trials: Trials = None,
    set_: Set = None,
    from_run: Annotated[
        list[str] | None, _option("Learn from this run, or these.", "--from")
    ] = None,
    address: Address = None,
) -> None:
    """Run a search. Never overwrites a run."""
    where: dict[str, Any] = {"storage": storage, "name": name, "address": address}
    overrides = _overrides(set_)
    _print_result(
        selfreg_ray.search(spec, trials=trials, overrides=overrides, from_run=from_run, **where)
    )


@app.command()
def submit(
    address: Annotated[str, _option("Ray's dashboard, such as http://127.0.0.1:8265.")],
    spec: Annotated[str | None, typer.Argument(help="The search to start.")] = None,
    storage: Storage = "runs",
    name: Name = None,
    trials: Trials = None,
    set_: Set = None,
    detach: Annotated[bool, _option("Return once the job is sent.", "--detach")] = False,
    resume: Annotated[str | None, _option("Go on with this run instead.", metavar="RUN")] = None,
    method: OwnMethod = None,
    backbone: OwnBackbone = None,
    accept_changes: AcceptChanges = False,
    accept_loss: AcceptLoss = False,
    follow: Annotated[str | None, _option("Show this job's log instead.", metavar="JOB")] = None,
    stop: Annotated[str | None, _option("Stop this job instead.", metavar="JOB")] = None,
) -> None:
    """Start a search as a Ray Job, which outlives this machine. Prints the job's id."""
    if [spec, resume, follow, stop].count(None) != 3:
        raise InputError("give one of SPEC, --resume RUN, --follow JOB and --stop JOB")
    from selfreg_ray.runtime import submission

    how: dict[str, Any] = {"address": address, "trials": trials, "detach": detach}
    if spec:
        print(
            submission.submit(spec, storage=storage, name=name, overrides=_overrides(set_), **how)
        )
    elif resume:
        how |= {"accept_changes": accept_changes, "accept_loss": accept_loss}
        how |= {"method": method, "backbone": backbone}
        print(submission.submit_resume(resume, overrides=_overrides(set_), **how))
    elif follow:
        submission.follow(follow, address=address)
    elif stop:
        submission.stop(stop, address=address)


@app.command()
def resume(
    run: RunUrl,
    trials: Trials = None,
    set_: Set = None,
    method: OwnMethod = None,
    backbone: OwnBackbone = None,
    accept_changes: AcceptChanges = False,
    accept_loss: AcceptLoss = False,
    address: Address = None,
) -> None:
    """Continue an interrupted search, or extend a finished one."""
    how: dict[str, Any] = {"method": method, "backbone": backbone, "address": address}
    how |= {"accept_changes": accept_changes, "accept_loss": accept_loss}
    _print_result(selfreg_ray.resume(run, trials=trials, overrides=_overrides(set_), **how))


@app.command()
def train(
    spec: Spec,
    from_run: Annotated[str | None, _option("Take this run's winning values.", "--from")] = None,
    trial: TrialId = None,
    storage: Storage = "runs",
    name: Name = None,
    set_: Set = None,
    address: Address = None,
) -> None:
    """Train one configuration on Ray Train."""
    where: dict[str, Any] = {"storage": storage, "name": name, "address": address}
    overrides = _overrides(set_)
    _print_result(
        selfreg_ray.train(spec, from_run=from_run, trial=trial, overrides=overrides, **where)
    )


@app.command()
def status(
    run: RunUrl,
    as_json: Json = False,
    as_csv: Annotated[bool, _option("Print every trial as CSV.", "--csv")] = False,
    every: Annotated[bool, _option("List every trial.", "--all")] = False,
) -> None:
    """Show a run's leaderboard and verdict, also during the search."""
    from selfreg_ray.spreadsheet import to_csv
    from selfreg_ray.views.text import print_status

    opened = selfreg_ray.open_run(run)
    if as_json:
        _print_json(opened.status())
    elif as_csv:
        print(to_csv(opened.rows()), end="")
        for note in [*opened.warnings(), *opened.manifest.notes]:
            print(note, file=sys.stderr)
    else:
        print_status(opened, None if every else 15)


@app.command()
def compare(
    runs: Annotated[list[str], typer.Argument(help="Runs' folders or URLs.")], as_json: Json = False
) -> None:
    """Show the winners of several runs side by side."""
    from selfreg_ray.views.text import print_comparison

    comparison = selfreg_ray.compare(runs)
    if as_json:
        _print_json(comparison.model_dump())
    else:
        print_comparison(comparison)


@app.command()
def board(
    runs: Annotated[list[str], typer.Argument(help="Runs' folders or URLs.")],
    port: Annotated[int | None, _option("Default: 6006, or the next that is free.")] = None,
) -> None:
    """Open TensorBoard on one run or several, on localhost."""
    from selfreg_ray.views.board import serve

    serve(runs, port)


@app.command()
def report(run: RunUrl, to: Annotated[str, _option("File or URL.")] = "report.html") -> None:
    """Write one HTML page that opens offline."""
    print(selfreg_ray.open_run(run).report(to))


@app.command()
def export(
    run: RunUrl,
    to: Annotated[str, _option("A new folder, or a URL.")],
    trial: TrialId = None,
    formats: Annotated[str, _option("Of safetensors,onnx,pt2.", "--format")] = "safetensors",
    method: OwnMethod = None,
    backbone: OwnBackbone = None,
) -> None:
    """Write the best checkpoint as a model that stands alone."""
    opened = selfreg_ray.open_run(run)
    print(opened.export(to, trial, [name.strip() for name in formats.split(",")], method, backbone))
    for note in [*opened.warnings(), *opened.manifest.notes]:
        print(note, file=sys.stderr)


@app.command()
def predict(
    model: ModelUrl,
    images: Annotated[str, typer.Argument(help="An image, a folder or a list.")],
    as_json: Json = False,
    to: Annotated[str | None, _option("Folder for the images that a model makes.")] = None,
    style: Annotated[str | None, _option("The style picture, for adain.")] = None,
    reverse: Annotated[bool, _option("From target to source, for cyclegan.", "--reverse")] = False,
    method: OwnMethod = None,
    backbone: OwnBackbone = None,
) -> None:
    """Apply an exported model. Prints CSV."""
    from selfreg_ray.spreadsheet import to_csv

    rows = selfreg_ray.load_model(model, method, backbone=backbone).predict(
        images, to, style, reverse
    )
    if as_json:
        _print_json(rows)
    else:
        print(to_csv(rows), end="")


@app.command()
def evaluate(
    model: ModelUrl,
    data: Annotated[str, typer.Argument(help="A test set.")],
    as_json: Json = False,
    reference: Annotated[str | None, _option("Labelled training set, for dino.")] = None,
    masks: Annotated[str | None, _option("Folder of masks, for cyclegan.")] = None,
    images: Annotated[str | None, _option("Folder that a table's paths start from.")] = None,
    method: OwnMethod = None,
    backbone: OwnBackbone = None,
) -> None:
    """Score an exported model."""
    scores = selfreg_ray.load_model(model, method, backbone=backbone).evaluate(
        data, reference, masks, images
    )
    if as_json:
        _print_json(scores)
    else:
        from selfreg_ray.views.text import print_scores

        print_scores(scores)


@app.command("clear-cache")
def clear_cache() -> None:
    """Empty this machine's cache, except for what a running search uses."""
    from selfreg_ray.store import cache

    print(f"Removed {cache.clear_cache() / 2**20:,.0f} MiB from {cache.cache_folder()}")


def main() -> None:
    """Exits with 2 if the user's input is wrong, and 1 for any other failure."""
    try:
        with ending_promptly():
            app(prog_name="selfreg")
    except SystemExit as stop:
        sys.exit(1 if stop.code == 130 else stop.code)  # Typer's own status for Ctrl-C.
    except (InputError, SearchError, OSError) as error:
        print(f"selfreg: {error}", file=sys.stderr)
        mistaken = InputError | FileNotFoundError | PermissionError | NotADirectoryError
        sys.exit(2 if isinstance(error, mistaken) else 1)
