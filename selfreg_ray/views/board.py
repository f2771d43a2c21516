"""Serves TensorBoard on runs, wherever they are stored."""

import contextlib
import logging
import re
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from selfreg_ray.errors import InputError
from selfreg_ray.store.run import RunFolder
from selfreg_ray.views.events import FOLDER, merged_experiment

_SYNC_SECONDS = 5


def serve(urls: list[str], port: int | None) -> None:
    """Prints the address, and serves until interrupted."""
    with tensorboard(urls, port) as (address, sync):
        print(address, flush=True)
        print("Press Ctrl-C to stop.", file=sys.stderr)
        with contextlib.suppress(KeyboardInterrupt):
            while True:
                time.sleep(_SYNC_SECONDS)
                with contextlib.suppress(OSError):  # The next round makes up for a lost one.
                    sync.update()


class Mirror:
    """A local copy of the runs' event files, in which each file only ever grows.

    TensorBoard follows a growing file and not a replaced one, and has readers for only some
    stores. One copy serves every store, and puts several runs into one HParams table.
    """

    def __init__(self, runs: list[RunFolder], root: Path) -> None:
        self._runs, self._root = runs, root
        manifests = [run.manifest() for run in runs]
        names = [re.sub(r"[^\w.=+-]|^\.", "_", manifest.name) for manifest in manifests]
        unique = [f"{n}-{i + 1}" if names.count(n) > 1 else n for i, n in enumerate(names)]
        self._names = unique if len(runs) > 1 else [""]
        (root / "events.out.tfevents.0.experiment").write_bytes(merged_experiment(manifests))

    def update(self) -> None:
        for run, name in zip(self._runs, self._names, strict=True):
            base = run.path(FOLDER)
            for path, info in sorted(run.fs.find(base, detail=True).items()):
                relative = path[len(base) + 1 :]
                if "/." in f"/{relative}" or relative.endswith(".experiment"):
                    continue
                copy = self._root / name / relative
                have = copy.stat().st_size if copy.exists() else 0
                if info["size"] > have:
                    copy.parent.mkdir(parents=True, exist_ok=True)
                    content = run.fs.cat_file(path)
                    with copy.open("ab" if ".tfevents." in relative else "wb") as file:
                        file.write(content[file.tell() :])


@contextlib.contextmanager
def tensorboard(urls: list[str], port: int | None) -> Iterator[tuple[str, Mirror]]:
    with tempfile.TemporaryDirectory(prefix="selfreg-board-") as root:
        mirror = Mirror([RunFolder(url) for url in urls], Path(root))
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
        yield address, mirror
