"""What every response passes through: the check of its Host header, and the browser's limits."""

from collections.abc import Iterable
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

LOOPBACK = ("localhost", "127.0.0.1", "::1")
HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'self'; script-src 'self';"
    " img-src 'self'; connect-src 'self'; form-action 'self'; base-uri 'none';"
    " frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-cache",
}
REFUSAL = "The dashboard does not go by this name. If it should, give `berth ui --allow-host`.\n"


def _name(host: str) -> str | None:
    """Without its port or brackets, and in lower case."""
    try:
        return urlsplit(f"//{host}").hostname
    except ValueError:
        return None


class Guard:
    """There is no login, so a foreign site must not read pages by pointing its own name here."""

    def __init__(self, app: ASGIApp, hosts: Iterable[str]) -> None:
        self._app = app
        hosts = (f"[{h}]" if h.count(":") > 1 and "[" not in h else h for h in hosts)  # bare IPv6
        self._names = {*LOOPBACK, *filter(None, map(_name, hosts))}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_limited(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(HEADERS)
            await send(message)

        app = self._app
        if scope["type"] == "http":
            reached_at = (scope.get("server") or [""])[0]
            if _name(Headers(scope=scope).get("host", "")) not in {*self._names, reached_at}:
                app = PlainTextResponse(REFUSAL, 400)
        await app(scope, receive, send_limited)
