"""Everything that is checked, and decoded, before Ray starts."""

import dataclasses
import functools
import importlib.metadata
import platform
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import selfreg_ray
import selfreg_ray.data
import selfreg_ray.methods
import selfreg_ray.training
from selfreg_ray.data.images import Images
from selfreg_ray.data.overlap import without_overlap
from selfreg_ray.data.roles import fingerprint, open_roles, publish
from selfreg_ray.data.summary import SetSummary, sample_sheet, unread_images
from selfreg_ray.errors import InputError
from selfreg_ray.methods import Method, Role, Settings, Variant, own_code
from selfreg_ray.methods.labelled import LEFT_OUT_ACCURACY
from selfreg_ray.methods.registry import load_method
from selfreg_ray.methods.weights import content_digest
from selfreg_ray.planning.objectives import chosen_objectives, offered
from selfreg_ray.seeds import code_version, digest
from selfreg_ray.spec.joint import METHOD, space_of
from selfreg_ray.spec.ranges import holds
from selfreg_ray.spec.schema import Data, Spec
from selfreg_ray.spec.settings import declared
from selfreg_ray.spec.space import Params, Space
from selfreg_ray.store import exchange
from selfreg_ray.store.files import Folder
from selfreg_ray.store.records import Fingerprint, Manifest, Objective, Record
from selfreg_ray.training.job import Job

# The packages whose code decides a stage's result.
_CODE = (selfreg_ray.methods, selfreg_ray.training, selfreg_ray.data)
_LIBRARIES = ("torch", "timm", "ray", "optuna", "numpy", "pillow", "scikit-learn")


def versions() -> dict[str, str]:
    own = {"selfreg_ray": selfreg_ray.__version__, "python": platform.python_version()}
    return own | {name: importlib.metadata.version(name) for name in _LIBRARIES}


