"""Lets a request in only from someone who has the token, and never from another web page."""

import secrets
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass

from fastapi import Request, Response
from fastapi.responses import PlainTextResponse

from fedprompt.common.wire.kits import ip_address

_READING = ("GET", "HEAD")
_MOST_FORM_BYTES = 64 * 1024
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; img-src 'self' data:; style-src 'unsafe-inline'; script-src 'self'; "
        "connect-src 'self'; form-action 'self'; frame-ancestors 'none'; base-uri 'none'"
    ),
    # With "no-referrer", a browser would send "Origin: null" with our own forms.
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


@dataclass(frozen=True)
class Guard:
    token: str
    port: int
    # The names of this machine, in lower case. Under any other, a page could pose as the console.
    host_names: Collection[str]

    async def __call__(
        self, request: Request, call_next: Callable[[Request], Awaitable[Response]]
    ) -> Response:
        if refusal := self._why_refused(request):
            response: Response = PlainTextResponse(refusal, 403)
        else:
            response = await call_next(request)
            is_tls = request.scope["scheme"] == "https"
            response.set_cookie(self._cookie, self.token, secure=is_tls, httponly=True)
        for name, value in _HEADERS.items():
            response.headers.setdefault(name, value)
        return response

    @property
    def _cookie(self) -> str:
        """A browser shares cookies between ports, and one machine may serve several consoles."""
        return f"fedprompt-console-{self.port}"

    def _why_refused(self, request: Request) -> str | None:
        host, origin = request.headers.get("host", ""), request.headers.get("origin")
        name = (host if host.endswith("]") else host.rsplit(":", 1)[0]).strip("[]").lower()
        if name not in self.host_names and not ip_address(name):
            return "This console does not answer under that name. Use the address that it printed."
        if origin not in (None, f"{request.scope['scheme']}://{host}"):
            return "This request came from another web page, so nothing was done."
        tokens = [request.query_params.get("token", "")]
        # A browser adds the cookie by itself, so it proves nothing unless the origin is known.
        if request.method in _READING or origin:
            tokens.append(request.cookies.get(self._cookie, ""))
        if not any(secrets.compare_digest(each.encode(), self.token.encode()) for each in tokens):
            return (
                "Open the console with the address that it printed when it started, including "
                "the token. Whoever started it can give you that address."
            )
        if int(request.headers.get("content-length", 0)) > _MOST_FORM_BYTES:
            return f"This form is over {_MOST_FORM_BYTES // 1024} kB, so nothing was done."
        return None
