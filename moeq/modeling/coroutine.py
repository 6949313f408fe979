"""A call that can be paused from deep inside, which a generator cannot: transformers' forward is not ours to change."""

import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

_running = threading.local()


class _Closed(BaseException):
    """Unwinds a paused call."""


class Coroutine:
    """Runs `function` on a thread of its own, and only while the caller of `resume` waits."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self._replies: SimpleQueue[Any] = SimpleQueue()
        self._requests: SimpleQueue[Any] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, args=(function,), name="moeq-coroutine", daemon=True)

    def resume(self, reply: Any = None) -> Any:
        """Go on until the next `pause`, and give its request; at the end, the function's result."""
        if self._thread.ident is None:
            self._thread.start()
        else:
            self._replies.put(reply)
        request = self._requests.get()
        if isinstance(request, BaseException):
            raise request
        return request

    def close(self) -> None:
        if self._thread.is_alive():
            self._replies.put(_Closed())
            self._thread.join()

    def _run(self, function: Callable[[], Any]) -> None:
        _running.coroutine = self
        try:
            self._requests.put(function())
        except _Closed:
            pass
        except BaseException as error:
            self._requests.put(error)


def pause(request: Any) -> Any:
    """Inside a coroutine: hand `request` to the caller of `resume`, and return the reply to it."""
    coroutine: Coroutine = _running.coroutine
    coroutine._requests.put(request)
    del request  # it may be large, and is the caller's now
    reply = coroutine._replies.get()
    if isinstance(reply, _Closed):
        raise reply
    return reply
