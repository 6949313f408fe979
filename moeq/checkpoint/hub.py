"""Requests to the Hugging Face Hub. The client does the retrying; moeq adds time limits, and words the failures."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote

from moeq.errors import MoeqError

FIRST_CONTACT_SECONDS = 10
SILENCE_SECONDS = 15
"""How long a request may go unanswered. The client makes it six times."""
LONGEST_MESSAGE = 400


class HubError(MoeqError):
    """The Hub refused a request, or did not answer it."""


def list_files(hub_id: str, revision: str | None) -> list[str]:
    """Returns the names of a repository's files. A busy Hub is waited for, and one that cannot be reached is not."""
    from huggingface_hub import constants
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff

    url = f"{constants.ENDPOINT}/api/models/{hub_id}"
    if revision:
        url += f"/revision/{quote(revision, safe='')}"
    headers = build_hf_headers()
    response = http_backoff("GET", url, headers=headers, timeout=FIRST_CONTACT_SECONDS, retry_on_exceptions=())
    hf_raise_for_status(response)
    return [sibling["rfilename"] for sibling in response.json().get("siblings") or ()]


def read_range(url: str, offset: int, length: int) -> bytes:
    """Returns some bytes of a file on the Hub, also through a mirror that ignores the range and sends it all."""
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_stream_backoff

    if not length:  # which no range can say
        return b""
    headers = build_hf_headers() | {"Range": f"bytes={offset}-{offset + length - 1}", "Accept-Encoding": "identity"}
    with http_stream_backoff("GET", url, headers=headers, timeout=SILENCE_SECONDS) as response:
        hf_raise_for_status(response)
        if response.status_code == 206:
            return response.read()
        data = bytearray()
        for chunk in response.iter_bytes():
            data += chunk
            if len(data) >= offset + length:
                break
    return bytes(data[offset : offset + length])


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Gives a time limit to the client's requests that have none, such as its listing of a repository."""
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
    """Returns what the client raises for a failed request: hf_xet raises RuntimeError, and bad JSON is a ValueError."""
    from huggingface_hub.utils import httpx

    return OSError, RuntimeError, ValueError, httpx.HTTPError, httpx.InvalidURL


@contextmanager
def hub_errors(hub_id: str, file: str | None = None) -> Iterator[None]:
    """Limits the time of the requests inside, and turns their failure into a HubError that gives the way out."""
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
    """Returns the server's or the client's message on one line, with no secret in it and no final stop."""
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


def status_of(error: BaseException) -> int:
    """Returns the HTTP status of a failed request, or 0 if no answer came."""
    if (response := _response_of(error)) is not None:
        return int(response.status_code)
    match = re.search(r"HTTP status \w+ error \((\d{3})", " ".join(map(str, _causes(error))))  # hf_xet gives only text
    return int(match[1]) if match else 0
