"""numba's compiler, with a cache on disk that can save time but never stop a run. Importing this imports numba."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys


class _OptionalCache(FunctionCache):
    """A cache for which a damaged entry is a miss, and a failed write is no error.

    numba renames its files into place without syncing them, so a power cut can leave them empty.
    """

    def load_overload(self, signature: Any, context: Any) -> Any:
        """Load a kernel with only numba's runtime set up. The rest of its set-up is for compiling, and is slow."""
        rtsys.initialize(context)
        try:
            return self._load_overload(signature, context)
        except Exception:  # a damaged pickle can raise anything
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(Exception):  # it reads the index again, which may be damaged and read-only
            super().save_overload(signature, compiled)


def cpu_kernel(signature: Any = None, any_order: bool = False) -> Callable[[Callable[..., Any]], Any]:
    """Return a decorator that compiles a function to run without the GIL: for `signature` alone, if one is given.

    With `any_order`, sums of floats may be taken in any order, which lets them use vector instructions.
    """

    def decorate(function: Callable[..., Any]) -> Any:
        kernel = numba.njit(nogil=True, error_model="numpy", fastmath={"reassoc"} if any_order else False)(function)
        with suppress(RuntimeError):  # numba found no folder that it can write in
            kernel._cache = _OptionalCache(function)
        if signature is not None:
            kernel.compile(signature)
            kernel.disable_compile()
        return kernel

    return decorate
