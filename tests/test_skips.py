"""A run with `--strict-skips` lists every skip and fails on an unexpected one, in xdist's workers too."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SOUND = "import pytest\ndef test_runs(): pass\ndef test_expected(): pytest.skip('needs a GPU')\n"
PLANTED = {
    "test_call.py": "import pytest\ndef test_it(): pytest.skip('planted in a test')",
    "test_mark.py": "import pytest\n@pytest.mark.skipif(True, reason='planted in a mark')\ndef test_it(): pass",
    "test_file.py": "import pytest\npytest.importorskip('planted_package')",
}


def run(folder, files, *flags):
    for name, text in files.items():
        (folder / name).write_text(text)
    command = [sys.executable, "-m", "pytest", "-c", ROOT / "pyproject.toml", "--rootdir", folder, folder]
    command += ["-p", "tests.support.skips", "-p", "xdist", "--strict-skips", *flags]
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


def test_an_expected_skip_is_listed_and_passes(tmp_path):
    done = run(tmp_path, {"test_sound.py": SOUND})
    assert done.returncode == 0, done.stdout + done.stderr
    assert "SKIPPED [1]" in done.stdout and "needs a GPU" in done.stdout


@pytest.mark.parametrize("workers", ["0", "1"])
def test_a_planted_skip_fails_the_run(tmp_path, workers):
    done = run(tmp_path, {"test_sound.py": SOUND} | PLANTED, "-n", workers)
    unexpected = [line for line in done.stdout.splitlines() if line.startswith("UNEXPECTED SKIP")]
    assert done.returncode == 1
    assert len(unexpected) == len(PLANTED) and all("planted" in line for line in unexpected)
