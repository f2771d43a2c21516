"""Everything that is checked, and decoded, before Ray starts."""

import functools
import importlib.metadata
import platform
import random
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import selfreg_ray
import selfreg_ray.data
from selfreg_ray import methods, training
from selfreg_ray.data.images import Images
from selfreg_ray.data.overlap import without_overlap
from selfreg_ray.data.roles import fingerprint, open_roles, publish
from selfreg_ray.data.summary import SetSummary, sample_sheet, unread_images
from selfreg_ray.errors import InputError
from selfreg_ray.methods import Method, Role, Settings, Variant, own_code
from selfreg_ray.methods.registry import load_method
from selfreg_ray.methods.weights import content_digest
from selfreg_ray.seeds import code_version, digest
from selfreg_ray.spec.schema import Data, Spec
from selfreg_ray.spec.settings import hint
from selfreg_ray.spec.space import Params, Space
from selfreg_ray.store import exchange
from selfreg_ray.store.files import Folder
from selfreg_ray.store.records import Fingerprint, Manifest, Objective, Record
from selfreg_ray.training.job import Job

_LIBRARIES = ("torch", "timm", "ray", "optuna", "numpy", "pillow", "scikit-learn")


def versions() -> dict[str, str]:
    own = {"selfreg_ray": selfreg_ray.__version__, "python": platform.python_version()}
    return own | {name: importlib.metadata.version(name) for name in _LIBRARIES}


@dataclass(frozen=True)
class PreparedSearch:
    """A spec that has been held against its method and its data."""

    spec: Spec
    method: type[Method[Any]]
    source: str | None
    backbone_sources: dict[str, str | None]
    # Digests of the user's own code and weights.
    code: dict[str, str]
    space: Space
    # The paper's values, or as near to them as the space allows.
    first: Params
    # The user's own configurations, which follow it.
    own_first: list[Params]
    objectives: list[Objective]
    data: dict[str, Images]
    fingerprints: dict[str, Fingerprint]
    notes: list[str]
    # As they were read, with the test set, which the cache so keeps until it is scored.
    _every_set: dict[str, Images]
    _adopted: dict[tuple[str, str], str] = field(default_factory=dict)

    @functools.cached_property
    def reference(self) -> Settings:
        return self.space.settings(self.first)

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
            versions=versions(),
            notes=self.notes,
            code=self.code,
            class_folders=source.pixels.listing.class_folders if source else {},
            created=time.time(),
        )

    def method_named(self, name: str) -> type[Method[Any]]:
        return self.method if name == self.spec.method else load_method(name)

    def records(self, settings: Settings, method: str | None = None, **fields: Any) -> list[Record]:
        """A new record, last, after those of the stages that it needs."""
        method = method or self.spec.method
        method_type = self.method_named(method)
        reference = self.reference if method == self.spec.method else settings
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
            grace=method_type.grace(settings),
            created=time.time(),
            **fields,
        )
        return [*{r.id: r for records in stages.values() for r in records}.values(), record]

    def job(
        self, record: Record, run: str, stages: dict[str, str], gpus: float, **scoring: Any
    ) -> Job:
        own = record.method == self.spec.method
        return Job(
            record=record.model_copy(deep=True),
            run=run,
            data=self.spec.data if scoring else self._training_data(),
            fingerprints=self.fingerprints,
            search_seed=self.spec.search.seed,
            reference=self.reference.model_dump(mode="json") if own else record.settings,
            stages=stages,
            method_source=self.source if own else own_code.read_source(record.method),
            backbone_sources=self.backbone_sources,
            resources=self.spec.resources,
            gpus=gpus,
            checkpoint_every=self.spec.search.checkpoint_every,
            patience=self.spec.search.patience,
            **scoring,
        )

    def adopt_stages(self, records: Iterable[Record]) -> None:
        """A run keeps the stages that it has, though a later release would name them otherwise."""
        for stage in records:
            if stage.kind == "stage":
                settings = self.method_named(stage.method).settings_type(**stage.settings)
                self._adopted[stage.method, settings.model_dump_json()] = stage.id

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
            [code_version(methods, training, selfreg_ray.data), _own_versions(method, settings)],
            {name: value for name, value in settings.items() if not _is_own_file(name, value)},
            self.reference.model_dump(mode="json") if method == self.spec.method else None,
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


def _own_versions(method: str, params: Mapping[str, Any]) -> dict[str, str]:
    """Digests of the user's code and weights that these values or choices name."""
    found = {}
    if own_code.is_own(method):
        found["method"] = own_code.version(method, own_code.read_source(method))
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
    source = own_code.read_source(spec.method)
    backbones = {name: own_code.read_source(name) for name in own_backbones(spec.params)}
    for name, text in backbones.items():
        own_code.allow_backbone(name, text)
    method = load_method(spec.method, source)

    def check(settings: Settings) -> None:
        method.check(settings, spec.data.image_size)
        for batch in [settings, *(stage.settings for stage in method.stages(settings, settings))]:
            if batch.batch_size % spec.resources.workers:
                raise ValueError(
                    f"a batch size of {batch.batch_size} does not divide among "
                    f"{spec.resources.workers} workers; make it a multiple"
                )

    space = Space(method.settings_type, spec.params, spec.constraints, check)
    first = space.defaults()
    if space.problem(first):
        first = space.unseen(set(), random.Random(0)) or {}
    try:
        own_first = [space.completed(given) for given in spec.search.first]
    except InputError as error:
        raise InputError(f"search.first: {error}") from None
    roles = _roles(method, space.settings(first))
    for role in spec.data.sources.keys() - roles.keys():
        raise InputError(f"data.{role}: {spec.method} does not read it; remove it")
    for role in sorted(roles.keys() - spec.data.sources.keys()):
        if roles[role].required:
            raise InputError(
                f"data.{role} is missing; add it. {Data.model_fields[role].description}"
            )
    every_set = open_roles(spec.data, roles)
    fingerprints = {role: fingerprint(images) for role, images in every_set.items()}
    data, overlaps = without_overlap(every_set)
    notes = [*_notes(spec, every_set), *overlaps]
    # The test set has been checked now, rather than after days of search, and is set apart.
    data.pop("test", None)
    offered = method.objectives(data)
    names = list(dict.fromkeys(spec.search.objective)) or [
        method.default_objective(data, space.settings(first))
    ]
    for name in set(names).difference(offered):
        raise InputError(f"search.objective: no '{name}' with this data; {hint(name, offered)}")
    objectives = [Objective(name=name, mode=offered[name]) for name in names]
    return PreparedSearch(
        spec=spec,
        method=method,
        source=source,
        backbone_sources=backbones,
        code=_own_versions(spec.method, spec.params),
        space=space,
        first=first,
        own_first=own_first,
        objectives=objectives,
        data=data,
        fingerprints=fingerprints,
        notes=notes,
        _every_set=every_set,
    )


def own_backbones(params: Mapping[str, Any]) -> list[str]:
    given = [value for key, value in params.items() if key.endswith("backbone")]
    return [name for value in given for name in _choices(value) if own_code.is_own(name)]


def _roles(method: type[Method[Any]], settings: Settings) -> dict[str, Role]:
    """The sets that a method reads, and those that only its stages do."""
    roles = dict(method.roles)
    for stage in method.stages(settings, settings):
        if stage.method:
            roles = _roles(load_method(stage.method), stage.settings) | roles
    return {key: roles[key] for key in roles if key != "test" or key in method.roles}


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
