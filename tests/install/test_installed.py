"""moeq runs its main job when it is installed from a wheel or a git URL, with the checkout out of reach."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support.models import tiny_model

CHECKOUT = Path(__file__).parents[2]
PLUG_IN = """
from importlib.metadata import distribution
(entry,) = distribution("moeq").entry_points.select(group="vllm.general_plugins")
print(distribution("moeq").locate_file(entry.module.replace(".", "/") + ".py"), entry.attr)
"""


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "GIT_"))}
    return subprocess.run(command, cwd=cwd, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout


def files_in(folder):
    return {path.relative_to(folder) for path in folder.rglob("*.*") if "__pycache__" not in path.parts}


def wheel(folder):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", CHECKOUT, cwd=folder)
    return next(folder.glob("moeq-*.whl"))


def git_url(folder):
    """Of a repository that holds the working tree, so that changes are tested before they are committed."""
    repository = folder / "repository"
    run("git", "init", repository, cwd=folder)
    run("git", "--work-tree", CHECKOUT, "add", "--all", cwd=repository)
    run("git", "-c", "user.name=test", "-c", "user.email=", "commit", "--no-gpg-sign", "-m", "All", cwd=repository)
    return f"git+{repository.as_uri()}"


@pytest.fixture(scope="module", params=[wheel, git_url])
def environment(request, tmp_path_factory):
    """A new environment with moeq in it. It borrows this one's packages, but not the `.pth` files that lead here."""
    folder, build = tmp_path_factory.mktemp("environment"), tmp_path_factory.mktemp("build")
    venv.create(folder, symlinks=True)
    pip = sys.executable, "-m", "pip", "--python", folder / "bin" / "python"
    run(*pip, "install", "--no-deps", request.param(build), cwd=build)
    shutil.rmtree(build)
    (packages,) = folder.glob("lib/*/site-packages")
    borrowed = [path for path in sys.path if Path(path).name == Path(sysconfig.get_path("purelib")).name]
    (packages / "dependencies.pth").write_text("\n".join(borrowed))
    return folder


def test_it_holds_every_file_and_the_plug_ins_entry_point(environment, tmp_path):
    python = environment / "bin" / "python"
    package = Path(run(python, "-c", "import moeq; print(moeq.__file__)", cwd=tmp_path)).parent
    assert package.is_relative_to(environment)
    assert str(CHECKOUT) not in run(python, "-c", "import sys; print(*sys.path)", cwd=tmp_path).split()
    recipes = {"recipes" / path for path in files_in(CHECKOUT / "recipes")}
    assert files_in(package) == files_in(CHECKOUT / "moeq") | recipes | {Path("py.typed")}
    file, function = run(python, "-c", PLUG_IN, cwd=tmp_path).split()
    assert Path(file).is_relative_to(package)
    assert f"def {function}(" in Path(file).read_text()


def test_it_calibrates_verifies_and_writes_the_card(environment, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
    monkeypatch.delenv("HF_TOKEN", raising=False)
    tiny_model("granitemoe", tmp_path / "source", hidden=128, intermediate=128, experts=4, tokenizer=True)

    def moeq(command):
        return run(environment / "bin" / "moeq", *command.split(), cwd=tmp_path)

    moeq("quantize source --recipe block-fp8 --calibration default --calibration-tokens 512 -o out")
    moeq("verify out --tokens 256 --report report.html")
    assert "data:image/" in (tmp_path / "report.html").read_text()
    assert "KL" in moeq("upload out owner/tiny --dry-run --json")
