"""`selfreg auto`: writes a spec that suits the data, the machine and the time, and searches it."""

import contextlib
import io
import math
import os
import time as timer
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from selfreg_ray.api.progress import Progress, clock
from selfreg_ray.api.run import Run
from selfreg_ray.api.searching import Place, beginning, new_run, start
from selfreg_ray.data.decode import decode_all
from selfreg_ray.data.listing import Listing
from selfreg_ray.data.questions import asking
from selfreg_ray.data.reading import list_images
from selfreg_ray.data.roles import require_labels, usual_part
from selfreg_ray.errors import InputError
from selfreg_ray.methods import own_code
from selfreg_ray.methods.registry import load_method
from selfreg_ray.methods.template import flow, starting_params
from selfreg_ray.planning import sizing
from selfreg_ray.planning.sizing import Machine, Sets, Sizing
from selfreg_ray.runtime.cluster import connected, local_cpus
from selfreg_ray.runtime.nodes import cluster_nodes
from selfreg_ray.spec.load import Given, load_source, load_spec
from selfreg_ray.spec.schema import Source, Spec

# Trials on kept features take about a second, and gain little after so many.
FROZEN_TRIALS = 45
AVERAGED_TRIALS = 5
_TIMED_IMAGES = 6
# From this ratio between the largest class and the smallest, the probe weighs all alike.
_UNEVEN = 3


@dataclass(frozen=True)
class Proposal:
    """A spec that `auto` has written. As text it is YAML, with the reasons as comments.

    Attributes:
        spec: What `selfreg_ray.search` takes.
        reasons: Why it is as it is, in a few sentences.
    """

    spec: Spec
    reasons: list[str]

    def __str__(self) -> str:
        lines = [f"# {reason}" for reason in self.reasons]
        for key, value in self.spec.model_dump(mode="json", exclude_defaults=True).items():
            if key == "method":
                lines.append(f"method: {flow(value)}")
            else:
                lines.append(f"{key}: {flow(value)}" if isinstance(value, list) else f"{key}:")
                items = value.items() if isinstance(value, dict) else ()
                lines += [f"  {name}: {flow(item)}" for name, item in items]
        return "\n".join(lines)


def auto(
    source: Given | Sequence[Given],
    *,
    target: Given | None = None,
    labelled: Given | None = None,
    test: Given | None = None,
    time: str | float = "10m",
    storage: Place = "runs",
    name: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    address: str | None = None,
    dry_run: bool = False,
    quiet: bool = False,
) -> Run | Proposal:
    """Finds the best classifier for the target that fits into the time, of whichever method.

    Args:
        source: Labelled images, or a list of such sets from several domains.
        target: Unlabelled images that the model must work on.
        labelled: A few labelled images of the target's domain.
        test: Labelled images that are scored once the winner is fixed.
        time: For everything, such as "90s", "10m" or "2h". A number is seconds.
        storage: The folder or URL that holds runs.
        name: The run's name. Default: auto.
        overrides: Dotted keys of the spec, with values that replace those chosen.
        address: A Ray cluster to join: "auto" or HOST:PORT.
        dry_run: Return the spec, and search nothing.
        quiet: Print no progress.

    Returns:
        The finished run, which holds its spec as `spec.yaml`; or with `dry_run` a `Proposal`.

    Raises:
        InputError: A set or an option is wrong.
        SearchError: The search has no result.
    """
    began, progress = beginning(), Progress(quiet)
    single = isinstance(source, str | os.PathLike | Mapping)
    given = {"target": target, "labelled_target": labelled, "test": test}
    data: dict[str, Any] = {role: _long(one) for role, one in given.items() if one is not None}
    data["source"] = [_long(one) for one in ([source] if single else source)]  # type: ignore[arg-type,union-attr]
    base = {"method": "probe", "data": data, "search": {"time": time}}
    asked = load_spec(base, overrides, "auto")
    if not dry_run:
        new_run(storage, name, "auto")  # A name that is taken is refused before any work.
    with contextlib.ExitStack() as stack:
        sets, decoding = _inspected(asked)
        if address:
            stack.enter_context(connected(address, asked, io.StringIO()))
        machine = _machine(asked, decoding, bool(address))
        proposal = _proposal(asked, sets, machine, overrides or {})
        if dry_run:
            return proposal
        progress.say("\n".join(proposal.reasons))
        files = {"spec.yaml": f"{proposal}\n".encode()}
        where = storage, name, address, quiet
        return start(proposal.spec, "auto", *where, began=began, files=files)


