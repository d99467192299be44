"""The console on a port of its own, and a real browser that can reach nothing else."""

import shutil
import socket
import threading
from contextlib import contextmanager

import pytest
import uvicorn
from playwright.sync_api import sync_playwright

from raytrain.console.server import make_app
from raytrain.storage import locate

BROWSER = shutil.which("chromium") or shutil.which("google-chrome")


@contextmanager
def running_console(storage, token=None, **options):
    server = uvicorn.Server(
        uvicorn.Config(make_app(locate(storage), token, **options), log_level="error", ws="none", lifespan="off")
    )
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            yield url
        finally:
            server.should_exit = server.force_exit = True
            thread.join()


@contextmanager
def running_browser():
    """Names under `.test` lead to loopback, so that a test can play another site. No other name leads anywhere."""
    if not BROWSER:
        pytest.skip("the console: chromium is not on PATH")
    rules = "--host-resolver-rules=MAP *.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=BROWSER, args=[rules, "--no-proxy-server"])
