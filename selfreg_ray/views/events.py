"""Writes TensorBoard's event files.

Object stores cannot append. A trial's curves are therefore derived from its record and replaced
whole; each version extends the last, so a running TensorBoard reads on, and no step comes twice.
"""

import io
import struct
from collections.abc import Iterable, Iterator
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import HistogramProto, Summary
from tensorboard.plugins.hparams import api_pb2, metadata, plugin_data_pb2
from tensorboard.summary.writer.record_writer import RecordWriter

from selfreg_ray.errors import Damaged
from selfreg_ray.spec.ranges import canonical
from selfreg_ray.store.files import Folder
from selfreg_ray.store.records import Epoch, Manifest, Record

FOLDER = "tensorboard"
_NOT_USED = "(not used)"


def write_experiment(run: Folder, manifest: Manifest) -> None:
    run.write(f"{FOLDER}/events.out.tfevents.0.experiment", merged_experiment([manifest]))


def merged_experiment(manifests: list[Manifest]) -> bytes:
    """The columns of HParams, so that they are all there before any trial ends."""
    created = manifests[0].created
    experiment = api_pb2.Experiment(name=manifests[0].name, time_created_secs=created)
    for name in {name: None for manifest in manifests for name in manifest.space}:
        ranges = [manifest.space[name] for manifest in manifests if name in manifest.space]
        info = experiment.hparam_infos.add(name=name, type=api_pb2.DATA_TYPE_STRING)
        if all(map(_is_numeric, ranges)):
            ends = [
                v for given in ranges for v in given.get("choices") or (given["low"], given["high"])
            ]
            info.type = api_pb2.DATA_TYPE_FLOAT64
            info.domain_interval.min_value, info.domain_interval.max_value = min(ends), max(ends)
        elif all("choices" in given for given in ranges):
            cells = [_cell(given, choice) for given in ranges for choice in given["choices"]]
            cells += [_NOT_USED for given in ranges if given.get("when")]
            info.domain_discrete.extend(dict.fromkeys(cells))
    objectives = {
        objective.name: None for manifest in manifests for objective in manifest.objectives
    }
    for tag in (*(f"best/{name}" for name in objectives), "best/epoch", "train/progress"):
        experiment.metric_infos.add(name=api_pb2.MetricName(tag=tag))
    return _file(created, [_hparams(created, metadata.EXPERIMENT_TAG, experiment=experiment)])


def write_curves(run: Folder, manifest: Manifest, record: Record) -> None:
    run.write(_curves_file(record), _file(record.created, _curves(manifest, record)))


def restore_curves(run: Folder, manifest: Manifest, records: Iterable[Record]) -> None:
    """Writes again those that are missing or cut."""
    sizes = run.sizes(FOLDER)
    for record in records:
        content = _file(record.created, _curves(manifest, record))
        if (record.history or record.kind == "trial") and (
            sizes.get(_curves_file(record)) != len(content)
        ):
            run.write(_curves_file(record), content)


def _curves_file(record: Record) -> str:
    return f"{FOLDER}/{record.id}/events.out.tfevents.0.curves"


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


def _curves(manifest: Manifest, record: Record) -> Iterator[Event]:
    is_trial = record.kind == "trial"
    if is_trial:
        yield _session_start(manifest, record)
    best: dict[str, float | None] = {}
    when = record.created
    for number, epoch in enumerate(record.history):
        scalars = {f"score/{name}": value for name, value in epoch.metrics.items()}
        scalars |= {f"train/{name}": value for name, value in epoch.losses.items()}
        scalars["train/progress"] = (number + 1) / record.planned_epochs
        if epoch.is_best:
            best = {f"best/{o.name}": epoch.metrics[o.name] for o in record.objectives}
            best["best/epoch"] = number
        values = [
            Summary.Value(tag=tag, simple_value=float("nan") if value is None else value)
            for tag, value in (scalars | best).items()
        ]
        when = epoch.time
        yield Event(wall_time=when, step=number, summary=Summary(value=values))
    if is_trial and record.finished:
        status = (
            api_pb2.STATUS_SUCCESS
            if record.state in ("complete", "pruned")
            else api_pb2.STATUS_FAILURE
        )
        end = plugin_data_pb2.SessionEndInfo(status=status, end_time_secs=when)
        yield _hparams(when, metadata.SESSION_END_INFO_TAG, session_end_info=end)


def _session_start(manifest: Manifest, record: Record) -> Event:
    """TensorBoard keeps a trial's first start, so nothing that changes may be a column."""
    start = plugin_data_pb2.SessionStartInfo(start_time_secs=record.created)
    for name, given in manifest.space.items():
        cell = _cell(given, record.params[name]) if name in record.params else _NOT_USED
        setattr(
            start.hparams[name], "string_value" if isinstance(cell, str) else "number_value", cell
        )
    return _hparams(record.created, metadata.SESSION_START_INFO_TAG, session_start_info=start)


def _is_numeric(given: dict[str, Any]) -> bool:
    """HParams hides a row whose number is missing, so conditional columns hold text."""
    numbers = all(type(choice) in (int, float) for choice in given.get("choices", []))
    return numbers and not given.get("when")


def _cell(given: dict[str, Any], value: Any) -> Any:
    if _is_numeric(given) or isinstance(value, str):
        return value
    return f"{value:.6g}" if isinstance(value, float) else canonical(value)


def _hparams(when: float, tag: str, **data: Any) -> Event:
    summary = Summary()
    plugin = metadata.create_summary_metadata(plugin_data_pb2.HParamsPluginData(**data))
    summary.value.add(tag=tag, metadata=plugin, tensor=metadata.NULL_TENSOR)
    return Event(wall_time=when, summary=summary)


def _file(when: float, events: Iterable[Event]) -> bytes:
    file = io.BytesIO()
    writer = RecordWriter(file)
    for event in (Event(wall_time=when, file_version="brain.Event:2"), *events):
        writer.write(event.SerializeToString(deterministic=True))
    return file.getvalue()
