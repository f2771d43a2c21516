"""What a search decides. These run the plan and the loop in this process."""

import math
import os
from pathlib import Path

import numpy as np
import optuna
import pytest

import selfreg_ray
from selfreg_ray import InputError, SearchError
from selfreg_ray.planning import inheritance
from selfreg_ray.planning.capacity import Capacity, Node
from selfreg_ray.planning.preparation import prepare
from selfreg_ray.results import verdict
from selfreg_ray.spec.load import load_spec
from selfreg_ray.spec.schema import Resources
from selfreg_ray.store.records import Comparison, Contender, Objective
from selfreg_ray.training.reports import Scored
from selfreg_ray.training.work import work
from tests.support import SCRIPTED, Killed, class_folders, drive, same, scripted, tiny, weights

X = {"low": 0, "high": 1}


def test_the_best_epoch_is_the_one_shown_and_exported():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = drive(scripted(scores=[0.5, 0.9, 0.6]))
    best = run.status()["best"]
    assert (best["score"], best["best_epoch"], best["epochs"], best["metrics"]["gain"]) == (
        0.9,
        1,
        3,
        0.9,
    )
    model = selfreg_ray.load_model(run.export("model"))
    assert float(model.module.networks[0].head.bias[0]) == pytest.approx(0.9)
    board = EventAccumulator("run/tensorboard/0000").Reload()
    assert board.Scalars("best/gain")[-1].value == pytest.approx(0.9)


def test_scoring_the_export_again_gives_the_recorded_score():
    data = {"source": "generated://digits", "validation": "generated://digits", "test": None}
    run = drive(tiny("source_only", data=data, lr=0.1, epoch_steps=20))
    model = selfreg_ray.load_model(run.export("model"), device="cpu")
    assert model.evaluate("generated://digits")["accuracy"] == run.best.score > 0.15


@pytest.mark.parametrize(("objective", "winner"), [("gain", 0.7), ("cost", 0.2)])
def test_only_a_finite_score_wins(objective, winner):
    scores = {"choices": [["nan"], [0.2], ["inf"], ["-inf"], [0.7]]}
    run = drive(scripted({"trials": 5, "objective": objective}, epochs=1, scores=scores))
    assert run.best.score == winner
    assert [trial.state for trial in run.trials].count("diverged") == 3
    within = drive(
        scripted({"objective": objective}, epochs=4, scores=["nan", 0.2, "inf", 0.7]), "within"
    )
    assert within.best.score == winner


def test_with_no_finite_score_search_and_export_say_why():
    with pytest.raises(SearchError, match="the score is not finite"):
        drive(scripted(scores=["nan"] * 3))
    with pytest.raises(SearchError, match="the score is not finite"):
        selfreg_ray.open_run("run").export("model")
    assert not Path("model").exists()


def test_a_diverged_trial_is_not_retried_and_does_not_stop_pruning():
    run = drive(scripted({"trials": 12}, x=X, diverge=0.5, epochs=6))
    first = run.trials[0]
    assert (first.state, first.reason, first.restarts) == (
        "diverged",
        "the task loss became nan at step 3",
        0,
    )
    assert sum(trial.state == "pruned" for trial in run.trials) >= 3
    told = {"complete": "COMPLETE", "pruned": "PRUNED", "diverged": "PRUNED"}
    assert [t.state.name for t in run.study.trials] == [told[trial.state] for trial in run.trials]
    assert run.study.best_params == run.best.params
    assert isinstance(run.study, optuna.Study)
    assert list(run.dataframe()["id"]) == [trial.id for trial in run.trials]


def test_a_budget_counts_the_steps_of_a_look_that_was_made_longer():
    """The first rung is after two steps, and a look needs eight."""
    spec = scripted(
        {"trials": 1000, "budget": 3}, x={"low": 0, "high": 1}, epochs=5, epoch_steps=20
    )
    assert 250 < sum(trial.step for trial in drive(spec).trials) <= 320


