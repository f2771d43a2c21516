"""How well the objective ranked trials, by the test set after the winner was fixed."""

from collections.abc import Iterable

from selfreg_ray.store.records import Audit, Manifest, Record


def audit(manifest: Manifest, trials: Iterable[Record]) -> Audit | None:
    metric = manifest.test_metric
    if metric is None or manifest.winner is None:
        return None
    scored = {t.id: t for t in trials if t.test and t.test.get(metric.name) is not None}
    if len(scored) < 2 or manifest.winner not in scored:
        return None
    tests = {name: metric.gain(trial.test or {}) for name, trial in scored.items()}
    # A trial that stopped early is behind in both scores, which would pass for a correlation.
    complete = [trial for trial in scored.values() if trial.state == "complete"]
    gains, tested = [trial.gain for trial in complete], [tests[trial.id] for trial in complete]
    correlation = None
    if len(complete) > 2 and len(set(gains)) > 1 and len(set(tested)) > 1:
        from scipy.stats import spearmanr

        correlation = float(spearmanr(gains, tested).statistic)
    oracle = max(tests, key=tests.__getitem__)
    cost = tests[oracle] - tests[manifest.winner]
    return Audit(trials=len(scored), rank_correlation=correlation, oracle=oracle, cost=cost)


def sentence(manifest: Manifest) -> str | None:
    found, metric = manifest.audit, manifest.test_metric
    if not found or not metric:
        return None
    text = f"Of {found.trials} trials scored on the test set, "
    if found.cost == 0:
        text += "none beats the winner."
    else:
        text += (
            f"trial {found.oracle} is best (an oracle's choice): choosing without the test set "
            f"cost {found.cost:.4f} in {metric.name}."
        )
    if found.rank_correlation is not None:
        text += (
            " Among the complete trials, the objective's rank correlation with it is "
            f"{found.rank_correlation:.2f}."
        )
    return text
