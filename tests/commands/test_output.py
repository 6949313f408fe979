"""An ordinary run prints at most 16 lines that fit a terminal, and says each thing once."""

import re
import shlex

import pytest

import moeq
from moeq.formats.schemes import SCHEMES
from tests.support.command import run_moeq
from tests.support.models import tiny_model
from tests.support.stand_in_hub import stand_in_hub

MOST_LINES = 16


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("output")
    tiny_model("qwen3_moe", root / "model", hidden=256, intermediate=256, experts=2, layers=6, tokenizer=True)
    for scheme in ("mxfp4", "fp8-block"):
        moeq.quantize(root / "model", root / scheme, scheme=scheme)
    return root


@pytest.fixture(params=[80, 100])
def printed_by(request, root, capsys, monkeypatch):
    """A function that runs a command in a terminal of some width, checks its lines, and returns those of stdout."""
    monkeypatch.chdir(root)
    monkeypatch.setenv("COLUMNS", str(request.param))

    def run(command):
        code, out, errors = run_moeq(capsys, *command.split())
        out = re.sub(rf"({re.escape(str(root))}.*)\n {{12}}", r"\1 ", out)  # a long temporary path may wrap its line
        lines = [*errors.splitlines(), *out.splitlines()]
        assert code == 0 and "Warning" not in errors, errors
        assert len(lines) <= MOST_LINES and len(set(lines)) == len(lines), errors + out
        assert all(len(line) <= request.param for line in out.splitlines() if str(root) not in line), out
        return out.splitlines()

    return run


@pytest.mark.parametrize(
    ("command", "serve"),
    [
        ("quantize model --scheme fp8-block", "vllm serve out --tensor-parallel-size 1"),
        ("quantize model --scheme mxfp4 --tp 2 --dry-run", "vllm serve out --tensor-parallel-size 2"),
        ("quantize model --scheme mxfp4 --target mi355x", "vllm serve out --tensor-parallel-size 1"),
        (
            "quantize model --scheme fp8-block --dense fp8-block --kv-cache fp8 --calibration-tokens 512",
            "vllm serve out --tensor-parallel-size 1 --kv-cache-dtype fp8",
        ),
        ("convert fp8-block --engine sglang --tp 2", "python -m sglang.launch_server --model-path out --tp 2"),
        (
            "convert mxfp4 --engine vllm --target mi300x",
            "VLLM_ROCM_USE_AITER=1 vllm serve out --tensor-parallel-size 1",
        ),
    ],
)
def test_a_run_ends_with_the_command_that_serves_its_output(printed_by, command, serve):
    assert printed_by(f"{command} -o out --overwrite")[-1] == f"  {serve}"


@pytest.mark.parametrize(
    "command",
    [
        "inspect model",
        "inspect mxfp4",
        "inspect fp8-block",
        "verify mxfp4 --quick",
        "verify mxfp4 --tokens 64",
        "compare mxfp4 fp8-block --tokens 64",
    ],
)
def test_the_other_commands_are_as_short(printed_by, command):
    assert printed_by(command)


@pytest.mark.parametrize("gpu", ["h100", "rtx4090", "mi300x"])
def test_plan_and_quantize_print_one_serve_command(root, gpu, capsys, monkeypatch):
    monkeypatch.chdir(root)
    lines = run_moeq(capsys, "plan", "model", "--gpu", gpu, "--gpus", 2, "--context", 256)[1].splitlines()
    at = next(number for number, line in enumerate(lines) if "moeq quantize" in line)
    code, printed, errors = run_moeq(capsys, *shlex.split(lines[at])[2:], "--dry-run")
    assert code == 0 and not errors
    assert shlex.split(lines[at + 1], comments=True) == [*printed.splitlines()[-1].split(), "--max-model-len", "256"]


def test_inspect_names_the_flag_without_which_an_engine_is_wrong(tmp_path, capsys):
    tiny_model("deepseek_v3", tmp_path / "model", hidden=128, intermediate=128)
    moeq.quantize(tmp_path / "model", tmp_path / "out", scheme="fp8-block")
    printed = " ".join(run_moeq(capsys, "inspect", tmp_path / "out")[1].split())
    assert "needs --disable-shared-experts-fusion" in printed.partition("sglang on")[2].partition(" on ")[0]


def test_an_upload_is_as_short(root, tmp_path, capsys):
    with stand_in_hub(tmp_path / "hf"):
        code, out, errors = run_moeq(capsys, "upload", root / "mxfp4", "team/model")
    assert code == 0 and len((errors + out).splitlines()) <= MOST_LINES


def test_the_command_is_for_a_chip_that_loads_the_output_at_its_tp_size(tiny, tmp_path):
    """Hopper's Marlin needs 64 channels on each rank, and Blackwell's kernel 32."""
    for tp, hardware in ((2, "Hopper"), (4, "Blackwell")):
        loader = moeq.quantize(tiny, tmp_path, scheme="mxfp4", engine="vllm", tp=tp, dry_run=True)["serve_with"]
        assert loader["hardware"] == hardware and loader["command"].endswith(f"--tensor-parallel-size {tp}")


def test_inspect_and_quantize_show_one_size(printed_by):
    sizes = {line.split()[-1]: " ".join(line.split()[:2]) for line in printed_by("inspect model")}
    for scheme in sizes.keys() & SCHEMES.keys() - {"w4a8"}:
        assert f" to {sizes[scheme]} " in "".join(printed_by(f"quantize model --scheme {scheme} -o new --dry-run"))
