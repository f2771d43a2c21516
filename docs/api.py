"""Prints docs/api.md from the docstrings: `make docs`."""

import ast
import inspect
import re
import textwrap
from pathlib import Path

import selfreg_ray
from selfreg_ray import methods
from selfreg_ray.api.automatic import Proposal
from selfreg_ray.api.forecast import Forecast
from selfreg_ray.exports.exported import ExportedModel
from selfreg_ray.results.comparing import RunComparison

SURFACE = Path(methods.__file__).read_text()
# What has no docstring of its own.
VALUES = {
    "Modes": "The type of a mapping from each metric to `max` or `min`.",
    "BackboneName": "The type of a setting that names a backbone. An unknown name is refused.",
    "WeightsFile": "The type of a setting that names a file of weights, an export or a run.",
    "MOST_NEIGHBOURS": "How many neighbours a `Neighbourhood` has for each image.",
    "SCORED_IMAGES": "The most target images that an objective is scored on.",
}


def signature(name, function):
    """As it is written, since Python would print every type with its module."""
    tree = ast.parse(textwrap.dedent(inspect.getsource(inspect.unwrap(function)))).body[0]
    tree.args.args = [given for given in tree.args.args if given.arg not in ("self", "cls")]
    returns = f" -> {ast.unparse(tree.returns)}" * (tree.name != "__init__")
    return f"`{name}({ast.unparse(tree.args)}){returns}`"


def markdown(docstring):
    blocks = []
    for block in docstring.split("\n\n"):
        title, _, items = block.partition(":\n")
        if block.startswith(">>>"):
            blocks.append(f"```pycon\n{block}\n```")
        elif title in ("Args", "Attributes", "Raises"):
            entries = re.sub(r"\n {8}", " ", items).splitlines()
            blocks += ["Raises:"] * (title == "Raises")
            blocks.append("\n".join(re.sub(r" {4}(\w+):", r"- `\1`:", line) for line in entries))
        else:
            blocks.append(" ".join(block.split()))
    return "\n\n".join(blocks)


def members(kind):
    """Each public method and property that has a docstring here, and is not inherited as it is."""
    owners = [base for base in kind.__mro__ if base is kind or base.__name__ == "StoredRun"]
    for name, value in (pair for owner in owners for pair in vars(owner).items()):
        function = getattr(value, "fget", None) or getattr(value, "func", None)
        is_property, function = bool(function), function or getattr(value, "__func__", value)
        public = not name.startswith("_") or name == "__init__"
        if public and inspect.isfunction(function) and function.__doc__:
            shown = kind.__name__ if name == "__init__" else name
            head = f"`{name}`" if is_property else signature(shown, function)
            yield f"- {head}: {' '.join(markdown(inspect.getdoc(function)).split())}"


def entry(name, value):
    if name in VALUES:
        return f"### {name}\n\n{VALUES[name]}"
    parts = [f"### {name}", markdown(inspect.getdoc(value))]
    if inspect.isclass(value):
        return "\n\n".join(filter(None, [*parts, "\n".join(members(value))]))
    return "\n\n".join([parts[0], signature(name, value), parts[1]])


def main():
    print("# The Python API\n\nThis page is generated from the docstrings by `make docs`.")
    print("\n## Searching and using models\n\nImport these from `selfreg_ray`.")
    returned = {k.__name__: k for k in (ExportedModel, Forecast, Proposal, RunComparison)}
    for name, value in (
        {n: getattr(selfreg_ray, n) for n in selfreg_ray.__all__} | returned
    ).items():
        print(f"\n{entry(name, value)}")
    for title, name in re.findall(
        r'^    (?:# (.+)|"(\w+)",)$', SURFACE.partition("__all__")[2], re.M
    ):
        if title:
            print(f"\n## {title}\n\nImport these from `selfreg_ray.methods`.")
        else:
            print(f"\n{entry(name, getattr(methods, name))}")


if __name__ == "__main__":
    main()
