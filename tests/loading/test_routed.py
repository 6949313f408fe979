"""A checkpoint that is kernel-ready for the chip reaches AITER as the bytes of its files. Others are laid out anew."""

from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch

import moeq
from moeq import FusedMoE
from moeq.checkpoint.reader import Checkpoint
from moeq.formats import fields
from moeq.formats.codec import ExpertCodec
from moeq.loading.block import load_routed
from moeq.runtime.backends.aiter.kernels import TARGET_OF_ARCH
from tests.support.aiter_cases import EVERY_KERNEL, assert_computes
from tests.support.faults import plant
from tests.support.kernel_cases import Shape, assert_same_bits, errors
from tests.support.models import tiny_model
from tests.support.tiny import load_all, tiny_checkpoint

SHAPE = Shape("tiny", 8, 2, 224, 96)


def quantized(source, name="out", **options):
    moeq.quantize(source, source.parent / name, device="cpu", **options)
    return source.parent / name


@pytest.fixture
def source(tmp_path):
    return tiny_checkpoint(tmp_path / "source", experts=SHAPE.experts, hidden=SHAPE.hidden, intermediate=SHAPE.inner)


def inputs(hidden=SHAPE.hidden):
    random = torch.Generator().manual_seed(0)
    best, ids = torch.randn(40, SHAPE.experts, generator=random).topk(SHAPE.top_k)
    return torch.randn(40, hidden, generator=random).bfloat16(), ids, best.softmax(-1)


@contextmanager
def no_layout_code():
    """Every layout is applied and undone through these two functions."""
    with (
        patch.object(fields, "apply_chain", side_effect=AssertionError("a layout was applied")),
        patch.object(fields, "undo_chain", side_effect=AssertionError("a layout was undone")),
    ):
        yield


def given_to_aiter(chip):
    """The tensors of the last call, under their names in a checkpoint."""
    last = chip.calls[-1]
    if "w1" in last:
        matrices = {"w13": [last[key] for key in ("w1", "w1_scale", "bias1")]}
        matrices["w2"] = [last[key] for key in ("w2", "w2_scale", "bias2")]
    else:
        calls = zip(("w13", "w2"), chip.calls[-2:], strict=True)
        matrices = {name: [call["w"].mT, call["w_scales"].mT, call["bias"]] for name, call in calls}
    return {
        f"{name}_{suffix}": tensor
        for name, tensors in matrices.items()
        for suffix, tensor in zip(("weight", "weight_scale", "bias"), tensors, strict=True)
        if tensor is not None
    }


def assert_gets_the_files_bytes(chip, moe, folder, prefix="model.layers.1.mlp.experts.", experts=slice(None)):
    stored = {name.removeprefix(prefix): tensor for name, tensor in load_all(folder).items() if prefix in name}
    given, held = given_to_aiter(chip), {buffer.data_ptr() for buffer in moe.buffers()}
    assert given.keys() == stored.keys()
    for name, tensor in given.items():
        assert torch.equal(tensor.view(torch.uint8).flatten(), stored[name][experts].view(torch.uint8).flatten()), name
        assert tensor.data_ptr() in held, f"{name} is copied at each call"


@pytest.mark.parametrize(("arch", "scheme"), EVERY_KERNEL)
def test_aiter_gets_the_files_bytes_and_no_layout_code_runs(aiter_on, source, arch, scheme):
    folder, chip = quantized(source, scheme=scheme, target=TARGET_OF_ARCH[arch]), aiter_on(arch)
    with patch.object(ExpertCodec, "decode_rank", autospec=True, side_effect=ExpertCodec.decode_rank) as decode:
        FusedMoE.from_checkpoint(folder, 0, "cpu")
    assert [call.args[2] for call in decode.call_args_list] == [0, 2, 4, 7], "only the self-check's sample is decoded"
    with no_layout_code():
        moe = FusedMoE.from_checkpoint(folder, 1, "cpu")
        out = moe.run_experts(*inputs())
    assert moe.backend == "aiter"
    assert_gets_the_files_bytes(chip, moe, folder)
    assert_computes(out, arch, load_routed(Checkpoint.open(folder), 1), *inputs())
    assert_same_bits(moe.state_dict(), FusedMoE.from_checkpoint(folder, 1, "cpu", "torch").state_dict())


