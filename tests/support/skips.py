"""A pytest plug-in that skips `gpu` tests where there is no GPU, and fails a run on an unexpected skip.

A skipped test is a check that cannot fail, so `make test` passes `--strict-skips`.
"""

import pytest

NO_GPU = "needs a GPU"
UNSUPPORTED = "the backend cannot run this case"
INTERPRETER_ONLY = "only the interpreter can pass for another chip"
EXPECTED = (
    NO_GPU,
    INTERPRETER_ONLY,
    UNSUPPORTED,
    "could not import 'vllm'",  # it needs a GPU too, and versions of torch and transformers of its own
    "torch has no oneDNN beside MKL",  # as on Arm
)
"""How the reason for each expected skip begins."""
EXPECTED_WITH_OLDEST = ("this transformers ",)
"""How the reason begins for a skip of a model that the oldest transformers lacks, or cannot save as it was released."""


def pytest_addoption(parser):
    parser.addoption("--strict-skips", action="store_true", help="fail on a skip that is not expected")
    parser.addoption("--oldest-transformers", action="store_true", help="the oldest supported release is on the path")


def pytest_collection_modifyitems(items):
    needing_a_gpu = [item for item in items if item.get_closest_marker("gpu")]
    for item in needing_a_gpu:
        item.add_marker(pytest.mark.skipif(not has_gpu(), reason=NO_GPU))


def has_gpu():
    import torch  # only where a test asks, since it takes seconds

    return torch.cuda.is_available()


def unexpected_skips(config):
    """Each unexpected skip, of a test or a whole file. Under xdist, the controller has the workers' reports."""
    if not config.getoption("strict_skips") or hasattr(config, "workerinput"):
        return []
    reports = config.pluginmanager.get_plugin("terminalreporter").stats.get("skipped", [])
    reasons = {report.nodeid: report.longrepr[2].removeprefix("Skipped: ") for report in reports}
    expected = EXPECTED + EXPECTED_WITH_OLDEST if config.getoption("oldest_transformers") else EXPECTED
    return [f"{test}: {reason}" for test, reason in reasons.items() if not reason.startswith(expected)]


def pytest_terminal_summary(terminalreporter, config):
    for skip in unexpected_skips(config):
        terminalreporter.write_line(f"UNEXPECTED SKIP {skip}", red=True)


def pytest_sessionfinish(session):
    if unexpected_skips(session.config):
        session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED
