"""What reading from the Hub and writing to it share: which failures pass, how to wait them out, how to word them."""

import json
import logging
import re
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

T = TypeVar("T")

log = logging.getLogger("moeq")

TIMEOUT_SECONDS = 120
FIRST_CONTACT_SECONDS = 10
WAITS = (1, 2, 4, 8, 16, 32)
LONGEST_WAIT = 600
LONGEST_MESSAGE = 400


def retrying(request: Callable[[], T], reached: bool = True) -> T:
    """Waits out 408, 429 and 5xx and, once the Hub has been `reached`, a lost connection too."""
    for usual in WAITS:
        try:
            return request()
        except Exception as error:
            if not is_transient(error) or not (reached or status_of(error)):
                raise
            wait = min(max(usual, _asked_wait(error)), LONGEST_WAIT)
            log.warning("The Hub failed (%s). Trying again in %d s.", explain(error), wait)
        time.sleep(wait)
    return request()


def is_transient(error: BaseException) -> bool:
    from huggingface_hub.errors import OfflineModeIsEnabled
    from huggingface_hub.utils import httpx

    if status := status_of(error):
        return status in (408, 429) or status >= 500
    lost = (httpx.NetworkError, httpx.TimeoutException, httpx.RemoteProtocolError, ConnectionError, TimeoutError)
    # The client parses its card check as JSON before it looks at the status, so a gateway's error page ends that way.
    kinds, causes = (*lost, json.JSONDecodeError), list(_causes(error))
    return any(isinstance(one, kinds) for one in causes) and not isinstance(causes[-1], OfflineModeIsEnabled)


def status_of(error: BaseException) -> int | None:
    if (response := _response_of(error)) is not None:
        return int(response.status_code)
    match = re.search(r"HTTP status \w+ error \((\d{3})", str(error))  # hf_xet's errors are only text
    return int(match[1]) if match else None


def explain(error: BaseException) -> str:
    """One line with no final stop, in the server's own words where it gave any, and with no secret in it."""
    from huggingface_hub import get_token

    causes = list(_causes(error))
    if (response := _response_of(error)) is not None:
        said = next(filter(None, (getattr(one, "server_message", None) for one in causes)), response.reason_phrase)
        text = f"HTTP {response.status_code}: {said}"
    else:
        text = str(causes[-1]) or type(causes[-1]).__name__
    if token := get_token():
        text = text.replace(token, "***")
    text = re.sub(r"(?<=Bearer )\S+|\bhf_[A-Za-z0-9]{20,}", "***", text)
    text = re.sub(r"(https?://)(?:[^\s/]*@)?([^\s?)]*)(?:\?[^\s)]*)?", r"\1\2", text)  # passwords and signatures
    return "".join(filter(str.isprintable, " ".join(text.split())))[:LONGEST_MESSAGE].rstrip(".")


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _response_of(error: BaseException) -> Any:
    responses = (getattr(one, "response", None) for one in _causes(error))
    return next((response for response in responses if response is not None), None)


def _asked_wait(error: BaseException) -> int:
    """From `Retry-After`, or from the Hub's `RateLimit` once nothing of the limit remains."""
    headers = getattr(_response_of(error), "headers", {})
    match = re.fullmatch(r"(\d{1,9})", headers.get("Retry-After", ""))
    match = match or re.search(r"\br=0; *t=(\d{1,9})", headers.get("RateLimit", ""))
    return int(match[1]) if match else 0
