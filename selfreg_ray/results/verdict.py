"""Compares configurations that were trained on the same fresh seeds.

Intervals are Tukey's for a design blocked by seed. They hold for all pairs at once, so it does
not matter that the winner is the one that happened to score highest.
"""

import functools
import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from selfreg_ray.store.records import OUT_OF_TIME, Comparison, Contender, Gain, Manifest, Record

# The chance of calling equal configurations different, over all the looks at their seeds, and
# the part of it that the looks before the last seed share.
ERROR, EARLY_ERROR = 0.05, 0.01


def margin(scores: Sequence[Sequence[float]], error: float = ERROR) -> float | None:
    """Half the width of the interval around any difference of means. Rows are configurations."""
    rows, seeds = len(scores), len(scores[0])
    if rows < 2 or seeds < 2:
        return None
    noisy = [row for row in scores if len(set(row)) > 1]
    if 0 < len(noisy) < rows:
        # A row that no seed changes, as the probe's, would make the others seem steadier.
        variance, freedom = (
            statistics.fmean(map(statistics.variance, noisy)),
            len(noisy) * (seeds - 1),
        )
        return _critical_range(rows, freedom, error) * math.sqrt(variance / seeds)
    by_row = [statistics.fmean(row) for row in scores]
    by_seed = [statistics.fmean(column) for column in zip(*scores, strict=True)]
    overall = statistics.fmean(by_row)
    squares = sum(
        (score - by_row[i] - by_seed[j] + overall) ** 2
        for i, row in enumerate(scores)
        for j, score in enumerate(row)
    )
    freedom = (rows - 1) * (seeds - 1)
    return _critical_range(rows, freedom, error) * math.sqrt(squares / freedom / seeds)


@functools.cache
def _critical_range(rows: int, freedom: int, error: float) -> float:
    from scipy.stats import studentized_range

    return float(studentized_range.ppf(1 - error, rows, freedom))


def repeats(manifest: Manifest, records: Iterable[Record]) -> dict[str, list[Record]]:
    """The current confirmation runs, by the trial or baseline that they repeat.

    A seed is left out unless every run on it had its time.
    """
    current = [record for record in records if record.group and record.round == manifest.round]
    late = {record.seed for record in current if record.reason == OUT_OF_TIME}
    groups: dict[str, list[Record]] = {}
    for record in current:
        if record.group and record.seed not in late:
            groups.setdefault(record.group, []).append(record)
    return groups


def error_at(seeds: int, most: int) -> float:
    """Confirmation may stop after any seed from the second, so each stop has its own share."""
    if most <= 2:
        return ERROR
    return ERROR - EARLY_ERROR if seeds >= most else EARLY_ERROR / (most - 2)


def is_clear(manifest: Manifest, groups: dict[str, list[Record]]) -> bool:
    """Whether the best contender measurably differs from every other."""
    comparison = compare(manifest, groups, test=False)
    found = differences(comparison, choose(comparison) or "")
    return all(difference.verdict.startswith("the winner is") for difference in found)


def compare(manifest: Manifest, groups: dict[str, list[Record]], test: bool) -> Comparison:
    """The groups' scores on the objective or, with `test`, on the test set."""
    objective, contenders = (manifest.test_metric if test else manifest.objectives[0]), []
    assert objective
    for name, runs in groups.items():
        found = [(run.test if test else run.metrics) if run.usable else None for run in runs]
        faults = [f"{run.state}: {run.reason}" for run in runs if not run.usable]
        contenders.append(
            Contender(
                name=name,
                is_baseline=runs[0].kind == "baseline",
                scores=[(metrics or {}).get(objective.name) for metrics in found],
                fault=faults[0] if faults else None,
            )
        )
    whole = [[s for s in c.scores if s is not None] for c in contenders if c.mean is not None]
    return Comparison(
        metric=objective,
        contenders=contenders,
        shares_stages=any(runs[0].stages for runs in groups.values()),
        margin=margin(whole, error_at(len(whole[0]), manifest.seeds)) if whole else None,
    )


def choose(comparison: Comparison) -> str | None:
    """The contender with the best mean, and of equals the first. One that failed cannot win."""
    sign = 1 if comparison.metric.mode == "max" else -1
    gains = {
        contender.name: sign * contender.mean
        for contender in comparison.contenders
        if contender.mean is not None
    }
    return max(gains, key=gains.__getitem__, default=None)


@dataclass(frozen=True)
class Difference:
    """The winner's mean less another's."""

    other: Contender
    value: float | None
    interval: tuple[float, float] | None
    verdict: str