def _long(given: Given) -> dict[str, Any]:
    return load_source(given, {}).model_dump(exclude_defaults=True)


def _inspected(spec: Spec) -> tuple[Sets, float]:
    """Counts the images, and times the decoding of a few."""
    listings: dict[str, Listing] = {}
    for key, source in spec.data.sources.items():
        with asking(key.replace("labelled_target", "labelled"), source):
            listings[key] = list_images(source, usual_part(key), labelled=key != "target")
            if key.startswith("source"):
                require_labels(source, listings[key])
    began = timer.process_time()
    for listing in listings.values():
        sample = listing.select(range(0, len(listing), math.ceil(len(listing) / _TIMED_IMAGES)))
        list(decode_all(sample, sizing.FULL_SIZE))
    decoding = (timer.process_time() - began) / (_TIMED_IMAGES * len(listings))
    counts = {key: len(listing) for key, listing in listings.items()}
    names = [sorted(listings[key].names) for key in ("target", "test") if key in listings]
    sets = Sets(
        source=[Counter(listings[key].labels or ()) for key in spec.data.of_role("source")],
        target=counts.get("target", 0),
        labelled=counts.get("labelled_target", 0),
        test=counts.get("test", 0),
        test_is_target=len(names) == 2 and names[0] == names[1],
    )
    return sets, decoding


def _machine(spec: Spec, decoding: float, on_cluster: bool) -> Machine:
    """A cluster that has no worker yet is taken to start one with a card."""
    import torch

    cpus: float = local_cpus()
    gpus: float = torch.cuda.device_count()
    if on_cluster:
        nodes = [node for node in cluster_nodes() if node.cpus]
        cpus, gpus = sum(n.cpus for n in nodes) or 4, sum(n.gpus for n in nodes) if nodes else 1
    gpus *= bool(spec.resources.gpus)
    if most := spec.search.parallel:
        cpus, gpus = min(cpus, most * spec.resources.cpus), min(gpus, most)
    return Machine(cpus, gpus, decoding, 0 if gpus else sizing.feature_seconds(local_cpus()))


def _proposal(asked: Spec, sets: Sets, machine: Machine, overrides: Mapping[str, Any]) -> Proposal:
    if not (seconds := asked.search.time):
        raise InputError("auto needs a time, such as --time 10m")
    chosen = sizing.best_sizing(sets, machine, seconds)
    methods = asked.methods if "method" in overrides else None
    if not methods and len(sets.source) == 1 and set(asked.data.roles) <= {"source", "test"}:
        document, reasons = _probe_alone(sets)
    else:
        document, reasons = _contest(
            sets, methods, chosen.allows_fine_tuning(sets, machine, seconds)
        )
    document["params"] = {"backbone": chosen.backbone.name} | document["params"]
    document["search"]["time"] = seconds
    document["data"] = data = asked.data.model_dump(exclude_defaults=True)
    data["image_size"] = chosen.size
    sources = asked.data.of_role("source").values()
    data["source"] = [_limited(source, "per_class", chosen.per_class) for source in sources]
    if asked.data.target:
        data["target"] = _limited(asked.data.target, "limit", chosen.target)
    # Whole sets are in `data` already, where they have got their limits.
    rest = {k: v for k, v in overrides.items() if k not in ("data.source", "data.target")}
    reasons = [_about_features(chosen, sets, machine, seconds), *_about_limits(chosen), *reasons]
    if overrides:
        reasons.append(f"Your own values come before all this: {', '.join(overrides)}.")
    return Proposal(load_spec(document, rest, "auto"), reasons)


