"""Pausing, the model of scores and the budgets, with the real plan on a simulated clock."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, spatial, stats
from sklearn.gaussian_process.kernels import Matern

from selfreg_ray.planning import gaussian
from selfreg_ray.planning.encoding import Encoding
from selfreg_ray.planning.predictor import ranks
from selfreg_ray.results import verdict
from selfreg_ray.spec.space import Space
from tests.scripted import ScriptedSettings
from tests.simulator import Simulation, method

UNIT = {"low": 0.0, "high": 1.0}


def bowl(centre, noise=0.0):
    def curve(settings, seed):
        luck = np.random.default_rng([seed, int(settings["a"] * 1e6)]).normal(0, noise)
        height = luck - math.dist([settings["a"], settings["b"]], centre)
        return [height - 0.3 / (epoch + 1) for epoch in range(settings["epochs"])]

    return curve


def simulate(curve=None, epochs=50, slots=1, baseline=None, params=None, **options):
    timing = {
        k: options.pop(k) for k in ("epoch_seconds", "start_seconds", "earlier") if k in options
    }
    spec = {
        "method": method({"a": 0.5, "b": 0.5}, lambda _: epochs, baseline),
        "params": params or {"a": UNIT, "b": UNIT},
        "search": options,
    }
    return Simulation(spec, curve or bowl((0.8, 0.1)), slots, **timing).run()


def winner(simulation):
    return simulation.ledger.records[simulation.manifest.winner]


def test_the_model_finds_more_than_chance_and_an_earlier_search_more_still():
    def mean_best(**options):
        return np.mean([winner(simulate(seed=s, confirm=0, **options)).gain for s in range(4)])

    def usual_distance(sampler):
        runs = [simulate(seed=s, confirm=0, budget=4, sampler=sampler) for s in range(4)]
        return np.median([math.dist(t.params.values(), (0.8, 0.1)) for r in runs for t in r.trials])

    assert usual_distance("auto") < 0.6 * usual_distance("random")
    related, wrong = (simulate(bowl(centre), budget=6) for centre in ((0.75, 0.15), (0.1, 0.9)))
    assert mean_best(budget=1.2, earlier=[related]) > mean_best(budget=1.2)
    assert mean_best(budget=6, earlier=[wrong]) > -0.25


@settings(max_examples=15)
@given(
    st.floats(1, 14), st.sampled_from([1, 3, 12, 50]), st.sampled_from([1, 4]), st.integers(0, 9)
)
def test_a_budget_holds_and_confirmation_takes_a_third_at_most(budget, epochs, slots, seed):
    done = simulate(epochs=epochs, slots=slots, baseline={"a": 0.0}, budget=budget, seed=seed)
    confirming = sum(record.epochs for record in done.ledger.records.values() if record.group)
    assert winner(done).state == "complete"
    assert done.epochs <= (budget + 1 / epochs * slots) * epochs
    assert confirming <= budget * epochs / 3 + 1e-6
    assert done.most_paused <= 30


@pytest.mark.parametrize("slots", [1, 4])
@pytest.mark.parametrize(
    ("epochs", "epoch_seconds", "limit"),
    [(10, 360, "12h"), (20, 3, "6m"), (4, 50, "6m"), (200, 5, "10m")],
)
def test_a_search_uses_85_to_105_percent_of_its_time(epochs, epoch_seconds, limit, slots):
    timing = {"epoch_seconds": epoch_seconds, "start_seconds": 0.2, "time": limit}
    done = simulate(bowl((0.8, 0.1), 0.02), epochs, slots, {"a": 0.0}, **timing)
    allowed = done.manifest.spec.search.time
    assert 0.85 < done.ledger.elapsed / allowed < 1.05
    assert (winner(done).state == "complete") == (epochs * epoch_seconds < allowed)


def test_time_that_was_kept_for_confirmation_is_used_though_the_start_was_slow():
    spec = {
        "method": method({"a": 0.5, "b": 0.5}, lambda _: 6, {"a": 0.0}),
        "params": {"a": UNIT},
        "search": {"time": 60},
    }
    simulation = Simulation(spec, bowl((0.8, 0.1)), epoch_seconds=1.2)
    simulation.ledger.now = simulation.ledger.elapsed = 22
    assert 0.85 * 60 < simulation.run().ledger.elapsed < 1.05 * 60


def test_with_trials_alone_the_defaults_end_and_confirmation_takes_a_third_at_most():
    done = simulate(trials=60, baseline={"a": 0.0})
    assert (len(done.trials), done.trials[0].state) == (60, "complete")
    confirming = sum(record.epochs for record in done.ledger.records.values() if record.group)
    assert 0 < confirming <= done.epochs / 3


def test_all_go_on_from_a_rung_where_none_has_begun_to_learn():
    def slow_start(settings, seed):
        """For four epochs the best look worst, by a hair."""
        height = 2 - math.dist([settings["a"], settings["b"]], (0.8, 0.1))
        return [-1e-3 * height if epoch < 4 else height * epoch for epoch in range(50)]

    done = simulate(slow_start, trials=60, confirm=0, sampler="random")
    assert winner(done) is max(done.trials, key=lambda trial: slow_start(trial.settings, 0)[-1])
    assert done.epochs < 60 * 50 / 2


def test_a_long_search_ends_more_trials_than_the_rungs_let_through_and_keeps_its_budget():
    simulation = simulate(budget=30, confirm=0, sampler="random")
    trials = simulation.trials
    assert len(trials) > 200
    # The budget has no room for the last one that is due.
    assert sum(trial.state == "complete" for trial in trials) >= (len(trials) - 100) // 20
    assert simulation.epochs <= 30 * 50


def test_trials_do_not_pile_up_in_one_place():
    points = [list(trial.params.values()) for trial in simulate(trials=30, confirm=0).trials]
    assert spatial.distance.pdist(points).min() > 0.03


def test_slots_that_start_together_get_different_configurations():
    trials = simulate(slots=8, trials=24, confirm=0).trials
    assert (
        min(
            math.dist(a.params.values(), b.params.values())
            for a in trials
            for b in trials
            if a is not b
        )
        > 0
    )


def test_confirmation_stops_once_the_answer_is_clear():
    def seeds(noise):
        options = {"trials": 2, "prune": False, "confirm": 1, "confirm_seeds": 8}
        done = simulate(bowl((0.5, 0.5), noise), 2, baseline={"a": 0.4}, **options)
        return len(done.manifest.confirmation.contenders[0].scores)

    assert seeds(1e-4) < 5 < seeds(0.3)


@pytest.mark.slow
def test_equal_configurations_are_told_apart_in_one_search_of_twenty_despite_early_stops():
    claims, count = 0, 1500
    for seed in range(count):
        options = {
            "trials": 2,
            "prune": False,
            "confirm_seeds": 5,
            "seed": seed,
            "sampler": "random",
        }

        def noise(settings, own_seed):
            return [np.random.default_rng([own_seed, int(settings["a"] * 1e6)]).normal()]

        manifest = simulate(noise, 1, **options).manifest
        found = verdict.differences(manifest.confirmation, manifest.winner)
        claims += any(difference.verdict != "no measurable difference" for difference in found)
    print(claims / count)
    assert stats.binomtest(claims, count, 0.05, alternative="greater").pvalue > 0.05
    assert claims / count > 0.02


def some_points(rng, count=12):
    times = rng.choice([0, 0.4, 1], count)
    return gaussian.Points(
        rng.random((count, 3)), times, rng.integers(5, size=count), rng.normal(size=count)
    )


def reference_kernel(one, other, scales):
    gap = abs(one.times[:, None] - other.times)
    alike = Matern(scales, nu=2.5)(one.configurations, other.configurations)
    alike += 0.05 * (one.trials[:, None] == other.trials) + 0.3 * np.outer(one.prior, other.prior)
    return alike * np.exp(-gap / 2) + 1 + np.exp(-gap) + 4 * np.outer(one.times, other.times)


@pytest.mark.parametrize("seed", range(3))
def test_the_process_matches_the_textbook_formulas(seed):
    rng = np.random.default_rng(seed)
    known, asked, values, scales = (
        some_points(rng),
        some_points(rng, 5),
        rng.normal(size=12),
        rng.random(3) + 0.2,
    )
    inverse = np.linalg.inv(reference_kernel(known, known, scales) + 0.03 * np.eye(12))
    across = reference_kernel(asked, known, scales)
    mean = asked.prior + across @ inverse @ (values - known.prior)
    variance = (reference_kernel(asked, asked, scales) - across @ inverse @ across.T).diagonal()
    found = gaussian.Posterior(known, values, scales).bound(asked, 2)
    np.testing.assert_allclose(found, mean + 2 * np.sqrt(variance))

    def cost(logs):
        covariance = reference_kernel(known, known, np.exp(logs)) + 0.03 * np.eye(12)
        prior = stats.norm(math.log(0.5 * math.sqrt(3 / 7))).logpdf(logs).sum()
        return -stats.multivariate_normal(known.prior, covariance).logpdf(values) - prior

    fitted = np.log(gaussian.fit_scales(known, values, np.arange(3)))
    assert cost(fitted) < optimize.minimize(cost, fitted).fun + 1e-3


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 4)), min_size=1, max_size=9))
def test_ranks_are_scipys(scores):
    expected = stats.rankdata([10 * sound + gain for sound, gain in scores]) - 0.5
    np.testing.assert_allclose(ranks(scores), expected / len(scores))


def test_candidates_are_encoded_as_the_configurations_that_they_become():
    params = {
        "other": {"choices": ["p", "q", [1]]},
        "anything": {"choices": [1, 2], "when": {"other": "p"}},
        "x": {"low": 0.01, "high": 1, "log": True, "when": {"anything": 2}},
    }
    space = Space(ScriptedSettings, params, [])
    encoding = Encoding(space.describe())
    draws = encoding.draws(50, np.random.default_rng(0))
    for draw, row in zip(draws, encoding.rows(draws), strict=True):
        values = encoding.values(draw)
        np.testing.assert_allclose(encoding.row(space.draw(lambda name, _: values[name])), row)  # noqa: B023