def differences(comparison: Comparison, winner: str) -> list[Difference]:
    mean = next((c.mean for c in comparison.contenders if c.name == winner), None)
    found = []
    for other in comparison.contenders:
        if other.name == winner:
            continue
        if mean is None or other.mean is None:
            found.append(Difference(other, None, None, other.fault or "not compared"))
            continue
        value, half = mean - other.mean, comparison.margin
        if half is None:
            found.append(Difference(other, value, None, "one seed cannot tell"))
            continue
        better = (value > 0) == (comparison.metric.mode == "max")
        verdict = f"the winner is {'better' if better else 'worse'}"
        verdict = verdict if abs(value) > half + 1e-12 else "no measurable difference"
        found.append(Difference(other, value, (value - half, value + half), verdict))
    return found


def gains(manifest: Manifest, records: Mapping[str, Record]) -> list[Gain]:
    """Over each baseline: by the means on fresh seeds, or else by the trials' own scores."""
    winner, found = records.get(manifest.winner or ""), []
    test_metric = manifest.test_metric
    if manifest.confirmation:
        sign = {"max": 1, "min": -1}
        tested = differences(manifest.test, manifest.winning_contender) if manifest.test else []
        tests = {d.other.name: d.value for d in tested}
        for gap in differences(manifest.confirmation, manifest.winning_contender):
            if gap.other.is_baseline and gap.value is not None:
                test = tests.get(gap.other.name)
                test = test * sign[test_metric.mode] if test_metric and test is not None else None
                value = gap.value * sign[manifest.objectives[0].mode]
                found.append(Gain(baseline=gap.other.name, objective=value, test=test))
        return found
    for name, best in manifest.baselines.items():
        if winner and best and best != winner.id and (other := records.get(best)):
            test = None
            if test_metric and winner.test and other.test:
                test = test_metric.gain(winner.test) - test_metric.gain(other.test)
            found.append(Gain(baseline=name, objective=winner.gain - other.gain, test=test))
    return found


def label(contender: Contender, manifest: Manifest) -> str:
    if contender.is_baseline:
        return contender.name
    return f"trial {contender.name}" + (" (defaults)" * (contender.name == manifest.defaults))


def winner_label(manifest: Manifest) -> str:
    if manifest.winning_baseline:
        return f"the baseline {manifest.winning_baseline}"
    return f"trial {manifest.winner}"


def gain_sentence(gain: Gain, manifest: Manifest) -> str:
    text = f"Against {gain.baseline} it has {gain.objective:+.4f} in {manifest.objectives[0].name}"
    if gain.test is not None and manifest.test_metric:
        text += f" and {gain.test:+.4f} in test {manifest.test_metric.name}"
    return f"{text}."


def sentences(manifest: Manifest) -> list[str]:
    """The verdict in plain words."""
    if not manifest.winner:
        return []
    lines = _certainty(manifest) + [gain_sentence(gain, manifest) for gain in manifest.gains]
    if manifest.averaged:
        lines.append(f"The export averages it with trials {', '.join(manifest.averaged[1:])}.")
    elif manifest.final:
        lines.append("It was then trained again on all labelled images, and that is the export.")
    return lines


def _certainty(manifest: Manifest) -> list[str]:
    comparison, winner = manifest.confirmation, winner_label(manifest)
    winner = winner[0].upper() + winner[1:]
    if not comparison:
        return [f"{winner} scored best. It was trained once, so its lead may be luck."]
    seeds = len(comparison.contenders[0].scores)
    if choose(comparison) is None:
        return [f"{winner} scored best, but no finalist held up on every fresh seed."]
    fresh = "one fresh seed" if seeds == 1 else f"{seeds} fresh seeds"
    best = "the best" if manifest.winning_baseline else "the finalists' best"
    lines = [f"{winner} has {best} {comparison.metric.name} on {fresh}."]
    found = differences(comparison, manifest.winning_contender)
    for verdict, wording in (
        ("the winner is better", "It is measurably better than {}."),
        ("no measurable difference", "There is no measurable difference between it and {}."),
        ("the winner is worse", "It is measurably worse than {} on that score."),
        ("one seed cannot tell", "One seed cannot tell whether it differs from {}."),
    ):
        if names := [label(d.other, manifest) for d in found if d.verdict == verdict]:
            listed = " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
            lines.append(wording.format(listed))
    if comparison.shares_stages and seeds > 1:
        lines.append("Shared stages were trained once, so their own luck is not in the intervals.")
    return lines