@dataclass(frozen=True)
class PreparedSearch:
    """A spec that has been held against its method and its data."""

    spec: Spec
    # By their names in the spec: each method, and the text of its file if it is the user's own.
    methods: dict[str, type[Method[Any]]]
    method_sources: dict[str, str | None]
    backbone_sources: dict[str, str | None]
    # Digests of the user's own code and weights.
    code: dict[str, str]
    space: Space
    # For each method the paper's values, or as near to them as the space allows.
    starts: list[Params]
    # The user's own configurations, which follow them.
    own_first: list[Params]
    objectives: list[Objective]
    data: dict[str, Images]
    fingerprints: dict[str, Fingerprint]
    test_images: int | None
    notes: list[str]
    # As they were read, with the test set, which the cache so keeps until it is scored.
    _every_set: dict[str, Images]
    _adopted: dict[tuple[str, str], str] = field(default_factory=dict)

    @functools.cached_property
    def references(self) -> dict[str, Settings]:
        """The settings of each method's first trial."""
        return {self.method_of(params): self.space.settings(params) for params in self.starts}

    @property
    def reference(self) -> Settings:
        """Those of the longest first trial, which is the unit of a budget."""
        return max(self.references.values(), key=lambda settings: settings.epochs)

    @property
    def refits(self) -> bool:
        if len(self.objectives) > 1:
            return False
        withheld = "labelled_target" in self.data or self.objectives[0].name == LEFT_OUT_ACCURACY
        return withheld if self.spec.search.refit is None else self.spec.search.refit

    def method_of(self, params: Params) -> str:
        if len(self.methods) == 1:
            return self.spec.methods[0]
        return self.spec.methods[self.spec.method_names.index(params[METHOD])]

    def baselines(self, params: Params) -> list[Variant]:
        """What a configuration is compared with, apart from baselines that compete as trials."""
        method = self.method_of(params)
        competing = {kind.baseline_name for kind in self.methods.values()}
        return [
            dataclasses.replace(variant, method=variant.method or method)
            for variant in self.methods[method].baselines(self.space.settings(params))
            if variant.name not in competing
            if self.objectives[0].name
            in offered(self.method_named(variant.method or method), self.data)
        ]

    def summaries(self) -> dict[str, SetSummary]:
        return {role: SetSummary.of(images) for role, images in self._every_set.items()}

    def sample_sheet(self) -> bytes:
        return sample_sheet(self._every_set, self.spec.data.image_size)

    def publish_data(self, run: Folder) -> None:
        exchange.use(run)
        try:
            publish(self.spec.data, self._every_set)
        finally:
            exchange.use(None)

    def manifest(self, name: str) -> Manifest:
        source = self.data.get("source")
        return Manifest(
            name=name,
            spec=self.spec,
            space=self.space.describe(),
            objectives=self.objectives,
            data=self.fingerprints,
            test_images=self.test_images,
            versions=versions(),
            notes=self.notes,
            code=self.code,
            class_folders=source.pixels.listing.class_folders if source else {},
            created=time.time(),
        )

    def method_named(self, name: str) -> type[Method[Any]]:
        return self.methods.get(name) or load_method(name)

    def trial_records(self, params: Params, name: str) -> list[Record]:
        settings, method = self.space.settings(params), self.method_of(params)
        return self.records(settings, method, id=name, kind="trial", params=params)

    def records(self, settings: Settings, method: str, **fields: Any) -> list[Record]:
        """A new record, last, after those of the stages that it needs."""
        method_type, reference = self.method_named(method), self.references.get(method, settings)
        stages = {
            variant.name: self._stage(variant, method)
            for variant in method_type.stages(settings, reference)
        }
        fields.setdefault("seed", self.spec.search.seed)
        fields.setdefault("objectives", self.objectives)
        record = Record(
            method=method,
            settings=settings.model_dump(mode="json"),
            stages={name: records[-1].id for name, records in stages.items()},
            grace=self.grace(method, settings),
            created=time.time(),
            **fields,
        )
        return [*{r.id: r for records in stages.values() for r in records}.values(), record]

    def grace(self, method: str, settings: Settings) -> int:
        method_type = self.method_named(method)
        early = self.objectives[0].name in method_type.judged_early
        return 0 if early else method_type.grace(settings)

    @property
    def least_grace(self) -> int:
        """Among the methods, each with the settings of its first trial."""
        return min(self.grace(method, settings) for method, settings in self.references.items())

    def job(
        self, record: Record, run: str, stages: dict[str, str], gpus: float, **scoring: Any
    ) -> Job:
        known = self.references if record.kind == "stage" else self._all_references
        reference = known.get(record.method)
        return Job(
            record=record.model_copy(deep=True),
            run=run,
            data=self.spec.data if scoring else self._training_data(),
            fingerprints=self.fingerprints,
            search_seed=self.spec.search.seed,
            reference=reference.model_dump(mode="json") if reference else record.settings,
            stages=stages,
            method_source=self.method_sources.get(record.method)
            or own_code.read_source(record.method),
            backbone_sources=self.backbone_sources,
            resources=self.spec.resources,
            gpus=gpus,
            checkpoint_every=self.spec.search.checkpoint_every,
            patience=self.spec.search.patience,
            has_rivals=len(self.methods) > 1,
            **scoring,
        )

    def adopt_stages(self, records: Iterable[Record]) -> None:
        """A run keeps the stages that it has, though a later release would name them otherwise."""
        for stage in records:
            if stage.kind == "stage":
                settings = self.method_named(stage.method).settings_type(**stage.settings)
                self._adopted[stage.method, settings.model_dump_json()] = stage.id

    @functools.cached_property
    def _all_references(self) -> dict[str, Settings]:
        """Baselines too are scored by what the first trial has, such as its backbone."""
        variants = [variant for params in self.starts for variant in self.baselines(params)]
        return {str(variant.method): variant.settings for variant in variants} | self.references

    def _training_data(self) -> Data:
        return self.spec.data.model_copy(update={"test": None})

    def _stage(self, variant: Variant, of: str) -> list[Record]:
        """Named by a hash of all that decides its result."""
        method = variant.method or of
        method_type, data = self.method_named(method), self.spec.data
        used = {role: images for role, images in self.data.items() if role in method_type.roles}
        settings = variant.settings.model_dump(mode="json")
        key = digest(
            own_code.short(method),
            [code_version(*_CODE), _own_versions([method], settings)],
            {name: value for name, value in settings.items() if not _is_own_file(name, value)},
            self.references[method].model_dump(mode="json") if method in self.methods else None,
            {r: [self.fingerprints[r].model_dump(), used[r].content_key()] for r in used},
            [data.image_size, data.load_size, data.holdout, self.spec.search.seed],
            self.spec.resources.workers,
        )
        name = method_type.default_objective(used, variant.settings)
        label = "stage" if own_code.is_own(method) else method
        return self.records(
            variant.settings,
            method,
            id=self._adopted.get(
                (method, variant.settings.model_dump_json()), f"{label}-{key[:8]}"
            ),
            key=key,
            kind="stage",
            objectives=[Objective(name=name, mode=method_type.objectives(used)[name])],
        )


def _is_own_file(name: str, value: Any) -> bool:
    is_weights = name.rpartition("_")[2] == "weights" and isinstance(value, str)
    return is_weights or (name.endswith("backbone") and own_code.is_own(value))


def _own_versions(methods: list[str], params: Mapping[str, Any]) -> dict[str, str]:
    """Digests of the user's code and weights that these values or choices name."""
    found = {}
    for number, method in enumerate(methods):
        if own_code.is_own(method):
            version = own_code.version(method, own_code.read_source(method))
            found[f"method[{number}]" if number else "method"] = version
    for name, given in params.items():
        for number, value in enumerate(_choices(given)):
            if _is_own_file(name, value):
                is_code = name.endswith("backbone")
                version = own_code.backbone(value)[1] if is_code else content_digest(value)
                found[f"params.{name}" + f"[{number}]" * bool(number)] = version
    return found


def _choices(given: Any) -> list[Any]:
    listed = isinstance(given, dict) and isinstance(given.get("choices"), list)
    return given["choices"] if listed else [given]


