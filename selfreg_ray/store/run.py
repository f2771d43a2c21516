"""The layout of a run's folder. The driver is the only writer of its JSON files."""

import contextlib
import json
import os
import re
import zlib
from collections.abc import Iterable

from pydantic import TypeAdapter, ValidationError

from selfreg_ray.errors import InputError
from selfreg_ray.seeds import digest
from selfreg_ray.store.cache import Entry
from selfreg_ray.store.files import Folder
from selfreg_ray.store.records import FORMAT_VERSION, Manifest, Record

_MANIFEST = "run.json"
_INDEX = "index.json"
_RECORDS = TypeAdapter(list[Record])
_CHECKPOINT = re.compile(r"checkpoints/([^/]+)/((epoch|step)-\d+\.safetensors|\.\w{32}\.partial)")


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
        except (ValueError, KeyError) as error:
            raise InputError(f"{self.url}/{_MANIFEST} is damaged: {error}") from None

    def save_manifest(self, manifest: Manifest) -> None:
        self.write(_MANIFEST, manifest.model_dump_json(indent=1).encode())

    def records(self, indexed: bool = True) -> dict[str, Record]:
        """Every record, oldest first. Finished ones come from the index in one request."""
        try:
            use_index = indexed and self.exists(_INDEX)
            records = _RECORDS.validate_json(self.read(_INDEX)) if use_index else []
            known = {_record_name(record.id) for record in records}
            rest = [n for n in self.names("records") if n.endswith(".json") and n not in known]
            rest = [name for name in rest if not os.path.basename(name).startswith(".")]
            records += [Record.model_validate_json(text) for text in self.read_many(rest)]
        except ValidationError as error:
            raise InputError(f"{self.url} has a damaged record: {error}") from None
        return {record.id: record for record in sorted(records, key=lambda r: (r.created, r.id))}

    def checkpoints(self) -> dict[str, str]:
        """Each file under `checkpoints/` that is named as we name ours, with its record's id."""
        matches = map(_CHECKPOINT.fullmatch, self.names("checkpoints"))
        return {match[0]: match[1] for match in matches if match}

    def missing(self, manifest: Manifest, records: dict[str, Record]) -> list[str]:
        """The records and best weights that the run's other files show it to have had."""
        checkpoints = self.checkpoints()
        numbers = [int(record.id) + 1 for record in records.values() if record.kind == "trial"]
        expected = {trial_id(number) for number in range(max(manifest.trials, *numbers, 0))}
        expected |= {*checkpoints.values(), *filter(None, [manifest.winner])}
        expected |= {stage for record in records.values() for stage in record.stages.values()}
        weights = {record.weights for record in records.values() if record.weights}
        return sorted(map(_record_name, expected - records.keys())) + sorted(
            weights - checkpoints.keys()
        )

    def record(self, record_id: str) -> Record:
        return Record.model_validate_json(self.read(_record_name(record_id)))

    def save(self, record: Record) -> None:
        self.write(_record_name(record.id), record.model_dump_json().encode())

    def save_index(self, records: Iterable[Record]) -> None:
        self.write(_INDEX, _RECORDS.dump_json([record for record in records if record.finished]))

    def read_cached(self, name: str) -> bytes:
        """A checkpoint that many trials read, fetched once for this node."""
        if self.local:
            return self.read(name)
        entry = Entry("artifacts", digest(self.url, self.manifest().created, name))
        with contextlib.suppress(FileNotFoundError):
            kept = (entry.path / "file").read_bytes()
            if kept[:4] == zlib.crc32(kept[4:]).to_bytes(4) and kept[4:]:
                return kept[4:]
        content = self.read(name)
        entry.put("file", zlib.crc32(content).to_bytes(4) + content)
        return content


def trial_id(number: int) -> str:
    return f"{number:04d}"


def _record_name(record_id: str) -> str:
    return f"records/{record_id}.json"
