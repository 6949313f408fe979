import inspect
import json
import os
import shlex
import subprocess
import sys

import pytest
import torch

import moeq
from moeq import api, cli
from tests.support.command import run_moeq
from tests.support.tiny import file_bytes


def test_a_run_prints_commands_that_work(tiny, tmp_path, capsys):
    out = tmp_path / "my $out"
    code, result, progress = run_moeq(capsys, "quantize", tiny, "--scheme", "w8a8", "--target", "910b", "-o", out)
    assert code == 0 and "Quantizing: 100%" in progress and "ETA" in progress and "\r" not in progress
    verify, convert = (
        shlex.split(line.partition(" moeq ")[2]) for line in result.splitlines() if " moeq " in line and "$out" in line
    )
    code, result, _ = run_moeq(capsys, *convert)
    assert code == 0 and shlex.split(result.splitlines()[-1])[:3] == ["vllm", "serve", f"{out}-vllm-ascend"]
    code, result, _ = run_moeq(capsys, *verify, "--quick")
    assert code == 0 and "\nPASSED" in result and ".mlp" in result


def test_json_is_all_that_stdout_holds(tiny, tmp_path, capsys):
    out = tmp_path / "out"
    for arguments, key in [
        (["inspect", tiny], "layers"),
        (["quantize", tiny, "--scheme", "fp8", "-o", out, "--dry-run"], "output_bytes"),
        (["quantize", tiny, "--scheme", "fp8", "-o", out], "seconds"),
        (["convert", out, "-o", tmp_path / "rocm", "--target", "rocm"], "target"),
        (["verify", out, "--quick"], "passed"),
    ]:
        code, result, _ = run_moeq(capsys, *arguments, "--json")
        assert code == 0 and json.loads(result)[key]


def test_inspect_shows_a_model_and_its_output(tiny, tmp_path, capsys):
    assert "4 of 256 x 128 a layer" in run_moeq(capsys, "inspect", tiny)[1]
    moeq.quantize(tiny, tmp_path / "out", scheme="fp8")
    assert "vllm on" in run_moeq(capsys, "inspect", tmp_path / "out")[1]
    moeq.convert(tmp_path / "out", tmp_path / "ready", target="rocm")
    assert "kernel-ready for rocm" in run_moeq(capsys, "inspect", tmp_path / "ready")[1]


def test_a_failed_check_exits_with_1(tiny, tmp_path, capsys):
    moeq.quantize(tiny, tmp_path / "out", scheme="fp8")
    with (tmp_path / "out/model.safetensors").open("ab") as shard:
        shard.write(b"x")
    code, result, _ = run_moeq(capsys, "verify", tmp_path / "out", "--quick")
    assert code == 1 and "FAILED" in result


@pytest.mark.parametrize(
    ("table", "entry"),
    [("schemes", "nvfp4"), ("Targets", "gfx950"), ("engines", "sglang"), ("family", "gpt_oss"), ("recipes", "Ascend")],
)
def test_list(table, entry, capsys):
    code, result, _ = run_moeq(capsys, "list", table)
    assert code == 0 and entry.lower() in result.lower()


def test_a_name_cannot_steer_the_terminal(tmp_path, capsys):
    code, _, error = run_moeq(capsys, "inspect", tmp_path / "\x1b[2J")
    assert code == 2 and "\x1b" not in error and "\\x1b[2J" in error


@pytest.mark.parametrize(("typed", "offered"), [("--scheme mxfp4-", "mxfp4-a4"), ("--target ro", "rocm-mi300")])
def test_shell_completion(typed, offered, capsys, monkeypatch):
    monkeypatch.setenv("_MOEQ_COMPLETE", "complete_bash")
    monkeypatch.setenv("COMP_WORDS", f"moeq quantize model {typed}")
    monkeypatch.setenv("COMP_CWORD", "4")
    assert offered in run_moeq(capsys)[1].split()


