import functools
import json
import random
from pathlib import Path

import jsonschema
import optuna
import pytest
from hypothesis import given
from hypothesis import strategies as st

from selfreg_ray import InputError
from selfreg_ray.methods.json_schema import json_schema
from selfreg_ray.methods.registry import load_method
from selfreg_ray.planning.preparation import prepare
from selfreg_ray.results.study import suggest
from selfreg_ray.spec.constraints import Constraint
from selfreg_ray.spec.load import load_spec, parse_overrides, parse_yaml, shipped_specs
from selfreg_ray.spec.ranges import Range, canonical
from selfreg_ray.spec.settings import Settings, setting
from selfreg_ray.spec.space import Space

CLEAN = """method: source_only
data:
  source: generated://digits
  image_size: 16
params:
  backbone: small_cnn
  lr: {low: 1e-4, high: 0.1, log: true}
"""


class Example(Settings):
    a: float = setting(0.5, "a")
    b: float = setting(0.2, "b")
    count: int = setting(3, "count")
    kind: str = setting("plain", "kind")
    extra: float = setting(1, "extra", when={"kind": "fancy"})


def written(text, name="spec.yaml"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return name


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("\n", "\r\n"),
        "\ufeff" + CLEAN,
        CLEAN.encode("utf-16"),
        "---\n# note\n\n" + CLEAN.replace("1e-4", "0.0001") + "search:\n",
        json.dumps(parse_yaml(CLEAN)),
    ],
)
def test_a_spec_reads_the_same_however_it_is_saved(content):
    assert load_spec(written(content)) == load_spec(written(CLEAN, "clean.yaml"))
    assert load_spec("clean.yaml").params["lr"]["low"] == 0.0001


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("params:", "parms:", "unknown key 'parms'; did you mean 'params'"),
        ("lr:", "lrr:", "params.lrr: no such setting; did you mean 'lr'"),
        ("params:", "params:\n  lr: 1", 'line 8: found duplicate key "lr".*keep one'),
        ("high: 0.1", "high: 1e-5", "params.lr: low .* is above high .*; swap them"),
        ("low: 1e-4", "low: 0", "params.lr: a log range cannot start at 0; use a low above 0"),
        ("high:", "hihg:", "params.lr.high: is missing"),
        ("{low: 1e-4, high: 0.1, log: true}", "[0.1, 0.2]", "or {choices"),
        ("{low: 1e-4, high: 0.1, log: true}", "0,1", "params.lr: input should be a valid number"),
        ("source_only", "source-only", "did you mean 'source_only'"),
        ("small_cnn", "resnet_18", "did you mean 'resnet18'"),
        ("  image_size", "\timage_size", "line 4"),
        ("source:", "styles:", "data.styles: source_only does not read it"),
        ("params:", "constraints: [lr > 1]\nparams:", "no configuration in the space is valid"),
        ("params:", "search: {time: soon}\nparams:", "write a time as 90s"),
        ("params:", "search: {objective: accuracy}\nparams:", "search.objective: no 'accuracy'"),
        ("params:", "resources: {gpus: 2}\nparams:", "write workers: 2 and gpus: 1"),
        ("params:", "resources: {workers: 3}\nparams:", "does not divide among 3 workers"),
        ("generated://digits", "s3://key:secret@bucket/x", "holds credentials"),
    ],
)
def test_a_mistake_gets_the_file_the_key_and_the_fix(old, new, message):
    with pytest.raises(InputError, match=f"^spec.yaml: .*{message}"):
        prepare(load_spec(written(CLEAN.replace(old, new))), "spec.yaml")


LAUGHS = "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))
MERGES = "a0: &a0 {k: 1}\n" + "".join(
    f"a{n + 1}: &a{n + 1} {{<<: [{f'*a{n}, ' * 9}]}}\n" for n in range(12)
)


def test_a_date_that_does_not_exist_is_refused():
    with pytest.raises(InputError, match="a date or a number is not valid"):
        load_spec(written("method: 2024-13-45"))


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        ("#" * 1_000_001, "1,000,000 bytes"),
        ("a: " + "[" * 100_000, "20 levels"),
        (LAUGHS, "100,000 values"),
        (MERGES, "100,000 values"),
        (
            f"a: &a {'x' * 100_000}\nb: [{'*a, ' * 20_000}]",
            "100,000 values or 1,000,000 characters",
        ),
    ],
    ids=["size", "nesting", "aliases", "merges", "long-aliases"],
)
@pytest.mark.timeout(30)
def test_a_spec_past_a_limit_is_refused(text, limit):
    with pytest.raises(InputError, match=f"limit of {limit}"):
        load_spec(written(text))


