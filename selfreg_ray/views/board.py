"""Serves TensorBoard on runs, wherever they are stored."""

import contextlib
import json
import logging
import re
import shutil
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path

from selfreg_ray.errors import InputError, SearchError
from selfreg_ray.results import verdict
from selfreg_ray.results.comparing import distinct_names
from selfreg_ray.results.run import StoredRun
from selfreg_ray.store.run import baseline_id
from selfreg_ray.views import events, projector
from selfreg_ray.views.hparams import Columns

_SYNC_SECONDS, _LOADING_SECONDS = 5, 20


def serve(urls: list[str], port: int | None) -> None:
    """Prints the address, and serves until interrupted."""
    with tensorboard(urls, port) as (address, sync):
        print(address, flush=True)
        print("Press Ctrl-C to stop.", file=sys.stderr)
        with contextlib.suppress(KeyboardInterrupt):
            while True:
                time.sleep(_SYNC_SECONDS)
                with contextlib.suppress(
                    OSError, InputError, SearchError
                ):  # The next round makes up for a lost one.
                    sync.update()


class Mirror:
    """A local folder of event files for the runs, in which each file only ever grows.

    TensorBoard follows a growing file and not a replaced one, and has readers for only some
    stores. One copy serves every store, puts several runs into one HParams table, and can name
    each training by what has become of it.
    """

    def __init__(self, urls: list[str], root: Path) -> None:
        runs = list({run.url: run for run in map(StoredRun, urls)}.values())
        self._urls, self._root = [run.url for run in runs], root
        self._folders = _folder_names(runs) if len(runs) > 1 else [""]
        self._columns = Columns([run.manifest for run in runs])
        # For each training's folder, how far its record had come when it was last written.
        self._written: dict[Path, object] = {}
        (root / events.EXPERIMENT_FILE).write_bytes(events.experiment_file(self._columns))

    @property
    def has_projector(self) -> bool:
        return any((folder / projector.CONFIG_FILE).exists() for folder in self._written)

    def update(self) -> None:
        current = set()
        for url, name in zip(self._urls, self._folders, strict=True):
            run = StoredRun(url)
            folders = {key: self._root / name / title for key, title in titles(run).items()}
            current |= set(folders.values())
            self._write_curves(run, folders)
            self._copy_the_rest(run, folders)
        for folder in self._written.keys() - current:  # Its training has another name now.
            shutil.rmtree(folder, ignore_errors=True)
            del self._written[folder]

    def _write_curves(self, run: StoredRun, folders: dict[str, Path]) -> None:
        manifest, standing_for = run.manifest, _representatives(run)
        contenders = manifest.confirmation.contenders if manifest.confirmation else []
        means = {standing_for.get(c.name, c.name): c.mean for c in contenders}
        for record in run.records.values():
            folder, mean = folders[record.id], means.get(record.id)
            if self._written.get(folder) == (progress := (record.epochs, record.finished, mean)):
                continue
            self._written[folder] = progress
            is_row = record.kind == "trial" or record.id in standing_for.values()
            if record.history or is_row:
                content = events.curves_file(self._columns, manifest, record, is_row)
                _extend(folder / events.CURVES_FILE, content)
            if mean is not None:
                name = f"events.out.tfevents.1.confirmed-{manifest.round}"
                _extend(folder / name, events.confirmed_file(record, mean))

    def _copy_the_rest(self, run: StoredRun, folders: dict[str, Path]) -> None:
        """Pictures, and the winner's features."""
        base = run.folder.path(events.FOLDER)
        for path, info in sorted(run.folder.fs.find(base, detail=True).items()):
            name, _, file = path[len(base) + 1 :].partition("/")
            wanted = ".0.at-" in file or (file in projector.FILES and name == run.manifest.result)
            if name in folders and wanted:
                copy = folders[name] / file
                if not copy.exists() or copy.stat().st_size < info["size"]:
                    _extend(copy, run.folder.fs.cat_file(path))


def titles(run: StoredRun) -> dict[str, str]:
    """Each record's id, with what a user would look for it by. The winner's sorts first."""
    manifest, found = run.manifest, {}
    baselines = {record: name for name, record in _representatives(run).items()}
    for record in run.records.values():
        one_of_several = record.kind == "trial" and len(manifest.spec.methods) > 1
        marks = [record.method.rpartition(":")[2]] * one_of_several
        marks += ["defaults"] * (record.id == manifest.defaults)
        marks += ["finalist"] * (record.id in manifest.finalists and record.id != manifest.winner)
        if record.kind == "trial" and record.id in baselines:
            marks.append("baseline")
        if record.kind == "baseline" and baseline_id(record.group or "") not in record.id:
            marks.append(record.group or "")
        marks += [record.state] * (record.state in ("diverged", "rejected", "failed"))
        won = "(winner) " * (record.id in (manifest.winner, manifest.final))
        found[record.id] = _safe(won + record.id + f" ({', '.join(marks)})" * bool(marks))
    return found


def _representatives(run: StoredRun) -> dict[str, str]:
    """For each baseline, the record that is its row in HParams."""
    manifest = run.manifest
    repeats = verdict.repeats(manifest, run.records.values())
    found = {name: runs[0].id for name, runs in repeats.items() if runs[0].kind == "baseline"}
    found |= {name: own for name, own in manifest.baselines.items() if own and own.isdigit()}
    if manifest.winning_baseline and manifest.winner:
        found[manifest.winning_baseline] = manifest.winner
    return found


def _folder_names(runs: list[StoredRun]) -> list[str]:
    names: list[str] = []
    for name in map(_safe, distinct_names(runs)):
        while name in names:
            name += "_"
        names.append(name)
    return names


def _safe(name: str) -> str:
    return re.sub(r"[^\w.,=+() -]|^\.", "_", name)


def _extend(file: Path, content: bytes) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("ab") as stream:
        stream.write(content[stream.tell() :])


@contextlib.contextmanager
def tensorboard(urls: list[str], port: int | None) -> Iterator[tuple[str, Mirror]]:
    with tempfile.TemporaryDirectory(prefix="selfreg-board-") as root:
        mirror = Mirror(urls, Path(root))
        mirror.update()
        from tensorboard import program

        for name in ("tensorboard", "werkzeug", "absl"):
            logging.getLogger(name).setLevel(logging.ERROR)
        server = program.TensorBoard()
        server.configure(
            logdir=root, host="127.0.0.1", port=port, load_fast="false", reload_multifile=True
        )
        try:
            address = server.launch()
        except program.TensorBoardServerException as error:
            raise InputError(f"{error.msg}; give another --port") from None
        _await_tabs(address, ["projector"] * mirror.has_projector)
        yield address, mirror


def _await_tabs(address: str, tabs: list[str]) -> None:
    """A page that is opened before TensorBoard has found a tab's data lacks that tab."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    deadline = time.monotonic() + _LOADING_SECONDS
    while tabs and time.monotonic() < deadline:
        with direct.open(f"{address}data/plugins_listing") as response:
            listed = json.load(response)
        tabs = [tab for tab in tabs if not listed[tab]["enabled"]]
        time.sleep(0.1 * bool(tabs))
