"""The bytes of every target and scheme, against recipes written apart from the tables."""

import math
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np
import pytest

from moeq.formats.elements import BF16
from moeq.formats.layouts.rocm import AITER_TILE16
from moeq.formats.moe import ExpertShape
from moeq.formats.schemes import SCHEMES
from moeq.formats.targets import TARGETS
from moeq.formats.targets.base import with_layout
from tests.support import layout_formulas as f
from tests.support.random_experts import BLOCK, PAIRS, codec_of, write


def bf16(values):
    return values.astype(ml_dtypes.bfloat16).view(np.uint16)


def e4m3(values):
    return values.astype(ml_dtypes.float8_e4m3fn).view(np.uint8)


def e8m0(values):
    return (values.view(np.uint32) >> 23).astype(np.uint8)


def doubled(values):
    return 2 * values


@dataclass(frozen=True)
class Recipe:
    multiples: tuple
    codes: tuple = ()
    scales: tuple = ()
    bias: tuple = (bf16,)
    input_scale: tuple = ()
    global_scale: tuple = ()
    gateless: int = 1


ONLY_GATED = (f.SWAP, f.INTERLEAVE, f.GU16)
TRT = (f.SWAP, f.INTERLEAVE, f.ROW32)
AITER_BF16 = Recipe((32, 64), (f.TILE,))
FNUZ = Recipe((32, 32), (f.TILE,), (doubled,), input_scale=(doubled,))
AITER_W4A8 = Recipe((256, 256), (f.QUARK, f.TILE))
MX = Recipe((256, 256), scales=(e8m0,), bias=())
DEEPGEMM = (e8m0, lambda scales: scales.repeat(128, axis=0), f.pad(4, 4), f.DEEPGEMM)
HOPPER_SCALE = (e8m0, f.pad(256, 4), f.HOPPER_SCALE)
EVERY_CARD = {"bf16 w8a8 w8a16": Recipe((1, 1)), "w4a16": Recipe((128, 128), (f.PLUS_8,), (bf16,))}
WITH_FP8 = {**EVERY_CARD, "fp8-tensor fp8-channel": Recipe((1, 1)), "fp8-block fp8-block-ue8m0": Recipe((128, 128))}
PLAIN_MXFP4 = {"mxfp4": Recipe((32, 32), scales=(e8m0,))}
PLAIN_NVFP4 = {"nvfp4-a16": Recipe((16, 16), scales=(e4m3,))}
CUTLASS_NVFP4 = {"nvfp4 nvfp4-a16": Recipe((32, 32), scales=(e4m3, f.pad(128, 4), f.SF128))}
BY_TARGET = {
    "rocm": {
        "bf16": AITER_BF16,
        "fp8-tensor fp8-channel w8a8": Recipe((32, 32), (f.TILE,)),
        "fp8-block fp8-block-ue8m0": Recipe((128, 128), (f.TILE,)),
        "mxfp8 mxfp4 mxfp4-a8": replace(MX, codes=(f.GU16, f.TILE), scales=(e8m0, f.GU16, f.MXS)),
        "mxfp4-a4": replace(MX, codes=(f.TILE,), scales=(e8m0, f.MXS)),
        "w4a8-fp8": AITER_W4A8,
    },
    "rocm-mi300": {
        "bf16": AITER_BF16,
        "w8a8": Recipe((32, 32), (f.TILE,)),
        "fp8-tensor fp8-channel": FNUZ,
        "fp8-block fp8-block-ue8m0": replace(FNUZ, multiples=(128, 128)),
        "mxfp4 mxfp4-a4": MX,
        "mxfp4-a8": replace(MX, input_scale=(doubled,)),
        "w4a8-fp8": replace(AITER_W4A8, input_scale=(doubled,)),
        "w4a16": Recipe((64, 64), (f.W4A16,), (bf16, f.W4A16_SCALE)),
    },
    "rocm-triton": {"bf16": Recipe((1, 1)), "mxfp4 mxfp4-a8 mxfp4-a4": replace(MX, scales=(e8m0, f.MXS))},
    "ampere": EVERY_CARD | PLAIN_MXFP4 | PLAIN_NVFP4,
    "ada": WITH_FP8 | PLAIN_MXFP4 | PLAIN_NVFP4,
    "sm120": WITH_FP8 | PLAIN_MXFP4 | CUTLASS_NVFP4,
    "hopper": {
        **WITH_FP8,
        "w4a8-fp8": Recipe((128, 128), scales=(bf16, f.w4a8_scale)),
        "mxfp4": Recipe((64, 64), (f.HOPPER_VALUE, f.hopper_bits), HOPPER_SCALE, bias=()),
    },
    "blackwell": {
        **WITH_FP8,
        "fp8-block fp8-block-ue8m0": Recipe((128, 128), scales=DEEPGEMM),
        "mxfp8 mxfp4-a8 mxfp4-a4": Recipe((128, 128), scales=(e8m0, f.SF128), bias=()),
        "mxfp4": Recipe((128, 128), scales=(e8m0, f.pad(128, 8), f.SF128), bias=()),
        **CUTLASS_NVFP4,
    },
    "blackwell-trtllm": {
        "bf16": Recipe((128, 128), (*TRT, f.BLOCKK), bias=(bf16, *TRT)),
        "fp8-tensor": Recipe((32, 16), TRT, bias=(bf16, *TRT), gateless=128),
        "fp8-block fp8-block-ue8m0": Recipe(
            (128, 128), (f.SWAP, f.ROW16, f.BLOCKK), (f.SWAP,), bias=(bf16, f.SWAP, f.ROW16)
        ),
        "mxfp8 mxfp4 mxfp4-a8": Recipe((256, 128), TRT, (e8m0, *TRT, f.SF128), bias=TRT),
        "nvfp4 nvfp4-a16": Recipe((256, 64), TRT, (e4m3, *TRT, f.SF128), bias=(bf16, *TRT), gateless=128),
    },
    "ascend": {
        "bf16": Recipe((1, 1)),
        "w8a8": Recipe((32, 32), (f.NZ8,), (bf16,)),
        "w4a8": Recipe((64, 64), (f.NZ4,), (lambda scales: scales.view(np.uint32).astype(np.uint64),)),
    },
    "paddle": {
        "bf16": Recipe((1, 1)),
        "w8a16": Recipe((64, 64), (lambda codes: codes + np.uint8(128), f.WINT8), (bf16,)),
        "w4a16": Recipe((64, 64), (f.PLUS_8, f.WINT4), (bf16,)),
        "w4a8": Recipe((64, 64), (f.PADDLE_W4A8,), (bf16,)),
        "w4a8-fp8": Recipe((128, 128), (f.SIGN_AND_MAGNITUDE, f.W4AFP8), (bf16,)),
    },
}
RECIPES = {
    (target, name): row for target, rows in BY_TARGET.items() for names, row in rows.items() for name in names.split()
}
SUFFIXES = {
    "codes": "weight",
    "scales": "weight_scale",
    "global_scale": "weight_scale_2",
    "input_scale": "input_scale",
    "bias": "bias",
}


