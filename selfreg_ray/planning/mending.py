"""Reads a run whole before a driver touches it, and mends what is missing or of an old format."""

from dataclasses import dataclass

from selfreg_ray.data.listing import some
from selfreg_ray.errors import Damaged
from selfreg_ray.methods import ClassifierSettings, Settings
from selfreg_ray.planning.ledger import Ledger
from selfreg_ray.planning.preparation import PreparedSearch
from selfreg_ray.results import verdict
from selfreg_ray.store.records import FORMAT_VERSION, Record
from selfreg_ray.store.run import record_file
from selfreg_ray.store.tensors import model_header, trunk_file, whole_header
from selfreg_ray.views import events

# What makes a classifier train as it did when runs had format 1.
_FORMAT_1 = {"recipe": "paper", "reject_chance": False}


@dataclass(frozen=True)
class Losses:
    """Files that are missing or cut, and that cannot be rebuilt without training."""

    records: list[str]
    # Each file of weights, with a record that needs it.
    weights: dict[str, Record]

    def __bool__(self) -> bool:
        return bool(self.records or self.weights)

    def refusal(self, url: str) -> Damaged:
        return Damaged(
            f"{url} is not whole, so nothing in it was changed. If it is being copied, wait for "
            "that to end. If these files are lost for good, add --accept-loss to train again what "
            f"they held:{some([*self.records, *self.weights])}"
        )


def find_losses(ledger: Ledger) -> Losses:
    folder = ledger.folder
    sizes = folder.sizes("checkpoints") | folder.sizes("backbones")
    lost, trunks = {}, {}
    # The winner comes last, so that it is the one to be trained again for a lost trunk.
    for record in sorted(ledger.records.values(), key=lambda r: r.id == ledger.manifest.result):
        if not record.weights:
            continue
        if not (header := whole_header(folder, record.weights, sizes.get(record.weights))):
            lost[record.weights] = record
        elif trunk := (model_header(header) or {}).get("trunk"):
            trunks[trunk_file(trunk)] = record
    lost |= {
        name: r for name, r in trunks.items() if not whole_header(folder, name, sizes.get(name))
    }
    return Losses(ledger.contents.lost, lost)


def legacy_params(settings_type: type[Settings], format_version: int) -> dict[str, object]:
    return (
        _FORMAT_1 if format_version == 1 and issubclass(settings_type, ClassifierSettings) else {}
    )


def mend(ledger: Ledger, search: PreparedSearch, losses: Losses) -> None:
    """Each step can be made twice, so a crash in between loses nothing."""
    manifest = ledger.manifest
    for record in ledger.records.values():
        settings_type = search.method_named(record.method).settings_type
        if added := legacy_params(settings_type, manifest.format_version):
            record.settings = added | record.settings
            ledger.folder.save(record)
    has_copies = any(len(s.originals()[0]) < len(s) for s in search.data.values())
    if manifest.format_version == 1 and (has_copies or set(search.notes) - set(manifest.notes)):
        manifest.notes.append(
            f"Copies of images count differently since trial {len(ledger.trials)}: they now stay "
            "on one side of each split. Earlier and later trials may not compare."
        )
    if manifest.format_version == 1 and manifest.phase != "search":
        groups = verdict.repeats(manifest, ledger.records.values())
        manifest.finalists = [name for name in groups if name in ledger.records]
        manifest.seeds = manifest.spec.search.confirm_seeds
    manifest.format_version = FORMAT_VERSION
    for name, record in losses.weights.items():
        if name.startswith("backbones/"):
            ledger.folder.remove(name)
        if record.state == "complete" or not record.finished or record.id == manifest.winner:
            ledger.reopen(record, anew=True)
        else:
            record.weights = None
            ledger.save(record)
    _replace_records(ledger, search, losses.records)
    for record in ledger.contents.salvaged:
        ledger.folder.save(record)
    events.restore_curves(ledger.folder, manifest, ledger.records.values())
    ledger.folder.save_index(ledger.records.values())


def _replace_records(ledger: Ledger, search: PreparedSearch, lost: list[str]) -> None:
    manifest = ledger.manifest
    names = {name.removeprefix("records/").removesuffix(".json") for name in lost}
    manifest.given_up = sorted({*manifest.given_up, *filter(str.isdigit, names)})
    for name in lost:
        ledger.folder.remove(name)
    search.adopt_stages(ledger.records.values())
    for record in [r for r in ledger.records.values() if not names.isdisjoint(r.stages.values())]:
        record.stages = {k: stage for k, stage in record.stages.items() if stage not in names}
        if not record.finished:
            settings = search.method_named(record.method).settings_type(**record.settings)
            *needed, again = search.records(settings, record.method, id="", kind=record.kind)
            record.stages = again.stages
            for stage in needed:
                if not ledger.folder.exists(record_file(stage.id)):
                    ledger.add(stage)
        ledger.save(record)
