"""Outlives a driver that is killed, and clears away its private Ray and its temporary folder.

It runs as a script, `watchdog.py DRIVER_PID FOLDER`, and acts when the driver's end of its
standard input closes. Ray's processes are those that name the folder, with their descendants.
"""

import contextlib
import os
import select
import shutil
import sys

import psutil


def _of_ray(candidates: list[psutil.Process], folder: str) -> set[psutil.Process]:
    found = set()
    for process in candidates:
        with contextlib.suppress(psutil.Error):
            if f"{folder}/session_" in " ".join(process.cmdline()):
                found |= {process, *process.children(recursive=True)}
    return found


def main(driver: int, folder: str) -> None:
    # A worker loses its command line and, once the raylet is gone, its parent too.
    seen: set[psutil.Process] = set()
    while not select.select([sys.stdin], [], [], 5)[0]:
        with contextlib.suppress(psutil.Error):
            seen |= _of_ray(psutil.Process(driver).children(), folder)
        seen = {process for process in seen if process.is_running()}
    own = [p for p in psutil.process_iter(["uids"]) if os.getuid() in (p.info["uids"] or ())]
    seen |= _of_ray(own, folder)
    for process in seen:
        with contextlib.suppress(psutil.Error):
            process.kill()
    psutil.wait_procs(list(seen), timeout=0.3)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
