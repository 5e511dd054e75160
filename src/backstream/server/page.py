"""The chat page, and the built files that it shares with widgets on other sites."""

import gzip
import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from html import escape
from pathlib import Path
from typing import Literal
from urllib.parse import urlsplit

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import BaseRoute, Route

from backstream.errors import ConfigError

# Stated here because `mimetypes` reads the system's tables, and a browser refuses a module
# that is served under the wrong type.
_MEDIA_TYPES = {
    ".js": "text/javascript",
    ".css": "text/css",
    ".svg": "image/svg+xml",
    ".txt": "text/plain",
}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; font-src 'self'; "
    "img-src 'self' blob:; connect-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'self'"
)


@dataclass(frozen=True)
class Page:
    """What the page at `/` says. All of it is public, since the page needs no `auth`."""

    title: str = "Assistant"
    greeting: str = "How can I help?"
    suggestions: Sequence[str] = ()
    notice: str = ""  # One line, in a banner above the conversation.
    scripts: Sequence[str] = ()  # Same-origin modules, run after the element is defined.
    styles: Sequence[str] = ()  # Same-origin style sheets.
    words: Mapping[str, str] = field(default_factory=dict)
    lang: str = "en"
    dir: Literal["ltr", "rtl"] = "ltr"

    def __post_init__(self) -> None:
        for name in ("suggestions", "scripts", "styles"):
            if isinstance(getattr(self, name), str):
                raise ConfigError(f"Page.{name} must be a list of strings, not one string.")
        for url in (*self.scripts, *self.styles):
            if any(urlsplit(url)[:2]):
                raise ConfigError(
                    f"The page loads files from its own origin only: give a path, not {url!r}."
                )


def routes(page: Page) -> list[BaseRoute]:
    """`/` and `/static/...`. The page's links are relative, so any mount prefix works."""
    index = _File(
        _html(page).encode(),
        "text/html",
        {"Content-Security-Policy": _POLICY, "Referrer-Policy": "same-origin"},
    )

    async def get_index(request: Request) -> Response:
        return index.respond(request)

    async def get_static(request: Request) -> Response:
        if file := _static().get(request.path_params["name"]):
            return file.respond(request)
        return JSONResponse({"code": "not_found", "message": "There is no such file."}, 404)

    return [Route("/", get_index), Route("/static/{name}", get_static)]


class _File:
    """Compressed once, since anyone may ask for it."""

    def __init__(self, body: bytes, media_type: str, headers: Mapping[str, str]) -> None:
        self._body = body
        self._gzipped = gzip.compress(body, mtime=0)
        self._media_type = media_type
        self._tag = f'"{hashlib.sha256(body).hexdigest()[:32]}"'
        self._headers = {
            "ETag": f"W/{self._tag}",
            "Cache-Control": "no-cache",  # The names are fixed, so an upgrade must be noticed.
            "Vary": "Accept-Encoding",
            "X-Content-Type-Options": "nosniff",
            **headers,
        }

    def respond(self, request: Request) -> Response:
        if self._tag in request.headers.get("if-none-match", ""):
            return Response(None, 304, self._headers)
        if "gzip" in request.headers.get("accept-encoding", ""):
            headers = {**self._headers, "Content-Encoding": "gzip"}
            return Response(self._gzipped, 200, headers, self._media_type)
        return Response(self._body, 200, self._headers, self._media_type)


@cache
def _static() -> dict[str, _File]:
    # A module script from another origin loads only with CORS.
    headers = {"Access-Control-Allow-Origin": "*", "Cross-Origin-Resource-Policy": "cross-origin"}
    return {
        path.name: _File(path.read_bytes(), _MEDIA_TYPES[path.suffix], headers)
        for path in Path(__file__).with_name("static").iterdir()
        if path.suffix in _MEDIA_TYPES
    }


def _html(page: Page) -> str:
    attributes = {
        "heading": page.title,
        "greeting": page.greeting,
        "notice": page.notice,
        "suggestions": json.dumps(list(page.suggestions)),
        "words": json.dumps(dict(page.words)),
    }
    styles = ("static/page.css", *page.styles)
    scripts = ("static/backstream.js", *page.scripts)
    return f"""<!doctype html>
<html lang="{escape(page.lang)}" dir="{escape(page.dir)}">
<meta charset="utf-8">
<meta name="viewport"
  content="width=device-width, initial-scale=1, interactive-widget=resizes-content">
<title>{escape(page.title)}</title>
<link rel="icon" href="static/icon.svg">
{"".join(f'<link rel="stylesheet" href="{escape(url)}">' for url in styles)}
{"".join(f'<script type="module" src="{escape(url)}"></script>' for url in scripts)}
<main>
<backstream-chat routed {" ".join(f'{k}="{escape(v)}"' for k, v in attributes.items())}>
</backstream-chat>
</main>
</html>
"""
