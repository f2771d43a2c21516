"""The manual's examples work, and its links lead somewhere."""

import csv
import re
import runpy
import shlex
import subprocess
import sys
import textwrap
import urllib.request
from pathlib import Path

import pytest
import typer

import selfreg_ray
from selfreg_ray import cli
from selfreg_ray.methods.registry import load_method
from selfreg_ray.planning.preparation import search_space
from selfreg_ray.spec.load import load_spec, parse_yaml
from tests.browser import board
from tests.support import PROJECT, drive, selfreg, tiny, write_generated

PAGES = [PROJECT / "README.md", *sorted(PROJECT.glob("docs/**/*.md"))]


def blocks(language, pages=PAGES):
    found = (re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S) for page in pages)
    return [textwrap.dedent(block) for page in found for block in page]


@pytest.mark.parametrize("text", blocks("yaml"), ids=lambda text: text.split()[1])
def test_specs_are_valid(text):
    spec = load_spec(parse_yaml(text))
    space = search_space(spec, list(map(load_method, spec.methods)))
    assert space.problem(space.defaults()) is None


def test_command_lines_parse():
    lines = [
        shlex.split(line.partition(" > ")[0], True) for b in blocks("sh") for line in b.splitlines()
    ]
    lines = [words for words in lines if words and words[0].endswith("selfreg")]
    commands = typer.main.get_command(cli.app).commands
    assert lines
    for _, name, *words in lines:
        assert not commands[name].make_context(name, words).args


@pytest.mark.slow
def test_the_python_example_runs():
    (code,) = blocks("python", [PROJECT / "docs/commands.md"])
    exec(code, {})
    assert len(selfreg_ray.open_run("runs/quickstart").trials) == 4


def test_the_onnx_example_runs_with_onnxruntime_alone():
    drive(tiny("source_only")).export("model", formats=["onnx"])
    (code,) = blocks("python", [PROJECT / "docs/exports.md"])
    code += "import sys; assert 'torch' not in sys.modules"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() in "0123456789"


def test_the_worked_example_is_the_file_and_is_short():
    (code,) = blocks("python", [PROJECT / "docs/own-method.md"])
    assert code == (PROJECT / "examples/mixup.py").read_text()
    assert code.count("\n") < 60


@pytest.mark.parametrize("page", ["settings", "api"])
def test_the_generated_pages_are_current(page, capsys):
    runpy.run_path(PROJECT / f"docs/{page}.py", run_name="__main__")
    assert capsys.readouterr().out == (PROJECT / f"docs/{page}.md").read_text(), "run make docs"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


@pytest.mark.slow
def test_the_tutorial_runs_from_two_folders_to_a_deployed_model():
    """It downloads DINOv2-S. The customers' photos are digits in other ink."""
    page = [PROJECT / "docs/tutorial.md"]
    write_generated("studio", "digits", 130)
    write_generated("customers", "textured-digits", 60, lambda labels: None)
    write_generated("checked", "textured-digits", 60)
    printed = {}
    for line in "".join(blocks("sh", page)).splitlines():
        _, name, *words = shlex.split(line)
        if name == "board":
            with board(*words) as address, urllib.request.urlopen(address) as response:
                assert response.status == 200
        else:
            printed[name] = selfreg(name, *words).stdout
    (code,) = blocks("python", page)
    rows = {Path(row["path"]).name: row for row in csv.DictReader(printed["predict"].splitlines())}
    assert (
        subprocess.check_output([sys.executable, "-c", code], text=True).strip()
        == rows["0.png"]["label"]
    )
    assert "smoother" in printed["compare"]
