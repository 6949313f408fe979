"""vLLM's own config parsing, weight loader and MoE kernels against FusedMoE. It needs vLLM and a Hopper GPU.

With `-s`, each case prints the kernel that vLLM chose and its error.
"""

import math
from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

import moeq
from moeq.checkpoint.reader import Checkpoint
from moeq.checkpoint.to_torch import load_tensor
from moeq.formats.elements import E4M3, INT8
from moeq.formats.schemes import SCHEMES
from moeq.loading.block import load_block_parts, load_routed
from tests.support.engine_cases import NEEDS
from tests.support.interop import compared_rows, relative_error, with_fp8_attention, write
from tests.support.models import tiny_model
from tests.support.tiny import load_all

pytest.importorskip("vllm")
if not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0):
    pytest.skip("needs a Hopper GPU", allow_module_level=True)

from vllm.config import set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.model_loader import get_model
from vllm.utils.deep_gemm import is_deep_gemm_e8m0_used
from vllm.v1.worker.workspace import init_workspace_manager

pytestmark = [pytest.mark.gpu, pytest.mark.interop]

DEVICE = "cuda"
HIDDEN, INTERMEDIATE, TOKENS = 512, 256, 48

BOUNDS = {None: 2.0**-6, INT8: 2.0**-5, E4M3: 2.0**-4}
"""By the activations' type. Kernels round to bf16 after each product, which is allowed four steps. Inputs that differ
by one such step may then round to neighbouring codes: half a step of E4M3, or one of int8 on a peak of 4 deviations."""
SCALES_ROUNDED_AGAIN = {"w4a8-fp8": 2.0**-4}
"""CUTLASS rounds the scales of the groups to E4M3. That error is independent of the activations', so squares add."""
WEIGHT_ONLY = ("mxfp4-a4", "nvfp4")
"""Hopper has no such arithmetic, and vLLM leaves the activations in bf16."""


@pytest.fixture(scope="module")
def rendezvous(tmp_path_factory):
    init_workspace_manager(torch.device(DEVICE, 0))
    return (tmp_path_factory.mktemp("vllm") / "store").as_uri()


@contextmanager
def served(folder, rendezvous, moe_backend="auto"):
    """The whole model, as vLLM's worker loads it."""
    config = EngineArgs(
        model=str(folder),
        dtype="bfloat16",
        skip_tokenizer_init=True,
        enforce_eager=True,
        max_model_len=64,
        max_num_seqs=4,
        moe_backend=moe_backend,
        max_num_batched_tokens=64,
        attention_backend="TRITON_MLA" if "kv_lora_rank" in Checkpoint.open(folder).config else "TRITON_ATTN",
    ).create_engine_config()
    with set_current_vllm_config(config), torch.inference_mode():
        init_distributed_environment(1, 0, rendezvous, 0, backend="gloo")
        ensure_model_parallel_initialized(1, 1)
        # vLLM packs W4A8 scales on the default stream, whichever an earlier model left current.
        with torch.cuda.stream(torch.cuda.default_stream()):
            model = get_model(vllm_config=config)
        torch.cuda.synchronize()
        with set_forward_context(None, config, num_tokens=TOKENS):
            yield model


def steady_tokens(router):
    """Those whose experts no rounding of the logits can change."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(4 * TOKENS, HIDDEN, generator=generator).bfloat16().float()
    logits = router.logits(x)
    shaken = [
        router.select_experts(logits + 0.03 * torch.randn(logits.shape, generator=generator))[0] for _ in range(32)
    ]
    ids = torch.stack(shaken).sort().values
    return x[(ids == ids[0]).all(2).all(0)][:TOKENS]


def reference(checkpoint, layer):
    """Tokens, FusedMoE's output for them, and how far a kernel may be from it."""
    routed, parts = load_routed(checkpoint, layer), load_block_parts(checkpoint, layer)
    if routed.scheme.name in WEIGHT_ONLY:
        routed = replace(routed, scheme=replace(routed.scheme, activations=None))
    elif routed.scheme.weights.block[0] > 1:  # vLLM's own settings choose the type of the activations' scales
        like = SCHEMES["fp8-block-ue8m0" if is_deep_gemm_e8m0_used() else "fp8-block"]
        routed = replace(routed, scheme=replace(routed.scheme, activations=like.activations))
    x, inputs = steady_tokens(parts.router), routed.scheme.activations
    moe = moeq.FusedMoE(routed, parts.router, parts.shared, parts.shared_gate, "torch")
    bound = math.hypot(BOUNDS[inputs and inputs.element], SCALES_ROUNDED_AGAIN.get(routed.scheme.name, 0))
    return x.to(DEVICE, torch.bfloat16), moe(x), bound


