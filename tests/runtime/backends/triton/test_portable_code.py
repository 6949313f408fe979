"""The portable path compiles for AMD and Blackwell: to the right multiply, within shared memory, and in silence."""

import re

from tests.support.portable_code import CHIPS, compiled

MULTIPLIES = {  # by chip and operand, the instruction that takes it as it is. Triton widens others without a word.
    "gfx942": {
        "bf16": r"v_mfma_f32_\w+_bf16",
        "fp8": r"v_mfma_f32_\w+_[fb][pf]8_[fb][pf]8",
        "int8": r"v_mfma_i32_\w+_i8",
    },
    "gfx950": {"bf16": r"v_mfma_f32_\w+_bf16", "fp8": r"v_mfma_f32_\w+_f8f6f4", "int8": r"v_mfma_i32_\w+_i8"},
    "sm_100": {"bf16": r"tcgen05.*::f16", "fp8": r"tcgen05.*::f8f6f4", "int8": r"tcgen05.*::i8|mma.*\.s8\.s8\.s32"},
    "sm_120": {"bf16": r"mma.*\.bf16\.bf16\.f32", "fp8": r"mma.*\.e\dm\d\.e4m3\.f32", "int8": r"mma.*\.s8\.s8\.s32"},
}
OPERANDS = {  # plain weights for each operand, and each layout of 4-bit codes
    "bf16": "bf16",
    "fp8-block": "fp8",
    "w8a8": "int8",
    "w4a16": "bf16",
    "nvfp4": "bf16",
    "mxfp4-a8": "fp8",
    "w4a8-fp8": "fp8",
    "w4a8": "int8",
}
EVERY_KERNEL = ["combine", "count_slots", "grouped_matmul", "prepare_input", "sort_slots", "topk_routing"]


def faults(job, report):
    """Return the names of the checks that a compiled layer fails."""
    multiply = MULTIPLIES[job["chip"]][OPERANDS[job["scheme"]]]
    passed = {
        "multiply": report["multiplies"] and all(re.fullmatch(multiply, found) for found in report["multiplies"]),
        "shared memory": report["shared_bytes"] <= CHIPS[job["chip"]].shared_bytes,
        "no assembly": not report["has_assembly"],
        "silence": not report["printed"],
    }
    return [check for check in passed if not passed[check]]


def test_each_kind_of_scheme_compiles_for_each_chip(pytestconfig, tmp_path):
    """To save time, only one layer is compiled whole, and with the tall tile. It shows that a hook does no harm."""
    layers = [{"scheme": "fp8-block", "tokens": 4096, "whole": True}]
    layers += [{"scheme": scheme} for scheme in OPERANDS if scheme != "fp8-block"]
    jobs = [layer | {"chip": chip} for chip in CHIPS for layer in layers]
    reports = compiled(jobs, pytestconfig.rootpath, tmp_path)
    assert reports[0]["kernels"] == reports[0]["hooked"] == EVERY_KERNEL
    assert [(job, report) for job, report in zip(jobs, reports, strict=True) if faults(job, report)] == []


def test_each_check_sees_a_planted_fault(pytestconfig, tmp_path):
    planted = [
        (["multiply"], {"scheme": "w4a8-fp8", "wrong_caps": {"fp8_is_fnuz": False}}),
        (["shared memory"], {"scheme": "bf16", "wrong_tile": {"BLOCK_K": 512}, "wrong_caps": {"shared_bytes": 2**20}}),
        (["no assembly", "silence"], {"scheme": "bf16", "tokens": 16, "wrong_caps": {"has_ptx": True}}),
    ]
    jobs = [job | {"chip": "gfx942"} for _, job in planted]
    reports = compiled(jobs, pytestconfig.rootpath, tmp_path)
    assert list(map(faults, jobs, reports)) == [checks for checks, _ in planted]