def test_paths_start_from_the_spec_and_flags_from_here(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/someone")
    text = CLEAN.replace("generated://digits", "images\n  test: ~/test")
    spec = load_spec(written(text, "sub/spec.yaml"), parse_overrides(["data.validation=./val"]))
    assert {role: given.path for role, given in spec.data.sources.items()} == {
        "source": f"{tmp_path}/sub/images",
        "validation": f"{tmp_path}/val",
        "test": "/home/someone/test",
    }


@st.composite
def ranges(draw):
    kind = draw(st.sampled_from(["linear", "log", "step", "integer", "integer step"]))
    low, span = draw(st.integers(1, 1000)), draw(st.integers(0, 1000))
    if kind.startswith("integer"):
        return Range(
            low=low, high=low + span, step=draw(st.integers(1, 9)) if "step" in kind else None
        )
    step = draw(st.sampled_from([0.01, 0.1, 0.25])) if kind == "step" else None
    return Range(low=low / 100, high=(low + span) / 100, log=kind == "log", step=step)


@given(ranges(), st.integers(0, 1000))
def test_draws_stay_in_their_range_and_on_its_grid(given, seed):
    trial = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed)).ask()
    for value in (
        given.sample(random.Random(seed)),
        suggest(trial, "x", given),
        given.nearest(seed),
    ):
        assert given.low <= value <= given.high
        assert type(value) is type(given.low)
        steps = (value - given.low) / (given.step or 1)
        assert not given.step or steps == pytest.approx(round(steps))


@given(
    st.floats(-9, 9),
    st.floats(-9, 9),
    st.sampled_from(["a < b", "0 <= a + 2 * b < 3", "-a != b - 1"]),
)
def test_constraints_mean_what_python_does(a, b, text):
    assert Constraint(text).holds({"a": a, "b": b}) == eval(text)


@pytest.mark.parametrize(
    "text", ["__import__('os').getpid() > 1", "a.real > 0", "a", "9**9**9 > a"]
)
def test_a_constraint_is_only_a_comparison(text):
    with pytest.raises(InputError, match="write a comparison"):
        Space(Example, {}, [text])


@given(st.integers(0, 1000))
def test_a_space_gives_each_valid_configuration_once(seed):
    params = {
        "extra": {"choices": [1, 2]},
        "kind": {"choices": ["plain", "fancy"]},
        "a": {"low": 0.1, "high": 0.3, "step": 0.1},
    }
    space, seen, rng = Space(Example, params, ["a > b - 0.05"]), set(), random.Random(seed)
    while found := space.unseen(seen, rng):
        assert ("extra" in found) == (found["kind"] == "fancy")
        assert found["a"] in (0.2, 0.3)
        seen.add(canonical(found))
    assert len(seen) == 6


def test_the_setting_and_not_the_spelling_makes_a_range_integer():
    space = Space(Example, {"a": {"low": 0, "high": 1}, "count": {"low": 1.0, "high": 9.0}}, [])
    assert [dimension.integer for dimension in space.searched.values()] == [False, True]


@functools.cache
def validator():
    jsonschema.Draft202012Validator.check_schema(json_schema())
    return jsonschema.Draft202012Validator(json_schema())


@pytest.mark.parametrize("name", shipped_specs())
def test_shipped_specs_are_valid(name):
    spec = load_spec(name)
    method = load_method(spec.method)
    space = Space(
        method.settings_type,
        spec.params,
        spec.constraints,
        lambda s: method.check(s, spec.data.image_size),
    )
    assert space.problem(space.defaults()) is None
    assert (
        {k for k, role in method.roles.items() if role.required}
        <= spec.data.sources.keys()
        <= method.roles.keys()
    )
    validator().validate(parse_yaml(shipped_specs()[name].read_text()))


def test_the_json_schema_knows_each_methods_settings():
    assert validator().is_valid(parse_yaml(CLEAN))
    assert not validator().is_valid(parse_yaml(CLEAN.replace("lr:", "lambda_reg:")))
