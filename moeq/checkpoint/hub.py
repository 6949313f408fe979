"""Requests to the Hugging Face Hub.

The huggingface_hub client does the retrying. moeq adds time limits, and puts the failures into words.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote

from moeq.errors import MoeqError

FIRST_CONTACT_SECONDS = 10
"""The time that the Hub has to answer a run's first request, after which it counts as unreachable."""
SILENCE_SECONDS = 15
"""The time for which a later request to the Hub may go unanswered, before it is tried again."""
MAX_MESSAGE_LENGTH = 400


class HubError(MoeqError):
    """An error for a request that the Hub refused, or did not answer."""

    code = "hub_error"


def parse_address(text: str) -> tuple[str, str | None] | None:
    """Return the Hub id and the revision in `owner/name@REVISION`, an hf:// address or a model's web address."""
    from huggingface_hub import parse_hf_uri

    text = text.strip()
    if "://" not in text and not text.startswith(("/", "huggingface.co/", "hf.co/")):
        hub_id, at, revision = text.partition("@")
        text = f"hf://{hub_id}{at}{quote(revision, safe='%')}"  # a branch's name may hold a slash
    try:
        address = parse_hf_uri(text)
    except ValueError:
        return None
    if address.type != "model" or address.path_in_repo:
        return None
    return address.id, address.revision


def list_files(hub_id: str, revision: str | None) -> list[str]:
    """Return the names of a model repository's files.

    A busy Hub is waited for, and one that cannot be reached is not. `HfApi.model_info` would wait for neither.
    """
    from huggingface_hub import constants
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff

    url = f"{constants.ENDPOINT}/api/models/{hub_id}"
    if revision:
        url += f"/revision/{quote(revision, safe='')}"
    headers = build_hf_headers()
    response = http_backoff("GET", url, headers=headers, timeout=FIRST_CONTACT_SECONDS, retry_on_exceptions=())
    hf_raise_for_status(response)
    return [sibling["rfilename"] for sibling in response.json().get("siblings") or ()]


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Give a time limit to the client's requests that have none, such as its listing of a repository."""
    from huggingface_hub.utils import get_session, httpx

    def limit(request: httpx.Request) -> None:
        if request.extensions["timeout"]["read"] is None:
            request.extensions["timeout"] = httpx.Timeout(seconds).as_dict()

    hooks = get_session().event_hooks["request"]
    hooks.append(limit)
    try:
        yield
    finally:
        hooks.remove(limit)


def client_errors() -> tuple[type[Exception], ...]:
    """Return the exception types that the Hub client raises for a failed request.

    hf_xet raises RuntimeError, and an answer that is not JSON raises ValueError.
    """
    from huggingface_hub.utils import httpx

    return OSError, RuntimeError, ValueError, httpx.HTTPError, httpx.InvalidURL


@contextmanager
def hub_errors(hub_id: str, file: str | None = None) -> Iterator[None]:
    """Give the Hub requests in a `with` block a time limit, and raise their failure as a HubError with a way out."""
    from huggingface_hub import errors

    advice = {
        errors.GatedRepoError: f"{hub_id} is gated. Accept its terms on its Hub page, then run `hf auth login`.",
        errors.RevisionNotFoundError: "Give a branch, tag or commit that it has.",
        errors.RepositoryNotFoundError: "Check the spelling; for a private model, run `hf auth login`.",
    }
    try:
        with time_limit(SILENCE_SECONDS):
            yield
    except client_errors() as error:
        what = f"{file} of {hub_id}" if file else f"{hub_id} is not a folder, and it"
        usual = "Check the id, your access and the network, or download it and give the folder."
        way_out = next((text for kind, text in advice.items() if isinstance(error, kind)), usual)
        raise HubError(f"{what} could not be fetched from the Hub: {explain(error)}. {way_out}") from None


def explain(error: BaseException) -> str:
    """Return the message of a failed Hub request on one line, with no secret in it and no final stop."""
    from huggingface_hub import get_token

    causes = list(_causes(error))
    if (response := _response_of(error)) is not None:
        server_messages = (getattr(cause, "server_message", None) for cause in causes)
        said = next(filter(None, server_messages), response.reason_phrase)
        text = f"HTTP {response.status_code}: {said}"
    else:
        text = str(causes[-1]) or type(causes[-1]).__name__
    if token := get_token():
        text = text.replace(token, "***")
    text = re.sub(r"(?<=Bearer )\S+|\bhf_[A-Za-z0-9]{20,}", "***", text)
    text = re.sub(r"(https?://)(?:[^\s/]*@)?([^\s?)]*)(?:\?[^\s)]*)?", r"\1\2", text)  # passwords and signatures
    one_line = " ".join(text.split())
    printable = "".join(filter(str.isprintable, one_line))
    return printable[:MAX_MESSAGE_LENGTH].rstrip(".")


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield an exception, and then each one that it was raised from."""
    while error is not None:
        yield error
        error = error.__cause__


def _response_of(error: BaseException) -> Any:
    """Return the HTTP response that an exception or one of its causes carries, or None if none does."""
    responses = (getattr(cause, "response", None) for cause in _causes(error))
    return next((response for response in responses if response is not None), None)


def status_of(error: BaseException) -> int:
    """Return the HTTP status of a failed request, or 0 if no answer came."""
    if (response := _response_of(error)) is not None:
        return int(response.status_code)
    match = re.search(r"HTTP status \w+ error \((\d{3})", " ".join(map(str, _causes(error))))  # hf_xet gives only text
    return int(match[1]) if match else 0
