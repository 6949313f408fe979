"""Quantized experts that are fused, stacked, transposed or unlike one another are read to their exact values."""

import itertools

import pytest
import torch

import moeq
from moeq.checkpoint.reader import Checkpoint
from moeq.checkpoint.to_torch import load_experts
from moeq.errors import MoeqError
from moeq.formats.casts import dequantize
from moeq.formats.widening import WIDENED
from tests.support.interop import our_weights
from tests.support.publishers import BLOCK_FP8, fp8_in, kimi, kimi_config, mxfp4, nvfp4, plain, publish
from tests.support.tiny import save_checkpoint

BLOCK, EXPERTS, HIDDEN = "model.layers.0.mlp", 3, 256
BY_ROW = {"num_bits": 8, "type": "float", "strategy": "channel"}
MX = {"dtype": "fp4", "qscheme": "per_group", "group_size": 32, "is_dynamic": False, "scale_format": "e8m0"}
QUARK = {"quant_method": "quark", "global_quant_config": {"weight": MX}}
FORMATS = {
    "fp8-block": (fp8_in((128, 128), "weight_scale_inv"), BLOCK_FP8),
    "fp8-channel": (fp8_in((1, None), scale_dtype=torch.bfloat16), kimi_config(**BY_ROW)),
    "fp8-tensor": (fp8_in((None, None)), {"quant_method": "fp8"}),
    "mxfp8": (fp8_in((1, 32), scale_dtype=torch.float8_e8m0fnu), {"quant_method": "modelopt", "quant_algo": "MXFP8"}),
    "nvfp4-a16": (nvfp4, {"quant_method": "modelopt", "quant_algo": "W4A16_NVFP4"}),
    "mxfp4": (mxfp4, QUARK),
    "w4a16": (kimi, kimi_config()),
}
SPELLINGS = {
    "bare": lambda suffix: suffix.removeprefix("weight"),
    "underscore": lambda suffix: "" if suffix == "weight" else f"_{suffix}",
    "module": lambda suffix: f".{suffix}",
}


