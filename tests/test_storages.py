"""Runs in each kind of storage, against a server process of that kind."""

import base64
import contextlib
import http.server
import os
import shutil
import subprocess
import sys
import threading
import time

import fsspec
import pytest

import selfreg_ray
from selfreg_ray.store.files import Folder
from selfreg_ray.store.lease import Lease
from tests.servers import free_port, serving
from tests.support import class_folders, drive, same, tiny, weights

KEY = base64.b64encode(b"dummy key").decode()


def point_at(protocol, port, monkeypatch, key=KEY):
    place = f"http://127.0.0.1:{port}"
    if protocol == "gs":
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", place)
        monkeypatch.setitem(fsspec.config.conf, "gs", {"token": "anon"})
    elif protocol == "az":
        account = f"AccountName=test;AccountKey={key};BlobEndpoint={place}/test"
        monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", account)
    else:
        monkeypatch.setenv("AWS_ENDPOINT_URL", place)
    fsspec.get_filesystem_class(protocol).clear_instance_cache()


@pytest.fixture(params=["s3", "gs", "az"])
def bucket(request, monkeypatch):
    protocol, port = request.param, free_port()
    if protocol == "s3":
        yield request.getfixturevalue("s3").url
        return
    if protocol == "gs":
        line = [sys.executable, "-m", "gcp_storage_emulator", "start", "--host=127.0.0.1"]
        line += [f"--port={port}", "--in-memory", "--default-bucket=bucket"]
    elif shutil.which("azurite-blob"):
        line = ["azurite-blob", "--blobHost=127.0.0.1", f"--blobPort={port}", "--silent"]
        line += ["--inMemoryPersistence", "--disableTelemetry", "--skipApiVersionCheck"]
    else:
        pytest.skip("Azurite is not installed")
    with serving(line, port, env=os.environ | {"AZURITE_ACCOUNTS": f"test:{KEY}"}):
        point_at(protocol, port, monkeypatch)
        if protocol == "az":
            fsspec.filesystem("az").mkdir("bucket")
        yield f"{protocol}://bucket"


def test_a_search_in_a_bucket_gives_what_one_on_a_disk_does(bucket, without_ray):
    """The run's name is one that a pattern would not match."""
    local, files = Folder(class_folders("set")), Folder(f"{bucket}/set")
    for name in local.names():
        files.write(name, local.read(name))
    spec = tiny("source_only", data={"source": files.url, "test": None}, lr={"choices": [0.1, 1]})
    selfreg_ray.search(spec, storage=f"{bucket}/runs", name="lr[1]")
    run = selfreg_ray.resume(f"{bucket}/runs/lr[1]", trials=2)
    assert (run.state, len(run.trials)) == ("finished", 2)
    assert same(weights(run), weights(drive(spec, overrides={"data.source": "set"})))
    assert selfreg_ray.load_model(run.export(f"{bucket}/model")).classes == ["a", "b", "c"]
    with Lease(run.folder, print), pytest.raises(selfreg_ray.InputError, match="in use"):
        Lease(run.folder, print).__enter__()


def test_a_process_that_has_used_azure_ends_quietly(monkeypatch):
    point_at("az", free_port(), monkeypatch)
    code = "import torch; from selfreg_ray.store.files import open_url; open_url('az://bucket/x')"
    assert not subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stderr


def test_a_disk_without_hard_links_holds_a_run(monkeypatch):
    monkeypatch.delattr(os, "link")
    assert drive(tiny("source_only")).state == "finished"


class Refusing(http.server.BaseHTTPRequestHandler):
    """The status, and the body that each provider documents for a missing right."""

    def do_GET(self):
        if self.path.startswith(("/storage/", "/download/", "/upload/")):
            body = b'{"error": {"code": 403, "message": "does not have storage.objects.get"}}'
        else:
            code = b"AuthorizationFailure" if "x-ms-version" in self.headers else b"AccessDenied"
            body = b"<Error><Code>%s</Code><Message>No.</Message></Error>" % code
        self.send_response(403)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body * (self.command != "HEAD"))

    do_HEAD = do_PUT = do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.mark.parametrize("protocol", ["s3", "gs", "az"])
def test_a_refusal_is_one_message_at_once(protocol, command, monkeypatch):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Refusing)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    with server, contextlib.ExitStack() as stack:
        stack.callback(server.shutdown)
        point_at(protocol, server.server_port, monkeypatch)
        url, start = f"{protocol}://bucket", time.monotonic()
        with pytest.raises(PermissionError, match="access is denied"):
            Folder(url, patience=600).write("file", b"")
        for line in (
            f"status {url}/run",
            f"search quickstart --storage {url}",
            f"check quickstart --set data.source={url}/set",
        ):
            message = command(line, status=2)
            assert message.count("access is denied") == 1, message
        assert time.monotonic() - start < 120
