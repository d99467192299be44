"""One replica's routes on a real HTTP server in this process."""

import socket
import threading
from contextlib import contextmanager

import requests
import uvicorn

from raytrain.config.service import service_from
from raytrain.serving.endpoint import Endpoint


@contextmanager
def running(shelf, models, token=None, **settings):
    endpoint = Endpoint(service_from({"models": {k: str(v) for k, v in models.items()}} | settings), shelf, token)
    server = uvicorn.Server(uvicorn.Config(endpoint.app(), log_level="warning", timeout_graceful_shutdown=1))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            endpoint.close()
            server.should_exit = True
            thread.join()


def ask(url, name, inputs, **more):
    return requests.post(f"{url}/models/{name}", json={"inputs": inputs} | more, timeout=60)
