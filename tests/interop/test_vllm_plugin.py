"""The plug-in's Triton kernels, and the linears that it keeps in FP8, in vLLM's models. It needs a Hopper GPU."""

import pytest
import torch

import moeq
from moeq.checkpoint.reader import Checkpoint
from moeq.checkpoint.to_torch import load_tensor
from moeq.formats.elements import E2M1, E4M3
from moeq.formats.schemes import SCHEMES
from moeq.formats.targets import TARGETS
from tests.support.interop import relative_error, with_fp8_attention, write

pytest.importorskip("vllm")  # pytest keeps the module below half imported if it has skipped itself
if not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0):
    pytest.skip("needs a Hopper GPU", allow_module_level=True)

from tests.interop.test_vllm import BOUNDS, HIDDEN, TOKENS, quantized_linears, served, source_of, steady_tokens
from tests.interop.test_vllm import rendezvous as rendezvous

pytestmark = [pytest.mark.gpu, pytest.mark.interop]

ACTIVATION_BOUNDS = BOUNDS | {E2M1: 2.0**-2}
"""Half a step of E2M1 too, which Hopper's own kernels do not round to."""


def assert_block_agrees(model, folder):
    """The first MoE block runs on the Triton backend, and is near the torch backend's result."""
    name, layer = next((name, one) for name, one in model.named_modules() if hasattr(one, "fused_moe"))
    reference = moeq.FusedMoE.from_checkpoint(folder, 0, "cpu", "torch")
    x, inputs = steady_tokens(reference.router), Checkpoint.open(folder).layers[0].scheme.activations
    found = model.get_submodule(name.partition(".experts")[0])(x.cuda().bfloat16())
    assert layer.fused_moe.backend == "triton"
    assert relative_error(found, reference(x)) < ACTIVATION_BOUNDS[inputs and inputs.element]


@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_scheme(tmp_path, rendezvous, scheme):
    target = next(name for name, target in TARGETS.items() if target.kernel(SCHEMES[scheme]))
    folder = write(source_of("qwen3_moe", tmp_path), tmp_path / "out", scheme, target=target)
    with served(folder, rendezvous) as model:
        assert_block_agrees(model, folder)


@pytest.mark.parametrize(
    "model_type",
    ["gpt_oss", "llama4_text", "deepseek_v3", "ernie4_5_moe", "nemotron_h", "qwen3_5_moe", "qwen3_vl_moe"],
)
def test_families(tmp_path, rendezvous, model_type):
    folder = write(source_of(model_type, tmp_path), tmp_path / "out", "mxfp4", target="rocm")
    with served(folder, rendezvous) as model:
        assert_block_agrees(model, folder)


@pytest.mark.parametrize("scheme", ["fp8-tensor", "fp8-channel", "fp8-block", "fp8-block-ue8m0", "mxfp4"])
def test_shared_experts_stay_quantized_in_fp8_alone(tmp_path, rendezvous, scheme):
    folder = write(source_of("glm4_moe", tmp_path), tmp_path / "out", scheme, target="rocm", shared_experts=True)
    kept = {"shared_experts.gate_up_proj", "shared_experts.down_proj"} if "fp8" in scheme else set()
    with served(folder, rendezvous) as model:
        assert quantized_linears(model) == kept
        assert_block_agrees(model, folder)


def test_a_sources_fp8_attention_stays_in_fp8(tmp_path, rendezvous):
    source = with_fp8_attention(write(source_of("qwen3_moe", tmp_path), tmp_path / "fp8", "fp8-block"))
    folder, attention = write(source, tmp_path / "out", "mxfp4", target="rocm"), "model.layers.0.self_attn"
    weight = torch.cat([load_tensor(Checkpoint.open(source), f"{attention}.{name}_proj.weight") for name in "qkv"])
    x = torch.randn(TOKENS, HIDDEN, generator=torch.Generator().manual_seed(0)).bfloat16()
    with served(folder, rendezvous) as model:
        assert quantized_linears(model) == {"self_attn.qkv_proj", "self_attn.o_proj"}
        found, _ = model.get_submodule(f"{attention}.qkv_proj")(x.cuda())
        assert relative_error(found, x.float() @ weight.T) < BOUNDS[E4M3]
