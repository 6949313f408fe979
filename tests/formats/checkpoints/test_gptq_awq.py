"""GPTQ, AWQ and reordered compressed-tensors checkpoints as sources. tests/vllm has vLLM's packers make some too."""

import json

import pytest
import torch

import moeq
from moeq.checkpoint.reader import Checkpoint
from moeq.errors import MoeqError
from tests.support.integer_sources import awq, gptq, in_words, integers
from tests.support.interop import our_weights
from tests.support.publishers import kimi_config, publish
from tests.support.tiny import load_all


def reordered_compressed_tensors(symmetric):
    def store(weight):
        codes, zeros, scales, groups, value = integers(weight, 4, 32, symmetric, shuffled=True)
        stored = {"weight_packed": in_words(codes, 4).int(), "weight_scale": scales, "weight_g_idx": groups.int()}
        return stored | ({} if symmetric else {"weight_zero_point": in_words(zeros.T, 4).T.int()}), value

    return store, kimi_config(actorder="group", symmetric=symmetric)


KEPT = {
    "gptq": (gptq(), "w4a16 (groups of 64, fp16 scales)"),
    "gptq-v2-bf16": (gptq(group_size=128, version=2, dtype=torch.bfloat16), "w4a16"),
    "gptq-8-per-row": (gptq(bits=8, group_size=-1), "w8a16 (fp16 scales)"),
    "awq": (awq(group_size=128, zero_point=False), "w4a16 (fp16 scales)"),
}
WIDENED = {
    "gptq-asymmetric": gptq(sym=False),
    "gptq-reordered": gptq(desc_act=True),
    "gptq-both-v2": gptq(sym=False, desc_act=True, version=2),
    "gptq-8": gptq(bits=8, sym=False, desc_act=True),
    "gptq-2": gptq(bits=2),
    "gptq-partial-groups": gptq(group_size=96),
    "awq": awq(),
    "compressed-tensors-reordered": reordered_compressed_tensors(symmetric=True),
    "compressed-tensors-both": reordered_compressed_tensors(symmetric=False),
}


def published(folder, form, **sizes):
    store, config = form
    return publish(folder, store, store, config, **sizes)


def assert_same(found, wanted):
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)


@pytest.mark.parametrize("name", WIDENED)
def test_zero_points_and_reordered_groups_are_read_exactly_and_rounded_once(tmp_path, name):
    values = published(source := tmp_path / "in", WIDENED[name])
    assert_same(our_weights(source), values)
    moeq.quantize(source, tmp_path / "bf16", scheme="bf16")
    tensors = load_all(tmp_path / "bf16")
    assert all(torch.equal(tensors[f"{module}.weight"], value.bfloat16()) for module, value in values.items())
    moeq.quantize(source, tmp_path / "fp8", scheme="fp8")
    assert moeq.verify(tmp_path / "fp8", quick=True)["problems"] == []
    with pytest.raises(MoeqError, match="Use `moeq quantize`"):
        moeq.convert(source, tmp_path / "converted")


@pytest.mark.parametrize("flags", [{}, {"engine": "vllm"}, {"target": "hopper"}], ids=str)
@pytest.mark.parametrize("name", KEPT)
def test_symmetric_weights_in_order_convert_without_loss(tmp_path, name, flags):
    form, scheme = KEPT[name]
    values = published(source := tmp_path / "in", form)
    assert moeq.inspect(source)["schemes"] == {scheme: 1}
    summary = moeq.convert(source, tmp_path / "out", **flags)
    assert summary["schemes"] == {scheme: 1} and "vllm" in [loader["engine"] for loader in summary["loads_in"]]
    assert_same(our_weights(tmp_path / "out"), values)
    assert moeq.verify(tmp_path / "out", quick=True)["problems"] == []


def test_a_kernel_that_reads_bf16_scales_is_not_given_fp16_ones(tmp_path):
    published(tmp_path / "in", gptq(group_size=32))
    with pytest.raises(MoeqError, match=r"no kernel for w4a16 .*fp16 scales"):
        moeq.convert(tmp_path / "in", tmp_path / "out", target="mi300")


def test_a_module_s_own_width_and_group_size_are_told_from_its_tensors(tmp_path):
    rules = {r"+:.*self_attn.*": {"bits": 8, "group_size": 32}, r"-:.*\.gate$": {}}
    experts, config = gptq(dynamic=rules)
    values = publish(tmp_path / "in", experts, gptq(bits=8, group_size=32)[0], config)
    assert_same(our_weights(tmp_path / "in"), values)
    assert {linear.scheme.name for linear in Checkpoint.open(tmp_path / "in").linears.values()} == {"w8a16"}


def test_settings_in_a_file_of_their_own_are_read_and_left_behind(tmp_path):
    store, config = gptq(desc_act=True)
    values = publish(tmp_path / "in", store, store, None)
    del config["quant_method"]
    (tmp_path / "in" / "quantize_config.json").write_text(json.dumps(config))
    assert_same(our_weights(tmp_path / "in"), values)
    moeq.quantize(tmp_path / "in", tmp_path / "out", scheme="fp8")
    assert not (tmp_path / "out" / "quantize_config.json").exists()


@pytest.mark.parametrize(
    ("stored", "declared", "cause"),
    [
        (gptq(sym=False), gptq(), r"experts.0.gate_proj.qzeros contradicts config.json: .* not symmetric"),
        (gptq(version=2), gptq(), "qzeros contradicts config.json"),
        (gptq(desc_act=True), gptq(), "g_idx contradicts config.json: the groups are out of order"),
        (awq(), awq(zero_point=False), "qzeros contradicts config.json"),
        (gptq(), gptq(checkpoint_format="marlin"), "packed for 'marlin'"),
        (awq(), awq(version="gemv"), "packed for 'gemv'"),
        (gptq(bits=1), gptq(bits=1), "codes of 1 bits"),
    ],
)
def test_what_would_be_misread_is_refused(tmp_path, stored, declared, cause):
    publish(tmp_path / "in", stored[0], None, declared[1])
    with pytest.raises(MoeqError, match=cause):
        moeq.convert(tmp_path / "in", tmp_path / "out")


@pytest.mark.parametrize(("is_lost", "cause"), [(False, "g_idx names groups that are not"), (True, "match no form")])
def test_a_group_index_that_is_past_the_scales_or_lost_is_refused(tmp_path, is_lost, cause):
    store, config = gptq(desc_act=True)

    def damaged(weight):
        stored, value = store(weight)
        groups = stored.pop("g_idx")
        return stored if is_lost else stored | {"g_idx": groups + 1}, value

    publish(tmp_path / "in", damaged, None, config)
    with pytest.raises(MoeqError, match=cause):
        our_weights(tmp_path / "in")
