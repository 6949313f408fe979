"""Rounding on a GPU gives the bits that it gives on a CPU."""

from functools import partial

import pytest
import torch

import moeq
from moeq.quantizers import rtn_gpu
from tests.support.quantizer_cases import VARIANTS, assert_twin, hard_expert
from tests.support.tiny import file_bytes

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("scheme", VARIANTS.values(), ids=VARIANTS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("huge", [False, True])
def test_hard_weights(scheme, dtype, huge):
    matrices = hard_expert(330, 288, dtype, huge=huge and not scheme.down_rotation)
    assert_twin(partial(rtn_gpu.quantize_mlp, device="cuda"), matrices, scheme)


@pytest.mark.parametrize("scheme", ["fp8-block", "mxfp4", "nvfp4-a16", "w4a16"])
def test_files_do_not_depend_on_the_device(scheme, tiny, tmp_path):
    for device in ("cpu", "cuda"):
        moeq.quantize(tiny, tmp_path / device, scheme=scheme, device=device)
    assert file_bytes(tmp_path / "cpu") == file_bytes(tmp_path / "cuda")
