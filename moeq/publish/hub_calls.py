"""How an upload calls the Hub client: time limits, retries and the wording of failures."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager

import tenacity
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import httpx, parse_ratelimit_headers

from moeq.checkpoint.hub import client_errors, explain, status_of, time_limit
from moeq.errors import MoeqError, RunError

log = logging.getLogger("moeq")

ANSWER_SECONDS = 120
"""The time for which a request of an upload may go unanswered."""
LONGEST_WAIT_SECONDS = 600
"""The longest wait before a retry, whatever the server asks for."""
QUOTA_NOTE = "A free account has 100 GB of private storage."
ADVICE = {
    401: "Run `hf auth login`, or set HF_TOKEN, with a token that may write to it.",
    403: "Use a token that may write to it, or choose another repository.",
}
"""The way out of a refused request, by its HTTP status."""
TRANSFER_ADVICE = ADVICE | {
    403: f"The token may write here, so check the owner's storage quota, and free some or buy more. {QUOTA_NOTE}",
}
"""The way out of a refused request once the token is known to have write access, by its HTTP status."""


def _is_transient(error: BaseException) -> bool:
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


retried = tenacity.retry(
    retry=tenacity.retry_if_exception(_is_transient),
    wait=_wait_seconds,
    stop=tenacity.stop_after_attempt(7),
    before_sleep=lambda attempt: log.warning("The Hub failed. Trying again in %d s.", attempt.upcoming_sleep),
    reraise=True,
)
"""A decorator that retries a Hub call which the client tries only once, such as `create_commit`.

The client retries listings, downloads and transfers by itself.
"""


@contextmanager
def hub_call(action: str, transferring: bool = False) -> Iterator[None]:
    """Give the client's requests a time limit, and raise a failure as "Cannot `action`", with the way out."""
    try:
        with time_limit(ANSWER_SECONDS):
            yield
    except client_errors() as error:
        cause = f"Cannot {action}: {explain(error)}."
        if not transferring:
            raise MoeqError(f"{cause} {ADVICE.get(status_of(error), '')}".strip()) from None
        advice = TRANSFER_ADVICE.get(status_of(error), "")
        resume = "Run the same command again: shards that arrived are not sent twice."
        raise RunError(" ".join(filter(None, [cause, advice, resume]))) from None


@contextmanager
def optional_check() -> Iterator[None]:
    """Skip an early check that the server, a mirror say, does not offer. The transfer makes it anyway."""
    try:
        yield
    except HfHubHTTPError as error:
        if status_of(error) != 404:
            raise
