"""Runs a search as a Ray Job, which goes on when the machine that sent it is closed."""

import asyncio
import contextlib
import io
import os
import shlex
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from selfreg_ray.errors import InputError, SearchError
from selfreg_ray.methods.own_code import read_source
from selfreg_ray.methods.registry import load_method
from selfreg_ray.planning.preparation import own_backbones
from selfreg_ray.runtime.cluster import WORKER_ENVIRONMENT, chatter_to, environment, shipped_modules
from selfreg_ray.spec.load import SpecLike, load_spec, locate, run_name
from selfreg_ray.spec.ranges import canonical

Place = str | os.PathLike[str]


def submit(
    spec: SpecLike,
    *,
    address: str,
    storage: Place = "runs",
    name: str | None = None,
    trials: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    detach: bool = False,
) -> str:
    """Starts a search on the cluster whose dashboard is at `address`, and returns the job's id.

    The spec's data and `storage` are opened there, with the cluster's own credentials.
    """
    flags = {"storage": locate(storage), "name": name, "trials": trials}
    return _send("search", spec, overrides, flags, address, detach)


def submit_check(
    spec: SpecLike, *, address: str, storage: Place, overrides: Mapping[str, Any] | None = None
) -> str:
    """Runs `selfreg check` on the cluster's head, and shows what it prints."""
    return _send("check", spec, overrides, {"storage": locate(storage)}, address, detach=False)


def _send(
    command: str,
    spec: SpecLike,
    overrides: Mapping[str, Any] | None,
    flags: Mapping[str, object],
    address: str,
    detach: bool,
) -> str:
    loaded = load_spec(spec, overrides)
    for method in loaded.methods:
        load_method(method)
    names = [*loaded.methods, *own_backbones(loaded.params)]
    portable, files = _portable(names)
    text = loaded.model_dump_json()
    for name, moved in portable.items():
        text = text.replace(canonical(name), canonical(f"../{moved}"))
    files[file := f"specs/{run_name(spec, loaded)}.yaml"] = text
    return _start(address, [command, file, *_flags(flags)], names, files, detach)


def submit_resume(
    run: Place,
    *,
    address: str,
    trials: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    method: str | None = None,
    backbone: str | None = None,
    accept_changes: bool = False,
    accept_loss: bool = False,
    detach: bool = False,
) -> str:
    """Goes on with a run as a new job, and returns the job's id."""
    given = {"method": method, "backbone": backbone}
    listed = {option: text.split(",") for option, text in given.items() if text}
    names = [name for some in listed.values() for name in some]
    portable, files = _portable(names)
    own = {option: ",".join(portable.get(n, n) for n in some) for option, some in listed.items()}
    words = ["resume", locate(run), *_flags({"trials": trials, **own})]
    words += ["--accept-changes"] * accept_changes + ["--accept-loss"] * accept_loss
    for key, value in (overrides or {}).items():
        words.append(f"--set={key}={canonical(locate(value) if '://' in str(value) else value)}")
    return _start(address, words, names, files, detach)


def stop(job: str, *, address: str) -> None:
    """The run keeps all that it has done, and can be resumed."""
    with _client(address) as client:
        if not client.stop_job(job):
            raise InputError(f"the job {job} has already ended")


def follow(job: str, *, address: str) -> None:
    """Copies the job's log to stderr until it ends. Raises what the search raised."""

    async def copy() -> None:
        async for lines in client.tail_job_logs(job):
            print(lines, end="", file=sys.stderr, flush=True)

    with _client(address) as client:
        client.get_job_info(job)
        try:
            asyncio.run(copy())
        except KeyboardInterrupt:
            print(f"\nThe job goes on. To end it: selfreg submit --stop {job}", file=sys.stderr)
            return
        ended = client.get_job_info(job)
    if ended.status != "SUCCEEDED":
        cause = "see its log above" if ended.driver_exit_code else ended.message
        error = InputError if ended.driver_exit_code == 2 else SearchError
        raise error(f"the job {job} is {str(ended.status).lower()}: {cause}")


def _flags(values: Mapping[str, object]) -> list[str]:
    return [f"--{flag}={value}" for flag, value in values.items() if value is not None]


def _portable(names: list[str]) -> tuple[dict[str, str], dict[str, str]]:
    """What each `FILE.py:Name` is called in the job's folder, and the files that must be there."""
    portable, files = {}, {}
    for number, name in enumerate(names):
        if (source := read_source(name)) is not None:
            file, _, attribute = name.rpartition(":")
            moved = f"own-{number}/{Path(file).name}"
            portable[name], files[moved] = f"{moved}:{attribute}", source
    return portable, files


def _start(
    address: str, words: list[str], names: list[str], files: dict[str, str], detach: bool
) -> str:
    with _client(address) as client, tempfile.TemporaryDirectory() as folder:
        for name, text in files.items():
            Path(folder, name).parent.mkdir(exist_ok=True)
            Path(folder, name).write_text(text, "utf-8")
        job: str = client.submit_job(
            entrypoint=shlex.join(["python", "-m", "selfreg_ray", *words, "--address=auto"]),
            runtime_env={
                "py_modules": shipped_modules(names),
                "excludes": ["__pycache__"],
                "env_vars": WORKER_ENVIRONMENT,
                **({"working_dir": folder} if files else {}),
            },
        )
    if not detach:
        print(f"Submitted {job}. Ctrl-C leaves it running.", file=sys.stderr)
        follow(job, address=address)
    return job


@contextlib.contextmanager
def _client(address: str) -> Iterator[Any]:
    if not address.startswith(("http://", "https://")):
        raise InputError("--address is the URL of Ray's dashboard, such as http://127.0.0.1:8265")
    locate(address)  # Refuses credentials in it.
    from ray.exceptions import AuthenticationError
    from ray.job_submission import JobSubmissionClient

    try:
        # Ray prefers this variable, and after it RAY_ADDRESS, to the address that it is given.
        with environment({"RAY_API_SERVER_ADDRESS": address}), chatter_to(io.StringIO()):
            yield JobSubmissionClient(address)
    except AuthenticationError:
        raise InputError(
            f"{address} refused the token; put the cluster's in RAY_AUTH_TOKEN or ~/.ray/auth_token"
        ) from None
    except ConnectionError:
        raise InputError(
            f"nothing answers at {address}; forward the head's port 8265, with `ray dashboard "
            "CLUSTER.yaml` or `kubectl port-forward`"
        ) from None
    except RuntimeError as error:
        mistaken = "status code 404" in str(error) or "ray[default]" in str(error)
        raise (InputError if mistaken else SearchError)(f"{address}: {error}") from None