def plain_parts(expert, down, channels, hidden, intermediate):
    """One rank's w13 or w2: sliced, padded with zeros, and joined."""
    spec, pieces = expert.up.spec, {}
    for matrix in [expert.down] if down else filter(None, [expert.gate, expert.up]):
        for key, part in matrix.parts.items():
            # The rows and columns of the matrix that each item covers; 0 for all.
            covers = {"codes": (1, 8 / spec.element.bits), "scales": spec.block, "bias": (1, 0)}.get(key, (0, 0))
            if step := covers[down]:
                cut = slice(int(channels.start // step), math.ceil(channels.stop / step))
                part = part[:, cut] if down else part[cut]
            sizes = (hidden, intermediate) if down else (intermediate, hidden)
            part = f.pad(*(int(size // each) if each else 1 for size, each in zip(sizes, covers, strict=True)))(part)
            part = 0 * part if key == "bias" and down and channels.start else part
            pieces[key] = [*pieces.get(key, []), part] if covers[0] else [part]
    return {key: np.vstack(parts) for key, parts in pieces.items()}


def check_bytes(target, scheme, shape, shares):
    recipe = RECIPES[target, scheme.name]
    experts, _, data = write(target, scheme, shape, len(shares))
    hidden = shape.hidden + -shape.hidden % recipe.multiples[0]
    intermediate = len(shares[0]) + -len(shares[0]) % max(recipe.multiples[1], 1 if shape.gated else recipe.gateless)
    for rank, channels in enumerate(shares):
        for stem, down in (("w13", False), ("w2", True)):
            expected = {}
            for expert in experts:
                for key, part in plain_parts(expert, down, channels, hidden, intermediate).items():
                    for step in getattr(recipe, key):
                        part = part if step in ONLY_GATED and (down or not shape.gated) else step(part)
                    expected[key] = expected.get(key, b"") + part.tobytes()
            prefix = f"{BLOCK}.experts.{f'rank{rank}.' if len(shares) > 1 else ''}{stem}_"
            assert [key for key in expected if data[prefix + SUFFIXES[key]].tobytes() != expected[key]] == [], prefix


def test_every_row_has_a_recipe():
    assert set(RECIPES) == set(PAIRS)


@pytest.mark.parametrize(("target", "name"), PAIRS)
def test_bytes_follow_the_recipe(target, name):
    check_bytes(target, SCHEMES[name], ExpertShape(2, 72, 136, bias=BF16), [range(136)])
    check_bytes(target, SCHEMES[name], ExpertShape(1, 40, 24, gated=False, bias=BF16), [range(24)])
    check_bytes(target, SCHEMES[name], ExpertShape(1, 392, 256, bias=BF16), [range(128), range(128, 256)])


@pytest.mark.parametrize("name", ["fp8-tensor", "mxfp4-a8", "w4a8-fp8", "w8a8"])
def test_static_fp8_inputs_double_their_scale_on_mi300(name):
    check_bytes("rocm-mi300", SCHEMES[name].with_static_activations(), ExpertShape(1, 64, 64), [range(64)])


def test_a_recipe_catches_a_fault_that_a_round_trip_cannot(monkeypatch):
    kernel = TARGETS["rocm"].kernels["mxfp4"]
    shuffled_twice = replace(kernel, edits=(*kernel.edits, with_layout(codes=AITER_TILE16)))
    monkeypatch.setitem(TARGETS["rocm"].kernels, "mxfp4", shuffled_twice)
    with pytest.raises(AssertionError, match="w13"):
        check_bytes("rocm", SCHEMES["mxfp4"], ExpertShape(1, 64, 64), [range(64)])


def integers(codes):
    return (f.nibbles(codes).astype(int) ^ 8) - 8


def test_ascend_scale_bias_sums_each_ranks_own_columns():
    (expert,), _, data = write("ascend", SCHEMES["w4a8"], ExpertShape(1, 64, 144), tp=2)
    for rank, weights in enumerate(np.hsplit(integers(expert.down.codes) * expert.down.scales, 2)):
        assert np.array_equal(data[f"{BLOCK}.experts.rank{rank}.w2_scale_bias"].view(np.float32), 8 * weights.sum(1))


@pytest.mark.parametrize(
    ("name", "static", "largest_input", "divisor"),
    [("w4a8", True, 127, 127 * 112), ("w4a8-fp8", True, 448, 448 * 7 / 512), ("w4a8-fp8", False, 448, 440 * 7 / 512)],
)
def test_paddle_folds_scales_as_fastdeploy_does(name, static, largest_input, divisor):
    scheme = SCHEMES[name].with_static_activations() if static else SCHEMES[name]
    (expert,), stored, data = write("paddle", scheme, ExpertShape(1, 256, 384, gated=False))
    assert codec_of(stored).scheme.down_rotation == 128
    for stem, matrix, gain in (("w13", expert.up, 1), ("w2", expert.down, math.sqrt(128))):
        weight_peak = 7 * matrix.scales.astype(float) / gain
        input_peak = largest_input * matrix.input_scale.item() * gain if static else 1
        folded = weight_peak * input_peak / divisor
        folded = f.W4AFP8_SCALE(folded) if name == "w4a8-fp8" else folded
        tensors = {key.partition(f".{stem}_")[2]: value.view(np.float32) for key, value in data.items()}
        np.testing.assert_allclose(tensors["folded_scale"], folded.ravel(), rtol=2**-24)
        if static:
            np.testing.assert_allclose(tensors["activation_scale"], 1 / input_peak, rtol=2**-24)
