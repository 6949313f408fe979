import os
from contextlib import ExitStack

import pytest
from hypothesis import HealthCheck, settings

from tests.support.tiny import tiny_checkpoint

os.environ["MOEQ_TUNED_FOLDER"] = os.devnull  # what `moeq tune` stored on this machine must not sway a test

pytest_plugins = ["tests.support.skips"]

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A checkpoint of two layers with four experts each, in two shards. Tests must leave it as it is."""
    return tiny_checkpoint(tmp_path_factory.mktemp("source") / "tiny", shards=2)


@pytest.fixture
def aiter_on():
    """A function that lets the CPU pass for an AMD GPU, such as "gfx950", with a stand-in for AITER installed."""
    from tests.support.stand_in_aiter import stand_in_aiter  # it needs torch, which takes seconds to load

    with ExitStack() as stack:
        yield lambda *arguments: stack.enter_context(stand_in_aiter(*arguments))
