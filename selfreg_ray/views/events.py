"""Writes TensorBoard's event files.

Object stores cannot append. A trial's curves are therefore derived from its record and replaced
whole; each version extends the last, so a running TensorBoard reads on, and no step comes twice.
"""

import io
import struct
from collections.abc import Iterable, Iterator, Mapping

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import HistogramProto, Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from selfreg_ray.errors import Damaged
from selfreg_ray.store.files import Folder
from selfreg_ray.store.records import Epoch, Manifest, Record
from selfreg_ray.views import hparams
from selfreg_ray.views.hparams import Columns

FOLDER = "tensorboard"
EXPERIMENT_FILE, CURVES_FILE = "events.out.tfevents.0.experiment", "events.out.tfevents.0.curves"
# TensorBoard opens its groups of curves in the order of their names.
OBJECTIVE_GROUP = "1-objective"


def write_experiment(run: Folder, manifest: Manifest) -> None:
    run.write(f"{FOLDER}/{EXPERIMENT_FILE}", experiment_file(Columns([manifest])))


def experiment_file(columns: Columns) -> bytes:
    event = columns.experiment()
    return _file(event.wall_time, [event])


def curves_file(columns: Columns, manifest: Manifest, record: Record, is_row: bool) -> bytes:
    """With `is_row`, the record is also a row of HParams."""
    events = [columns.start(manifest, record)] if is_row else []
    events += _curves(record, columns.best_tags(record.objectives))
    if is_row and record.finished:
        events.append(hparams.end(record, events[-1].wall_time))
    return _file(record.created, events)


def confirmed_file(record: Record, mean: float) -> bytes:
    """A contender's mean on the fresh seeds, which is what chose the winner."""
    tag = f"confirmed/{record.objectives[0].name}"
    return _file(record.created, [_scalars(record.created, 0, {tag: mean})])


def _stored_curves(manifest: Manifest, record: Record) -> bytes:
    return curves_file(Columns([manifest]), manifest, record, record.kind == "trial")


def write_curves(run: Folder, manifest: Manifest, record: Record) -> None:
    run.write(_curves_file(record), _stored_curves(manifest, record))


def restore_curves(run: Folder, manifest: Manifest, records: Iterable[Record]) -> None:
    """Writes again those that are missing or cut."""
    sizes = run.sizes(FOLDER)
    for record in records:
        if record.history or record.kind == "trial":
            content = _stored_curves(manifest, record)
            if sizes.get(_curves_file(record)) != len(content):
                run.write(_curves_file(record), content)


def _curves_file(record: Record) -> str:
    return f"{FOLDER}/{record.id}/{CURVES_FILE}"


def write_pictures(
    run: Folder, record: Record, epoch: Epoch, pictures: dict[str, bytes | list[float]]
) -> None:
    summary = Summary()
    for tag, picture in pictures.items():
        if isinstance(picture, bytes):
            width, height = struct.unpack(">II", picture[16:24])
            image = Summary.Image(
                width=width, height=height, colorspace=3, encoded_image_string=picture
            )
            summary.value.add(tag=f"pictures/{tag}", image=image)
        else:
            limits = [number + 0.5 for number in range(len(picture))]
            histogram = HistogramProto(
                min=-0.5, max=limits[-1], num=sum(picture), bucket_limit=limits, bucket=picture
            )
            summary.value.add(tag=f"histograms/{tag}", histo=histogram)
    event = Event(wall_time=epoch.time, step=epoch.number, summary=summary)
    run.write(
        f"{FOLDER}/{record.id}/events.out.tfevents.0.at-{epoch.number:06d}",
        _file(epoch.time, [event]),
    )


def read_pictures(run: Folder, record: Record) -> dict[str, bytes]:
    """The last PNG files that a trial wrote, by name."""
    names = sorted(n for n in run.names(f"{FOLDER}/{record.id}/") if ".0.at-" in n)
    content, pictures = run.read(names[-1]) if names else b"", {}
    # A record is its length, a checksum, the event and another checksum.
    while (end := 12 + int.from_bytes(content[:8], "little")) + 4 <= len(content):
        for value in Event.FromString(content[12:end]).summary.value:
            if value.HasField("image"):
                pictures[value.tag.partition("/")[2]] = value.image.encoded_image_string
        content = content[end + 4 :]
    if content:
        raise Damaged(f"{run.url}/{names[-1]} is damaged")
    return pictures


def _curves(record: Record, best_tags: Mapping[str, str]) -> Iterator[Event]:
    best: dict[str, float | None] = {}
    # A stage has an objective of its own, and a final training has none.
    competes = record.kind not in ("stage", "final")
    for number, epoch in enumerate(record.history):
        scalars = {f"train/{name}": value for name, value in epoch.losses.items()}
        scalars["train/progress"] = (number + 1) / record.planned_epochs
        if record.kind != "final":
            scalars |= {f"score/{name}": value for name, value in epoch.metrics.items()}
        if competes:
            own = {o.name: epoch.metrics.get(o.name) for o in record.objectives}
            scalars |= {f"{OBJECTIVE_GROUP}/{name}": value for name, value in own.items()}
            if epoch.is_best:
                best = {tag: own[name] for tag, name in best_tags.items()} | {"best/epoch": number}
        yield _scalars(epoch.time, number, scalars | best)
    if record.finished and record.looks and not record.history:
        # It ended within its first epoch, and HParams draws a line only through scores.
        look = record.looks[-1]
        best = {tag: look.metrics.get(name) for tag, name in best_tags.items()}
        progress = {"best/epoch": 0, "train/progress": look.position / record.planned_epochs}
        yield _scalars(record.created, 0, best | progress)


def _scalars(when: float, step: int, scalars: Mapping[str, float | None]) -> Event:
    values = [
        Summary.Value(tag=tag, simple_value=float("nan") if value is None else value)
        for tag, value in scalars.items()
    ]
    return Event(wall_time=when, step=step, summary=Summary(value=values))


def _file(when: float, events: Iterable[Event]) -> bytes:
    file = io.BytesIO()
    writer = RecordWriter(file)
    for event in (Event(wall_time=when, file_version="brain.Event:2"), *events):
        writer.write(event.SerializeToString(deterministic=True))
    return file.getvalue()
