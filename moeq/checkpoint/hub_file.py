"""One file on the Hub, read by byte ranges. Bytes count only if the answer is exactly the range that was asked for."""

from concurrent.futures import CancelledError
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus
from threading import Event, Lock

import tenacity
from huggingface_hub import constants, hf_hub_url
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status, httpx

from moeq.checkpoint import hub
from moeq.checkpoint.hub_retries import RETRYING, is_transient
from moeq.errors import RunError

EXPIRED = {HTTPStatus.BAD_REQUEST, HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.GONE}
"""The statuses with which storage hosts refuse a signed URL whose time is up."""


class BadAnswer(OSError):
    """An error for an answer that does not hold the bytes that were asked for. Another try may get them."""


@dataclass(frozen=True)
class Link:
    """Where the Hub says that a file's bytes are."""

    url: httpx.URL
    on_the_hub: bool
    """Whether the URL is on the Hub's own host, which alone gets the token."""
    etag: str
    """The file's digest, by which the Hub cache names it."""


class HubFile:
    """A file of one commit of a Hub repository. Many threads may read it at once."""

    def __init__(self, hub_id: str, commit: str, name: str, size: int) -> None:
        self.hub_id, self.name, self.size = hub_id, name, size
        self.honours_ranges = True
        """Whether the server has never sent the whole file in place of a part."""
        self._url = hf_hub_url(hub_id, name, revision=commit)
        self._link: Link | None = None
        self._lock = Lock()

    def etag(self) -> str:
        """Return the name that the file has, or would have, among the Hub cache's blobs."""
        return _retrying(Event())(self._resolve).etag

    def read_start(self, offset: int, length: int) -> bytes:
        """Return bytes near the file's start, also from a server that ignores ranges. It raises the client's errors."""
        data = memoryview(bytearray(offset + length))
        if length:  # HTTP has no empty range
            _retrying(stop := Event())(self._request, 0, data, stop)
        return bytes(data[offset:])

    def read_into(self, offset: int, data: memoryview, stop: Event) -> None:
        """Fill `data` with the file's bytes from `offset` on. Setting `stop` cancels the read."""
        try:
            _retrying(stop)(self._request, offset, data, stop)
        except hub.client_errors() as error:
            raise RunError(
                f"{self.name} of {self.hub_id} could not be streamed: {hub.explain(error)}. Mend that, then run the "
                "same command: a quantize or convert resumes. --no-stream downloads the model instead."
            ) from None

    def _resolve(self) -> Link:
        """Return the file's link. It is kept until it fails, since the Hub limits how often one may ask."""
        with self._lock:
            if self._link is None:
                response = get_session().head(
                    self._url, headers=build_hf_headers(), follow_redirects=False, timeout=_timeout()
                )
                hf_raise_for_status(response)
                asked, url = response.request.url, (response.next_request or response.request).url
                etag = response.headers.get("X-Linked-Etag") or response.headers.get("ETag", "")
                self._link = Link(url, (url.scheme, url.netloc) == (asked.scheme, asked.netloc), etag.strip('"'))
            return self._link

    def _request(self, offset: int, data: memoryview, stop: Event) -> None:
        """Try once to fill `data`. If the link redirects again, httpx keeps the token from any other host."""
        link, last = self._resolve(), offset + len(data) - 1
        headers = build_hf_headers(token=None if link.on_the_hub else False)
        headers |= {"Range": f"bytes={offset}-{last}", "Accept-Encoding": "identity"}
        with get_session().stream("GET", link.url, headers=headers, timeout=_timeout()) as response:
            if response.status_code in EXPIRED and link.url != self._url:
                self._link = None
                raise BadAnswer(f"{link.url.host} refused the Hub's link to it with HTTP {response.status_code}")
            hf_raise_for_status(response)
            self._check_range(response, offset, last)
            _receive(response, data, stop)

    def _check_range(self, response: httpx.Response, first: int, last: int) -> None:
        """Refuse an answer whose body does not begin with the bytes from `first` to `last` of this very file."""
        if response.status_code == HTTPStatus.PARTIAL_CONTENT:
            asked, given = f"bytes {first}-{last}/{self.size}", response.headers.get("Content-Range")
            if given != asked:
                raise BadAnswer(f"the server sent {given} for {asked}")
            return
        if last - first + 1 < self.size:
            self.honours_ranges = False
        if first > 0:
            raise BadAnswer("the server ignores byte ranges")
        if (length := response.headers.get("Content-Length", str(self.size))) != str(self.size):
            raise BadAnswer(f"the server sent {length} bytes for a file of {self.size}")


def _receive(response: httpx.Response, data: memoryview, stop: Event) -> None:
    """Fill `data` from an answer's body. Only a whole file may go on past its end."""
    received = 0
    for chunk in response.iter_bytes():
        if stop.is_set():
            raise CancelledError
        wanted = chunk[: len(data) - received]
        data[received : received + len(wanted)] = wanted
        received += len(chunk)
        if received > len(data):
            if response.status_code != HTTPStatus.PARTIAL_CONTENT:
                return
            raise BadAnswer(f"the server sent more than the {len(data):,} bytes that were asked for")
    if received < len(data):
        raise BadAnswer(f"the server sent {received:,} of {len(data):,} bytes")


def _timeout() -> float:
    """Return the time for which a request may go unanswered. A slow mirror's user sets HF_HUB_DOWNLOAD_TIMEOUT."""
    return max(hub.SILENCE_SECONDS, constants.HF_HUB_DOWNLOAD_TIMEOUT)


def _retrying(stop: Event) -> tenacity.Retrying:
    """Return the policy for a read, which also waits out a network that is down, until `stop` is set."""
    retry = tenacity.retry_if_exception(is_transient)
    also = tenacity.retry_if_exception_type((BadAnswer, httpx.NetworkError, httpx.TimeoutException))
    return RETRYING.copy(retry=retry | also, sleep=partial(_pause, stop))


def _pause(stop: Event, seconds: float) -> None:
    if stop.wait(seconds):
        raise CancelledError
