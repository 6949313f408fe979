"""Other projects' MoE layers, each built from a `Problem` as f(x, ids, weights).

All but transformers' are reached through vLLM 0.35.0, by its internal names.
"""

import importlib
import importlib.machinery
import importlib.util
import os
import sys
import types
from functools import cache, partial
from itertools import pairwise
from unittest import mock

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from benchmarks.fused_moe.cells import SHIPPED

# Serving-only packages that vLLM imports on the way to its kernels.
UNUSED = {"llguidance", "xgrammar", "mistral_common"}


class Hollow(types.ModuleType):
    """A stand-in for an absent package, in which every name is an empty class."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(self, name, type(name, (), {}))
        return getattr(self, name)


class HollowFinder:
    def find_spec(self, name, path=None, target=None):
        unused = name.split(".")[0] in UNUSED
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if unused else None

    def create_module(self, spec):
        return Hollow(spec.name)

    def exec_module(self, module):
        pass


def layers(name):
    return importlib.import_module("vllm.model_executor.layers." + name)


@cache
def load_vllm():
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    os.environ.setdefault("VLLM_USE_DEEP_GEMM_E8M0", "0")  # keep float32 block scales
    sys.meta_path.append(HollowFinder())
    layers("fused_moe")
    import vllm.forward_context
    from vllm.v1.worker.workspace import init_workspace_manager

    init_workspace_manager(torch.device("cuda", 0))
    vllm.forward_context._forward_context = vllm.forward_context.ForwardContext({}, {}, {})


def moe_config(p, hidden=None, inter=None):
    c = layers("fused_moe.config")
    return c.FusedMoEConfig(
        num_experts=p.E,
        experts_per_token=p.topk,
        hidden_dim=hidden or p.H,
        intermediate_size=inter or p.I,
        num_local_experts=p.E,
        num_logical_experts=p.E,
        activation=layers("fused_moe.activation").MoEActivation(p.act),
        device=torch.device("cuda", 0),
        routing_method=c.RoutingMethodType.Renormalize,
        moe_parallel_config=c.FusedMoEParallelConfig.make_no_parallel(),
        in_dtype=torch.bfloat16,
    )


def modular(experts, w1, w2):
    """Wrap an experts object the way vLLM does on one GPU."""
    prepare = layers("fused_moe.prepare_finalize.no_dp_ep").MoEPrepareAndFinalizeNoDPEPModular()
    kernel = layers("fused_moe.modular_kernel").FusedMoEKernel(prepare, experts)
    c = experts.moe_config
    return lambda x, ids, w: kernel.apply(x, w1, w2, w, ids, c.activation, c.num_experts, None, False)


def quant_config(p):
    c, s1, s2 = layers("fused_moe.config"), p.w1.scale, p.w2.scale
    rows = {"per_act_token_quant": True, "per_out_ch_quant": True}
    static = torch.tensor(p.static_scale, device="cuda")
    return {
        "bf16": lambda: c.FUSED_MOE_UNQUANTIZED_CONFIG,
        "fp8-tensor": lambda: c.fp8_w8a8_moe_quant_config(s1, s2, static, static),
        "fp8-channel": lambda: c.fp8_w8a8_moe_quant_config(s1, s2, **rows),
        "fp8-block": lambda: c.fp8_w8a8_moe_quant_config(s1, s2, block_shape=[128, 128]),
        "w8a8": lambda: c.int8_w8a8_moe_quant_config(s1, s2, None, None, **rows),
        "w4a16": lambda: c.int4_w4a16_moe_quant_config(s1, s2, block_shape=[0, 128]),
    }[p.scheme]()


def vllm_experts(module, name, p):
    cls = getattr(layers("fused_moe.experts." + module), name)
    return modular(cls(moe_config(p), quant_config(p)), p.w1.q, p.w2.q)


def vllm_triton(p):
    return vllm_experts("triton_moe", "TritonWNA16Experts" if p.scheme == "w4a16" else "TritonExperts", p)


def vllm_triton_with(tiles, p):
    """Build vLLM's Triton kernel with three given tiles: for 16 tokens or fewer, for 256, and for more."""
    run, module = vllm_triton(p), layers("fused_moe")
    names = "BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "GROUP_SIZE_M", "num_warps", "num_stages"

    def with_tile(x, ids, w):
        tile = tiles[(len(x) > 16) + (len(x) > 256)]
        with mock.patch.object(module, "_config", dict(zip(names, tile, strict=True), SPLIT_K=1)):
            return run(x, ids, w)

    return with_tile


