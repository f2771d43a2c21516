"""Results for a terminal and for a spreadsheet. Users' text is never read as markup."""

import os
import shlex
import sys
from collections.abc import Mapping
from typing import Any, TextIO

from rich import box
from rich.console import Console, Group
from rich.table import Table as RichTable
from rich.text import Text

from selfreg_ray.results import audit, tables, verdict
from selfreg_ray.results.comparing import RunComparison
from selfreg_ray.results.run import StoredRun


def console(file: TextIO | None = None) -> Console:
    """Plain, and wide enough not to fold a table, when it is not a terminal."""
    file = file or sys.stdout
    width = None if file.isatty() else 1000
    plain = {"color_system": None} if os.environ.get("NO_COLOR") or not file.isatty() else {}
    return Console(file=file, width=width, markup=False, highlight=False, emoji=False, **plain)  # type: ignore[arg-type]


def render(table: tables.Table) -> Group:
    grid = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for name in table.header:
        grid.add_column(Text(name), overflow="fold")
    for row in table.rows:
        grid.add_row(*map(Text, row))
    return Group(Text(table.title, style="bold"), grid, Text())


def print_status(run: StoredRun, most: int | None = 15) -> None:
    out, manifest, best = console(), run.manifest, run.best

    def say(line: str = "") -> None:
        out.print(line, soft_wrap=True)

    say(f"{run.name} ({', '.join(manifest.spec.method_names)}): {run.state}\n")
    for warning in run.warnings():
        say(f"{warning}\n")
    out.print(render(tables.leaderboard(manifest, run.trials, most, out.width)))
    for table in tables.comparisons(manifest):
        out.print(render(table))
    lines = [*tables.stopped(run.trials)[:8], manifest.ended]
    if best and manifest.winner:
        values = ", ".join(f"{name} = {tables.cell(v)}" for name, v in best.params.items())
        lines.append(f"Winner: {verdict.winner_label(manifest)}" + f" ({values})" * bool(values))
    lines += [" ".join(verdict.sentences(manifest)), audit.sentence(manifest), *manifest.notes]
    for line in filter(None, lines):
        say(line)
    if run.state in ("interrupted", "failed"):
        say(f"To go on: {command('resume', run.url)}")


def print_comparison(comparison: RunComparison) -> None:
    out = console()
    out.print(render(comparison.table()))
    for note in comparison.notes:
        out.print(note, soft_wrap=True)


def print_scores(scores: Mapping[str, Any]) -> None:
    out = console()
    for name, value in scores.items():
        if not isinstance(value, list | dict):
            out.print(f"{name}: {round(value, 4)}")
    if "confusion" in scores:
        out.print()
        out.print(render(tables.by_class(scores["classes"], scores["confusion"])))


def print_next_steps(run: StoredRun) -> None:
    trial = [] if run.best else ["--trial", run.front[0].id]
    steps = [
        command("export", run.url, "--to", f"{run.name}-model", *trial),
        command("predict", f"{run.name}-model", "IMAGES"),
        command("report", run.url),
        command("board", run.url),
    ]
    print("\nNext:", *steps, sep="\n  ")


def command(*words: str) -> str:
    """A command that works as typed in this folder, also if the environment is not activated."""
    here = os.getcwd() + os.sep
    program = sys.argv[0]
    if os.path.basename(program) != "selfreg" or os.path.dirname(program) in os.get_exec_path():
        program = "selfreg"
    return shlex.join(word.removeprefix(here) for word in (program, *words))
