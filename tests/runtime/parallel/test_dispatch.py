"""The parallel layer against the single-process one, on real ranks."""

import json
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

import moeq
from moeq import FusedMoE
from moeq.checkpoint.reader import Checkpoint
from moeq.errors import MoeqError
from moeq.formats.schemes import SCHEMES
from moeq.loading.block import load_routed
from moeq.quantizers.rtn import round_activations
from moeq.runtime.balance import balance
from moeq.runtime.parallel.dispatch import DISPATCHES, ParallelContext, ParallelExperts
from moeq.runtime.parallel.partition import Partition
from tests.support.gloo_ranks import Ranks
from tests.support.models import tiny_model
from tests.support.tiny import load_all, save_checkpoint
from tests.support.waits import Waits

HIDDEN, INTERMEDIATE, EXPERTS, TOKENS = 128, 512, 7, 24
SIZES = {"hidden": HIDDEN, "intermediate": INTERMEDIATE, "experts": EXPERTS, "layers": 1}
SPLITS = [(2, 1), (1, 2), (4, 1), (1, 4), (2, 2)]
COUNTS = {2: [TOKENS, 0], 4: [9, 0, 1, 14]}
FLOAT32 = 1e-5
"""The same products, summed in another order."""
BF16 = 2 * 2.0**-8
"""A rounding errs by 2^-8 / 3^0.5 at most in the mean square. Each value has five in a row, four on one side."""