def vllm_cutlass(p):
    if p.scheme != "w4a8-fp8":
        return vllm_experts("cutlass_moe", "CutlassExpertsFp8", p)
    from vllm.config import VllmConfig, set_current_vllm_config

    o = layers("fused_moe.oracle.w4a8")
    backend = o.W4A8MoeBackend.CUTLASS
    q1, q2 = (w.q.view(torch.int32).clone() for w in (p.w1, p.w2))
    with set_current_vllm_config(VllmConfig()):
        w1, w2, *scales, b1, b2 = o.convert_to_w4a8_moe_kernel_format(
            backend, None, 128, q1, q2, p.w1.scale, p.w2.scale
        )
    cls = layers("fused_moe.experts.cutlass_moe").CutlassExpertsW4A8Fp8
    return modular(cls(moe_config(p), o.make_w4a8_moe_quant_config(backend, *scales), b1, b2, 128), w1, w2)


def marlin(p):
    c, fp4 = layers("fused_moe.config"), layers("quantization.utils.marlin_utils_fp4")
    hidden, inter = -(-p.H // 256) * 256, -(-p.I // 128) * 128  # of the timed layers, only some in mxfp4 grow
    layer = types.SimpleNamespace(
        params_dtype=torch.bfloat16, num_experts=p.E, hidden_size=p.H, intermediate_size_per_partition=p.I
    )
    if p.scheme == "mxfp4":
        dh, di = hidden - p.H, inter - p.I
        w1, w2, s1, s2, _, _ = fp4.prepare_moe_mxfp4_layer_for_marlin(
            layer,
            p.padded_w1(p.w1.q, di, dh // 2),
            F.pad(p.w2.q, (0, di // 2, 0, dh)),
            p.padded_w1(p.w1.scale, di, dh // 32, value=127),
            F.pad(p.w2.scale, (0, di // 32, 0, dh), value=127),
            None,
            None,
        )
        quant = c.mxfp4_w4a16_moe_quant_config(s1, s2)
    elif p.scheme == "nvfp4-a16":
        w1, s1, g1, w2, s2, g2 = fp4.prepare_nvfp4_moe_layer_for_marlin(
            layer, p.w1.q, p.w1.scale, p.w1.scale2, p.w2.q, p.w2.scale, p.w2.scale2, True
        )
        quant = c.nvfp4_w4a16_moe_quant_config(g1, g2, s1, s2)
    else:
        permute = layers("quantization.utils.marlin_utils").marlin_permute_scales
        sizes = ((p.w1, 2 * p.I, p.H), (p.w2, p.H, p.I))
        w1, w2 = (fp4._repack_marlin_experts(w.q, n, k) for w, n, k in sizes)
        s1, s2 = (torch.stack([permute(s.T, k, n, 128) for s in w.scale]) for w, n, k in sizes)
        quant = c.int4_w4a16_moe_quant_config(s1, s2, block_shape=[0, 128])
    run = modular(layers("fused_moe.experts.marlin_moe").MarlinExperts(moe_config(p, hidden, inter), quant), w1, w2)
    if hidden == p.H:
        return run
    return lambda x, ids, w: run(F.pad(x, (0, hidden - p.H)), ids, w)[:, : p.H]


@triton.jit
def mark_experts(ids, bits, tokens, TOPK: tl.constexpr, WORDS: tl.constexpr):
    """Set one bit per (token, chosen expert), 32 experts to a word. WORDS is a power of two."""
    row, word = tl.program_id(0) * 32 + tl.arange(0, 32)[:, None], tl.arange(0, WORDS)[None, :]
    marks = tl.zeros((32, WORDS), tl.int32)
    for slot in tl.static_range(TOPK):
        expert = tl.load(ids + row * TOPK + slot, row < tokens, 0)
        marks |= tl.where(expert // 32 == word, 1 << expert % 32, 0)
    tl.store(bits + row * WORDS + word, marks, row < tokens)


def triton_kernels(p):
    """Build the layer of OpenAI's triton_kernels, which has gpt-oss's activation on every shape."""
    oai, c = layers("fused_moe.experts.gpt_oss_triton_kernels_moe"), layers("fused_moe.config")
    from triton_kernels.matmul_ogs import FlexCtx, PrecisionConfig
    from triton_kernels.matmul_ogs_details.opt_flags import reset_opt_flags_constraints
    from triton_kernels.routing import routing_from_bitmatrix
    from triton_kernels.tensor import Bitmatrix

    reset_opt_flags_constraints()
    p = p.clamped()
    w1, w2, quant = p.w1.q.mT, p.w2.q.mT, c.FUSED_MOE_UNQUANTIZED_CONFIG
    if p.scheme == "mxfp4":
        swizzle = layers("quantization.utils.mxfp4_utils")._swizzle_mxfp4
        (w1, *a), (w2, *b) = (swizzle(w.q, w.scale) for w in (p.w1, p.w2))
        quant = c.mxfp4_w4a16_moe_quant_config(
            *(PrecisionConfig(weight_scale=s, flex_ctx=FlexCtx(rhs_data=f)) for f, s in (a, b))
        )

    def run(x, ids, w):
        # vLLM's own ids-to-bits kernel takes 58-118 us, which would be charged to this peer.
        n, words = len(x), triton.next_power_of_2(triton.cdiv(p.E, 32))
        bits = ids.new_empty(n, words)
        mark_experts[(triton.cdiv(n, 32),)](ids, bits, n, p.topk, words)
        mask = Bitmatrix(bits.view(torch.uint32), shape=[n, 32 * words], shape_max=[n, None], scratchpad=None)
        routing = routing_from_bitmatrix(mask, w.bfloat16(), ids.short(), p.E, p.topk)
        return oai.triton_kernel_fused_experts(torch.empty_like(x), x, w1, w2, *routing, p.topk, quant_config=quant)

    run.clamped = True
    return run


def humming(kind, p):
    from humming.schema.humming import HummingInputSchema, HummingWeightSchema
    from humming.tune import get_heuristics_config

    mx = {"b_dtype": "float4e2m1", "bs_dtype": "float8e8m0", "weight_scale_group_size": 32}
    int4, fp8 = {"b_dtype": "uint4", "weight_scale_group_size": 128}, {"a_dtype": "float8e4m3"}
    weight, inputs = {
        "mxfp4": (mx, {}),
        "mxfp4-a8": (mx, fp8),
        "w4a16": (int4, {}),
        "w4a8-fp8": (int4, fp8),
        "nvfp4-a16": (
            {
                "b_dtype": "float4e2m1",
                "bs_dtype": "float8e4m3",
                "weight_scale_group_size": 16,
                "weight_scale_2_type": "tensor",
            },
            {},
        ),
        "fp8-channel": ({"b_dtype": "float8e4m3"}, fp8),
        "fp8-block": (
            {"b_dtype": "float8e4m3", "weight_scale_group_size": 128, "weight_scale_group_size_n": 128},
            dict(fp8, input_scale_group_size=128),
        ),
        "w8a8": ({"b_dtype": "uint8"}, {"a_dtype": "int8"}),
    }[p.scheme]
    layer = torch.nn.Module()
    layer.moe_config, layer.params_dtype, layer.layer_name = moe_config(p), torch.bfloat16, "moe"
    for name, w in (("w13", p.w1), ("w2", p.w2)):
        q = w.q.view(torch.uint8) ^ (128 if p.scheme == "w8a8" else 0)
        scale = w.scale.bfloat16() if p.scheme in ("fp8-channel", "w8a8") else w.scale.clone()
        tensors = {
            "weight": q.view(torch.int32),
            "weight_scale": scale.view(torch.float8_e8m0fnu) if weight is mx else scale,
        }
        if p.scheme == "nvfp4-a16":
            tensors["weight_scale_2"] = w.scale2[:, None].clone()
        for key, value in tensors.items():
            setattr(layer, f"{name}_{key}", torch.nn.Parameter(value, requires_grad=False))
    h = layers("quantization.utils.humming")
    h.convert_to_humming_moe_kernel_format(
        layer,
        weight_schema=HummingWeightSchema(**weight),
        input_schema=HummingInputSchema(**inputs),
        allow_input_schema_fallback=False,
    )
    cls = getattr(layers("fused_moe.experts.fused_humming_moe"), f"Humming{kind}Experts")
    rows = [t * p.topk for t in p.layer.tokens]

    def short_table(**kwargs):  # its own tile choices, but only for these token counts
        return [[low, m, get_heuristics_config(shape_m=m, **kwargs)] for low, m in pairwise([0, *rows])]

    with mock.patch("vllm.utils.humming.get_heuristics_config", short_table):
        experts = cls(layer.moe_config, h.get_humming_moe_quant_config(layer))
    return modular(experts, layer.w13_weight, layer.w2_weight)


def torch_grouped(p):
    """Build a layer of PyTorch's grouped GEMMs between vLLM's CUDA permute, activation, quantize and combine ops."""
    from vllm import _custom_ops as ops

    move, acts = layers("fused_moe.moe_permute_unpermute"), layers("fused_moe.activation")

    def gemm(a, w, ends):
        if p.scheme == "bf16":
            return torch._grouped_mm(a, w.q.mT, offs=ends)
        a, scale = ops.scaled_fp8_quant(a, use_per_token_if_dynamic=True)
        return torch._scaled_grouped_mm(
            a, w.q.mT, scale[:, 0], w.scale[..., 0], offs=ends, out_dtype=torch.bfloat16, use_fast_accum=True
        )

    def run(x, ids, w):
        rows, _, starts, inverse, _ = move.moe_permute(x, None, ids, p.E)
        ends, mid, out = starts[1:].int(), x.new_empty(len(rows), p.I), torch.empty_like(x)
        acts.apply_moe_activation(acts.MoEActivation(p.act), mid, gemm(rows, p.w1, ends))
        move.moe_unpermute(out, gemm(mid, p.w2, ends), w, inverse, starts)
        return out

    return run


def swiglu(sums):
    gate, up = sums.chunk(2, -1)
    return F.silu(gate) * up


def clamped_swiglu(sums):
    gate, up = sums[..., 0::2].clamp(max=7), sums[..., 1::2].clamp(-7, 7)
    return gate * torch.sigmoid(1.702 * gate) * (up + 1)


def transformers_grouped(p):
    from transformers.integrations.moe import grouped_mm_experts_forward

    experts = types.SimpleNamespace(
        num_experts=p.E,
        has_gate=True,
        has_bias=False,
        is_transposed=False,
        gate_up_proj=p.w1.q,
        down_proj=p.w2.q,
        _apply_gate=clamped_swiglu if p.act == "swigluoai" else swiglu,
    )
    return lambda x, ids, w: grouped_mm_experts_forward(experts, x, ids.long(), w.bfloat16())


EIGHT_BITS = "fp8-tensor fp8-channel fp8-block w8a8"
HUMMING = "fp8-channel fp8-block w8a8 w4a16 w4a8-fp8 mxfp4 mxfp4-a8 nvfp4-a16"
OTHER_TILES = [
    [(16, 32, 256, 1, 4, 4), (16, 128, 128, 1, 4, 3), (128, 256, 64, 16, 8, 4)],
    [(16, 64, 128, 1, 4, 5), (32, 128, 128, 1, 4, 3), (64, 128, 128, 16, 4, 3)],
    [(16, 64, 256, 1, 4, 3), (128, 128, 128, 16, 8, 3), (128, 128, 128, 16, 8, 3)],
    [(16, 128, 128, 1, 4, 3), (16, 64, 128, 1, 4, 5), (32, 128, 128, 1, 4, 3)],
]
PEERS = {  # name: how to build it, the package that it needs, its schemes. Slow compilers come first.
    "Marlin": (marlin, "vllm", "w4a16 mxfp4 nvfp4-a16"),
    "DeepGEMM": (partial(vllm_experts, "deep_gemm_moe", "DeepGemmExperts"), "vllm", "fp8-block"),
    "Humming": (partial(humming, "Indexed"), "humming", HUMMING),
    "Humming (grouped)": (partial(humming, "Grouped"), "humming", HUMMING),
    "triton_kernels": (triton_kernels, "vllm", "bf16 mxfp4"),
    SHIPPED: (vllm_triton, "vllm", f"bf16 {EIGHT_BITS} w4a16"),
    **{
        f"vLLM swept ({number})": (partial(vllm_triton_with, tiles), "vllm", f"bf16 {EIGHT_BITS}")
        for number, tiles in enumerate(OTHER_TILES, 1)
    },
    "CUTLASS": (vllm_cutlass, "vllm", "fp8-tensor fp8-channel w4a8-fp8"),
    "torch": (torch_grouped, "vllm", "bf16 fp8-channel"),
    "transformers": (transformers_grouped, "transformers", "bf16"),
}


def installed(scheme):
    """Return the names of the peers that are installed and have this scheme."""
    found = {name for name in ("vllm", "transformers") if importlib.util.find_spec(name)}
    if "vllm" in found and importlib.util.find_spec("humming"):
        found.add("humming")
    return [name for name, (_, package, schemes) in PEERS.items() if package in found and scheme in schemes.split()]


def build(name, problem):
    builder, package, _ = PEERS[name]
    if package != "transformers":
        load_vllm()
    return builder(problem)
