"""Who may come in: the page's origin, the user's identity, and each user's share."""

import base64
import contextlib
import ipaddress
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import Literal
from urllib.parse import urlsplit

from starlette.exceptions import HTTPException, WebSocketException
from starlette.requests import HTTPConnection

from backstream import threads
from backstream.conversation.hooks import within
from backstream.conversation.host import Slots
from backstream.conversation.service import is_user
from backstream.errors import ConfigError, Refused
from backstream.limits import Limits

log = logging.getLogger(__name__)

Auth = Callable[[HTTPConnection], str | Awaitable[str | None] | None] | Literal["local"]

_FORWARDING = (
    "forwarded",
    "x-forwarded-",
    "via",
    "x-real-ip",
    "cf-connecting-ip",
    "true-client-ip",
)
_BEARER = "bearer."


class Gate:
    def __init__(self, auth: Auth, origins: Iterable[str], limits: Limits) -> None:
        if auth != "local" and not callable(auth):
            raise ConfigError('auth= must be a function that returns a user id, or "local".')
        if callable(auth):
            threads.check_arguments("auth=", auth, "connection")
        self.one_user = auth == "local"
        self.origins = [
            _origin(each) for each in ([origins] if isinstance(origins, str) else origins)
        ]
        self._auth = auth
        self.limits = limits
        self._connections = Slots()
        self._minute = 0
        self._spent = Counter[tuple[str, str]]()

    async def admit(self, connection: HTTPConnection) -> str:
        """The user's id. Raises `Refused`."""
        origin = connection.headers.get("origin")
        if origin is not None and origin not in self.origins and not _is_own(origin, connection):
            log.warning(
                "Refused a page on %r. List it in origins=, or have the proxy pass on Host.", origin
            )
            raise Refused("forbidden", "This site may not use the chat.")
        return await self._identify(connection)

    async def recheck(self, connection: HTTPConnection, user: str) -> None:
        """Raises `Refused` unless `auth` still names this user."""
        if await self._identify(connection) != user:
            raise Refused("unauthorized", "Please sign in again.")

    async def _identify(self, connection: HTTPConnection) -> str:
        """Ask `auth`. Raises `Refused`."""
        if self._auth == "local":
            if not _is_local(connection):
                raise Refused("unauthorized", "This chat answers only on the machine that runs it.")
            return "local"
        user: object = None
        try:
            user = await within(self.limits.hook_timeout_s, self._auth, _with_token(connection))
        except (HTTPException, WebSocketException):
            pass
        except Exception:
            log.exception("auth failed, so the request is refused")
        if isinstance(user, str) and is_user(user):
            return str.__str__(user)
        if user:
            log.error("auth must return a string of 1 to 512 characters, not this %s", type(user))
        raise Refused("unauthorized", "Please sign in.")

    def spend(self, user: str, what: Literal["connects", "commands", "uploads"]) -> None:
        """Count one against the user's allowance for this minute. Raises `Refused`."""
        if self.one_user:
            return
        if self._minute != (minute := int(time.monotonic() // 60)):
            self._minute, self._spent = minute, Counter()
        self._spent[user, what] += 1
        if self._spent[user, what] > getattr(self.limits, f"max_{what}_per_minute"):
            raise Refused("rate_limited", "That is too much at once. Please wait a minute.")

    @contextlib.contextmanager
    def hold(self, user: str) -> Iterator[None]:
        """Count a socket or a request for as long as it lasts. Raises `Refused`."""
        self.spend(user, "connects")
        shares = self._connections.shares(
            "connections",
            None if self.one_user else user,
            self.limits.max_connections,
            self.limits.max_connections_per_user,
        )
        if not self._connections.has_room(shares):
            raise Refused("rate_limited", "Too many chats are open. Please close some.")
        release = self._connections.take(shares)
        try:
            yield
        finally:
            release()


def _origin(text: str) -> str:
    """An origin as a browser spells it."""
    parts = urlsplit(text.strip().lower())
    if not (parts.scheme and parts.netloc) or parts.path.strip("/") or "*" in text:
        raise ConfigError(f"origins= takes sites such as 'https://shop.example', not {text!r}.")
    default = {"http": ":80", "https": ":443"}.get(parts.scheme, "")
    return f"{parts.scheme}://{parts.netloc.removesuffix(default)}"


def _is_own(origin: str, connection: HTTPConnection) -> bool:
    # Where a parent app's CORS allows it, a page can set X-Forwarded-Host, but never this.
    if connection.headers.get("sec-fetch-site", "same-origin") != "same-origin":
        return False
    # Behind a proxy, a plain request may be an https page's.
    hosts = [connection.headers.get(name, "").lower() for name in ("host", "x-forwarded-host")]
    secure = connection.scope.get("scheme") in ("https", "wss")
    ports = {"https": ":443"} if secure else {"https": ":443", "http": ":80"}
    return any(
        host and origin == f"{scheme}://{host.removesuffix(port)}"
        for host in hosts
        for scheme, port in ports.items()
    )


def _is_local(connection: HTTPConnection) -> bool:
    """A proxy's requests, and those of a site whose name points here, come from loopback too."""
    if connection.client is None or any(
        name.startswith(_FORWARDING) for name in connection.headers
    ):
        return False
    try:
        host = urlsplit(f"//{connection.headers.get('host', '')}").hostname or ""
        return _is_loopback(connection.client.host) and (host == "localhost" or _is_loopback(host))
    except ValueError:
        return False


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback


def _with_token(connection: HTTPConnection) -> HTTPConnection:
    """A new one each time, so that a later check sees nothing that an earlier one cached."""
    scope = connection.scope
    for protocol in scope.get("subprotocols", ()):
        if protocol.startswith(_BEARER):
            try:
                token = base64.urlsafe_b64decode(f"{protocol.removeprefix(_BEARER)}==")
            except ValueError:
                raise HTTPException(401) from None
            others = [header for header in scope["headers"] if header[0] != b"authorization"]
            scope = {**scope, "headers": [*others, (b"authorization", b"Bearer " + token)]}
    return HTTPConnection(scope)
