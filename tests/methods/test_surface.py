"""What `selfreg_ray.methods` exports is all that a method needs, and is typed and documented."""

import ast
import doctest
import inspect
import re
import textwrap
from pathlib import Path

import pytest

import selfreg_ray
from selfreg_ray import methods

FOLDER = Path(methods.__file__).parent
PUBLIC = {
    name: value
    for name in methods.__all__
    if inspect.isclass(value := getattr(methods, name)) or inspect.isfunction(inspect.unwrap(value))
}


def definition(value):
    return ast.parse(textwrap.dedent(inspect.getsource(inspect.unwrap(value)))).body[0]


def public_parts(tree):
    def is_public(node):
        name = getattr(node, "name", None) or getattr(getattr(node, "target", None), "id", "_")
        return name == "__init__" or not name.startswith("_")

    return [tree] if isinstance(tree, ast.FunctionDef) else list(filter(is_public, tree.body))


def test_built_in_methods_import_only_the_surface_and_each_other():
    folders = {file.parent.name for file in FOLDER.glob("*/__init__.py")}
    for file in FOLDER.glob("*/*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module == "selfreg_ray.methods":
                assert {name.name for name in node.names} <= set(methods.__all__), file
            elif isinstance(node, ast.ImportFrom) and node.module.startswith("selfreg_ray"):
                assert node.module.split(".")[2] in folders, file


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_is_documented_and_typed_without_any(name):
    value, tree = PUBLIC[name], definition(PUBLIC[name])
    assert ast.get_docstring(tree)
    for part in public_parts(tree):
        if isinstance(part, ast.FunctionDef):
            header = f"{ast.unparse(part.args)} {ast.unparse(part.returns)}"
            inherited = inspect.isclass(value) and any(
                hasattr(b, part.name) for b in value.__bases__
            )
            assert ast.get_docstring(part) or inherited, part.name
        else:
            header = ast.unparse(part.annotation)
        assert not re.search(r"\bAny\b", header), header


def test_the_examples_in_the_docstrings_run():
    runner, names = doctest.DocTestRunner(), {n: getattr(methods, n) for n in methods.__all__}
    for name, value in PUBLIC.items():
        runner.run(doctest.DocTestParser().get_doctest(value.__doc__, dict(names), name, None, 0))
    assert runner.summarize(verbose=False).failed == 0
    assert runner.tries > 20


def test_every_name_of_the_package_has_a_docstring():
    assert all(getattr(selfreg_ray, name).__doc__ for name in selfreg_ray.__all__)
    assert Path(selfreg_ray.__file__).with_name("py.typed").exists()
