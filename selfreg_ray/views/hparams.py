"""The columns of TensorBoard's HParams table, for one run or for several together."""

from collections.abc import Sequence
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams import api_pb2, metadata, plugin_data_pb2

from selfreg_ray.spec.ranges import canonical
from selfreg_ray.store.records import Manifest, Objective, Record

NOT_USED = "(not used)"


class Columns:
    """Every trial has a value in every column, or TensorBoard would draw no line for it.

    Where a trial lacks a number, it gets one just below the column's range, which the column's
    title names. The column so stays a number, in order and open to a log scale.
    """

    def __init__(self, manifests: Sequence[Manifest]) -> None:
        self._manifests = manifests
        # For each column of numbers: its range, and the number that stands for none, if needed.
        self._numbers: dict[str, tuple[float, float, float | None]] = {}
        self._names = list({name: None for manifest in manifests for name in manifest.space})
        if len({tuple(manifest.spec.method_names) for manifest in manifests}) > 1:
            self._names = list(dict.fromkeys(["method", *self._names]))
        for name in self._names:
            given = [self._given(manifest, name) for manifest in manifests]
            ends = [end for one in filter(None, given) for end in _ends(one)]
            if ends and all(type(end) in (int, float) for end in ends):
                always = all(one and not one.get("when") for one in given)
                low, high = min(ends), max(ends)
                self._numbers[name] = low, high, None if always else _below(low, high)

    def best_tags(self, objectives: list[Objective]) -> dict[str, str]:
        """The metric behind each column of scores. Runs with other objectives share one column."""
        if len({repr(manifest.objectives) for manifest in self._manifests}) > 1:
            return {"best/objective": objectives[0].name}
        return {f"best/{objective.name}": objective.name for objective in objectives}

    def experiment(self) -> Event:
        """Declares the columns, so that all are there before any trial ends."""
        first = self._manifests[0]
        experiment = api_pb2.Experiment(name=first.name, time_created_secs=first.created)
        for name in self._names:
            info = experiment.hparam_infos.add(name=name, type=api_pb2.DATA_TYPE_STRING)
            if name in self._numbers:
                low, high, unused = self._numbers[name]
                info.type = api_pb2.DATA_TYPE_FLOAT64
                info.domain_interval.min_value = low if unused is None else unused
                info.domain_interval.max_value = high
                info.display_name = name if unused is None else f"{name} (off={unused:g})"
        for tag in (*self.best_tags(first.objectives), "best/epoch", "train/progress"):
            experiment.metric_infos.add(name=api_pb2.MetricName(tag=tag))
        return _event(first.created, metadata.EXPERIMENT_TAG, experiment=experiment)

    def start(self, manifest: Manifest, record: Record) -> Event:
        """TensorBoard keeps a trial's first start, so nothing that changes may be a column."""
        start = plugin_data_pb2.SessionStartInfo(start_time_secs=record.created)
        values = record.params | {"method": record.method.rpartition(":")[2]}
        for name in self._names:
            if name not in manifest.space and name in manifest.spec.params:
                values.setdefault(name, manifest.spec.params[name])
            if name in self._numbers:
                start.hparams[name].number_value = values.get(name, self._numbers[name][2] or 0)
            else:
                start.hparams[name].string_value = _text(values.get(name, NOT_USED))
        return _event(record.created, metadata.SESSION_START_INFO_TAG, session_start_info=start)

    @staticmethod
    def _given(manifest: Manifest, name: str) -> dict[str, Any] | None:
        """What a run searches under that name, or its fixed value as the only choice."""
        fixed = {"choices": [manifest.spec.params[name]]} if name in manifest.spec.params else None
        return manifest.space.get(name, fixed)


def end(record: Record, when: float) -> Event:
    usable = record.state in ("complete", "pruned")
    status = api_pb2.STATUS_SUCCESS if usable else api_pb2.STATUS_FAILURE
    info = plugin_data_pb2.SessionEndInfo(status=status, end_time_secs=when)
    return _event(when, metadata.SESSION_END_INFO_TAG, session_end_info=info)


def _ends(given: dict[str, Any]) -> list[Any]:
    return given.get("choices") or [given["low"], given["high"]]


def _below(low: float, high: float) -> float:
    """A round number below the range. It is positive if the range is, for a log scale."""
    rounded = float(f"{low / 2 if low > 0 else low - (high - low or 1) / 4:.1g}")
    return rounded if rounded < low else 2 * low


def _text(value: Any) -> str:
    if isinstance(value, str):
        return value
    return f"{value:.6g}" if isinstance(value, float) else canonical(value)


def _event(when: float, tag: str, **data: Any) -> Event:
    summary = Summary()
    plugin = metadata.create_summary_metadata(plugin_data_pb2.HParamsPluginData(**data))
    summary.value.add(tag=tag, metadata=plugin, tensor=metadata.NULL_TENSOR)
    return Event(wall_time=when, summary=summary)
