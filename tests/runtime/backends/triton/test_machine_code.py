"""What the interpreter cannot show: that the kernels compile, use the right tensor cores, and do not race them."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.machine_code import is_serialised, overwritten_operands

LAYERS = {  # scheme: tokens, and the instruction that must multiply
    90: {
        "mxfp4": (4096, "HGMMA"),
        "w4a16": (16384, "HGMMA"),
        "w4a8-fp8": (1, "QGMMA"),
        "w8a8": (1, "IGMMA"),
        "fp8-static+codes": (1, "QGMMA"),
        "w8a8-static+by expert": (64, "IGMMA"),
    },
    80: {"w4a16": (1, "HMMA")},
}
SHARED_KIBIBYTES = {90: 227, 80: 163, 89: 99}


def compiled(root, capability, layers):
    command = [sys.executable, "-m", "tests.support.machine_code", json.dumps([capability, layers])]
    output = subprocess.check_output(command, cwd=root, env=os.environ | {"TRITON_INTERPRET": "0"})
    return [json.loads(line) for line in output.splitlines()]


@pytest.mark.parametrize("capability", LAYERS)
def test_compiled_matmuls(capability, pytestconfig):
    layers, room = LAYERS[capability], SHARED_KIBIBYTES[capability]
    jobs = [(scheme, tokens, room) for scheme, (tokens, _) in layers.items()]
    for (_, multiply), found in zip(layers.values(), compiled(pytestconfig.rootpath, capability, jobs), strict=True):
        assert found["multiplies"] == [[multiply], [multiply]]
        assert found["races"] == [[], []]
        assert not any(found["serialised"])
        assert found["shared_kibibytes"] <= room


def test_tiles_are_cut_to_the_shared_memory_that_the_compiler_counts(pytestconfig):
    """On the GPUs with the least, with the largest tiles. The last layer's are chosen for an H100's memory."""
    room = SHARED_KIBIBYTES[89]
    jobs = [("bf16", 4096, room), ("fp8-block", 4096, room), ("bf16", 4096, SHARED_KIBIBYTES[90])]
    fits = [found["shared_kibibytes"] <= room for found in compiled(pytestconfig.rootpath, 89, jobs)]
    assert fits == [True, True, False]


@pytest.mark.parametrize(("pending", "found"), [(0, []), (1, ["HMUL2.BF16_V2 R9, R20, R21"])])
def test_a_planted_race_or_wait_is_found(pending, found):
    loop = f"""
.L_x_0:
    /*0000*/ HMUL2.BF16_V2 R9, R20, R21 ;
    /*0010*/ HGMMA.64x16x16.F32.BF16 R24, R8, gdesc[UR4], R24, gsb0 ;
    /*0020*/ WARPGROUP.DEPBAR.LE gsb0, 0x{pending} ;
    /*0030*/ @P0 BRA `(.L_x_0) ;
    /*0040*/ EXIT ;
"""
    assert overwritten_operands(loop) == found
    assert is_serialised(2 * loop) == (pending == 0)
