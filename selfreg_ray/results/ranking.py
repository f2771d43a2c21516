"""Which trials are best. Nothing here reads a test score."""

from collections.abc import Iterable

from selfreg_ray.store.records import Record, dominates


def ranked(trials: Iterable[Record]) -> list[Record]:
    """The usable trials, best first. Those that ran to their end come before the others."""
    usable = [trial for trial in trials if trial.usable]
    return sorted(usable, key=lambda trial: (trial.state != "complete", -trial.gain, trial.created))


def pareto_front(trials: Iterable[Record]) -> list[Record]:
    """The usable trials that no other beats in every objective."""
    front: list[Record] = []
    for trial in ranked(trials):
        if not any(dominates(other.metrics, trial.metrics, trial.objectives) for other in front):
            front = [o for o in front if not dominates(trial.metrics, o.metrics, o.objectives)]
            front.append(trial)
    return front


def why_none(trials: Iterable[Record]) -> str:
    """Why a search has no usable trial, with each distinct reason once."""
    reasons: dict[str, list[Record]] = {}
    for trial in trials:
        kind = "".join(c for c in f"{trial.state}{trial.reason}" if not c.isdigit())
        reasons.setdefault(kind, []).append(trial)
    lines = [
        f"\n  {len(same)} {same[0].state}: {same[0].reason or 'no epoch has ended yet'}"
        for same in list(reasons.values())[:5]
    ]
    return "no trial is usable" + "".join(lines)
