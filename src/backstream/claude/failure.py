"""Why a request failed, and what that allows next."""

import email.utils
import math
import re
import time
from collections.abc import Mapping
from typing import Any, Literal

from backstream import plain
from backstream.errors import BackstreamError

# transient: send it again. too_long, rejected: change the history. permanent: give up.
Kind = Literal["transient", "too_long", "rejected", "permanent"]

_STATUS_OF_TYPE = {
    "invalid_request_error": 400,
    "validationException": 400,
    "authentication_error": 401,
    "billing_error": 402,
    "permission_error": 403,
    "not_found_error": 404,
    "request_too_large": 413,
    "rate_limit_error": 429,
    "throttlingException": 429,
    "overloaded_error": 529,
}
_TOO_LONG = re.compile(r"(prompt|input) is too long|context (window|limit|size|length)", re.I)
_TOKENS = re.compile(r"(\d+) (?:tokens|bytes) > (\d+)")
_NOT_THE_HISTORY = re.compile(
    r"^`?(tools|tool_choice|system|model|max_tokens|temperature|top_[pk]|output_config)\b"
    r"|credit balance|usage limit"
)


class Failure(BackstreamError):
    """Its text may quote the request, so it is for logs and never for clients."""

    def __init__(
        self, kind: Kind, type: str, detail: str, *, status: int = 0, wait_s: float | None = None
    ) -> None:
        super().__init__(plain.clean(f"{type}: {detail[:2000]}"))
        self.kind = kind
        self.type = type
        self.wait_s = wait_s
        self.overloaded = status in (429, 503, 529)
        tokens = _TOKENS.search(detail)
        # The share of the request that would have fitted, if the API said.
        self.fits = int(tokens[2]) / max(int(tokens[1]), 1) if tokens else 1.0

    @classmethod
    def from_api(
        cls, body: Any, status: int = 200, headers: Mapping[str, str] | None = None
    ) -> "Failure":
        """Classify an error response, or an error event in a response whose status was 200."""
        headers = headers or {}
        error = body.get("error", body) if isinstance(body, dict) else body
        if not isinstance(error, dict):
            error = {"message": error}
        type, detail = str(error.get("type", f"http_{status}")), str(error.get("message"))
        if status == 200:
            status = _STATUS_OF_TYPE.get(type, 500)
        advice = headers.get("x-should-retry")
        kind: Kind = "permanent"
        if "enforced_spend_limit_reached" in str(error):
            pass
        elif advice == "true" or (
            advice != "false" and (status in (408, 409, 429) or status >= 500)
        ):
            kind = "transient"
        elif status == 413 or (status == 400 and _TOO_LONG.search(detail)):
            kind = "too_long"
        elif status in (400, 422) and not _NOT_THE_HISTORY.search(detail):
            kind = "rejected"
        return cls(kind, type, detail, status=status, wait_s=_wait_s(headers))


def _wait_s(headers: Mapping[str, str]) -> float | None:
    for name, scale in (("retry-after-ms", 0.001), ("retry-after", 1)):
        try:
            seconds = float(headers.get(name, "")) * scale
        except ValueError:
            date = email.utils.parsedate_tz(headers.get(name))
            seconds = email.utils.mktime_tz(date) - time.time() if date else math.nan
        if seconds >= 0:
            return seconds
    return None
