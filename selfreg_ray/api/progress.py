"""Shows a search on stderr: a live table on a terminal, and a line for each result otherwise."""

import datetime
import sys
import time
from typing import Any, Self

from rich.console import Group
from rich.live import Live
from rich.text import Text

from selfreg_ray.notices import Notice
from selfreg_ray.planning.ledger import without_secrets
from selfreg_ray.planning.plan import WAITING_FOR_A_WORKER, WAITING_TO_RETRY, Plan
from selfreg_ray.results import tables
from selfreg_ray.spec.schema import MOST_TRIALS
from selfreg_ray.store.records import Record
from selfreg_ray.views.text import console, render

_REDRAW_SECONDS = 0.25
_QUIET_SECONDS = 15
# A wait is named once it has lasted this long, and again at this interval.
_WAIT_SECONDS, _REPEAT_SECONDS = 4, 30


def clock(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(seconds)))


class Progress:
    plan: Plan

    def __init__(self, quiet: bool) -> None:
        self._console = console(sys.stderr)
        self._console.quiet = quiet
        self._live = Live(
            console=self._console, auto_refresh=False, transient=True, redirect_stdout=False
        )
        self._shown = time.monotonic()
        # In a notebook, the output that holds the table.
        self._cell: Any = None
        # For each topic: when it began, was last heard of, and is next to be shown.
        self._waits: dict[str, tuple[float, float, float]] = {}

    def __enter__(self) -> Self:
        if self._console.is_jupyter and not self._console.quiet:
            from IPython.display import display

            self._cell = display({"text/plain": "Starting"}, raw=True, display_id=True)
        elif self._console.is_terminal:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()
        if self._cell:
            self._update_cell()

    def say(self, line: str) -> None:
        self._console.print(line, soft_wrap=True)

    def notice(self, notice: Notice) -> None:
        now = time.time()
        began, heard, due = self._waits.get(notice.topic, (0, 0, 0))
        if now - heard > _REPEAT_SECONDS / 2:
            # Starting a worker always takes a few seconds.
            usual = 5 * _WAIT_SECONDS if notice.topic == WAITING_FOR_A_WORKER else _WAIT_SECONDS
            began, due = now, now + (0 if notice.topic == WAITING_TO_RETRY else usual)
        if notice.topic and now >= due:
            since = time.strftime("%H:%M:%S", time.localtime(began))
            line = f"{notice.topic[0].upper()}{notice.topic[1:]} since {since}"
            self.say(without_secrets(f"{line}: {notice.detail}") if notice.detail else line)
            due = now + _REPEAT_SECONDS
        self._waits[notice.topic] = began, now, due

    def changed(self, record: Record) -> None:
        waited = time.monotonic() - self._shown
        if self._cell:
            if waited < 4 * _REDRAW_SECONDS:
                return
            self._update_cell()
        elif self._console.is_terminal:
            if waited < _REDRAW_SECONDS and record.history and not record.finished:
                return
            self._live.update(self._view(), refresh=True)
        elif (record.finished and record.state != "pruned") or waited > _QUIET_SECONDS:
            self.say(f"[{self._position()}] {_describe(record)}")
        else:
            return
        self._shown = time.monotonic()

    def _update_cell(self) -> None:
        board = tables.leaderboard(self.plan.manifest, self.plan.ledger.trials, most=8)
        position = self._position()
        self._cell.update({"text/html": board.html([position]), "text/plain": position}, raw=True)

    def _view(self) -> Group:
        plan = self.plan
        others = [r for r in plan.open.values() if r.kind != "trial" and r.id in plan.active]
        board = tables.leaderboard(plan.manifest, plan.ledger.trials, 8, self._console.width)
        return Group(render(board), *(Text(_describe(r)) for r in others), Text(self._position()))

    def _position(self) -> str:
        plan = self.plan
        if plan.manifest.phase == "search":
            limits = plan.manifest.spec.search
            most = f" of {limits.trials}" if limits.trials < MOST_TRIALS else ""
            text = f"{len(plan.ledger.trials)}{most} trials"
            if limits.budget:
                text += f", {plan.trials.budget.committed:.1f} of {limits.budget:g} trainings"
        else:
            doing = {"baselines": "tuning the baselines", "confirmation": "confirming"}
            text = f"{doing.get(plan.manifest.phase, 'finishing')}, {len(plan.open)} to go"
        left = plan.trials.budget.estimate(plan.open.values(), max(plan.slots, 1))
        text += f", {clock(plan.ledger.elapsed)} spent"
        return text if left is None else f"{text}, about {clock(left)} left"


def _describe(record: Record) -> str:
    kind = record.kind.replace("_", " ")
    text = f"{kind} {record.id} {record.state}, epoch {tables.progress(record)}"
    if record.usable:
        text += f", {record.objectives[0].name} {tables.score(record.score)}"
    # A failure's reason is shown once, at the end, however many trials share it.
    return text + (f": {record.reason}" if record.state in ("diverged", "rejected") else "")
