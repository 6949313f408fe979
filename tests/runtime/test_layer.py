"""FusedMoE from tensors in the torch backend, against the formulas written out token by token in float64."""

import math

import ml_dtypes
import pytest
import torch

from moeq import FusedMoE, MoeqError
from moeq.formats.schemes import SCHEMES

E, H, INTERMEDIATE, T = 6, 32, 24, 5
generator = torch.Generator().manual_seed(0)


def randn(*size):
    return torch.randn(size, generator=generator) * size[-1] ** -0.5


WEIGHTS = randn(E, INTERMEDIATE, H), randn(E, INTERMEDIATE, H), randn(E, H, INTERMEDIATE)
BIASES = randn(E, INTERMEDIATE), randn(E, INTERMEDIATE), randn(E, H)
SHARED = randn(2 * INTERMEDIATE, H), randn(2 * INTERMEDIATE, H), randn(H, 2 * INTERMEDIATE)
X, ROUTER, SHARED_GATE, CORRECTION = 12 * randn(T, H), randn(E, H), randn(1, H), randn(E)


def with_one(tensor, value):
    changed = tensor.clone()
    changed.view(-1)[3] = value
    return changed


def swiglu(gate, up):
    return gate * gate.sigmoid() * up


def mlp(x, weights, biases=(0, 0, 0), function=swiglu):
    gate, up, down = (weight.double() for weight in weights)
    return down @ function(gate @ x + biases[0], up @ x + biases[1]) + biases[2]


def expert(at, x, **options):
    return mlp(x, [weight[at] for weight in WEIGHTS], **options)


def best(merit, count, among=range(E)):
    return sorted(among, key=lambda at: -merit[at])[:count]


def softmax_top_2(x):
    scores = (ROUTER.double() @ x).softmax(0)
    return [(at, scores[at] / scores[best(scores, 2)].sum()) for at in best(scores, 2)]


def assert_layer(formula, weights=WEIGHTS, **options):
    moe = FusedMoE.from_tensors(*weights, **{"top_k": 2, "router_weight": ROUTER, "backend": "torch"} | options)
    expected = torch.stack([formula(x) for x in X.double()])
    assert ((moe(X) - expected).norm(dim=1) <= 1e-5 * expected.norm(dim=1)).all()  # float32 sums of 32 products
    return moe


def routed(x, **options):
    return sum(weight * expert(at, x, **options) for at, weight in softmax_top_2(x))


def test_softmax_with_and_without_renormalising():
    def unnormalised(x):
        scores = (ROUTER.double() @ x).softmax(0)
        return sum(scores[at] * expert(at, x) for at in best(scores, 2))

    assert_layer(routed)
    assert_layer(unnormalised, renormalize=False)
    with pytest.raises(AssertionError):
        assert_layer(unnormalised)


