"""Several methods in one search, baselines that can win, and the final training."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats

import selfreg_ray
from selfreg_ray import InputError
from selfreg_ray.api.single import single_spec
from selfreg_ray.methods.fixed import Trunk
from selfreg_ray.planning.preparation import prepare
from selfreg_ray.results import verdict
from selfreg_ray.spec.load import load_spec
from tests.support import (
    CNN,
    PROJECT,
    SCRIPTED,
    Killed,
    close,
    drive,
    same,
    saved,
    scripted,
    tiny,
    weights,
    write_generated,
)
from tests.test_policy import UNIT, bowl, simulate

MIXUP = f"{PROJECT}/examples/mixup.py:Mixup"


def mixed(methods, search=None, data=None, **params):
    spec = tiny("dann", {"trials": 6, **(search or {})}, data=data, **params)
    return spec | {"method": {"choices": methods}}


def test_a_setting_applies_to_the_methods_that_have_it():
    spec = mixed(
        ["probe", "source_only", "dann", MIXUP],
        {"trials": 8},
        lr={"low": 0.01, "high": 0.1},
        mix={"low": 0, "high": 0.5},
        momentum={"choices": [0, 0.5], "when": {"method": "dann"}},
    )
    run = drive(spec | {"constraints": ["mix < 0.3"]})
    has = {trial.params["method"]: set(trial.params) - {"method"} for trial in run.trials}
    assert has == {
        "probe": set(),
        "source_only": {"lr"},
        "dann": {"lr", "momentum"},
        "Mixup": {"lr", "mix"},
    }
    assert [trial.state for trial in run.trials[:4]] == ["complete"] * 4
    assert all(trial.params.get("mix", 0) < 0.3 for trial in run.trials)
    assert run.manifest.objectives[0].name == "scaled_bnm"
    assert [trial["method"] for trial in run.status()["trials"][:2]] == ["probe", "source_only"]
    assert len(run.study.trials) == 8
    assert {gain.baseline for gain in run.manifest.gains} >= {"probe", "source-only"} - {
        run.manifest.winning_baseline
    }
    for trial in run.trials[:4]:
        kept = next(t for t in run.trials if t.method == trial.method and t.weights)
        assert selfreg_ray.load_model(run.export(f"model-{trial.id}", kept.id)).classes
    assert "Mixup" in Path(run.report()).read_text()


@pytest.mark.parametrize(
    ("methods", "changes", "advice"),
    [
        (["dann", "dann"], {}, "two methods are called dann"),
        (["dann", "fixby"], {}, "did you mean 'fixbi'"),
        (["dann", "probe"], {"params.lamda_domain": 1}, "did you mean 'lambda_domain'"),
        (["dann", "probe"], {"data.target": None}, "data.target, which dann needs, is missing"),
        (["dann", "probe"], {"search.objective": "robust_accuracy"}, "for every method"),
        (["dann", SCRIPTED], {}, "share no objective"),
        (["dann", "probe"], {"constraints": ["l2 < lr"]}, "no method has all the settings"),
        (["dann", "probe"], {"params.lr": {"choices": [1], "when": {"method": "dan"}}}, "'dann'"),
    ],
)
def test_a_mistake_in_a_mix_gets_advice(methods, changes, advice):
    with pytest.raises(InputError, match=advice):
        prepare(load_spec(mixed(methods), changes), "spec")


def test_a_mix_with_an_own_method_resumes_and_lends_its_winner(without_ray):
    spec = mixed(["dann", MIXUP], {"confirm": 1, "confirm_seeds": 1}, lr=UNIT | {"low": 0.01})
    with pytest.raises(Killed):
        drive(spec, kill_if=lambda record: record.id == "0002")
    with pytest.raises(InputError, match=r"name it: --method \S+mixup.py:Mixup$"):
        selfreg_ray.resume("run")
    run = selfreg_ray.resume("run", method=MIXUP, quiet=True)
    assert (run.state, len(run.trials)) == ("finished", 6)
    single = single_spec(spec, {}, run, "0001")
    assert (single.method, single.params["lr"]) == (MIXUP, run.trials[1].params["lr"])
    assert "bottleneck" not in single.params


def test_a_baseline_is_tuned_apart_from_the_leader_and_can_win():
    """The method does best at b = 0.1, and its baseline, which is better still, at b = 0.9."""

    def curve(settings, seed):
        if settings["a"] == -1:
            return [1 - abs(settings["b"] - 0.9)] * settings["epochs"]
        return bowl((0.8, 0.1))(settings, seed)

    done = simulate(curve, baseline={"a": -1.0}, trials=40)
    manifest, records = done.manifest, done.ledger.records
    tried = [record for record in records.values() if record.kind == "baseline_trial"]
    assert len(done.trials) == 40
    assert len(tried) >= 3
    assert records[manifest.finalists[0]].params["b"] < 0.3
    assert manifest.winning_baseline == "baseline"
    best = min((record.params["b"] for record in tried), key=lambda b: abs(b - 0.9))
    assert records[manifest.winner].params == {"b": best}


def test_a_baseline_that_wins_is_the_export_and_can_be_trained_again(command):
    search = {"trials": 2, "confirm": 1, "confirm_seeds": 2}
    spec = scripted(search, data={"test": "generated://digits"}, x={"choices": [5, 6]})
    run = drive(spec)
    best = json.loads(command("status run --json"))["best"]
    assert (best["id"], run.best.settings["x"]) == ("baseline-far-off-seed1", 0)
    assert "The baseline far off has the best gain" in command("status run")
    model = selfreg_ray.load_model(run.export("model"))
    assert model.config["provenance"]["trial"] == best["id"]
    assert single_spec(saved(spec), {}, run, None).params["x"] == 0
    assert "The baseline far off won" in Path(run.report()).read_text()


def test_a_baseline_that_no_seed_changes_does_not_narrow_the_intervals():
    noisy = [[0.5, 0.7, 0.6], [0.55, 0.7, 0.65]]
    error = np.sqrt(np.var(noisy, axis=1, ddof=1).mean() / 3)
    expected = stats.studentized_range.ppf(0.95, 3, 4) * error
    assert verdict.margin([*noisy, [0.4] * 3]) == pytest.approx(expected)


@pytest.fixture
def domains():
    return [write_generated(name, name, 90) for name in ("digits", "textured-digits")]


def trained_on(spec):
    """The run, and for each record the looks of the images that it trained on and was scored by."""
    from selfreg_ray.training.loop import Loop
    from selfreg_ray.training.work import work

    seen = {}

    def worker(job, workers, stop):
        if not job.scoring and job.record.kind != "stage":
            method = Loop(job, workers).method
            scored = {k: set(v.looks) for k, v in method._scored.items()}
            seen[job.record.id] = set(method.source.looks), scored
        return work(job, workers, stop)

    return drive(spec, worker=worker), seen


def test_without_a_target_one_domain_is_left_out_until_the_final_training(domains):
    run, seen = trained_on(tiny("source_only", data={"source": domains, "test": None}))
    assert run.manifest.objectives[0].name == "left_out_accuracy"
    trained, scored = seen["0000"]
    assert len(scored["left_out_accuracy"]) == 90
    assert not trained & scored["left_out_accuracy"]
    assert len(seen[run.manifest.final][0]) == 180
    final = run.records[run.manifest.final]
    assert (final.epochs, final.score) == (run.best.best_epoch + 1, None)
    assert run.best.weights == final.weights
    assert not same(weights(run), weights(run, final.id))
    assert selfreg_ray.load_model(run.export("model")).config["provenance"]["refitted"]


@pytest.mark.parametrize("method", ["fixbi", "probe", "selfreg"])
def test_labelled_target_images_train_or_score_and_never_both(method, domains):
    few = {"path": domains[1], "per_class": 5}
    data = {"source": domains, "labelled_target": few, "test": domains[1]}
    data["source"] = [domains[0], write_generated("more", "captioned-digits", 40)]
    frozen = {"freeze": 1, "bottleneck": 8} if method != "probe" else {}
    run, seen = trained_on(tiny(method, data=data, **frozen))
    trained, scored = seen["0000"]
    held = scored["labelled_target_accuracy"]
    assert (len(held), len(trained & held)) == (20, 0)
    assert held <= seen[run.manifest.final][0]
    assert run.manifest.test_images == 40
    exported = selfreg_ray.load_model(run.export("model"))
    assert exported.config["provenance"]["test"] == run.records[run.manifest.final].test


def test_domains_are_matched_by_class_name(domains):
    for name in ("0", "1"):
        for file in Path(domains[0], name).iterdir():
            file.unlink()
        Path(domains[0], name).rmdir()
    spec = tiny("source_only", data={"source": domains, "test": None})
    source = prepare(load_spec(spec, {"data.source.per_class": 3}), "spec").data["source"]
    assert len(source) == 3 * (8 + 10)
    assert [Path(name).parent.name for name in source.names] == [
        source.classes[label] for label in source.labels
    ]
    other = write_generated("other", "digits", 30, lambda labels: [f"x{n}" for n in labels])
    with pytest.raises(InputError, match=r"source\[0\] has no class in common"):
        prepare(load_spec(spec, {"data.source": [domains[0], other]}), "spec")


def test_a_domain_keeps_its_features_when_another_joins_it(domains, monkeypatch):
    probe = {"method": "probe", "params": CNN | {"reject_chance": False}}
    for number, domain in enumerate(domains):
        data = {"source": domain, "test": None}
        drive(tiny("probe", {"objective": "source_accuracy"}, data=data) | probe, f"run{number}")
    counted, forward = [], Trunk.forward
    monkeypatch.setattr(Trunk, "forward", lambda *given: counted.append(1) or forward(*given))
    data = {"source": domains, "target": domains[1], "test": None}
    drive(tiny("probe", {"objective": "bnm"}, data=data) | probe)
    assert not counted


def test_an_average_of_the_best_is_one_export_with_their_mean_probabilities():
    spec = mixed(["probe", "dann", "fixbi"], {"trials": 3, "average": 3}, freeze=1, dann_steps=4)
    run = drive(spec)
    assert sorted(run.manifest.averaged) == ["0000", "0001", "0002"]
    images = torch.rand(4, 3, 16, 16)
    each = [selfreg_ray.load_model(run.export(name, name)) for name in run.manifest.averaged]
    model = selfreg_ray.load_model(run.export("model", formats=["pt2"]))
    close(model(images).softmax(1), sum(one(images).softmax(1) for one in each) / 3, 1e-5)
    scores = model.evaluate(spec["data"]["test"])
    assert scores["accuracy"] == run.best.test["accuracy"]
    assert "The export averages it" in Path(run.report()).read_text()