@pytest.mark.parametrize("method", ["source_only", "fixbi"])
def test_a_trial_that_pauses_ends_as_one_that_does_not(method):
    """This FixBi changes its pseudo-labels whenever it is scored."""
    own = {"freeze": 1, "guess_from": "neighbours", "start": "probe"} if method == "fixbi" else {}
    spec = tiny(
        method, {"trials": 30}, lr={"choices": [0.01, 0.02]}, epochs=3, epoch_steps=40, **own
    )
    paused, straight = drive(spec), drive(spec, "straight", {"search.prune": False})
    assert paused.trials[0].looks
    assert not straight.trials[0].looks
    assert [e.metrics for e in paused.trials[0].history] == [
        e.metrics for e in straight.trials[0].history
    ]
    assert same(weights(paused), weights(straight))


def test_paused_trials_outlast_their_driver_and_hold_a_bounded_number_of_checkpoints():
    spec, held = scripted({"trials": 30, "paused": 4}, x=X, epochs=9), []

    def stop(record):
        held.append(
            len(
                [
                    name
                    for name in os.listdir("run/checkpoints")
                    if list(Path("run/checkpoints", name).glob("step-*"))
                ]
            )
        )
        return int(record.id) >= 15

    with pytest.raises(Killed):
        drive(spec, kill_if=stop)
    assert 4 <= max(held) <= 5
    assert "paused" in {trial["state"] for trial in selfreg_ray.open_run("run").status()["trials"]}
    run = drive(spec)
    assert {trial.state for trial in run.trials} == {"complete", "pruned"}
    assert not list(Path("run").rglob("step-*"))


@pytest.mark.parametrize("sampler", ["auto", "tpe", "random", "grid"])
def test_each_sampler_keeps_to_conditions_and_tries_the_users_own_first(sampler):
    search = {"trials": 13, "sampler": sampler, "first": [{"x": 0.123}, {"other": 1, "y": 3}]}
    y = {"low": 0, "high": 9, "when": {"other": 1}}
    run = drive(scripted(search, x=X, other={"choices": [None, 1]}, y=y, epochs=2, epoch_steps=1))
    assert [trial.params for trial in run.trials[:3]] == [
        {"x": 0.5, "other": None},
        {"x": 0.123, "other": None},
        {"x": 0.5, "other": 1, "y": 3},
    ]
    assert all(("y" in trial.params) == (trial.params["other"] == 1) for trial in run.trials)
    if sampler == "grid":
        assert {trial.params["x"] for trial in run.trials[3:]} == {0, 1}
    with pytest.raises(InputError, match=r"search\.first: x cannot be 2"):
        drive(scripted({"first": [{"x": 2}]}, x=X), "other")


def test_time_that_ends_within_an_epoch_or_a_stage_still_leaves_a_model():
    run = drive(scripted({"time": 4}, x=X, pause=0.05, epoch_steps=10_000))
    assert (run.best.state, run.best.reason) == ("pruned", "the time budget ran out")
    assert 2 < run.manifest.seconds < 6
    assert selfreg_ray.load_model(run.export("model")).classes
    staged = drive(tiny("fixbi", {"time": 6}, dann_steps=10**6, epoch_steps=10**5), "staged")
    assert staged.best.weights
    assert "cut the stage" in staged.manifest.notes[-1]


def test_a_search_that_its_budget_ended_goes_on_with_a_larger_one(without_ray):
    before = drive(scripted({"budget": 3, "trials": 99}, x=X))
    after = selfreg_ray.resume("run", overrides={"search.budget": 6}, method=SCRIPTED)
    assert len(after.trials) > len(before.trials)
    assert 5 < sum(trial.position for trial in after.trials) / 3 <= 6


def test_a_small_space_is_tried_once_each():
    run = drive(scripted({"trials": 20}, x={"choices": [0.5, 0.6]}, y={"low": 0, "high": 2}))
    assert len({str(trial.params) for trial in run.trials}) == len(run.trials) == 6
    assert "space is used up" in run.manifest.ended


