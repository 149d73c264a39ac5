"""Decides who may use the server: its own pages and programs, and no other site in the same browser."""

import hmac
import ipaddress
from urllib.parse import urlsplit

from starlette.requests import Request
from starlette.responses import JSONResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

_COOKIE = "drod-token"
_COOKIE_SECONDS = 30 * 24 * 3600
_OPEN_PATHS = ("/healthz",)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class Guard:
    """ASGI middleware. Without a `token`, only requests that are addressed to loopback pass."""

    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self._app = app
        self._token = token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        reply = self._early_reply(Request(scope)) if scope["type"] == "http" else None
        await (reply or self._app)(scope, receive, send)

    def _early_reply(self, request: Request) -> Response | None:
        if _is_from_another_site(request):
            return _refusal(403, "Pages of other sites cannot use this server.")
        if self._token is None:
            # Another site can point its own name at loopback, but the browser then sends that name.
            if is_loopback(_host_of(request)):
                return None
            return _refusal(403, "Use a loopback address, or start drod serve with a token.")
        bearer = request.headers.get("authorization", "").removeprefix("Bearer ")
        if request.scope["path"] in _OPEN_PATHS or self._is_token(bearer):
            return None
        if request.method == "GET" and self._is_token(request.query_params.get("token", "")):
            return self._sign_in(request)
        if self._is_token(request.cookies.get(_cookie_name(request), "")):
            return None
        return _refusal(401, "Send the header Authorization: Bearer TOKEN, or open /?token=TOKEN.")

    def _is_token(self, given: str) -> bool:
        return hmac.compare_digest(given.encode(errors="replace"), str(self._token).encode())

    def _sign_in(self, request: Request) -> Response:
        """Move the token from the address bar into a cookie."""
        reply = RedirectResponse("./", 303)
        # Lax, since a strict cookie would be withheld after a link from a chat or a QR code.
        reply.set_cookie(
            _cookie_name(request), str(self._token), _COOKIE_SECONDS, httponly=True, samesite="lax"
        )
        return reply


def _is_from_another_site(request: Request) -> bool:
    """A link to the page is allowed, since the linking site can neither read nor frame it."""
    headers = request.headers
    if (origin := headers.get("origin")) and origin.partition("://")[2] != headers.get("host"):
        return True
    is_link = request.scope["path"] == "/" and headers.get("sec-fetch-mode") == "navigate"
    return headers.get("sec-fetch-site") in ("cross-site", "same-site") and not is_link


def _host_of(request: Request) -> str:
    try:
        return urlsplit(f"//{request.headers.get('host', '')}").hostname or ""
    except ValueError:
        return ""


def _cookie_name(request: Request) -> str:
    """Browsers share a host's cookies among its ports."""
    return f"{_COOKIE}-{request.scope['server'][1]}"


def _refusal(status: int, detail: str) -> Response:
    return JSONResponse({"detail": detail}, status, {"WWW-Authenticate": "Bearer"} if status == 401 else None)
