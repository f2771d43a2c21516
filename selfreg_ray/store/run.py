"""The layout of a run's folder. The driver is the only writer of its JSON files."""

import contextlib
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass

from pydantic import TypeAdapter, ValidationError

from selfreg_ray.errors import Damaged, InputError
from selfreg_ray.seeds import digest
from selfreg_ray.store.cache import Entry
from selfreg_ray.store.files import Folder
from selfreg_ray.store.records import FORMAT_VERSION, Manifest, Record

# Where the nodes of a cluster pass each other what they have computed, until the search ends.
EXCHANGE = "shared"
_MANIFEST = "run.json"
_INDEX = "index.json"
_RECORDS = TypeAdapter(list[Record])
_RECORD = re.compile(r"records/(\d{4,}|[^/.]+-((seed|try|round)\d+|[0-9a-f]{8}))\.json")
_CHECKPOINT = re.compile(r"checkpoints/([^/]+)/((epoch|step)-\d+\.safetensors|\.\w{32}\.partial)")
_EXCHANGED = re.compile(rf"{EXCHANGE}/[0-9a-f]{{32}}/(\w+|\.\w{{32}}\.partial)")


@dataclass(frozen=True)
class Contents:
    # Oldest first.
    records: dict[str, Record]
    # Files of records that are cut, or that the run's other files show to be missing.
    lost: list[str]
    # Records that only the index still has whole.
    salvaged: list[Record]


class RunFolder(Folder):
    def create(self, manifest: Manifest) -> None:
        try:
            self.write(_MANIFEST, manifest.model_dump_json(indent=1).encode(), exclusive=True)
        except FileExistsError:
            raise InputError(f"{self.url} already holds a run; give another --name") from None

    def manifest(self) -> Manifest:
        try:
            document = json.loads(self.read(_MANIFEST))
            if document["format_version"] > FORMAT_VERSION:
                raise InputError(
                    f"{self.url} has format version {document['format_version']}, and this "
                    f"release reads up to {FORMAT_VERSION}; upgrade selfreg_ray"
                )
            return Manifest.model_validate(document)
        except (FileNotFoundError, NotADirectoryError):
            raise InputError(
                f"{self.url} is not a run: it has no {_MANIFEST}. Name the folder that "
                "`selfreg search` printed, such as runs/quickstart"
            ) from None
        except (ValueError, KeyError, TypeError) as error:
            raise Damaged(f"{self.url}/{_MANIFEST} is damaged: {error}") from None

    def save_manifest(self, manifest: Manifest) -> None:
        self.write(_MANIFEST, manifest.model_dump_json(indent=1).encode())

    def contents(self, manifest: Manifest, every_file: bool = False) -> Contents:
        """Unless `every_file` is to be read, finished records come from the index in one go."""
        # Listed first, as a search that is running writes a record before its checkpoints.
        expected = set(self.checkpoints().values())
        indexed: dict[str, Record] = {}
        with contextlib.suppress(FileNotFoundError, ValidationError):  # It is only a copy.
            indexed = {record.id: record for record in _RECORDS.validate_json(self.read(_INDEX))}
        listed = [match[1] for match in map(_RECORD.fullmatch, self.names("records")) if match]
        wanted = [name for name in listed if every_file or name not in indexed]
        found = {}
        for content in self.read_many([record_file(name) for name in wanted]):
            with contextlib.suppress(ValidationError):
                record = Record.model_validate_json(content)
                found[record.id] = record
        records = sorted((indexed | found).values(), key=lambda record: (record.created, record.id))
        numbers = [int(record.id) + 1 for record in records if record.kind == "trial"]
        expected |= {*listed, *filter(None, [manifest.winner, manifest.final])}
        expected |= {stage for record in records for stage in record.stages.values()}
        # Trials that were given up as lost leave gaps, which are the first to be drawn again.
        begun = {trial_id(number) for number in range(max(manifest.trials, *numbers, 0))}
        expected |= begun.difference(manifest.given_up)
        return Contents(
            records={record.id: record for record in records},
            lost=sorted(map(record_file, expected - indexed.keys() - found.keys())),
            salvaged=[r for name, r in indexed.items() if every_file and name not in found],
        )

    def checkpoints(self) -> dict[str, str]:
        """Each file under `checkpoints/` that is named as we name ours, with its record's id."""
        matches = map(_CHECKPOINT.fullmatch, self.names("checkpoints"))
        return {match[0]: match[1] for match in matches if match}

    def exchanged(self) -> list[str]:
        return list(filter(_EXCHANGED.fullmatch, self.names(EXCHANGE)))

    def record(self, record_id: str) -> Record:
        try:
            return Record.model_validate_json(self.read_stored(record_file(record_id)))
        except ValidationError:
            raise Damaged(f"{self.url}/{record_file(record_id)} is damaged") from None

    def save(self, record: Record) -> None:
        self.write(record_file(record.id), record.model_dump_json().encode())

    def save_index(self, records: Iterable[Record]) -> None:
        self.write(_INDEX, _RECORDS.dump_json([record for record in records if record.finished]))

    def read_stored(self, name: str) -> bytes:
        """A file that a record names."""
        try:
            return self.read(name)
        except FileNotFoundError:
            raise Damaged(f"{self.url}/{name} is missing") from None

    def read_cached(self, name: str, created: float) -> bytes:
        """A file that many trials read, fetched once for this node. `created` is the run's."""
        if self.local:
            return self.read_stored(name)
        entry = Entry("artifacts", digest(self.url, created, name))
        if (content := entry.get("file")) is None:
            content = self.read_stored(name)
            entry.put("file", content)
        return content


def trial_id(number: int) -> str:
    return f"{number:04d}"


def baseline_id(name: str) -> str:
    """How the ids of a baseline's records begin."""
    return "-".join(dict.fromkeys(["baseline", *re.findall(r"[^\W_]+", name.lower())]))


def record_file(record_id: str) -> str:
    return f"records/{record_id}.json"