def test_defaults_come_first_constraints_hold_and_the_search_closes_in():
    spec = scripted({"trials": 25}, x=X, lr={"low": 1e-3, "high": 1, "log": True})
    run = drive(spec | {"constraints": ["lr < x"]})
    assert (run.trials[0].params, run.trials[0].state) == ({"x": 0.5, "lr": 0.01}, "complete")
    assert all(trial.params["lr"] < trial.params["x"] for trial in run.trials)
    assert run.best.params["x"] == pytest.approx(0.7, abs=0.05)
    assert sum(bool(trial.weights) for trial in run.trials) <= 6
    assert len(run.folder.names("checkpoints")) == sum(bool(trial.weights) for trial in run.trials)


def test_the_same_failure_ends_the_search_early_and_is_shown_once(monkeypatch):
    monkeypatch.setenv("SOME_TOKEN", "very-secret-value")
    with pytest.raises(SearchError) as failure:
        drive(scripted({"trials": 20}, x=X, error="boom very-secret-value"))
    assert str(failure.value).count("RuntimeError: boom [SOME_TOKEN]") == 1
    assert len(selfreg_ray.open_run("run").trials) == 3
    assert "boom [SOME_TOKEN]" in Path("run/logs/0000.txt").read_text()


def test_finalists_defaults_and_baseline_are_confirmed_on_the_same_fresh_seeds():
    spec = scripted(
        {"trials": 8, "confirm": 2, "confirm_seeds": 3, "prune": False}, x=X, noise=0.03
    )
    with pytest.raises(Killed):
        drive(spec, kill_if=lambda record: record.kind == "confirmation" and "seed2" in record.id)
    run = drive(spec)
    groups = verdict.repeats(run.manifest, run.records.values())
    leaders = sorted(run.trials, key=lambda trial: -trial.score)[:2]
    assert groups.keys() == {"0000", "far off", *(trial.id for trial in leaders)}
    (seeds,) = {tuple(record.seed for record in group) for group in groups.values()}
    assert len({*seeds, run.best.seed}) == 4
    means = {name: np.mean([r.score for r in group]) for name, group in groups.items()}
    assert run.best.id == max(means, key=means.get)
    assert "measurably better than" in run.status()["verdict"]
    assert len(run.status()["trials"]) == 8


@pytest.mark.parametrize(
    ("seeds", "words"), [(3, "no measurable difference"), (1, "One seed cannot tell")]
)
def test_no_winner_is_claimed_between_equals(seeds, words):
    search = {"trials": 2, "confirm": 2, "confirm_seeds": seeds, "prune": False}
    run = drive(scripted(search, y={"choices": [0, 1]}, noise=0.02))
    assert words in run.status()["verdict"]
    assert "better than trial" not in run.status()["verdict"]
    assert (run.manifest.confirmation.margin is None) == (seeds == 1)


@pytest.mark.parametrize("finalists", [2, 5])
def test_equal_configurations_are_told_apart_in_one_search_of_twenty(finalists):
    rng, claims = np.random.default_rng(0), 0
    for _ in range(2000):
        scores = (rng.normal(size=(finalists, 3)) + 3 * rng.normal(size=3)).tolist()
        comparison = Comparison(
            metric=Objective(name="score", mode="max"),
            contenders=[
                Contender(name=str(n), is_baseline=False, scores=s) for n, s in enumerate(scores)
            ],
            margin=verdict.margin(scores),
        )
        found = verdict.differences(comparison, verdict.choose(comparison))
        claims += any(difference.verdict != "no measurable difference" for difference in found)
    assert 0.035 < claims / 2000 < 0.065


def test_with_two_finalists_the_interval_is_the_paired_t_tests():
    from scipy.stats import ttest_rel

    one, other = [0.8, 0.7, 0.93, 0.6], [0.75, 0.71, 0.8, 0.55]
    low, high = ttest_rel(one, other).confidence_interval()
    assert verdict.margin([one, other]) == pytest.approx((high - low) / 2)


