"""What the interpreter cannot show: that the kernels compile, use the right tensor cores, and do not race them."""

import json
import os
import subprocess
import sys

import pytest

from tests.runtime.kernels.machine_code import overwritten_operands

LAYERS = {  # scheme: tokens, and the instruction that must multiply
    90: {"mxfp4": (4096, "HGMMA"), "w4a8-fp8": (1, "QGMMA"), "w8a8": (1, "IGMMA")},
    80: {"w4a16": (1, "HMMA")},
}


@pytest.mark.parametrize("capability", LAYERS)
def test_compiled_matmuls(capability, pytestconfig):
    layers = LAYERS[capability]
    job = json.dumps([capability, [(scheme, tokens) for scheme, (tokens, _) in layers.items()]])
    command = [sys.executable, "-m", "tests.runtime.kernels.machine_code", job]
    output = subprocess.check_output(command, cwd=pytestconfig.rootpath, env=os.environ | {"TRITON_INTERPRET": "0"})
    expected = [[scheme, [multiply], [], True] for scheme, (_, multiply) in layers.items() for _ in ("first", "second")]
    assert [json.loads(line) for line in output.splitlines()] == expected


@pytest.mark.parametrize(("pending", "found"), [(0, []), (1, ["HMUL2.BF16_V2 R9, R20, R21"])])
def test_a_planted_race_is_found(pending, found):
    loop = f"""
.L_x_0:
    /*0000*/ HMUL2.BF16_V2 R9, R20, R21 ;
    /*0010*/ HGMMA.64x16x16.F32.BF16 R24, R8, gdesc[UR4], R24, gsb0 ;
    /*0020*/ WARPGROUP.DEPBAR.LE gsb0, 0x{pending} ;
    /*0030*/ @P0 BRA `(.L_x_0) ;
    /*0040*/ EXIT ;
"""
    assert overwritten_operands(loop) == found
