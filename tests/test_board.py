"""TensorBoard, in headless Chromium."""

import shutil

import pytest

import selfreg_ray
from tests.browser import awkward, board, browser_page
from tests.support import Killed, drive, scripted, tiny
from tests.test_contenders import mixed

pytestmark = pytest.mark.slow
TESTED = {"data.test": {"path": "generated://digits", "limit": 40}}


def hparams(page, address, count):
    """The rows of HParams as they are shown, once there are so many."""
    page.goto(f"{address}#hparams")
    view = page.locator("tf-hparams-table-view")
    view.wait_for()
    page.wait_for_function(
        "([view, count]) => view.sessionGroups?.length === count",
        arg=[view.element_handle(), count],
    )
    return view.evaluate("view => view.sessionGroups")


def drawn_lines(page, count):
    page.get_by_text("PARALLEL COORDINATES VIEW").click()
    lines = page.locator("tf-hparams-parallel-coords-plot g.foreground path")
    lines.nth(count - 1).wait_for(state="attached")
    return [line.get_attribute("d") for line in lines.all()]


def run_names(page, address):
    return page.request.get(f"{address}data/runs").json()


def eventually(page, condition):
    for _ in range(60):
        if condition():
            return True
        page.wait_for_timeout(500)
    return False


def is_found_by_filter(page, word):
    box = page.get_by_role("textbox", name="Filter runs")
    box.clear()
    box.press_sequentially(word)
    rows = page.locator("runs-data-table tb-data-table-content-row")
    return eventually(page, lambda: {word in text for text in rows.all_inner_texts()} == {True})


def test_the_board_opens_on_the_objective_and_finds_the_winner_by_name():
    """B1, B5. The noise makes confirmation overturn the search's leader."""
    search = {"trials": 5, "confirm": 3, "confirm_seeds": 3, "prune": False}
    spec = scripted(search, x={"choices": [0.5, 0.6, 0.7, 0.8, 0.9]}, diverge=0.9, noise=0.3)
    runs = (drive(spec, f"run{seed}", TESTED | {"search.seed": seed}) for seed in range(9))
    run = next(r for r in runs if r.best.gain < max(t.gain for t in r.trials if t.usable))
    with board(run.url) as address, browser_page() as (page, faults):
        page.goto(address)
        page.locator("scalar-card").first.wait_for()
        assert "1-objective" in page.locator(".card-group .group-title").first.inner_text()
        assert page.locator("scalar-card").first.inner_text().split()[:2] == [
            "1-objective",
            "/gain",
        ]
        assert page.get_by_role("tab", name="projector").is_visible()
        for word in ("winner", "default", "baseline", "far-off", "diverged"):
            assert is_found_by_filter(page, word), word
        rows = hparams(page, address, 6)
        assert rows[0]["name"].startswith(f"(winner) {run.best.id}")
        assert sum("defaults" in row["name"] for row in rows) == 1
        assert sum("baseline" in row["name"] for row in rows) == 1
        tags = page.request.get(f"{address}data/plugin/scalars/tags").json()
        assert "confirmed/gain" in tags[rows[0]["name"]]
        assert faults == []


def test_a_live_search_is_followed_to_its_end_and_an_extension_has_one_winner(without_ray):
    """B2. Each later trial has a better x."""
    first = [{"x": 0.55}, {"x": 0.6}, {"x": 0.7}]
    spec = scripted({"trials": 2, "prune": False, "first": first}, x={"low": 0, "high": 1})
    with pytest.raises(Killed):
        drive(spec, overrides=TESTED, kill_if=lambda record: record.id == "0001")
    with board("run") as address, browser_page() as (page, faults):
        rows = hparams(page, address, 2)
        assert [row["sessions"][0]["status"] for row in rows] == [
            "STATUS_SUCCESS",
            "STATUS_UNKNOWN",
        ]

        def winners():
            return [name for name in run_names(page, address) if "winner" in name]

        def projected():
            return page.request.get(f"{address}data/plugin/projector/runs").json()

        selfreg_ray.resume("run", method=spec["method"], quiet=True)
        assert eventually(page, lambda: winners() == ["(winner) 0001"])
        run = selfreg_ray.resume("run", trials=4, method=spec["method"], quiet=True)
        assert eventually(page, lambda: winners() == projected() == ["(winner) 0003"])
        assert sum(name.endswith(".pbtxt") for name in run.folder.names("tensorboard")) == 1
        assert faults == []


def test_a_conditional_number_is_a_number_and_every_trial_has_a_line():
    """B3."""
    spec = awkward(9, lr={"low": 1e-3, "high": 1e-1, "log": True, "when": {"flip": False}})
    run = drive(spec, overrides={"search.prune": False})
    with board("run") as address, browser_page() as (page, faults):
        rows = hparams(page, address, 9)
        rates = sorted(row["hparams"]["lr"] for row in rows)
        assert rates == sorted(trial.params.get("lr", 5e-4) for trial in run.trials)
        page.get_by_text("lr (off=0.0005)").first.wait_for()
        assert not any("NaN" in line for line in drawn_lines(page, 9))
        scales = page.locator("tf-hparams-parallel-coords-view .column", has_text="lr (")
        assert (
            scales.locator("paper-radio-button[name=LOG]").get_attribute("aria-disabled") != "true"
        )
        assert faults == []


def test_runs_with_other_spaces_and_stores_keep_their_folder_names_and_all_their_lines(s3):
    """B4. Two folders have the same name, and a third has the name that numbering would give."""
    drive(awkward(3), "a/run")
    shutil.copytree("a/run", "run-1")
    drive(tiny("source_only", {"trials": 2}, lr={"choices": [0.1, 0.2]}), f"{s3.url}/b/run")
    with board("a/run", "run-1", f"{s3.url}/b/run") as address, browser_page() as (page, faults):
        rows = hparams(page, address, 8)
        assert {row["name"].partition("/")[0] for row in rows} == {"a_run", "b_run", "run-1"}
        assert not any("NaN" in line for line in drawn_lines(page, 8))
        assert len(page.request.get(f"{address}data/plugin/projector/runs").json()) == 3
        assert faults == []


def test_several_methods_share_one_table():
    confirmed = {"confirm": 1, "confirm_seeds": 1}
    drive(mixed(["probe", "source_only", "dann"], confirmed, lambda_domain={"low": 0.1, "high": 1}))
    with board("run") as address, browser_page() as (page, faults):
        rows = hparams(page, address, 6)
        assert {row["hparams"]["method"] for row in rows} == {"probe", "source_only", "dann"}
        assert any("probe, baseline" in row["name"] for row in rows)
        assert not any("NaN" in line for line in drawn_lines(page, 6))
        assert faults == []
