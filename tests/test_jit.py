"""The state of numba's cache never stops a kernel from running."""

import errno
import runpy

import pytest
from numba.core import caching

MODULE = """
from moeq.jit import cpu_kernel

@cpu_kernel()
def double(x):
    return 2 * x
"""


@pytest.fixture
def load(tmp_path):
    """Returns the kernel as a new process would find it."""
    (tmp_path / "kernels.py").write_text(MODULE)
    return lambda: runpy.run_path(str(tmp_path / "kernels.py"), run_name="__main__")["double"]


@pytest.mark.parametrize("pattern", ["*.nbc", "*.nbi"])
@pytest.mark.parametrize("content", [b"", b"\0" * 64])
def test_a_damaged_file_is_compiled_again_and_mended(pattern, content, load, tmp_path):
    assert load()(2) == 4
    (damaged,) = tmp_path.rglob(pattern)
    damaged.write_bytes(content)
    assert load()(3) == 6
    kernel = load()
    assert kernel(4) == 8 and kernel.stats.cache_hits


@pytest.mark.parametrize(
    ("owner", "name", "code"),
    [(caching._CacheLocator, "ensure_cache_path", errno.EROFS), (caching.IndexDataCacheFile, "save", errno.EDQUOT)],
    ids=["no writable folder", "over quota"],
)
def test_a_cache_that_cannot_be_written_is_done_without(owner, name, code, load, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(code, "Cannot write")

    monkeypatch.setattr(owner, name, fail)
    assert load()(2) == 4 and not any(tmp_path.rglob("*.nbc"))