def test_the_audit_says_what_the_objective_cost_and_leaves_the_winner():
    def scoring_against_the_objective(job, workers, stop):
        if job.scoring:
            metric = Objective(name="accuracy", mode="max")
            return [Scored({"accuracy": 1 - job.record.score}, metric)]
        assert job.data.test is None
        return work(job, workers, stop)

    spec = scripted(
        {"trials": 3, "keep": 1, "prune": False},
        data={"test": "generated://digits"},
        x={"choices": [0.5, 0.7, 0.1]},
    )
    run = drive(spec, worker=scoring_against_the_objective)
    audit = run.manifest.audit
    assert (run.best.params, run.records[audit.oracle].params) == ({"x": 0.7}, {"x": 0.1})
    assert (audit.trials, audit.rank_correlation) == (3, -1)
    assert audit.cost >= 0.6 - 1e-9


def test_overlap_of_validation_and_test_is_in_every_output():
    data = {
        "source": class_folders("source"),
        "validation": class_folders("same", seed=1),
        "test": "same",
    }
    run = drive(tiny("source_only", data=data))
    run.export("model")
    pages = [
        Path(name).read_text() for name in (run.report(), "model/README.md", "model/config.json")
    ]
    assert all("overlaps the test set" in text for text in (*pages, str(run.status())))


def test_several_objectives_give_a_front_and_export_asks():
    run = drive(scripted({"trials": 3, "objective": ["gain", "cost"]}, x=X))
    assert run.best is None
    assert sorted(run.status()["pareto_front"]) == ["0000", "0001", "0002"]
    with pytest.raises(InputError, match="choose with --trial"):
        run.export("model")
    assert selfreg_ray.load_model(run.export("model", "1")).config["provenance"]["trial"] == "0001"


def test_an_earlier_run_lends_its_best_and_its_ranks_also_on_other_data():
    spec = scripted({"trials": 8, "prune": False}, x=X)
    earlier = drive(spec)
    search = prepare(load_spec(spec, {"data.source.limit": 100, "params.x.high": 0.55}), "spec")
    inheritance.inherit(manifest := search.manifest("later"), [earlier], search)
    assert manifest.hints[0].params == {"x": 0.55}
    assert max(manifest.prior, key=lambda seen: seen.rank).params == {"x": 0.55}


def test_trials_are_packed_by_measured_memory_and_retried_with_more():
    capacity = Capacity(Resources(gpus="auto"), [Node(16, 1)] * 2)
    record = drive(scripted()).best
    assert (capacity.gpu_fraction(record), capacity.slots(1)) == (1, 2)
    capacity.measure(record.model_copy(update={"gpu_memory": 0.15}))
    assert (capacity.gpu_fraction(record), capacity.slots(0.25)) == (0.25, 8)
    assert capacity.enlarge(record, 0.25)
    assert capacity.gpu_fraction(record) == 0.5
    assert not capacity.enlarge(record, 1)


def test_more_than_the_cluster_can_have_is_refused_with_both_numbers():
    with pytest.raises(InputError, match=r"needs 8 CPUs and 4 GPUs.* can have 32 CPUs and 2 GPUs"):
        Capacity(Resources(workers=4, cpus=2, gpus=1), [Node(16, 1)] * 2)


def test_check_forecasts_more_for_more_and_writes_nothing():
    short, long = (
        selfreg_ray.check(scripted({"trials": 9}, x=X, pause=0.02, epochs=n)) for n in (10, 100)
    )
    assert (short.trials, short.images) == (9, {"source": 120})
    assert long.trial_seconds > 200 * 0.02
    assert short.seconds < long.seconds < long.most_seconds < math.inf
    assert not list(Path().iterdir())
    assert (
        selfreg_ray.check(tiny("selfreg", {"trials": 9}, lambda_s={"choices": [1, 10]})).stages == 2
    )


@pytest.mark.parametrize("cards", [0, 1])
def test_by_default_a_trial_keeps_a_whole_card_however_little_it_needs(cards):
    record = drive(scripted()).trials[0].model_copy(update={"gpu_memory": 0.01})
    capacity = Capacity(Resources(), [Node(16, cards)] * 2)
    capacity.measure(record)
    assert capacity.gpu_fraction(record) == cards
