"""The kernel alone, and on processors other than this one."""

import re
from array import array
from dataclasses import replace

import llvmlite.binding as llvm
import numpy as np
import pytest
import torch

from moeq.formats.elements import E2M1, E4M3, FP32, INT4, INT8
from moeq.formats.schemes import SCHEMES, QuantSpec
from moeq.runtime.backends.cpu.kernel import Matmul, build_kernel
from moeq.runtime.backends.cpu.launch import Kernel, Rows, cut_into_tiles
from moeq.runtime.backends.cpu.processor import Processor, host

WITHOUT_AVX512 = replace(host(), features=frozenset(name for name in host().features if "avx512" not in name))


@pytest.mark.parametrize("processor", [host(), WITHOUT_AVX512], ids=["host", "narrow"])
@pytest.mark.parametrize("element", [E2M1, E4M3, INT4, INT8], ids=str)
def test_every_code_has_its_table_s_value_in_every_column(element, processor):
    finite = np.flatnonzero(np.isfinite(element.values))
    codes = finite[np.add.outer(np.arange(len(finite)), np.arange(128)) % len(finite)].astype(np.uint8)
    scales = torch.exp2(torch.arange(len(codes) * 8) % 5).view(-1, 8)
    parts = {"codes": torch.from_numpy(element.pack(codes, np.stack)), "scales": scales}
    matmul = Matmul(QuantSpec(element, (1, 16), FP32), *codes.shape, has_bias=False, processor=processor)
    expected = torch.tensor(element.values)[codes.astype(int)] * scales.repeat_interleave(16, 1)
    rows, kernel = array("q", range(128)), Kernel(matmul)
    for height in (1, processor.tile[0]):
        tiles = cut_into_tiles([0] * 128, height)
        found = kernel(parts, kernel.reordered(torch.eye(128)), Rows(tiles, rows, rows, array("f", [1] * 128)), 128)
        assert torch.equal(found.T, expected)


def test_tiles_end_where_an_expert_s_rows_do():
    tiles = cut_into_tiles([0, 2, 2, 2, 2, 2, 2, 5, 5], height=4)
    assert np.reshape(tiles, (-1, 3)).tolist() == [[0, 0, 0], [2, 1, 4], [2, 5, 6], [5, 7, 8]]


@pytest.mark.parametrize(
    ("triple", "features", "multiply"),
    [
        ("x86_64-unknown-linux-gnu", "avx2 fma f16c", r"vfmadd\d+ps.*ymm"),
        ("x86_64-unknown-linux-gnu", "avx512f avx512bw", r"vfmadd\d+ps.*zmm"),
        ("aarch64-unknown-linux-gnu", "neon", r"fmla\s+v\d+\.4s"),
    ],
)
def test_it_is_vector_code_that_calls_no_library(triple, features, multiply):
    processor = Processor(triple, frozenset(features.split()))
    for scheme in ("mxfp4", "w8a16", "bf16"):
        module = build_kernel(Matmul(SCHEMES[scheme].weights, 64, 256, False, processor))
        assembly = processor.target_machine().emit_assembly(llvm.parse_assembly(str(module)))
        assert re.search(multiply, assembly)
        assert not re.search(r"\b(call|callq|bl|blr)\b", assembly)