def stacks(store, stems, spell=SPELLINGS["bare"], transposed=False, inner=384):
    """The tensors of stacks under `stems`, which are those of gate and up, together or apart, and of down."""
    torch.manual_seed(0)
    shapes = [(2 * inner // (len(stems) - 1), HIDDEN)] * (len(stems) - 1) + [(HIDDEN, inner)]
    tensors, values = {}, []
    for stem, shape in zip(stems, shapes, strict=True):
        stored, value = zip(*(store(torch.empty(shape)) for _ in range(EXPERTS)), strict=True)
        values.append(torch.stack(value))
        for suffix in stored[0]:
            stack = torch.stack([one[suffix] for one in stored])
            tensors[f"{BLOCK}.{stem}{spell(suffix)}"] = (
                stack.mT.contiguous() if transposed and stack.ndim == 3 else stack
            )
    return tensors, torch.cat(values[:-1], 1), values[-1]


def fused(store, **options):
    return stacks(store, ("experts.gate_up_proj", "experts.down_proj"), **options)


def opened(folder, tensors, declared, model_type="newcomer"):
    config = {"model_type": model_type, "num_experts": EXPERTS, "quantization_config": declared}
    return Checkpoint.open(save_checkpoint(folder / "in", tensors, config))


def assert_values(checkpoint, gate_up, down, interleaved=False):
    halves = (gate_up[:, ::2], gate_up[:, 1::2]) if interleaved else gate_up.chunk(2, 1)
    found = load_experts(checkpoint, checkpoint.layers[0]).projections.values()
    torch.testing.assert_close([dequantize(matrix) for matrix in found], [*halves, down], rtol=0, atol=0)
    assert not checkpoint.others


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("scheme", FORMATS)
def test_fused_experts_keep_their_codes(tmp_path, scheme, spelling, transposed):
    store, declared = FORMATS[scheme]
    tensors, *values = fused(store, spell=SPELLINGS[spelling], transposed=transposed)
    checkpoint = opened(tmp_path, tensors, declared)
    assert checkpoint.layers[0].scheme.name == scheme
    assert_values(checkpoint, *values)


@pytest.mark.parametrize("scheme", FORMATS)
@pytest.mark.parametrize("stems", [("input_linear", "output_linear"), ("gate_proj", "up_proj", "down_proj")])
def test_stacks_that_are_modules(tmp_path, scheme, stems):
    store, declared = FORMATS[scheme]
    tensors, *values = stacks(store, stems, SPELLINGS["module"])
    assert_values(opened(tmp_path, tensors, declared), *values)


@pytest.mark.parametrize("shape", [(), (1,), (1, 1, 1)])
def test_one_scale_for_the_whole_stack(tmp_path, shape):
    tensors, *values = fused(nvfp4, spell=SPELLINGS["underscore"], transposed=True)
    tensors |= {name: torch.full(shape, 1 / 512) for name in tensors if name.endswith("scale_2")}
    assert_values(opened(tmp_path, tensors, FORMATS["nvfp4-a16"][1], "llama4_text"), *values)


def test_a_scale_for_gate_and_one_for_up(tmp_path):
    tensors, *values = fused(fp8_in((384, None)))
    tensors |= {name: one.squeeze() for name, one in tensors.items() if name.endswith("scale")}
    assert_values(opened(tmp_path, tensors, {"quant_method": "fp8"}), *values)


@pytest.mark.parametrize("inner", [64, 192, 320])
def test_blocks_that_hold_rows_of_both_gate_and_up(tmp_path, inner):
    tensors, *values = fused(FORMATS["fp8-block"][0], inner=inner)
    assert_values(opened(tmp_path, tensors, BLOCK_FP8), *values)


@pytest.mark.parametrize("arrangement", ["transposed", "upright", "apart"])
@pytest.mark.parametrize("scheme", ["mxfp4", "fp8-block"])
def test_gpt_oss_alternates_its_rows_in_every_arrangement(tmp_path, scheme, arrangement):
    store, declared = FORMATS[scheme]
    tensors, gate_up, down = fused(store, spell=SPELLINGS["module"], transposed=arrangement == "transposed")
    tensors[f"{BLOCK}.experts.gate_up_proj.bias"] = bias = gate_up[..., 0].contiguous()
    tensors[f"{BLOCK}.experts.down_proj.bias"] = down[..., 0].contiguous()
    if arrangement == "apart":
        pairs = itertools.product(tensors.items(), range(EXPERTS))
        tensors = {name.replace(".experts.", f".experts.{e}."): stack[e].clone() for (name, stack), e in pairs}
    checkpoint = opened(tmp_path, tensors, declared, "gpt_oss")
    assert_values(checkpoint, gate_up, down, interleaved=True)
    assert torch.equal(load_experts(checkpoint, checkpoint.layers[0]).up.bias[..., 0], bias[:, 1::2])


@pytest.mark.parametrize("lost", ["gate_up_proj", "gate_up_proj_scale_inv", "down_proj", "down_proj_scale_inv"])
def test_a_fused_layer_that_lacks_a_tensor_is_refused(tmp_path, lost):
    tensors, *_ = fused(FORMATS["fp8-block"][0])
    del tensors[f"{BLOCK}.experts.{lost}"]
    with pytest.raises(MoeqError, match=BLOCK):
        opened(tmp_path, tensors, BLOCK_FP8)


def test_fused_experts_are_converted_and_verified(tmp_path):
    tensors, gate_up, _ = fused(FORMATS["fp8-block"][0], transposed=True)
    moeq.convert(opened(tmp_path, tensors, BLOCK_FP8).folder, tmp_path / "out", format="compressed-tensors")
    assert torch.equal(our_weights(tmp_path / "out")[f"{BLOCK}.experts.2.up_proj"], gate_up[2, 384:])
    assert moeq.verify(tmp_path / "out", quick=True)["passed"]


@pytest.mark.parametrize(
    "stores",
    [
        [plain(torch.bfloat16)] * 4 + [plain(torch.float16), plain(torch.float32)],
        [FORMATS["fp8-block"][0]] * 2 + [plain(torch.bfloat16)],
        [FORMATS["fp8-block"][0]] * 3 + [fp8_in((128, 128), "weight_scale_inv", scale_dtype=torch.bfloat16)] * 3,
        [nvfp4, nvfp4, FORMATS["fp8-channel"][0]],
    ],
    ids=["float types", "down unquantized", "scale types", "schemes"],
)
def test_a_layer_whose_matrices_differ(tmp_path, stores):
    in_turn = itertools.cycle(stores)
    values = publish(tmp_path / "in", lambda weight: next(in_turn)(weight), None, BLOCK_FP8)
    assert Checkpoint.open(tmp_path / "in").layers[0].scheme == WIDENED
    torch.testing.assert_close(our_weights(tmp_path / "in"), values, rtol=0, atol=0)
    moeq.quantize(tmp_path / "in", tmp_path / "out", scheme="bf16")
    torch.testing.assert_close(our_weights(tmp_path / "out"), values, rtol=2**-8, atol=0)
    assert moeq.verify(tmp_path / "out", quick=True)["passed"]
