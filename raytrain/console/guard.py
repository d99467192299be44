"""Who may use the console: the token, and the checks that keep another site's page from driving it."""

import hmac
import re
from typing import Annotated
from urllib.parse import quote

from fastapi import APIRouter, Form, Request
from fastapi.responses import JSONResponse, RedirectResponse, Response
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from raytrain.console.site import Site

TOKEN_VARIABLE = "RAYTRAIN_CONSOLE_TOKEN"
MAX_UPLOAD_BYTES = 100 << 20

_MAX_BODY_BYTES = 1 << 16
_COOKIE = "raytrain_console"
_COOKIE_SECONDS = 30 * 24 * 3600
_LOOPBACK_HOST = re.compile(r"(localhost|127(\.\d{1,3}){3}|\[::1\])(:\d+)?", re.IGNORECASE)
_HEADERS = {
    # Plotly sets styles inline. No script runs unless it is one of the console's own files.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data: blob:; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-cache, private",
}


class Guard:
    """The middleware that every request passes first."""

    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self._app = app
        self._token = token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        refusal = self._refusal(Request(scope)) if scope["type"] == "http" else None
        await (refusal or self._app)(scope, receive, send_with_headers)

    def _refusal(self, request: Request) -> Response | None:
        path = request.scope["path"]
        # Another site can point its own name at 127.0.0.1, and its pages then count as the console's own.
        if not (self._token or _LOOPBACK_HOST.fullmatch(request.headers.get("host", ""))):
            return _error(403, f"The console answers only as localhost, unless {TOKEN_VARIABLE} is set.")
        writes = request.method not in ("GET", "HEAD")
        if writes and _is_from_another_site(request):
            return _error(403, "Another site's page may not use the console.")
        is_open = path == "/login" or path.startswith("/static/")
        if self._token and not is_open and not _has_the_token(request, self._token):
            if path.startswith("/api/"):
                return _error(401, "Give the console's token, as in Authorization: Bearer TOKEN.")
            wanted = f"{quote(path)}?{request.url.query}".removesuffix("?")
            return RedirectResponse(f"/login?next={quote(wanted, safe='')}", 303)
        limit = MAX_UPLOAD_BYTES if path == "/api/submit" else _MAX_BODY_BYTES
        if writes and "transfer-encoding" in request.headers:
            return _error(411, "Give the length of the request.")
        if writes and int(request.headers.get("content-length", 0)) > limit:
            return _error(413, f"A request may have {limit:,} bytes. Submit larger files with `raytrain submit`.")
        return None


def login_routes(site: Site, token: str | None) -> APIRouter:
    routes = APIRouter()

    @routes.get("/login")
    def form(next: str = "/") -> Response:
        return site.page("login.html", next=next) if token else RedirectResponse("/", 303)

    @routes.post("/login")
    def log_in(request: Request, given: Annotated[str, Form()] = "", next: Annotated[str, Form()] = "/") -> Response:
        if not (token and _same(given.strip(), token)):
            return site.page("login.html", 401, next=next, refused=True)
        answer = RedirectResponse(next if re.fullmatch(r"/(?![/\\])[!-~]*", next) else "/", 303)
        secure = request.url.scheme == "https" or request.headers.get("origin", "").startswith("https://")
        answer.set_cookie(_COOKIE, _session(token), _COOKIE_SECONDS, secure=secure, httponly=True, samesite="lax")
        return answer

    return routes


def _is_from_another_site(request: Request) -> bool:
    """A browser says where a request comes from, and no page can change that. A program says nothing."""
    if source := request.headers.get("sec-fetch-site"):
        return source not in ("same-origin", "none")
    origin = request.headers.get("origin")
    return origin is not None and origin.partition("://")[2] != request.headers.get("host")


def _has_the_token(request: Request, token: str) -> bool:
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    return (scheme.lower() == "bearer" and _same(given, token)) or _same(
        request.cookies.get(_COOKIE, ""), _session(token)
    )


def _session(token: str) -> str:
    """Return the cookie's value. It lasts until the token is changed, and does not give the token away."""
    return hmac.new(token.encode(), b"session", "sha256").hexdigest()


def _same(given: str, expected: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), expected.encode())


def _error(status: int, message: str) -> Response:
    return JSONResponse({"error": message}, status)
