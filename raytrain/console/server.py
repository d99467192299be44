"""`raytrain console`: the application, and the server that runs it."""

import functools
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from importlib.resources import files
from urllib.parse import quote

import uvicorn
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.gzip import GZipMiddleware
from fastapi.responses import JSONResponse, RedirectResponse, Response
from fastapi.staticfiles import StaticFiles
from plotly.offline import get_plotlyjs
from plotly.subplots import make_subplots
from starlette.exceptions import HTTPException

from raytrain.console.actions import action_routes
from raytrain.console.guard import TOKEN_VARIABLE, Guard, login_routes
from raytrain.console.labelling import labelling_routes
from raytrain.console.pages import page_routes
from raytrain.console.site import Site
from raytrain.errors import InputError, RaytrainError
from raytrain.process import is_loopback
from raytrain.storage import Location

_SHORTEST_TOKEN = 16


def make_app(
    storage: Location,
    token: str | None,
    dashboard: str | None = None,
    price: float | None = None,
    project: str | None = None,
) -> FastAPI:
    """Return the console of a storage. With no token, it answers only to loopback's own names.

    With a labelling `project`, it has that project's page alone, so an annotator can neither see runs nor start any.
    """
    site = Site(storage, dashboard, price, project)
    app = FastAPI(openapi_url=None)  # its pages of documentation would load scripts from the internet
    if project:
        app.get("/")(lambda: RedirectResponse(f"/label/{quote(project, safe='')}", 303))
    else:
        app.include_router(page_routes(site))
        app.include_router(action_routes(site))
    app.include_router(labelling_routes(site))
    app.include_router(login_routes(site, token))

    @app.get("/static/plotly.js")
    def plotly() -> Response:
        return Response(_plotly(), media_type="text/javascript", headers={"Cache-Control": "max-age=86400"})

    def explain(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            status, message = error.status_code, error.detail
        elif isinstance(error, RequestValidationError):
            status, message = 400, "; ".join(f"{each['loc'][-1]}: {each['msg']}" for each in error.errors())
        else:
            status, message = 400 if isinstance(error, InputError) else 503, str(error)
        if request.url.path.startswith("/api/"):
            return JSONResponse({"error": message}, status)
        return site.page("error.html", status, message=message)

    for kind in (HTTPException, RequestValidationError, RaytrainError):
        app.add_exception_handler(kind, explain)
    app.mount("/static", StaticFiles(directory=str(files(__package__) / "static")))
    app.add_middleware(GZipMiddleware, compresslevel=1)
    app.add_middleware(Guard, token=token)
    return app


def run_console(
    storage: Location,
    host: str,
    port: int,
    dashboard: str | None,
    price: float | None,
    say: Callable[[str], None],
    project: str | None = None,
) -> None:
    """Serve the console until Ctrl-C or SIGTERM."""
    token = token_for(host)
    if dashboard and not dashboard.startswith(("http://", "https://")):
        raise InputError("--dashboard is an address that starts with https:// or http://.")
    storage.folders()  # a wrong bucket or wrong credentials are reported here, and not on every page
    is_ipv6 = ":" in host
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if is_ipv6 else socket.AF_INET)
    except OSError as error:
        raise InputError(f"Cannot listen on {host}:{port}: {error.strerror}. Try another --port.") from None
    with listener:
        app = make_app(storage, token, dashboard, price, project)
        _warm_up()
        what = f"The page for labelling {project}" if project else f"The console of {storage}"
        say(f"{what} is at http://{f'[{host}]' if is_ipv6 else host}:{listener.getsockname()[1]}")
        config = uvicorn.Config(
            app, log_level="warning", access_log=False, ws="none", lifespan="off", timeout_graceful_shutdown=2
        )
        with suppress(KeyboardInterrupt):  # uvicorn raises it again once it has shut down
            uvicorn.Server(config).run([listener])


def token_for(host: str) -> str | None:
    """Return the token, and refuse an interface other than loopback without one."""
    token = os.environ.get(TOKEN_VARIABLE, "").strip() or None
    if token and len(token) < _SHORTEST_TOKEN:
        raise InputError(
            f"{TOKEN_VARIABLE} must have at least {_SHORTEST_TOKEN} characters. Try `openssl rand -hex 24`."
        )
    if not (token or is_loopback(host)):
        raise InputError(
            f"Whoever reaches the console can read users' texts or run code, so --host {host} needs a token. Set "
            f"{TOKEN_VARIABLE}, for example to the output of `openssl rand -hex 24`."
        )
    return token


def _warm_up() -> None:
    """Plotly loads most of itself when it makes its first figure, which the first visitor should not wait for."""
    make_subplots().add_scatter().to_json()
    _plotly()


@functools.cache
def _plotly() -> bytes:
    return str(get_plotlyjs()).encode()
