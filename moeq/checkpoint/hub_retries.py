"""Which failed requests to the Hub are worth another try, and how long to wait before it."""

import json
import logging

import tenacity
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import httpx, parse_ratelimit_headers

from moeq.checkpoint.hub import status_of

log = logging.getLogger("moeq")

ATTEMPTS = 7
LONGEST_WAIT_SECONDS = 600
"""The longest wait before a retry, whatever the server asks for."""


def is_transient(error: BaseException) -> bool:
    """Return whether a request failed because the server was busy or the connection broke."""
    if isinstance(error, HfHubHTTPError):
        return status_of(error) in (408, 429) or status_of(error) >= 500
    # The client parses the answer to its card check before it looks at the status, so an error page is a JSON error.
    return isinstance(error, httpx.ReadError | httpx.WriteError | httpx.RemoteProtocolError | json.JSONDecodeError)


def _wait_seconds(attempt: tenacity.RetryCallState) -> float:
    """Return the wait before the next try: what the server asks for, or else 1 s, doubled at each failure."""
    error = attempt.outcome.exception() if attempt.outcome else None
    if isinstance(error, HfHubHTTPError) and (asked := _asked_seconds(error.response.headers)):
        return min(asked, LONGEST_WAIT_SECONDS)
    return 2 ** (attempt.attempt_number - 1)


def _asked_seconds(headers: httpx.Headers) -> int:
    """Return the wait that the server asks for, or 0. The Hub says it in `RateLimit`, a gateway in `Retry-After`."""
    limit = parse_ratelimit_headers(headers)
    if limit and limit.remaining == 0:
        return limit.reset_in_seconds
    asked = headers.get("Retry-After", "")
    return int(asked) if asked.isdecimal() else 0


RETRYING = tenacity.Retrying(
    retry=tenacity.retry_if_exception(is_transient),
    wait=_wait_seconds,
    stop=tenacity.stop_after_attempt(ATTEMPTS),
    before_sleep=lambda attempt: log.warning("The Hub failed. Trying again in %d s.", attempt.upcoming_sleep),
    reraise=True,
)
"""The policy for requests that the client does not retry by itself."""