X = 2 * torch.randn(TOKENS, HIDDEN, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    started = Ranks(tmp_path_factory.mktemp("ranks") / "store")
    yield started
    started.close()


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A model's folder, quantized with the keywords if there are any."""
    cache = {}

    def make(model_type, **flags):
        if (key := (model_type, *flags.items())) not in cache:
            cache[key] = folder = tmp_path_factory.mktemp("made") / "model"
            if flags:
                moeq.quantize(make(model_type), folder, device="cpu", **flags)
            else:
                tiny_model(model_type, folder, **SIZES)
        return cache[key]

    return make


def error(out, expected):
    return (out.float() - expected.float()).norm() / expected.float().norm()


def in_parallel(ranks, folder, arguments, tp, ep, dispatch, counts=None, **options):
    """The ranks' replies, with `out` as one tensor for all the tokens."""
    if dispatch == "all-reduce":
        replies = ranks.run(folder, [arguments] * (tp * ep), tp=tp, ep=ep, **options)
        assert all(torch.equal(out, replies["out"][0]) for out in replies["out"])
        return replies | {"out": replies["out"][0]}
    if dispatch == "masked":
        options.setdefault("capacity", TOKENS)
    inputs = list(zip(*(argument.split(counts or COUNTS[tp * ep]) for argument in arguments), strict=True))
    replies = ranks.run(folder, inputs, tp=tp, ep=ep, dispatch=dispatch, **options)
    return replies | {"out": torch.cat(replies["out"])}


def single(folder):
    return FusedMoE.from_checkpoint(folder, 0, "cpu")


@pytest.mark.parametrize("dispatch", DISPATCHES)
@pytest.mark.parametrize(("tp", "ep"), SPLITS)
def test_equals_one_process_with_biases_uneven_splits_and_an_idle_rank(ranks, made, tp, ep, dispatch):
    folder = made("gpt_oss")
    assert error(in_parallel(ranks, folder, [X], tp, ep, dispatch)["out"], single(folder)(X)) < FLOAT32


@pytest.mark.parametrize("dispatch", DISPATCHES)
@pytest.mark.parametrize("model_type", ["qwen2_moe", "llama4_text", "longcat_flash", "gemma4"])
def test_what_surrounds_the_experts_counts_once(ranks, made, model_type, dispatch):
    folder = made(model_type)
    assert error(in_parallel(ranks, folder, [X], 2, 2, dispatch)["out"], single(folder)(X)) < FLOAT32


@pytest.mark.parametrize("dispatch", DISPATCHES)
@pytest.mark.parametrize("scheme", ["fp8-block", "fp8-tensor"])
def test_no_tokens_anywhere(ranks, made, scheme, dispatch):
    replies = in_parallel(ranks, made("qwen3_moe", scheme=scheme), [X[:0]], 2, 2, dispatch, counts=[0] * 4)
    assert replies["out"].shape == (0, HIDDEN)


@pytest.mark.parametrize("dispatch", DISPATCHES)
def test_one_expert_for_all_and_ids_of_minus_one(ranks, made, dispatch):
    ids = torch.tensor([[6, -1]] * (TOKENS - 1) + [[-1, -1]])
    arguments = X, ids, torch.full(ids.shape, 0.5)
    replies = in_parallel(ranks, made("gpt_oss"), arguments, 1, 4, dispatch)
    assert error(replies["out"], single(made("gpt_oss")).run_experts(*arguments)) < FLOAT32
    assert replies["pairs_run"] == [0, 0, 0, TOKENS - 1]


@pytest.mark.parametrize("dispatch", DISPATCHES)
@pytest.mark.parametrize("scheme", ["fp8-tensor", "fp8-block"])
def test_padding_changes_no_other_token(ranks, made, scheme, dispatch):
    ids, weights = torch.arange(2 * TOKENS).view(TOKENS, 2) % EXPERTS, torch.full((TOKENS, 2), 0.5)
    ids[[3, 9]] = -1
    outs = []
    for value in (0, 1e6, torch.nan):
        x = X.bfloat16()
        x[[3, 9]], weights[[3, 9]] = value, value
        outs.append(in_parallel(ranks, made("qwen3_moe", scheme=scheme), [x, ids, weights], 2, 2, dispatch)["out"])
    assert torch.equal(outs[1], outs[0]) and torch.equal(outs[2], outs[0])


@pytest.mark.parametrize(("cut_for", "tp", "ep"), [(2, 2, 1), (2, 2, 2), (4, 4, 1), (4, 2, 1), (2, 4, 1), (2, 1, 2)])
def test_checkpoints_that_were_cut_for_ranks(ranks, made, cut_for, tp, ep):
    folder = made("gpt_oss", scheme="mxfp4", target="rocm", tp=cut_for)
    replies = in_parallel(ranks, folder, [X], tp, ep, "all-reduce")
    assert error(replies["out"], single(folder)(X)) < FLOAT32
    stored = sum(tensor.nbytes for name, tensor in Checkpoint.open(folder).tensors.items() if ".experts." in name)
    assert sum(replies["bytes_read"]) == stored * (1 if tp == cut_for else tp)


def test_each_rank_holds_only_its_share(ranks, made):
    replies = in_parallel(ranks, made("qwen2_moe"), [X], 2, 2, "all-reduce")
    expert = 3 * HIDDEN * INTERMEDIATE * 2
    assert replies["bytes_held"] == [count * expert // 2 for count in (4, 4, 3, 3)]
    assert replies["bytes_read"] == [count * expert for count in (4, 4, 3, 3)]


@pytest.mark.parametrize("dispatch", DISPATCHES)
@pytest.mark.parametrize(
    ("scheme", "tp", "ep"),
    [("fp8-block", 2, 2), ("mxfp8", 4, 1), ("w4a16", 2, 2), ("fp8-channel", 1, 4), ("w8a8", 1, 2)],
)
def test_quantized_layers_whose_scales_stay_within_a_rank(ranks, made, scheme, tp, ep, dispatch):
    folder, x = made("qwen3_moe", scheme=scheme), X.bfloat16()
    assert error(in_parallel(ranks, folder, [x], tp, ep, dispatch)["out"], single(folder)(x)) < BF16


def test_all_to_all_sends_rounded_tokens_and_only_where_they_are_needed(ranks, made):
    ids, x = torch.tensor([[0, 1], [0, 6]] * (TOKENS // 2)), X.bfloat16()
    replies = in_parallel(ranks, made("qwen3_moe", scheme="mxfp8"), [x, ids, torch.ones(ids.shape)], 1, 2, "all-to-all")
    rounded = round_activations(x, SCHEMES["mxfp8"].activations)
    first, second = (arrived.values(None) for arrived in replies["arrived"])
    assert torch.equal(first, rounded) and torch.equal(second, rounded[1::2])


@pytest.mark.parametrize(("scheme", "size"), [("fp8-block", HIDDEN + 4), ("w8a8", HIDDEN + 4), ("mxfp4-a4", 64 + 4)])
@pytest.mark.parametrize("ep", [2, 4])
def test_the_masked_dispatch_sends_codes(ranks, made, scheme, size, ep):
    folder, x = made("qwen3_moe", scheme=scheme), X.bfloat16()
    replies = in_parallel(ranks, folder, [x], 1, ep, "masked")
    assert {arrived.codes[0].nbytes + arrived.scales[0].nbytes for arrived in replies["arrived"]} == {size}
    assert error(replies["out"], single(folder)(x)) < BF16


@pytest.mark.parametrize("dispatch", DISPATCHES)
@pytest.mark.parametrize(("tp", "ep"), [(1, 2), (2, 2)])
def test_a_callers_codes_are_not_rounded_again(ranks, made, tp, ep, dispatch):
    """Codes from 0 to 3, under scales that no rounding would choose."""
    folder, random = made("qwen3_moe", scheme="fp8-block"), torch.Generator().manual_seed(1)
    codes = torch.randint(4, X.shape, generator=random).to(torch.float8_e4m3fn).view(torch.uint8)
    x_scale, ids = 0.5 + torch.rand(TOKENS, 1, generator=random), torch.arange(2 * TOKENS).view(TOKENS, 2) % EXPERTS
    arguments = codes, ids, torch.full(ids.shape, 0.5), x_scale
    replies = in_parallel(ranks, folder, arguments, tp, ep, dispatch)
    assert error(replies["out"], single(folder).run_experts(*arguments[:3], x_scale=x_scale)) < BF16
    assert set(replies["arrived"][0].scales.flatten().tolist()) <= {0, *x_scale.flatten().tolist()}


@pytest.mark.parametrize(("tp", "ep"), [(1, 2), (2, 2)])
def test_each_call_may_choose_its_dispatch(ranks, made, tp, ep):
    folder, x = made("qwen3_moe", scheme="fp8-block"), X.bfloat16()
    calls = [{"dispatch": "all-gather"}, {}, {"dispatch": "masked"}]
    replies = in_parallel(ranks, folder, [x], tp, ep, "all-to-all", capacity=TOKENS, calls=calls)
    assert all(error(torch.cat(outs), single(folder)(x)) < BF16 for outs in zip(*replies["outs"], strict=True))
    assert {len(arrived) for arrived in replies["arrived"]} == {tp * ep * TOKENS}, "the last call was not masked"


@pytest.mark.parametrize("dispatch", DISPATCHES)
@pytest.mark.parametrize(("tp", "ep"), [(1, 2), (2, 2)])
def test_experts_keep_their_own_static_scales_on_any_rank(ranks, made, tp, ep, dispatch):
    folder, x, scales = made("qwen3_moe"), X.bfloat16(), torch.logspace(-3, -1.5, EXPERTS)
    own, largest = (
        FusedMoE.from_checkpoint(folder, 0, "cpu", scheme="fp8-tensor", input_scales=(one, one))(x)
        for one in (scales, scales.max())
    )
    out = in_parallel(ranks, folder, [x], tp, ep, dispatch, scheme="fp8-tensor", input_scales=(scales, scales))["out"]
    assert error(out, own) < BF16 < error(out, largest)


@pytest.mark.parametrize(("tp", "ep"), SPLITS)
@pytest.mark.parametrize("model_type", ["qwen2_moe", "llama4_text"])
def test_a_cut_shared_expert_shares_the_all_reduce(ranks, made, model_type, tp, ep):
    moe = single(made(model_type))
    whole = in_parallel(ranks, made(model_type), [X], tp, ep, "all-reduce")["shared_channels"]
    replies = in_parallel(ranks, made(model_type), [X], tp, ep, "all-reduce", cut_shared=True)
    assert error(replies["out"], moe(X)) < FLOAT32 and set(replies["all_reduces"]) == {1}
    assert replies["shared_channels"] == [channels // (tp * ep) for channels in whole] and all(whole)


@pytest.mark.parametrize("ep", [2, 4])
def test_counts_give_a_placement_that_levels_the_ranks(ranks, made, ep):
    ids = torch.tensor([[0, 1], [0, 2], [0, 1], [0, 6]] * (TOKENS // 4))
    folder, arguments, counts = made("gpt_oss"), (X, ids, torch.ones(ids.shape)), [TOKENS // ep] * ep
    before = in_parallel(ranks, folder, arguments, 1, ep, "all-to-all", counts, count_tokens=True)
    assert sum(before["expert_counts"]).tolist() == [24, 12, 6, 0, 0, 0, 6]
    placement = balance(sum(before["expert_counts"]), ranks=ep, redundant=1)
    after = in_parallel(ranks, folder, arguments, 1, ep, "all-to-all", counts, placement=placement)
    assert error(after["out"], single(folder).run_experts(*arguments)) < FLOAT32
    assert max(before["pairs_run"]) >= 36 and after["pairs_run"] == [2 * TOKENS // ep] * ep


def test_a_weight_on_the_input_is_rounded_only_once(ranks, made):
    folder, x = made("llama4_text", scheme="fp8-block"), X.bfloat16()
    assert error(in_parallel(ranks, folder, [x], 2, 2, "all-to-all")["out"], single(folder)(x)) < BF16


@pytest.mark.parametrize("dispatch", DISPATCHES)
def test_static_scales_are_the_largest_of_all_ranks(ranks, made, tmp_path, dispatch):
    source = made("qwen3_moe", scheme="fp8-tensor", format="fp8")
    tensors, config = load_all(source), json.loads((source / "config.json").read_text())
    config["quantization_config"]["activation_scheme"] = "static"
    for name in [name for name in tensors if name.endswith("weight_scale")]:  # all but expert 5's would clip
        tensors[name.replace("weight_scale", "input_scale")] = torch.tensor(0.07 if ".5." in name else 0.001)
    folder, x = save_checkpoint(tmp_path / "static", tensors, config), X.bfloat16()
    assert Checkpoint.open(folder).layers[0].scheme.static
    assert error(in_parallel(ranks, folder, [x], 2, 2, dispatch)["out"], single(folder)(x)) < BF16


@pytest.mark.parametrize("dispatch", DISPATCHES)
def test_a_per_token_scale_of_downs_input_covers_one_ranks_channels(ranks, made, dispatch):
    folder, x = made("qwen3_moe", scheme="fp8-channel"), X.bfloat16()
    whole, router = load_routed(Checkpoint.open(folder), 0), single(folder).router
    halves = [
        replace(whole, weights=whole.weights.channels(start, start + INTERMEDIATE // 2))
        for start in (0, INTERMEDIATE // 2)
    ]
    out = in_parallel(ranks, folder, [x], 2, 2, dispatch)["out"]
    assert error(out, sum(FusedMoE(half, router)(x).float() for half in halves)) < BF16 < error(out, single(folder)(x))


@pytest.mark.parametrize("dispatch", DISPATCHES)
@pytest.mark.parametrize("scheme", ["fp8-channel", "w8a8", "fp8-tensor"])
def test_scales_of_each_ranks_own_lose_no_accuracy(ranks, made, scheme, dispatch):
    folder = made("qwen3_moe", scheme=scheme)
    whole = load_routed(Checkpoint.open(folder), 0)
    exact = FusedMoE(replace(whole, scheme=replace(whole.scheme, activations=None)), single(folder).router)(X)
    # Each error is a mean over 3,000 values, and so is itself uncertain by some 2%.
    assert error(in_parallel(ranks, folder, [X], 2, 2, dispatch)["out"], exact) < 1.1 * error(single(folder)(X), exact)


def test_a_per_tensor_scale_of_the_tokens_covers_all_ranks(ranks, made):
    folder, x = made("qwen3_moe", scheme="fp8-tensor"), X.bfloat16()
    outs = [in_parallel(ranks, folder, [x], 1, 4, name)["out"] for name in ("all-reduce", "all-gather", "all-to-all")]
    assert error(outs[1], outs[0]) < BF16 and error(outs[2], outs[0]) < BF16


@pytest.mark.parametrize("dispatch", DISPATCHES)
@pytest.mark.parametrize(
    ("tp", "placement"), [(2, [[3, 0, 1, 2], [6, 5, 4, 3, 0]]), (1, [[3, 0], [1, 2, 3], [3], [4, 5, 6, 3]])]
)
def test_redundant_experts_share_the_work(ranks, made, tp, placement, dispatch):
    folder, ep = made("gpt_oss"), len(placement)
    replies = in_parallel(ranks, folder, [X], tp, ep, dispatch, placement=placement)
    assert error(replies["out"], single(folder)(X)) < FLOAT32
    hot = [X, torch.full((TOKENS, 1), 3), torch.ones(TOKENS, 1)]
    replies = in_parallel(ranks, folder, hot, tp, ep, dispatch, [8, 0, 4, 12], placement=placement)
    assert replies["pairs_run"] == [TOKENS // ep] * 4


def test_tokens_that_overflow_are_nan_and_counted_and_the_rest_are_right(ranks, made):
    ids = torch.tensor([[0, 1], [0, 6], [5, 6]] * (TOKENS // 3))
    arguments, folder = (X, ids, torch.ones(ids.shape)), made("gpt_oss")
    replies = in_parallel(ranks, folder, arguments, 1, 2, "masked", [18, 6], capacity=8)
    lost = replies["out"].isnan().all(1)
    assert lost.nonzero().flatten().tolist() == list(range(12, 18)) and replies["overflowed"] == [6, 0]
    assert error(replies["out"][~lost], single(folder).run_experts(*arguments)[~lost]) < FLOAT32


@pytest.mark.parametrize(("dispatch", "waits"), [("masked", False), ("all-reduce", False), ("all-to-all", True)])
@pytest.mark.parametrize("scheme", [None, "fp8-block", "fp8-tensor", "w8a8", "mxfp8", "mxfp4-a4", "nvfp4"])
def test_the_host_never_needs_a_value_or_sends_one(monkeypatch, made, scheme, dispatch, waits):
    """Meta tensors have no values, so whatever would wait for a GPU fails on them."""
    for collective in ("all_to_all_single", "all_reduce"):
        monkeypatch.setattr(dist, collective, lambda *_, **__: None)
    options = {"scheme": scheme, "input_scales": (0.01, 0.01) if scheme == "nvfp4" else None}
    experts = FusedMoE.from_checkpoint(made("qwen3_moe"), 0, "cpu", **options).routed
    experts.forward = lambda x, *_: torch.empty(x.shape, device="meta")
    partition = Partition([[0, 1], [2, 0]], [range(8), range(8, 16)])
    module = ParallelExperts(experts, ParallelContext(partition, 1, DISPATCHES[dispatch], capacity=4)).to("meta")
    arguments = [tensor.to("meta") for tensor in (X, torch.zeros(TOKENS, 2, dtype=torch.int32), torch.ones(TOKENS, 2))]
    if waits:
        with pytest.raises((NotImplementedError, RuntimeError)):
            module(*arguments, DISPATCHES[dispatch])
    else:
        with Waits() as watched:
            assert module(*arguments, DISPATCHES[dispatch]).shape == X.shape
        assert not watched.found


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tp": 2}, "init_process_group"),
        ({"tp": 0}, "1 or more"),
        ({"ep": 8}, "7 experts leave a rank empty"),
        ({"tp": 8}, "leave a rank empty at tensor-parallel"),
        ({"ep": 2, "dispatch": "alltoall"}, "Did you mean all-to-all"),
        ({"ep": 2, "dispatch": "masked"}, "capacity=N"),
        ({"ep": 2, "capacity": 0}, "capacity=N"),
        ({"ep": 2, "dispatch": "all-to-all", "cut_shared": True}, "same tokens on every rank"),
        ({"ep": 2, "placement": [0, 1]}, "2 lists"),
        ({"ep": 2, "placement": [[0, 1, 2], [4, 5, 6]]}, "leaves out expert 3"),
        ({"ep": 2, "placement": [[0, 1, 2, 3], [4, 5, 6, 7]]}, "names expert 7"),
    ],
)
def test_what_cannot_work_is_refused(made, options, message):
    with pytest.raises(MoeqError, match=message):
        FusedMoE.from_checkpoint(made("qwen3_moe", scheme="fp8-block"), 0, "cpu", **options)


@pytest.mark.parametrize(
    ("dispatch", "options", "message"),
    [
        ("masked", {}, "capacity=N"),
        ("all-gather", {"cut_shared": True}, "same tokens"),
        ("ring", {}, "dispatch 'ring'"),
    ],
)
def test_a_call_cannot_choose_what_the_layer_was_not_built_for(ranks, made, dispatch, options, message):
    with pytest.raises(AssertionError, match=message):
        ranks.run(made("qwen2_moe"), [[X]] * 2, tp=2, calls=[{"dispatch": dispatch}], **options)
    with pytest.raises(MoeqError, match="a layer that ranks share"):
        single(made("qwen2_moe"))(X, dispatch=dispatch)


def test_a_group_of_another_size_is_refused(ranks, made):
    with pytest.raises(AssertionError, match="tp x ep is 2, but the group has 4 ranks"):
        ranks.run(made("gpt_oss"), [[X]] * 4, tp=2)
