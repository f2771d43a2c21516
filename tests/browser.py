"""Headless Chromium, and a TensorBoard to point it at."""

import contextlib
import shutil
import subprocess

from tests.support import SELFREG, scripted

HOSTILE = "<img src=x onerror=alert(1)>"


@contextlib.contextmanager
def browser_page(width=1280):
    """Yields the page, and a list that gets its errors, dialogs and requests to other places."""
    from playwright.sync_api import sync_playwright

    def route(request):
        if request.request.url.startswith(("file:", "http://127.0.0.1", "blob:")):
            request.continue_()
        else:
            faults.append(request.request.url)
            request.abort()

    faults = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium") or "chromium",
            args=[
                "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
                "--enable-unsafe-swiftshader",
            ],
        )
        page = browser.new_page(viewport={"width": width, "height": 900})
        page.route("**/*", route)
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on("dialog", lambda dialog: faults.append(dialog.message) or dialog.dismiss())
        yield page, faults
        browser.close()


@contextlib.contextmanager
def board(*runs):
    with subprocess.Popen(
        [*SELFREG, "board", *runs, "--port", "0"], stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            yield server.stdout.readline().strip()
        finally:
            server.terminate()


def awkward(trials, **more):
    return scripted(
        {"trials": trials},
        x={"low": 0, "high": 1},
        flip={"choices": [True, False]},
        y={"low": 0, "high": 9, "when": {"flip": True}},
        anything={"choices": [None, [1, 2], {"a": {"b": 1}}, HOSTILE]},
        **more,
    )
