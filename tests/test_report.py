"""The report in headless Chromium, on a desk and on a phone, and a run in a notebook."""

import json
import os
import shlex
import shutil
from pathlib import Path

import pytest

import selfreg_ray
from tests.browser import HOSTILE, awkward, browser_page
from tests.support import PROJECT, drive, same, tiny, weights
from tests.test_contenders import mixed

pytestmark = pytest.mark.slow
# Texts in a plot that overlap each other, leave their plot, or are too small to read.
UNREADABLE = """() => [...document.querySelectorAll(".plot")].flatMap(plot => {
  const frame = plot.getBoundingClientRect();
  const texts = [...plot.querySelectorAll("text")].filter(text => text.textContent.trim());
  const boxes = texts.map(text => text.getBoundingClientRect());
  const meet = (a, b) => Math.min(a.right, b.right) - Math.max(a.left, b.left) > 2
    && Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top) > 2;
  return texts.filter((text, n) => boxes[n].width && (
    boxes.some((other, m) => m < n && meet(boxes[n], other))
    || boxes[n].left < frame.left - 2 || boxes[n].right > frame.right + 2
    || parseFloat(getComputedStyle(text).fontSize) < 10
  )).map(text => `${plot.id}: ${text.textContent}`);
})"""
TESTED = {"search.confirm": 1, "data.test": {"path": "generated://textured-digits", "limit": 60}}


def eight_parameters(objectives):
    more = {name: {"low": 1e-4, "high": 0.1, "log": True} for name in ("lr", "weight_decay")}
    more |= {name: {"low": 0, "high": 0.5} for name in ("momentum", "label_smoothing")}
    changes = {"search.objective": objectives, "search.confirm_seeds": 2}
    return drive(awkward(14, **more), overrides=TESTED | changes)


def titles_if_readable(run):
    """B6, B8."""
    address = Path(run.report()).as_uri()
    for width in (1280, 390):
        with browser_page(width) as (page, faults):
            page.goto(address)
            for plot in page.locator(".plot").all():
                plot.locator(".point, .js-line, .hm").first.wait_for(state="attached")
            assert page.evaluate(UNREADABLE) == []
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            assert page.locator("#verdict").bounding_box()["y"] < 100
            assert not page.locator(".modebar-btn").count()
            assert faults == []
            found = page.locator("h1, h2, .key li, .figures span").all_inner_texts()
            found += [HOSTILE] * bool(page.get_by_text(HOSTILE).count())
    return "\n".join(found)


def test_one_method_with_eight_parameters():
    text = titles_if_readable(eight_parameters(["gain"]))
    expected = ["Scripted won", "against far off", "the baseline far off", "Parameter importance"]
    for part in [*expected, "gain by each parameter", "Selection audit", "t-SNE", HOSTILE]:
        assert part in text


def test_two_objectives():
    assert "Pareto front" in titles_if_readable(eight_parameters(["gain", "cost"]))


def test_several_methods_with_their_mistakes():
    text = titles_if_readable(drive(mixed(["probe", "dann"]), overrides=TESTED))
    for part in ("Accuracy by class", "Confusion", "Predicted classes", "least sure of"):
        assert part in text


def test_the_page_and_the_data_are_enough_to_train_the_winner_again(without_ray, command):
    """B7."""
    search = {"trials": 3, "prune": False}
    run = drive(tiny("source_only", search, lr={"low": 0.02, "high": 0.3}))
    expected = weights(run, run.best.id)
    with browser_page() as (page, _):
        page.goto(Path(run.report()).as_uri())
        line, spec = (page.locator(name).text_content() for name in ("#command", "#spec"))
    shutil.rmtree("run")
    Path("spec.json").write_text(spec)
    assert json.loads(spec)["params"]["lr"] == run.best.params["lr"]
    command(shlex.join(shlex.split(line)[1:]))
    assert same(weights(selfreg_ray.open_run("runs/spec-train")), expected)


def test_a_notebook_shows_the_progress_and_then_the_run_as_a_table():
    from jupyter_client.manager import start_new_kernel

    code = f"import selfreg_ray; selfreg_ray.search({awkward(3)!r})"
    manager, client = start_new_kernel(env=os.environ | {"PYTHONPATH": str(PROJECT)})
    messages = []
    try:
        reply = client.execute_interactive(code, timeout=300, output_hook=messages.append)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert reply["content"]["status"] == "ok"
    shown = {m["msg_type"]: m["content"].get("data", {}).get("text/html") for m in messages}
    assert "<th>gain</th>" in shown["update_display_data"]
    assert "* won" in shown["execute_result"]
    assert HOSTILE not in shown["execute_result"]