def test_grouped_top_k_with_correction_bias_and_scale():
    def formula(x):
        scores = (ROUTER.double() @ x).sigmoid()
        merit = scores + CORRECTION
        groups = best(merit.view(3, 2).sum(1), 2, range(3))
        chosen = best(merit, 3, [at for at in range(E) if at // 2 in groups])
        return sum(2.5 * scores[at] / scores[chosen].sum() * expert(at, x) for at in chosen)

    rule = {"scoring": "sigmoid", "groups": 3, "top_groups": 2, "routed_scale": 2.5}
    assert_layer(formula, top_k=3, correction_bias=CORRECTION, **rule)


def test_with_no_correction_bias_a_group_is_ranked_by_its_best_expert():
    logits = torch.tensor([[3.0, -9.0, 2.9, 2.8, 0.0, 0.0]])  # the first group has the best, the second the best two
    rule = {"top_k": 1, "groups": 3, "top_groups": 1}
    for bias, chosen in ((None, 0), (torch.zeros(E), 2)):
        moe = FusedMoE.from_tensors(*WEIGHTS, correction_bias=bias, **rule)
        torch.testing.assert_close(moe(X[:1], logits)[0], expert(chosen, X[0].double()).float())


@pytest.mark.parametrize("weight_on_input", [False, True])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_padding_changes_no_other_token(scheme, weight_on_input):
    scales = (0.01, 0.01) if SCHEMES[scheme].static else None
    moe = FusedMoE.from_tensors(*WEIGHTS, scheme=scheme, input_scales=scales, top_k=2, weight_on_input=weight_on_input)
    ids, weights = torch.tensor([[0, 1], [2, -1], [-1, -1], [5, 0], [1, 3]]), torch.full((T, 2), 0.5)
    real = [0, 1, 3, 4]
    expected = moe.run_experts(X[real], ids[real], weights[real])
    for value in (1e6, torch.inf, torch.nan):
        x = X.clone()
        x[2], weights[2] = value, value
        out = moe.run_experts(x, ids, weights)
        assert torch.equal(out[real], expected) and not out[2].any()


def test_weight_on_the_input():
    assert_layer(lambda x: sum(expert(at, weight * x) for at, weight in softmax_top_2(x)), weight_on_input=True)


def test_a_callers_routing_function():
    def worst(_, logits):
        return logits.argmin(-1, keepdim=True), torch.full((T, 1), 0.25)

    assert_layer(lambda x: 0.25 * expert((ROUTER.double() @ x).argmin(), x), routing_function=worst)


def test_clamped_swiglu_with_biases():
    def clamped(gate, up):
        gate = gate.clamp(max=1)
        return gate * (1.702 * gate).sigmoid() * (up.clamp(-1, 1) + 1)

    def formula(x):
        return sum(w * expert(at, x, biases=[b[at] for b in BIASES], function=clamped) for at, w in softmax_top_2(x))

    assert_layer(formula, biases=BIASES, alpha=1.702, limit=1.0, up_offset=1.0)


def test_gelu_and_relu_squared():
    assert_layer(
        lambda x: routed(x, function=lambda g, u: g * (1 + (g / math.sqrt(2)).erf()) / 2 * u), activation="gelu"
    )
    assert_layer(lambda x: routed(x, function=lambda _, u: u.relu() ** 2), (None, *WEIGHTS[1:]), activation="relu2")


def test_shared_experts_are_fused_in_where_they_fit():
    def gated(x):
        return routed(x) + (SHARED_GATE.double() @ x).sigmoid() * mlp(x, SHARED)

    odd = SHARED[0][:10], SHARED[1][:10], SHARED[2][:, :10]
    assert assert_layer(gated, shared=SHARED, shared_gate=SHARED_GATE).num_fused_shared == 2
    assert assert_layer(lambda x: routed(x) + mlp(x, odd), shared=odd).num_fused_shared == 0


def test_expert_map():
    def formula(x):
        return sum((weight * expert(at, x) for at, weight in softmax_top_2(x) if at in (4, 0, 1)), 0 * x)

    assert_layer(formula, [weight[[4, 0, 1]] for weight in WEIGHTS], expert_map=torch.tensor([1, 2, -1, -1, 0, -1]))


def test_both_inputs_are_really_quantized():
    def rounded(values):
        scale = values.abs().amax(-1, keepdim=True).float() / 448
        codes = (values.float() / scale).numpy().astype(ml_dtypes.float8_e4m3fn)
        return torch.from_numpy(codes.astype("float64")) * scale

    def formula(x):
        def function(gate, up):
            return rounded(swiglu(gate, up))

        return sum(
            w * mlp(rounded(x), [rounded(m[at]) for m in WEIGHTS], function=function) for at, w in softmax_top_2(x)
        )

    assert_layer(formula, scheme="fp8-channel")


def test_any_leading_axes_and_no_tokens():
    moe = FusedMoE.from_tensors(*WEIGHTS, top_k=2, router_weight=ROUTER, scheme="fp8-tensor")
    assert torch.equal(moe(X[None], (X @ ROUTER.T)[None])[0], moe(X))
    assert moe(X[:0]).shape == (0, H)
    assert not moe.run_experts(X, torch.full((T, 2), -1), torch.ones(T, 2)).any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scheme": "mxpf4"}, "mxfp4"),
        ({"scheme": "nvfp4"}, "input_scales"),
        ({"scheme": "fp8", "input_scales": (1.0, 0.0)}, "two positive numbers"),
        ({"scheme": "mxfp4", "group_size": 64}, "integer scheme"),
        ({"activation": "swish"}, "Unknown activation"),
        ({"backend": "trition"}, "triton"),
        ({"top_k": 7}, "from 1 to 6"),
        ({"top_k": 2, "groups": 4}, "equal groups"),
        ({"router_weight": ROUTER}, "needs top_k"),
        ({"top_k": 2, "router_weight": ROUTER.T}, "router_weight has shape"),
        ({"shared_gate": SHARED_GATE}, "shared="),
        ({"expert_map": torch.tensor([0, 6])}, "0 to 5"),
        ({"down": WEIGHTS[1]}, "down has shape"),
        ({"gate": WEIGHTS[0] / 0}, "gate holds NaN or infinite"),
        ({"biases": (None, None, with_one(BIASES[2], math.nan))}, "bias of down holds NaN"),
        ({"top_k": 2, "router_weight": with_one(ROUTER, math.nan)}, "router_weight holds NaN"),
        ({"top_k": 2, "router_bias": with_one(CORRECTION, math.inf)}, "router_bias holds NaN"),
        ({"top_k": 2, "correction_bias": with_one(CORRECTION, math.nan)}, "correction_bias holds NaN"),
        ({"shared": (*SHARED[:2], with_one(SHARED[2], -math.inf))}, "down holds NaN"),
        ({"shared": SHARED, "shared_gate": with_one(SHARED_GATE, math.nan)}, "shared_gate holds NaN"),
        ({"scheme": "fp8", "input_scales": (1.0, math.nan)}, "two positive numbers"),
        ({"top_k": 2, "routed_scale": math.nan}, "routed_scale must be finite"),
        ({"alpha": math.inf}, "must be finite"),
        ({"limit": math.nan}, "limit is NaN"),
    ],
)
def test_a_bad_layer_is_refused(options, message):
    with pytest.raises(MoeqError, match=message):
        FusedMoE.from_tensors(**dict(zip(("gate", "up", "down"), WEIGHTS, strict=True)) | options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda moe: moe(X[:, 1:]), r"\[\.\.\., 32\]"),
        (lambda moe: moe(X), "Pass router_logits"),
        (lambda moe: moe(X, torch.zeros(T, E + 1)), "6 values each"),
        (lambda moe: moe.run_experts(X, torch.ones(T, 2), torch.ones(T, 2).int()), "int32 or int64 ids"),
        (lambda moe: moe.run_experts(X, torch.full((T, 2), E), torch.ones(T, 2)), "from 0 to 5"),
    ],
)
def test_a_bad_call_is_refused(call, message):
    with pytest.raises(MoeqError, match=message):
        call(FusedMoE.from_tensors(*WEIGHTS, top_k=2))
