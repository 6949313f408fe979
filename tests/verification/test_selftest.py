"""`moeq selftest`, over the stand-in for AITER."""

import json
import sys

import pytest
import torch

import moeq
from moeq.formats.moe import ExpertShape
from moeq.runtime.backends.aiter.kernels import KERNELS, TARGET_OF_ARCH
from moeq.verification import selftest
from tests.support.command import run_moeq


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setattr(selftest, "choose_device", lambda requested: "cpu")
    monkeypatch.setattr(selftest, "SHAPE", ExpertShape(3, 128, 128))
    monkeypatch.setattr(selftest, "TOP_K", 2)


@pytest.fixture
def checkpoint(tiny, tmp_path):
    moeq.quantize(tiny, tmp_path / "secret-model", scheme="mxfp4", target="rocm", tp=2, device="cpu")
    return tmp_path / "secret-model"


@pytest.mark.parametrize("arch", TARGET_OF_ARCH)
def test_it_checks_every_scheme_of_the_chip(aiter_on, arch):
    aiter_on(arch, (32,))
    result = moeq.selftest()
    assert result["passed"] and arch in result["chip"] and result["versions"]["torch"] == torch.__version__
    assert {check["case"].replace(",", " ").split()[0] for check in result["checks"]} == set(
        KERNELS[TARGET_OF_ARCH[arch]]
    )
    assert all(0 < check["error"] <= check["bound"] for check in result["checks"])


def test_it_checks_each_kind_of_layer_in_a_checkpoint(aiter_on, checkpoint, capsys):
    aiter_on("gfx950")
    code, report, _ = run_moeq(capsys, "selftest", checkpoint)
    assert code == 0 and "PASSED all 2 checks" in report and "qwen3_moe" in report
    assert report.count("layer 0, mxfp4, as stored  4 x 256 x 64") == 2
    aiter_on("gfx942")
    assert "laid out anew" in run_moeq(capsys, "selftest", checkpoint)[1]


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_a_failure_is_reported_without_private_paths(aiter_on, checkpoint, capsys, flags):
    def fail_to_build(call):
        raise RuntimeError(f"cannot build '/home/secret user/aiter/jit/moe.so' for {checkpoint}/x, with N/K 2/3")

    aiter_on("gfx950").fault = fail_to_build
    code, report, progress = run_moeq(capsys, "selftest", checkpoint, *flags)
    assert code == 1 and "cannot build '.../moe.so' for .../" in report
    assert "secret" not in report + progress


def test_json_holds_no_infinity(aiter_on, checkpoint, capsys):
    aiter_on("gfx950").fault = lambda call: call.update(topk_weight=call["topk_weight"] * torch.nan)
    report = run_moeq(capsys, "selftest", checkpoint, "--json")[1]
    assert not json.loads(report, parse_constant=pytest.fail)["passed"]


def test_it_names_what_the_machine_lacks(aiter_on, capsys, monkeypatch):
    code, _, message = run_moeq(capsys, "selftest")
    assert code == 2 and "an AMD GPU of gfx950 or gfx942. torch sees no GPU" in message
    aiter_on("gfx950")
    with monkeypatch.context() as without:
        without.setitem(sys.modules, "aiter", None)
        code, _, message = run_moeq(capsys, "selftest")
    assert code == 2 and "AITER is not installed" in message