def compare(model, folder):
    """The largest error of a layer, as a share of its bound. NaN stays NaN."""
    checkpoint, shares = Checkpoint.open(folder), []
    found = {name: one.quant_method for name, one in model.named_modules() if isinstance(one, RoutedExperts)}
    for layer, (name, method) in zip(checkpoint.layers, found.items(), strict=True):
        x, wanted, bound = reference(checkpoint, layer.index)
        error = relative_error(model.get_submodule(name.partition(".experts")[0])(x), wanted)
        kernel = type(getattr(method.moe_kernel, "fused_experts", None)).__name__
        print(f"{layer.scheme}: {type(method).__name__} with {kernel} is off by {error:.4f} of {bound:.4f}")
        shares.append(error / bound)
    return torch.tensor(shares).max().item()


def quantized_linears(model):
    """A bf16 weight that is taken for a quantized one loads without an error."""
    linears = {name: module for name, module in model.named_modules() if isinstance(module, LinearBase)}
    names = [name for name, module in linears.items() if not isinstance(module.quant_method, UnquantizedLinearMethod)]
    return {".".join(name.split(".")[-2:]) for name in names}


def assert_agrees(folder, rendezvous, linears=(), moe_backend="auto"):
    with served(folder, rendezvous, moe_backend) as model:
        assert quantized_linears(model) == set(linears)
        assert compare(model, folder) < 1


def source_of(model_type, tmp_path, layers=1):
    sizes = {"hidden": HIDDEN, "intermediate": INTERMEDIATE, "experts": 8, "layers": layers}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4}
    tiny_model(model_type, tmp_path / "source", **sizes | heads | NEEDS.get(model_type, {}))
    return tmp_path / "source"


@pytest.mark.parametrize(("row", "static", "group"), compared_rows("vllm"))
def test_rows_of_the_table(tmp_path, rendezvous, row, static, group):
    model_type = "gpt_oss" if row.format == "mxfp4" else "qwen3_moe"
    folder = write(source_of(model_type, tmp_path), tmp_path / "out", row.scheme, static, group, format=row.format)
    assert_agrees(folder, rendezvous, moe_backend=row.flags.removeprefix("--moe-backend ") or "auto")


@pytest.mark.parametrize(("scheme", "static"), [("fp8-channel", False), ("fp8-tensor", True)])
def test_llama_4_is_right_with_the_flag_that_avoids_cutlass(tmp_path, rendezvous, scheme, static):
    folder = write(source_of("llama4_text", tmp_path), tmp_path / "out", scheme, static, format="compressed-tensors")
    assert_agrees(folder, rendezvous, moe_backend="triton")


def test_cutlass_weights_llama_4_s_experts_twice(tmp_path, rendezvous):
    """On their inputs, as it should, and again on their outputs."""
    folder = write(source_of("llama4_text", tmp_path), tmp_path / "out", "fp8-channel", format="compressed-tensors")
    checkpoint = Checkpoint.open(folder)
    (x, right, bound), moe = reference(checkpoint, 0), moeq.FusedMoE.from_checkpoint(folder, 0, "cpu")
    ids, weights = moe.router.select_experts(moe.router.logits(x.cpu()))
    twice = right + (weights - 1) * moe.run_experts(x.cpu().float(), ids, weights)
    with served(folder, rendezvous) as model:
        found = model.model.layers[0].feed_forward(x)
    errors = relative_error(found, twice), relative_error(found, right)
    print(f"It is off by {errors[0]:.4f} from twice and {errors[1]:.4f} from once")
    assert errors[0] < min(errors[1], bound)


