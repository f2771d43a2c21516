"""TensorBoard and the report, in headless Chromium."""

import contextlib
import shutil
import subprocess
from pathlib import Path

import pytest

import selfreg_ray
from tests.support import SELFREG, Killed, drive, scripted, tiny

pytestmark = pytest.mark.slow
HOSTILE = "<img src=x onerror=alert(1)>"


@contextlib.contextmanager
def browser_page():
    """Yields the page, and a list that gets its errors, dialogs and requests to other places."""
    from playwright.sync_api import sync_playwright

    def route(request):
        if request.request.url.startswith(("file:", "http://127.0.0.1", "blob:")):
            request.continue_()
        else:
            faults.append(request.request.url)
            request.abort()

    faults = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium") or "chromium",
            args=[
                "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
                "--enable-unsafe-swiftshader",
            ],
        )
        page = browser.new_page(viewport={"width": 1400, "height": 900})
        page.route("**/*", route)
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on("dialog", lambda dialog: faults.append(dialog.message) or dialog.dismiss())
        yield page, faults
        browser.close()


@contextlib.contextmanager
def board(*runs):
    with subprocess.Popen(
        [*SELFREG, "board", *runs, "--port", "0"], stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            yield server.stdout.readline().strip()
        finally:
            server.terminate()


def awkward(trials):
    return scripted(
        {"trials": trials},
        x={"low": 0, "high": 1},
        flip={"choices": [True, False]},
        y={"low": 0, "high": 9, "when": {"flip": True}},
        anything={"choices": [None, [1, 2], {"a": {"b": 1}}, HOSTILE]},
    )


def hparams_rows(page, count):
    table = page.locator("tf-hparams-table-view vaadin-grid")
    table.wait_for()
    page.wait_for_function(
        "([grid, count]) => grid.size === count", arg=[table.element_handle(), count]
    )
    return table


def test_hparams_lists_every_trial_while_they_run_and_sorts_by_score():
    with pytest.raises(Killed):
        drive(
            awkward(9),
            overrides={"search.prune": False},
            kill_if=lambda record: record.id >= "0007",
        )
    run = selfreg_ray.open_run("run")
    with board("run") as address, browser_page() as (page, faults):
        assert address.startswith("http://127.0.0.1:")
        page.goto(f"{address}#hparams")
        table = hparams_rows(page, len(run.trials))
        for text in ("anything", "flip", "y", "best/gain", "train/progress", "(not used)"):
            table.get_by_text(text, exact=True).first.wait_for()
        page.locator("paper-dropdown-menu[label='Sort by']").click()
        page.get_by_role("option", name="best/gain").click()
        page.locator("paper-dropdown-menu[label='Direction']").click()
        page.get_by_role("option", name="Descending").click()
        expected = [trial.id for trial in sorted(run.trials, key=lambda trial: -trial.score)]
        page.wait_for_function(
            "([view, ids]) => view.sessionGroups.map(group => group.name).join() === ids.join()",
            arg=[page.locator("tf-hparams-table-view").element_handle(), expected],
        )
        statuses = page.locator("tf-hparams-table-view").evaluate(
            "view => view.sessionGroups.map(group => group.sessions[0].status)"
        )
        assert statuses == [
            "STATUS_SUCCESS" if run.records[name].finished else "STATUS_UNKNOWN"
            for name in expected
        ]
        assert faults == []


def test_board_compares_runs_from_a_disk_and_a_bucket(s3):
    drive(awkward(3), "first")
    drive(tiny("source_only"), f"{s3.url}/second")
    with board("first", f"{s3.url}/second") as address, browser_page() as (page, faults):
        page.goto(f"{address}#hparams")
        hparams_rows(page, 4)
        assert {"first/0002", "second/0000"} <= set(page.request.get(f"{address}data/runs").json())
        assert "second/0000" in page.request.get(f"{address}data/plugin/projector/runs").json()
        assert faults == []


@pytest.mark.parametrize("objectives", [["gain"], ["gain", "cost"]])
def test_the_report_draws_offline(objectives):
    overrides = {
        "search.confirm": 1,
        "search.objective": objectives,
        "data.test": "generated://textured-digits",
    }
    run = drive(awkward(12), overrides=overrides)
    with browser_page() as (page, faults):
        page.goto(Path(run.report()).as_uri())
        titles = [title.partition(",")[0] for title in page.locator("h2").all_inner_texts()]
        expected = {
            "Progress",
            "Parameter importance",
            "Slices",
            "Parallel coordinates",
            "Learning curves",
        }
        expected |= (
            {"Pareto front"}
            if objectives[1:]
            else {"Selection audit", "Features by domain and class (t-SNE)"}
        )
        assert expected <= set(titles)
        for plot in page.locator(".plot").all():
            plot.locator(".point, .js-line, .y-axis").first.wait_for(state="attached")
        assert (
            page.locator("#verdict").bounding_box()["y"]
            < page.locator("table").first.bounding_box()["y"]
        )
        assert page.get_by_text(HOSTILE).count()
        assert faults == []
