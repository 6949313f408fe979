"""A second server on 127.0.0.1 for the stand-in Hub: the storage host that its signed links to large files lead to."""

import threading
from contextlib import contextmanager
from http.server import ThreadingHTTPServer

from tests.support.stand_in_http import Handler, Refusal


class StandInStorage:
    """It serves the Hub's files at links that can expire. `spoil` makes its next answers wrong."""

    def __init__(self, hub, url):
        self.hub, self.url = hub, url
        self.requests, self._faults, self._signature = [], [], 0
        self._lock = threading.Lock()
        self.expire_links()

    def expire_links(self):
        self._signature += 1
        self.hub.storage_url = f"{self.url}/signature-{self._signature}"

    def spoil(self, fault, times=1, skip=0):
        """`fault` takes the right status, body and headers, and returns others, or None to hang up."""
        self._faults += [None] * skip + [fault] * times

    @property
    def sent(self):
        return sum(request.answered for request in self.requests)

    def answer(self, request):
        with self._lock:
            self.requests.append(request)
            _, signature, _, commit, digest = request.path.split("/")
            if signature != f"signature-{self._signature}":
                return Refusal(403, "Request has expired").answer
            answer = self.hub.download(request, commit, digest)
            fault = self._faults.pop(0) if self._faults else None
            return fault(*answer) if fault else answer


@contextmanager
def stand_in_storage(hub):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.hub = StandInStorage(hub, f"http://127.0.0.1:{server.server_port}")
        hub.other_hosts.append(server.hub.url)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server.hub
        finally:
            server.shutdown()
