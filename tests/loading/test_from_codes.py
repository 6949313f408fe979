"""`FusedMoE.from_quantized`, on codes and scales in the forms in which engines hold them."""

import pytest
import torch
from torch.nn.functional import silu

from moeq import FusedMoE
from moeq.errors import MoeqError
from moeq.formats.schemes import SCHEMES

E, H, N = 4, 256, 192
"""N, the intermediate size, ends inside a block of 128."""
GENERATOR = torch.Generator().manual_seed(0)
X = torch.randn(9, H, generator=GENERATOR)
IDS = torch.rand(9, E, generator=GENERATOR).argsort()[:, :2]
WEIGHTS = torch.rand(9, 2, generator=GENERATOR)
GATE, UP = torch.randn(2, E, N, H, generator=GENERATOR).bfloat16() / 16
DOWN = torch.randn(E, H, N, generator=GENERATOR).bfloat16() / 16
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def parts_of(moe, part):
    """One part of w13 and of w2."""
    state = moe.state_dict()
    gate, up, down = (state.get(f"routed.{name}.{part}") for name in ("gate", "up", "down"))
    return (None, None) if up is None else (torch.cat([gate, up], 1), down)


def rounded(scheme):
    """A layer that moeq rounded, and the arguments that describe its experts."""
    keywords = {"scheme": scheme, "input_scales": (0.002, 0.001) if SCHEMES[scheme].static else None}
    moe = FusedMoE.from_tensors(GATE, UP, DOWN, **keywords)
    (w13, w2), (w13_scale, w2_scale) = parts_of(moe, "codes"), parts_of(moe, "scales")
    if scheme == "bf16":
        w13, w2 = w13.view(torch.bfloat16), w2.view(torch.bfloat16)
    return moe, [w13, w13_scale, w2, w2_scale], keywords | {"global_scales": parts_of(moe, "global_scale")}


@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_scheme_gives_the_layer_that_the_codes_came_from(scheme):
    moe, tensors, keywords = rounded(scheme)
    found = FusedMoE.from_quantized(*tensors, **keywords).run_experts(X, IDS, WEIGHTS)
    assert torch.equal(found, moe.run_experts(X, IDS, WEIGHTS))


@pytest.mark.parametrize("gated", [True, False])
@pytest.mark.parametrize("dtypes", [(torch.uint8, torch.uint8), (torch.float4_e2m1fn_x2, torch.float8_e8m0fnu)])
def test_random_mxfp4_bytes_mean_what_the_standard_says(gated, dtypes):
    generator = torch.Generator().manual_seed(1)
    tensors, values, biases = [], [], []
    for rows, columns in ((2 * N if gated else N, H), (H, N)):
        codes = torch.randint(256, (E, rows, columns // 2), generator=generator)
        exponents = torch.randint(120, 123, (E, rows, columns // 32), generator=generator)
        tensors += [codes.byte().view(dtypes[0]), exponents.byte().view(dtypes[1])]
        nibbles = torch.stack([codes & 15, codes >> 4], -1).flatten(-2)
        values.append(E2M1[nibbles] * 2.0 ** (exponents - 127).repeat_interleave(32, -1))
        biases.append(torch.randn(E, rows, generator=generator))
    first = torch.einsum("th,tknh->tkn", X, values[0][IDS]) + biases[0][IDS]
    inner = silu(first[..., :N]) * first[..., N:] if gated else silu(first)
    wanted = ((torch.einsum("tkn,tkhn->tkh", inner, values[1][IDS]) + biases[1][IDS]) * WEIGHTS[..., None]).sum(1)
    moe = FusedMoE.from_quantized(*tensors, scheme="mxfp4", biases=biases)
    torch.testing.assert_close(moe.run_experts(X, IDS, WEIGHTS), wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("scheme", ["fp8-tensor", "fp8-channel"])
def test_typed_codes_and_scales_without_their_axes_of_one(scheme):
    moe, (w13, w13_scale, w2, w2_scale), keywords = rounded(scheme)
    if scheme == "fp8-tensor":
        assert torch.equal(w13_scale[:, 0], w13_scale[:, 1])
        w13_scale = w13_scale[:, 0]
    w13, w2 = w13.view(torch.float8_e4m3fn), w2.view(torch.float8_e4m3fn)
    built = FusedMoE.from_quantized(w13, w13_scale.squeeze(), w2, w2_scale.squeeze(), top_k=2, **keywords)
    logits = X[:, :E]
    assert torch.equal(built(X, logits), moe.run_experts(X, *built.router.select_experts(logits)))


@pytest.mark.parametrize(
    ("scheme", "position", "change", "message"),
    [
        ("fp8-block", 0, lambda codes: codes.view(torch.float8_e4m3fnuz), "w13 is torch.float8_e4m3fnuz"),
        ("fp8-block", 0, lambda codes: codes.mT, r"must be \[E, 2I, H\]"),
        ("fp8-block", 2, lambda codes: codes | 0x7F, "w2 holds NaN"),
        (
            "fp8-block",
            1,
            lambda scales: scales.mT,
            r"w13_scale has shape \[4, 2, 4\], but this layer needs \[4, 4, 2\]",
        ),
        ("fp8-block", 1, lambda scales: None, "w13_scale is missing"),
        ("fp8-block", 3, lambda scales: scales.byte(), "w2_scale is torch.uint8"),
        ("fp8-block", 3, lambda scales: scales / 0, "w2_scale holds NaN"),
        ("mxfp4", 3, lambda scales: scales * 1.5, "not e8m0"),
        ("bf16", 0, lambda codes: codes.half(), "w13 is torch.float16"),
        ("bf16", 1, lambda scales: torch.ones(E), "this scheme has none"),
    ],
)
def test_what_does_not_fit_the_scheme_is_refused(scheme, position, change, message):
    _, tensors, keywords = rounded(scheme)
    tensors[position] = change(tensors[position])
    with pytest.raises(MoeqError, match=message):
        FusedMoE.from_quantized(*tensors, **keywords)