@pytest.mark.parametrize("name", ["plan", "inspect", "quantize", "convert", "verify", "compare", "tune", "upload"])
def test_keywords_are_the_flags(name):
    command, function = (inspect.signature(one).parameters for one in (cli.COMMANDS[name][0], getattr(moeq, name)))
    assert command.keys() - {"as_json"} == function.keys()


def test_heavy_libraries_load_only_where_they_are_used(tiny, tmp_path):
    script = """if True:
        import sys, moeq.cli
        assert not {"numpy", "huggingface_hub"} & sys.modules.keys()
        moeq.quantize(sys.argv[1], sys.argv[2], scheme="mxfp4", target="rocm")
        assert not {"torch", "transformers", "huggingface_hub"} & sys.modules.keys()
    """
    subprocess.run([sys.executable, "-c", script, tiny, tmp_path / "out"], check=True)


@pytest.mark.parametrize(
    "flags", ["--target h100 --target mi300", "-o a --output=b", "--tp 1 --dry-run --tp 2", "--scheme fp8"]
)
def test_a_second_value_for_a_flag_is_refused(flags, tiny, capsys):
    code, _, error = run_moeq(capsys, "quantize", tiny, "--scheme", "fp8", "--dry-run", *flags.split())
    assert code == 2 and "is given 2 times" in error


@pytest.mark.parametrize("redirection", ["2>&-", "<&- >&- 2>&-", "2>&{gone}"])
def test_a_run_goes_on_without_its_streams(redirection, tiny, tmp_path):
    reader, gone = os.pipe()
    os.close(reader)
    command = shlex.join(map(str, [sys.executable, "-m", "moeq", "convert", tmp_path / "fp8", "-o", tmp_path / "out"]))
    moeq.quantize(tiny, tmp_path / "fp8", scheme="fp8")
    done = subprocess.run(["bash", "-c", f"{command} {redirection.format(gone=gone)}"], pass_fds=[gone])
    os.close(gone)
    assert done.returncode == 0 and file_bytes(tmp_path / "out") == file_bytes(tmp_path / "fp8")


@pytest.mark.parametrize("allocate", [lambda: torch.empty(2**50), lambda: bytes(2**50)], ids=["torch", "python"])
def test_running_out_of_memory_is_a_message(allocate, tiny, capsys, monkeypatch):
    monkeypatch.setattr(api, "verify", lambda *_, **__: allocate())
    code, _, error = run_moeq(capsys, "verify", tiny)
    assert code == 1 and error.startswith("Error: Out of memory.")


@pytest.mark.parametrize(
    ("arguments", "status", "code"),
    [
        ("inspect /no/such/model", 2, "not_found"),
        ("quantize {tiny} --scheme fp9", 2, "invalid_argument"),
        ("quantize {tiny} --tp two", 2, "invalid_argument"),
        ("verify {tiny} --no-such-flag", 2, "invalid_argument"),
        ("convert {tiny}", 2, "invalid_argument"),
        ("list", 2, "invalid_argument"),
        ("quantize {tiny} --scheme fp8 -o {tiny}", 2, "refused"),
        ("selftest", 1, "out_of_memory"),
    ],
)
def test_with_json_an_error_is_json_too(arguments, status, code, tiny, capsys, monkeypatch):
    monkeypatch.setattr(api, "selftest", lambda *_, **__: bytes(2**50))
    words = arguments.format(tiny=tiny).split()
    found, printed, error = run_moeq(capsys, *words, "--json")
    assert found == status
    assert json.loads(printed) == {"error": {"code": code, "message": error.removeprefix("Error: ").rstrip()}}
    assert run_moeq(capsys, *words) == (status, "", error)


@pytest.mark.parametrize("flag", ["quantize --scheme mxfp4 --dry-run --calibration", "verify --text"])
def test_a_text_can_be_given_several_times(flag, tiny, capsys):
    command, *flags = flag.split()
    code, _, error = run_moeq(capsys, command, tiny, *flags, "missing.txt", flags[-1], "default")
    assert code == 2 and "There is no file missing.txt" in error