@pytest.mark.parametrize(
    ("model_type", "scheme", "format"),
    [
        ("granitemoe", "fp8-channel", "compressed-tensors"),
        ("granitemoe", "fp8-block", "fp8"),
        ("mixtral", "w8a8", "compressed-tensors"),
        ("mixtral", "fp8-block", "fp8"),
        ("glm4_moe", "fp8-block", "fp8"),
        ("glm4_moe", "fp8-channel", "quark"),
        ("minimax_m2", "fp8-block", "fp8"),
        ("llama4_text", "fp8-block", "fp8"),
        ("llama4_text", "fp8-channel", "quark"),
        ("qwen3_next", "fp8-block", "fp8"),
        ("qwen3_5_moe_text", "fp8-block", "fp8"),
        ("qwen3_5_moe", "fp8-block", "fp8"),
        ("qwen3_vl_moe", "fp8-block", "fp8"),
        ("deepseek_v3", "fp8-block", "fp8"),
        ("nemotron_h", "fp8-channel", "compressed-tensors"),
        ("ernie4_5_moe", "fp8-channel", "compressed-tensors"),
    ],
)
def test_other_families(tmp_path, rendezvous, model_type, scheme, format):
    folder = write(source_of(model_type, tmp_path), tmp_path / "out", scheme, engine="vllm", format=format)
    assert_agrees(folder, rendezvous)


@pytest.mark.parametrize(("scheme", "format"), [("fp8-block", "fp8"), ("fp8-channel", "quark")])
def test_mamba_modules_that_it_renames_stay_unquantized(tmp_path, rendezvous, scheme, format):
    folder = write(source_of("granitemoehybrid", tmp_path, 2), tmp_path / "out", scheme, format=format)
    with served(folder, rendezvous) as model:
        assert quantized_linears(model) == set()


def test_quantized_shared_experts(tmp_path, rendezvous):
    folder = write(source_of("glm4_moe", tmp_path), tmp_path / "out", "fp8-channel", shared_experts=True)
    assert_agrees(folder, rendezvous, ["shared_experts.gate_up_proj", "shared_experts.down_proj"])


@pytest.mark.parametrize(
    ("format", "layers"),
    [
        ("compressed-tensors", "{0: fp8-channel, 1: bf16, 2: w8a8}"),
        ("quark", "{0: fp8-channel, 1: bf16, 2: fp8-tensor}"),
        ("modelopt", "{0: nvfp4-a16, 1: bf16, 2: fp8-block}"),
        ("fp8", "{1: bf16}"),
    ],
)
def test_layers_that_differ(tmp_path, rendezvous, format, layers):
    (tmp_path / "recipe.yaml").write_text(f"scheme: fp8-block\nformat: {format}\nlayers: {layers}")
    moeq.quantize(source_of("qwen3_moe", tmp_path, 3), tmp_path / "out", recipe=tmp_path / "recipe.yaml")
    assert_agrees(tmp_path / "out", rendezvous)


@pytest.mark.parametrize(
    ("scheme", "format"), [("fp8-channel", "compressed-tensors"), ("fp8-channel", "quark"), ("w4a8-fp8", "w4afp8")]
)
def test_fp8_attention_kept_beside_other_experts(tmp_path, rendezvous, scheme, format):
    source = with_fp8_attention(write(source_of("qwen3_moe", tmp_path), tmp_path / "fp8", "fp8-block"))
    folder, attention = write(source, tmp_path / "out", scheme, format=format), "model.layers.0.self_attn"
    weight = torch.cat([load_tensor(Checkpoint.open(source), f"{attention}.{name}_proj.weight") for name in "qkv"])
    x = torch.randn(TOKENS, HIDDEN, generator=torch.Generator().manual_seed(0)).bfloat16()
    with served(folder, rendezvous) as model:
        assert quantized_linears(model) == {"self_attn.qkv_proj", "self_attn.o_proj"}
        assert compare(model, folder) < 1
        found, _ = model.get_submodule(f"{attention}.qkv_proj")(x.to(DEVICE))
        assert relative_error(found, x.float() @ weight.T) < BOUNDS[E4M3]


def test_a_planted_fault_loads_and_is_seen(tmp_path, rendezvous):
    source = source_of("qwen3_moe", tmp_path)
    good, bad = (write(source, tmp_path / name, "fp8-channel") for name in ("good", "bad"))
    tensors = load_all(bad)
    tensors["model.layers.0.mlp.experts.3.down_proj.weight_scale"] *= 1.5
    save_file(tensors, bad / "model.safetensors")
    with served(bad, rendezvous) as model:
        assert compare(model, good) > 1