@pytest.mark.parametrize("arch", TARGET_OF_ARCH)
@pytest.mark.parametrize(
    ("tp", "placement"), [(1, [[6, 0, 3], [1, 2, 7, 4, 5]]), (2, [range(8)]), (2, [[0, 2, 4, 6], [7, 5, 3, 1]])]
)
def test_an_engines_ranks_get_their_own_bytes(aiter_on, tmp_path, arch, tp, placement):
    """gpt-oss has biases. Its 544 channels split into 288 and 256, and both ranks are padded as the wider one is."""
    tiny_model("gpt_oss", tmp_path / "source", intermediate=544, swiglu_limit=7.0)
    folder, chip = quantized(tmp_path / "source", scheme="mxfp4", target=TARGET_OF_ARCH[arch], tp=tp), aiter_on(arch)
    parts = []
    for rank in range(tp * len(placement)):
        share = {"tp": tp, "ep": len(placement), "placement": placement, "rank": rank}
        share |= {"reduce_results": False, "routed_only": True}
        FusedMoE.from_checkpoint(folder, 0, "cpu", **share)
        with no_layout_code():
            moe = FusedMoE.from_checkpoint(folder, 1, "cpu", **share)
            parts.append(moe.run_experts(*inputs(64)))
        prefix = "model.layers.1.mlp.experts." + (f"rank{rank % tp}." if tp > 1 else "")
        assert_gets_the_files_bytes(chip, moe, folder, prefix, list(placement[rank // tp]))
        assert_same_bits(moe.state_dict(), FusedMoE.from_checkpoint(folder, 1, "cpu", "torch", **share).state_dict())
        if arch == "gfx950":
            assert (chip.calls[-1]["expert_mask"] is None) == (len(placement) == 1)
    assert_computes(sum(parts), arch, load_routed(Checkpoint.open(folder), 1), *inputs(64))


def test_every_rank_runs_on_the_layers_largest_static_scale(aiter_on, tmp_path):
    tiny_model("qwen3_moe", tmp_path / "source", tokenizer=True)
    options = {"calibration": "default", "calibration_tokens": 256, "method": "nearest", "static_activations": True}
    folder, chip = quantized(tmp_path / "source", scheme="fp8-tensor", target="mi300", **options), aiter_on("gfx942")
    name = "model.layers.0.mlp.experts.w2_input_scale"
    plant(folder, lambda tensors: tensors[name][7:].mul_(16))
    share = {"ep": 2, "rank": 0, "reduce_results": False}
    moe = FusedMoE.from_checkpoint(folder, 0, "cpu", "aiter", **share)
    moe.run_experts(*inputs(64))
    assert chip.calls[-1]["a2_scale"] == load_all(folder)[name].max()
    assert_same_bits(moe.state_dict(), FusedMoE.from_checkpoint(folder, 0, "cpu", "torch", **share).state_dict())


@pytest.mark.parametrize(
    "options", [{"format": "compressed-tensors"}, {"target": "mi300"}, {"target": "rocm", "tp": 2}]
)
def test_any_other_checkpoint_is_laid_out_as_the_chips_own(aiter_on, source, options):
    other, own = quantized(source, "other", scheme="mxfp4", **options), quantized(source, scheme="mxfp4", target="rocm")
    chip = aiter_on("gfx950")
    with no_layout_code(), pytest.raises(AssertionError, match="a layout was undone"):
        FusedMoE.from_checkpoint(other, 1, "cpu")
    moe = FusedMoE.from_checkpoint(other, 1, "cpu", "aiter")
    moe.run_experts(*inputs())
    assert_gets_the_files_bytes(chip, moe, own)


@pytest.mark.parametrize("shared_experts", [False, True])
def test_a_whole_block_with_a_shared_expert(aiter_on, tmp_path, shared_experts):
    """Quantized, the shared expert joins the routed ones, as it does in the other backends."""
    tiny_model("deepseek_v3", tmp_path / "source", hidden=128, intermediate=128)
    folder = quantized(tmp_path / "source", scheme="fp8-block", target="rocm", shared_experts=shared_experts)
    aiter_on("gfx950")
    layer = Checkpoint.open(folder).layers[0].index
    moe, twin = (FusedMoE.from_checkpoint(folder, layer, "cpu", backend) for backend in ("aiter", "torch"))
    assert bool(moe.num_fused_shared) == shared_experts
    assert_same_bits(moe.state_dict(), twin.state_dict())
    x = inputs(128)[0]
    assert errors(moe(x), twin(x)).max() < 2**-4  # a step of FP8
