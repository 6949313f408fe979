from importlib.util import find_spec

import pytest

from tests.support.triton_interpreter import interpret_without_a_gpu

if find_spec("triton"):
    interpret_without_a_gpu()
else:
    collect_ignore_glob = ["test_*"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, restart):
    """The user's folder of tuned configs, which is not there yet."""
    monkeypatch.setenv("MOEQ_TUNED_FOLDER", str(tmp_path / "tuned"))
    restart()
    yield tmp_path / "tuned"
    restart()


@pytest.fixture
def restart():
    """A function that forgets what this process has read of the folder."""
    from moeq.tuning.store import forget_configs

    return forget_configs