def prepare(spec: Spec, label: str) -> PreparedSearch:
    """`label` is what messages call the spec."""
    try:
        return _prepare(spec)
    except InputError as error:
        raise InputError(f"{label}: {error}") from None


def _prepare(spec: Spec) -> PreparedSearch:
    sources = {name: own_code.read_source(name) for name in spec.methods}
    backbones = {name: own_code.read_source(name) for name in own_backbones(spec.params)}
    for name, text in backbones.items():
        own_code.allow_backbone(name, text)
    methods = {name: load_method(name, source) for name, source in sources.items()}
    space = search_space(spec, list(methods.values()))
    starts = space.starts()
    try:
        own_first = [space.completed(given) for given in spec.search.first]
    except InputError as error:
        raise InputError(f"search.first: {error}") from None
    first = list(zip(methods.values(), map(space.settings, starts), strict=True))
    every_set = open_roles(spec.data, _checked_roles(spec, first))
    fingerprints = {role: fingerprint(images) for role, images in every_set.items()}
    data, overlaps = without_overlap(every_set)
    # The test set has been checked now, rather than after days of search, and is set apart.
    tested = data.pop("test", None)
    return PreparedSearch(
        spec=spec,
        methods=methods,
        method_sources=sources,
        backbone_sources=backbones,
        code=_own_versions(spec.methods, spec.params),
        space=space,
        starts=starts,
        own_first=own_first,
        objectives=chosen_objectives(spec, first, data),
        data=data,
        fingerprints=fingerprints,
        test_images=len(tested) if tested else None,
        notes=[*_notes(spec, every_set), *overlaps],
        _every_set=every_set,
    )


def search_space(spec: Spec, methods: list[type[Method[Any]]]) -> Space:
    """`methods` are the spec's, in its order."""

    def check(method: type[Method[Any]], settings: Settings) -> None:
        method.check(settings, spec.data.image_size)
        for batch in [settings, *(stage.settings for stage in method.stages(settings, settings))]:
            if batch.batch_size % spec.resources.workers:
                raise ValueError(
                    f"a batch size of {batch.batch_size} does not divide among "
                    f"{spec.resources.workers} workers; make it a multiple"
                )

    rules = [(method.settings_type, functools.partial(check, method)) for method in methods]
    return space_of(dict(zip(spec.method_names, rules, strict=True)), spec.params, spec.constraints)


def _checked_roles(spec: Spec, first: list[tuple[type[Method[Any]], Settings]]) -> dict[str, Role]:
    """Every set that any of the methods reads, with labels if any of them wants those."""
    each = [roles_of(method, settings) for method, settings in first]
    for key in spec.data.roles:
        if not any(key in own for own in each):
            who = "no method reads" if len(first) > 1 else f"{spec.method} does not read"
            raise InputError(f"data.{key}: {who} it; remove it")
    roles: dict[str, Role] = {}
    for name, own in zip(spec.method_names, each, strict=True):
        for key, role in own.items():
            if role.required and key not in spec.data.roles:
                needs = f", which {name} needs," if len(first) > 1 else ""
                raise InputError(
                    f"data.{key}{needs} is missing; add it. {Data.model_fields[key].description}"
                )
            if key not in roles or roles[key].labels == "never" or role.labels == "required":
                roles[key] = role
    return roles


def own_backbones(params: Mapping[str, Any]) -> list[str]:
    given = [value for key, value in params.items() if key.endswith("backbone")]
    return [name for value in given for name in _choices(value) if own_code.is_own(name)]


def roles_of(method: type[Method[Any]], settings: Settings) -> dict[str, Role]:
    """The sets that a method reads, and those that only its stages do."""
    roles = dict(method.roles)
    for stage in method.stages(settings, settings):
        if stage.method:
            roles = roles_of(load_method(stage.method), stage.settings) | roles
    return {key: roles[key] for key in roles if key != "test" or key in method.roles}


def alone(spec: Spec, name: str, method: type[Method[Any]], values: Params) -> dict[str, Any]:
    """The overrides that leave one method with these values, and only the sets that it reads."""
    settings = method.settings_type
    every, fields = settings.defaults(values) | values, settings.model_fields
    params = {
        key: value
        for key, value in values.items()
        if key in fields and holds(declared(fields[key], "when"), every)
    }
    changes = {"method": name, "params": params, "constraints": [], "search.first": []}
    if [name] == spec.methods:
        return changes
    read = roles_of(method, settings(**params))
    return changes | {f"data.{role}": None for role in spec.data.roles if role not in read}


def _notes(spec: Spec, data: dict[str, Images]) -> list[str]:
    notes = []
    generated = [r for r, given in spec.data.sources.items() if given.path.startswith("generated:")]
    if generated:
        notes.append(
            f"These sets are generated from scikit-learn's and scikit-image's sample images: "
            f"{', '.join(generated)}."
        )
    for role, images in data.items():
        if unread := unread_images(images.pixels.listing):
            notes.append(f"data.{role}: {unread}")
    return notes
