"""How an upload calls the Hub client: time limits, retries and the wording of failures."""

from collections.abc import Iterator
from contextlib import contextmanager

from huggingface_hub.errors import HfHubHTTPError

from moeq.checkpoint.hub import client_errors, explain, status_of, time_limit
from moeq.checkpoint.hub_retries import RETRYING
from moeq.errors import MoeqError, RunError

ANSWER_SECONDS = 120
"""The time for which a request of an upload may go unanswered."""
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


retried = RETRYING.wraps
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
