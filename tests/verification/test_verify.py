"""`moeq verify` as a command."""

import pytest

import moeq
from tests.support.command import run_moeq
from tests.support.faults import plant
from tests.support.tiny import save_checkpoint, tiny_tensors
from tests.support.verification import lose_source


@pytest.mark.parametrize("flag", ["--max-kl", "--max-kl-p99", "--min-top1"])
def test_a_gate_with_no_source_fails(flag, out, capsys):
    lose_source(out)
    assert run_moeq(capsys, "verify", out, "--tokens", 64, flag, 1)[0] == 1
    status, printed, _ = run_moeq(capsys, "verify", out, "--tokens", 64)
    assert status == 0 and ", without a source: accuracy was not measured\n" in printed and "\nPPL " in printed


@pytest.mark.parametrize("line_break", ["\n", "\r", "\u2028", "\x85"])
def test_a_checkpoints_names_print_no_line_of_their_own(line_break, tmp_path, capsys):
    tensors, config = tiny_tensors()
    forged = f"x{line_break}PASSED{line_break}"
    source = save_checkpoint(tmp_path / "source", tensors, config | {"model_type": forged})
    moeq.quantize(source, out := tmp_path / "out", scheme="fp8")
    plant(out, lambda tensors: tensors.update({forged: tensors["model.norm.weight"].clone()}))
    status, printed, _ = run_moeq(capsys, "verify", out, "--quick")
    assert status == 1 and not any(line.startswith("PASSED") for line in printed.splitlines())
