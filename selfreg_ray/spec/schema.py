"""The sections of a spec."""

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Discriminator, Field, PositiveInt, Tag, model_validator

from selfreg_ray.spec.ranges import Strict
from selfreg_ray.spec.settings import hint, setting

MOST_TRIALS = 100_000
_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def _seconds(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *([smhd])(?:ec|in|r|our|ay|econd|inute)?s?", value)
    if not match:
        raise ValueError(f"write a time as 90s, 30m, 12h or 2d, not {value!r}")
    return float(match[1]) * _UNITS[match[2]]


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _with_path(value: Any) -> Any:
    return {"path": value} if isinstance(value, str) else value


Duration = Annotated[
    float, Field(gt=0), BeforeValidator(_seconds, json_schema_input_type=float | str)
]
Names = Annotated[list[str], BeforeValidator(_listed, json_schema_input_type=list[str] | str)]


class Section(Strict):
    @model_validator(mode="before")
    @classmethod
    def _name_unknown_keys(cls, given: Any) -> Any:
        for key in given if isinstance(given, dict) else ():
            if key not in cls.model_fields:
                advice = hint(str(key), cls.model_fields)
                if "params" in cls.model_fields and not advice.endswith("?"):
                    parts: dict[str, Any] = {"data": Data, "search": Search, "resources": Resources}
                    homes = [name for name, model in parts.items() if key in model.model_fields]
                    advice = f"did you mean {[*homes, 'params'][0]}.{key}?"
                raise ValueError(f"unknown key '{key}'; {advice}")
        return given


def _quoted(value: Any) -> Any:
    if isinstance(value, list) and not all(isinstance(name, str) for name in value):
        raise ValueError("""put each name in quotes, such as ["007", "10"]""")
    return value


def _as_text(value: Any) -> Any:
    return str(value) if type(value) is int else value


Word = Annotated[str, BeforeValidator(_as_text, json_schema_input_type=str | int)]


class Columns(Section):
    """Each is a name in the table's header, or a number counted from 1."""

    path: Word | None = setting(None, "The image's path or id, or in Parquet the image.")
    label: Word | None = setting(None, "The class.")
    caption: Word | None = setting(None, "A text about the image.")
    split: Word | None = setting(None, "The part that the row belongs to, such as train.")


class Source(Section):
    """One set of images. A plain path or URL is short for `{path: ...}`."""

    path: str = setting(..., "A folder, a table, or a Parquet, tar, idx, .mat or .npz file.")
    split: Word | None = setting(None, "Part to take where there are several, or all.")
    columns: Columns | None = setting(None, "Which columns of a table hold what.")
    layout: Literal["classes", "inner", "flat"] | None = setting(
        None, "The classes are the folders in path, or the innermost folders; or there are none."
    )
    range: tuple[float, float] | None = setting(
        None, "The values that are black and white in images of more than 8 bits."
    )
    limit: PositiveInt | None = setting(None, "Use a fixed sample of at most this many images.")
    per_class: PositiveInt | None = setting(None, "Use at most this many images of each class.")
    size: PositiveInt | None = setting(None, "Side that these images are decoded to.")
    images: str | None = setting(None, "Folder that the paths in a list file start from.")
    masks: str | None = setting(None, "Folder of foreground masks, named as the images are.")
    captions: str | None = setting(None, "COCO captions file, if not beside the instances file.")
    classes: Annotated[list[str] | None, BeforeValidator(_quoted)] = setting(
        None, "Use these classes only."
    )
    multi_label: Literal["drop", "rarest"] = setting(
        "drop", "What a COCO image with several of the classes gets: dropped, or the rarest."
    )

    @model_validator(mode="after")
    def _check(self) -> "Source":
        if self.range and self.range[0] >= self.range[1]:
            raise ValueError("range is [black, white], and white must be the larger")
        if self.columns and self.layout:
            raise ValueError("labels come from columns or from layout; remove one")
        return self


Given = Annotated[Source, BeforeValidator(_with_path, json_schema_input_type=Source | str)]


def _single_or_list(value: Any) -> Any:
    return value[0] if isinstance(value, list) and len(value) == 1 else value


# The tags keep an error to the form that was written, and are left out of its message.
Domains = Annotated[
    Annotated[Given, Tag("one set")] | Annotated[list[Given], Field(min_length=2), Tag("a list")],
    Discriminator(lambda value: "a list" if isinstance(value, list) else "one set"),
    BeforeValidator(_single_or_list),
]


class Data(Section):
    source: Domains | None = setting(None, "Training images: one set, or a list of domains.")
    target: Given | None = setting(None, "Images of the target domain. Labels are never read.")
    labelled_target: Given | None = setting(
        None, "A few labelled images of the target domain, to train on and to choose by."
    )
    styles: Given | None = setting(None, "Pictures whose colours and textures are borrowed.")
    contents: Given | None = setting(None, "Photos that the style decoder learns to redraw.")
    validation: Given | None = setting(None, "Labelled images that the search may tune on.")
    test: Given | None = setting(None, "Scored once the winner is fixed.")
    image_size: int = setting(224, "Side of the square that networks see.", ge=8, le=4096)
    load_size: int | None = setting(
        None, "Side that images are decoded to before cropping. Default: image_size.", le=4096
    )
    holdout: float = setting(0.1, "Share of training images kept for scoring.", gt=0, le=0.5)

    @model_validator(mode="after")
    def _check(self) -> "Data":
        if self.load_size is not None and self.load_size < self.image_size:
            raise ValueError("load_size must be at least image_size")
        return self

    @property
    def sources(self) -> dict[str, Source]:
        """Every set by its key, such as `target`, or `source[1]` where there are several."""
        return {key: one for role in self.roles for key, one in self.of_role(role).items()}

    @property
    def roles(self) -> list[str]:
        return [role for role, value in self if isinstance(value, Source | list)]

    def of_role(self, role: str) -> dict[str, Source]:
        given = getattr(self, role)
        if isinstance(given, list):
            return {f"{role}[{number}]": one for number, one in enumerate(given)}
        return {role: given} if given else {}


class Search(Section):
    trials: int = setting(
        20,
        "Configurations to try. With budget or time, the default is no limit.",
        ge=1,
        le=MOST_TRIALS,
    )
    budget: float | None = setting(None, "Full trainings to spend, confirmation included.", ge=1)
    time: Duration | None = setting(None, "Time for the whole search: 90s, 30m, 12h, 2d.")
    first: list[dict[str, Any]] = setting([], "Configurations of your own, which are tried first.")
    seed: int = setting(0, "Seeds the sampler, the hold-out and the trials.", ge=0, lt=2**32)
    objective: Names = setting([], "Metric or metrics to optimise. Default: the method's own.")
    sampler: Literal["auto", "tpe", "random", "grid"] = setting(
        "auto",
        "How configurations are drawn. auto is a Gaussian process, or TPE for several objectives.",
    )
    prune: bool = setting(True, "Pause trials early, and go on only with the promising ones.")
    paused: int = setting(30, "Most trials that wait with a checkpoint.", ge=1)
    parallel: PositiveInt | None = setting(None, "Trials at once. Default: as many as fit.")
    confirm: int = setting(3, "Most finalists to train again on fresh seeds.", ge=0)
    confirm_seeds: int = setting(3, "Most fresh seeds for each finalist.", ge=1)
    confirm_share: float = setting(
        1 / 3,
        "Most of the search that confirmation takes. If you set confirm_seeds, and neither budget "
        "nor time, the default is no limit.",
        ge=0,
        le=1,
    )
    refit: bool | None = setting(
        None,
        "Train the winner again on all labelled images. Default: only if a source domain or "
        "labelled target images were held out.",
    )
    average: int = setting(
        1,
        "Export the mean of so many of the best classifiers that share the winner's frozen "
        "backbone. It does not apply where the winner is refitted.",
        ge=1,
    )
    keep: int = setting(5, "Best trials whose weights are kept.", ge=1)
    audit: int = setting(20, "With data.test, further trials kept until they are scored.", ge=0)
    checkpoint_every: Duration = setting(300, "Longest time between checkpoints within an epoch.")
    patience: Duration = setting(1800, "Longest wait for a node, the storage or the data.")
    stall: Duration = setting(
        120, "Time without progress that ends an idle training. A busy one gets 30 times that."
    )

    @model_validator(mode="before")
    @classmethod
    def _fill(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        if given.get("budget") or given.get("time"):
            return {"trials": MOST_TRIALS} | given
        return {"confirm_share": 1} | given if "confirm_seeds" in given else given


class Resources(Section):
    workers: PositiveInt = setting(1, "Data-parallel processes a trial.")
    cpus: PositiveInt = setting(1, "CPUs, and threads, a worker.")
    gpus: Literal["whole", "auto"] | Annotated[float, Field(ge=0, le=1)] = setting(
        "whole",
        "Share of a card a worker, from 0 to 1. whole gives each a card, and auto packs trials by "
        "measured memory. Both take CPUs where there is no card.",
    )
    engine: Literal["auto", "train"] = setting(
        "auto", "train runs even one-worker trials on Ray Train's TorchTrainer."
    )

    @model_validator(mode="before")
    @classmethod
    def _one_card_a_worker(cls, given: Any) -> Any:
        gpus = given.get("gpus") if isinstance(given, dict) else None
        if isinstance(gpus, int | float) and gpus > 1:
            raise ValueError(f"a worker uses one card; write workers: {gpus:g} and gpus: 1")
        return given

    @property
    def on_train(self) -> bool:
        return self.workers > 1 or self.engine == "train"


class Methods(Section):
    choices: list[str] = setting(..., "The methods that compete.", min_length=2)

    @model_validator(mode="after")
    def _check(self) -> "Methods":
        names = [name.rpartition(":")[2] for name in self.choices]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"two methods are called {repeated[0]}; remove or rename one")
        return self


def _as_choices(value: Any) -> Any:
    value = {"choices": value} if isinstance(value, list) else value
    is_single = isinstance(value, dict) and value.keys() == {"choices"}
    if is_single and isinstance(value["choices"], list) and len(value["choices"]) == 1:
        return value["choices"][0]
    return value


OneOrSeveral = Annotated[
    Annotated[str, Tag("one method")] | Annotated[Methods, Tag("a choice")],
    Discriminator(lambda value: "a choice" if isinstance(value, dict | Methods) else "one method"),
    BeforeValidator(_as_choices),
]


class Spec(Section):
    method: OneOrSeveral = setting(
        ..., "A built-in method, FILE.py:Class or module:Class; or {choices: [...]} of them."
    )
    data: Data
    params: dict[str, Any] = setting({}, "Fixed values, ranges and choices.")
    constraints: list[Annotated[str, Field(max_length=200)]] = setting(
        [], "Comparisons that every configuration must meet."
    )
    search: Search = Search()
    resources: Resources = Resources()

    @property
    def methods(self) -> list[str]:
        return [self.method] if isinstance(self.method, str) else self.method.choices

    @property
    def method_names(self) -> list[str]:
        """As they are shown, and as a trial's `method` parameter has them: without their files."""
        return [name.rpartition(":")[2] for name in self.methods]
