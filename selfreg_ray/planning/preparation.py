"""Everything that is checked, and decoded, before Ray starts."""

import importlib.metadata
import platform
import random
import time
from dataclasses import dataclass
from typing import Any

import selfreg_ray
from selfreg_ray.data.images import Images
from selfreg_ray.data.roles import fingerprint, open_roles, overlap
from selfreg_ray.errors import InputError
from selfreg_ray.methods import Method, Settings, Variant, own_code
from selfreg_ray.methods.registry import load_method
from selfreg_ray.seeds import digest
from selfreg_ray.spec.schema import Data, Spec
from selfreg_ray.spec.settings import hint
from selfreg_ray.spec.space import Params, Space, dimension_of
from selfreg_ray.store.records import Fingerprint, Manifest, Objective, Record
from selfreg_ray.training.job import Job

_LIBRARIES = ("torch", "timm", "ray", "optuna", "numpy", "pillow", "scikit-learn")


@dataclass(frozen=True)
class PreparedSearch:
    """A spec that has been held against its method and its data."""

    spec: Spec
    method: type[Method[Any]]
    source: str | None
    space: Space
    # The paper's values, or as near to them as the space allows.
    first: Params
    objectives: list[Objective]
    data: dict[str, Images]
    fingerprints: dict[str, Fingerprint]
    notes: list[str]

    @property
    def reference(self) -> Settings:
        return self.space.settings(self.first)

    def manifest(self, name: str) -> Manifest:
        versions = {"selfreg_ray": selfreg_ray.__version__, "python": platform.python_version()}
        return Manifest(
            name=name,
            spec=self.spec,
            space=self.space.describe(),
            objectives=self.objectives,
            data=self.fingerprints,
            versions=versions | {name: importlib.metadata.version(name) for name in _LIBRARIES},
            notes=self.notes,
            created=time.time(),
        )

    def records(self, settings: Settings, method: str | None = None, **fields: Any) -> list[Record]:
        """A new record, last, after those of the stages that it needs."""
        method = method or self.spec.method
        method_type = self.method if method == self.spec.method else load_method(method)
        stages = {
            variant.name: self._stage(variant)
            for variant in method_type.stages(settings, self.reference)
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
        self, record: Record, run: str, stages: dict[str, str], gpus: float, **scoring: bool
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
            method_source=self.source if own else None,
            backbone_sources=own_backbones(self.spec),
            resources=self.spec.resources,
            gpus=gpus,
            checkpoint_every=self.spec.search.checkpoint_every,
            **scoring,
        )

    def _training_data(self) -> Data:
        return self.spec.data.model_copy(update={"test": None})

    def _stage(self, variant: Variant) -> list[Record]:
        """Named by a hash of all that decides its result."""
        method = variant.method or self.spec.method
        method_type = load_method(variant.method) if variant.method else self.method
        data = self._training_data()
        used = {role: images for role, images in self.data.items() if role in method_type.roles}
        key = digest(
            method,
            None if variant.method else self.source,
            variant.settings.model_dump(mode="json"),
            {
                role: [self.fingerprints[role].model_dump(), used[role].pixels.shape]
                for role in used
            },
            [data.image_size, data.load_size, data.holdout, self.spec.search.seed],
        )
        name = method_type.default_objective(used, variant.settings)
        mode = method_type.objectives(used)[name]
        return self.records(
            variant.settings,
            method,
            id=f"{variant.method or 'stage'}-{key[:8]}",
            kind="stage",
            objectives=[Objective(name=name, mode=mode)],
        )


def prepare(spec: Spec, label: str) -> PreparedSearch:
    """`label` is what messages call the spec."""
    try:
        return _prepare(spec)
    except InputError as error:
        raise InputError(f"{label}: {error}") from None


def _prepare(spec: Spec) -> PreparedSearch:
    source = own_code.read_source(spec.method)
    own_backbones(spec)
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
    for role in spec.data.sources.keys() - method.roles.keys():
        raise InputError(f"data.{role}: {spec.method} does not read it; remove it")
    for role in sorted(method.roles.keys() - spec.data.sources.keys()):
        if method.roles[role].required:
            raise InputError(
                f"data.{role} is missing; add it. {Data.model_fields[role].description}"
            )
    data = open_roles(spec.data, method.roles)
    fingerprints = {role: fingerprint(images) for role, images in data.items()}
    notes = _notes(spec, data)
    # The test set has been checked now, rather than after days of search, and is dropped here.
    data.pop("test", None)
    offered = method.objectives(data)
    names = list(dict.fromkeys(spec.search.objective)) or [
        method.default_objective(data, space.settings(first))
    ]
    for name in set(names).difference(offered):
        raise InputError(f"search.objective: no '{name}' with this data; {hint(name, offered)}")
    objectives = [Objective(name=name, mode=offered[name]) for name in names]
    return PreparedSearch(spec, method, source, space, first, objectives, data, fingerprints, notes)


def own_backbones(spec: Spec) -> dict[str, str | None]:
    """Loads the user's own backbones that the spec names, and returns the text of each."""
    given = [value for key, value in spec.params.items() if key.endswith("backbone")]
    names = [n for value in given for n in getattr(dimension_of(value), "choices", [value])]
    sources = {name: own_code.read_source(name) for name in names if own_code.is_own(name)}
    for name, source in sources.items():
        own_code.allow_backbone(name, source)
    return sources


def _notes(spec: Spec, data: dict[str, Images]) -> list[str]:
    notes = []
    generated = [r for r, given in spec.data.sources.items() if given.path.startswith("generated:")]
    if generated:
        notes.append(
            f"These sets are generated from scikit-learn's and scikit-image's sample images: "
            f"{', '.join(generated)}."
        )
    for role in ("validation", "source") if "test" in data else ():
        if role in data and (shared := overlap(data[role], data["test"])):
            notes.append(
                f"{shared:,} of the {len(data['test']):,} test images are also in data.{role}, "
                "which overlaps the test set: test scores are an oracle's, and too high."
            )
    return notes