def _probe_alone(sets: Sets) -> tuple[dict[str, Any], list[str]]:
    """Models that fit the source better than the probe does are often far worse after a shift."""
    counts = sets.source[0].values()
    params = {"class_balance": int(max(counts) > _UNEVEN * min(counts))}
    search = {"trials": 1, "objective": "source_accuracy", "refit": True}
    reason = (
        "One source alone cannot tell which model will work elsewhere, so it fits the probe, which "
        "is the safest. To do better, give --target, --labelled or a second source."
    )
    return {"method": "probe", "params": params, "search": search}, [reason]


def _contest(
    sets: Sets, methods: list[str] | None, fine_tunes: bool
) -> tuple[dict[str, Any], list[str]]:
    """Each method searches the ranges that it declares."""
    methods = methods or ["probe", "source_only", *(["dann", "fixbi"] if sets.target else [])]
    frozen = {"backbone": sizing.SMALL.name, "freeze": 1}
    params: dict[str, Any] = {}
    for settings in (load_method(name).settings_type for name in methods):
        for key, value in starting_params(settings, frozen).items():
            if key in settings.in_use() - {"backbone"}:
                params.setdefault(key, value)
    search: dict[str, Any] = {"confirm": 2, "average": AVERAGED_TRIALS if sets.target else 1}
    if fine_tunes:
        params["freeze"] = {"choices": [1, sizing.FINE_TUNED_FREEZE]}
        frozen_or_not = "There is time to fine-tune the backbone's last quarter, so both are tried."
    else:  # Confirmation is cheap then, and may take as much as the trials.
        search |= {"trials": FROZEN_TRIALS // (1 if sets.target else 3), "confirm_share": 0.5}
        frozen_or_not = "The backbone stays frozen, so that each trial takes about a second."
    competing = f"These methods compete: {', '.join(map(own_code.short, methods))}."
    reasons = [frozen_or_not, competing, f"The winner is chosen by {_objective(sets)}."]
    return {"method": methods, "params": params, "search": search}, reasons


def _limited(source: Source, key: str, most: int | None) -> dict[str, Any]:
    """A limit of the user's own stays."""
    return ({key: most} if most else {}) | source.model_dump(exclude_defaults=True)


def _about_features(chosen: Sizing, sets: Sets, machine: Machine, seconds: float) -> str:
    count, unit = (machine.gpus, "GPU") if machine.gpus else (machine.cpus, "CPU")
    needed = chosen.seconds(sets, machine)
    fits = "is the best backbone that fits" if needed < seconds else "is the least, and may overrun"
    return (
        f"DINOv2-{chosen.backbone.title} at {chosen.size} pixels {fits}: the features of "
        f"{chosen.images(sets):,} images take about {clock(needed)} of {clock(seconds)} on "
        f"{count:g} {unit}{'s' * (count != 1)}."
    )


def _about_limits(chosen: Sizing) -> list[str]:
    limits = [f"{chosen.per_class} source images of each class"] if chosen.per_class else []
    limits += [f"{chosen.target:,} target images"] if chosen.target else []
    return [f"To keep the time, it uses at most {' and '.join(limits)}."] if limits else []


def _objective(sets: Sets) -> str:
    agreement = "how well it agrees with the target images' neighbours"
    labelled = "its accuracy on labelled target images that it has not trained on"
    if sets.labelled:
        return f"{agreement}, and by {labelled}" if sets.target else labelled
    if sets.target:
        return agreement
    if len(sets.source) > 1:
        return "its accuracy on a source domain that it has not trained on"
    return "its accuracy on held-out source images, as they are and corrupted"
