"""Quantized attention, dense MLPs and KV caches in `verify` and `moeq.hf`, judged by transformers' own forward."""

import shutil

import pytest
import torch

import moeq
import moeq.hf
from moeq.checkpoint.reader import Checkpoint
from moeq.modeling.text.files import VERIFY_TEXT
from moeq.modeling.text.tokenizer import load_tokenizer
from moeq.modeling.text.windows import token_windows
from moeq.verification.arithmetic import choose_arithmetic
from moeq.verification.report.page import render_report
from moeq.verification.served_weights import load_served_tensor
from tests.support.fake_quantized import fake_quantized, fp8_cache, load_source, to_fp8, with_stored_experts
from tests.support.faults import plant
from tests.support.models import tiny_model
from tests.support.tiny import load_all

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")

TOKENS = 256
OPTIONS = {"scheme": "w8a16", "kv_cache": "fp8", "calibration_tokens": 512, "format": "compressed-tensors"}
CASES = {
    "dynamic": ("qwen3_moe", {"dense": "fp8-channel"}),
    "static": ("qwen3_moe", {"dense": "fp8-tensor", "static_activations": True}),
    "latent": ("deepseek_v3", {"dense": "fp8-channel"}),
}
DENSE_FIRST = {"qwen3_moe": {"mlp_only_layers": [0]}, "deepseek_v3": {"first_k_dense_replace": 1}}
ATTENTION = "model.layers.1.self_attn"


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """The source and the output of each case."""
    folders = {}
    for case, (model_type, flags) in CASES.items():
        source, out = (tmp_path_factory.mktemp(case) / name for name in ("source", "out"))
        tiny_model(model_type, source, hidden=128, intermediate=128, tokenizer=True, **DENSE_FIRST[model_type])
        moeq.quantize(source, out, **OPTIONS, **flags)
        folders[case] = source, out
    return folders


def verify(folder, **options):
    return moeq.verify(folder, device="cpu", **options if options.get("quick") else options | {"tokens": TOKENS})


def windows_of(source):
    return token_windows(VERIFY_TEXT, load_tokenizer(Checkpoint.open(source)), TOKENS)


def twin_logits(source, out, ids, inputs=True, cache=True):
    model = with_stored_experts(fake_quantized(source, out, inputs), out)
    return model(ids, past_key_values=fp8_cache(model, out) if cache else None).logits


def kl(source_logits, logits):
    p, q = source_logits.double().log_softmax(-1), logits.double().log_softmax(-1)
    return float((p.exp() * (p - q)).sum(-1).mean())


@pytest.mark.parametrize("case", CASES)
def test_the_kl_is_that_of_fake_quantization_by_hand(made, case):
    source, out = made[case]
    ids = windows_of(source)
    expected = load_source(source)(ids).logits
    served, weights_only = verify(out), verify(out, weights_only=True)
    assert served["passed"] and weights_only["passed"] and not served["warnings"]
    assert weights_only["kl"] == pytest.approx(kl(expected, twin_logits(source, out, ids, False, False)), rel=1e-3)
    off_by = {
        rounded: abs(served["kl"] / kl(expected, twin_logits(source, out, ids, *rounded)) - 1)
        for rounded in [(True, True), (True, False), (False, True)]
    }
    assert off_by.pop((True, True)) < 1e-2 < min(off_by.values())  # a last bit can move a value to the next code


@pytest.mark.parametrize("case", CASES)
def test_transformers_computes_the_same_with_a_cache_and_without(made, case):
    source, out = made[case]
    ids, model = windows_of(source)[:, :12], load_source(out)
    expected = twin_logits(source, out, ids)
    torch.testing.assert_close(model(ids, use_cache=False).logits, expected, rtol=1e-4, atol=1e-4)
    first = model(ids[:, :-1], use_cache=True)
    last = model(ids[:, -1:], past_key_values=first.past_key_values).logits
    torch.testing.assert_close(last, expected[:, -1:], rtol=1e-4, atol=1e-4)


def problems_with(made, case, tmp_path, tensor, change, **options):
    shutil.copytree(made[case][1], tmp_path / "out")
    plant(tmp_path / "out", lambda tensors: change(tensors[tensor]))
    result = verify(tmp_path / "out", **options)
    assert not result["files_right"]
    return result["problems"]


def test_one_wrong_scale_of_an_attention_matrix_is_found(made, tmp_path):
    name = f"{ATTENTION}.k_proj"
    (problem,) = problems_with(made, "dynamic", tmp_path, f"{name}.weight_scale", lambda scale: scale[5].mul_(1.25))
    assert problem.startswith(f"Module {name} is further from the source than rounding allows, from row 5,")


@pytest.mark.parametrize("factor", [1 / 4, 1e5])
@pytest.mark.parametrize(
    ("case", "tensor", "named"),
    [
        ("dynamic", "k_scale", "Tensor {}.k_scale"),
        ("dynamic", "v_scale", "Tensor {}.v_scale"),
        ("latent", "k_scale", "Tensor {}.k_scale"),
        ("static", "o_proj.input_scale", "Module {}.o_proj"),
    ],
)
def test_a_static_scale_that_does_not_fit_is_found(made, case, tensor, named, factor, tmp_path):
    factor = factor / 8 if "input" in tensor and factor < 1 else factor  # the first tokens' are the largest by far
    problems = problems_with(made, case, tmp_path, f"{ATTENTION}.{tensor}", lambda scale: scale.mul_(factor))
    assert any(problem.startswith(f"{named.format(ATTENTION)} has a static scale") for problem in problems)


def test_a_cache_scale_that_is_too_large_to_be_calibrated_and_does_no_harm_is_named(made, tmp_path):
    shutil.copytree(made["dynamic"][1], tmp_path / "out")
    plant(tmp_path / "out", lambda tensors: tensors[f"{ATTENTION}.k_scale"].mul_(16))
    result = verify(tmp_path / "out")
    (warning,) = result["warnings"]
    assert result["passed"] and warning.startswith(f"Tensor {ATTENTION}.k_scale, a scale of the KV cache, covers")


def test_a_cache_scale_of_zero_needs_no_text(made, tmp_path):
    name = f"{ATTENTION}.k_scale"
    problems = problems_with(made, "dynamic", tmp_path, name, torch.Tensor.zero_, quick=True)
    assert problems == [f"Tensor {name}, a scale of the KV cache, is 0.0."]


@pytest.mark.parametrize(
    ("flags", "engine", "target", "words"),
    [
        ({}, None, None, "fp8-channel with FP8 activations, and an FP8 KV cache"),
        ({}, "vllm", "hopper", "fp8-channel with FP8 activations, and an FP8 KV cache"),
        ({}, "vllm", "ampere", "fp8-channel with 16-bit activations, and an FP8 KV cache"),
        (
            {"scheme": "fp8-channel", "format": "quark"},
            "atom",
            "mi355",
            "fp8-channel with FP8 activations, and an FP8 KV cache that goes without the stored scales",
        ),
    ],
)
def test_the_arithmetic_is_the_engines(made, flags, engine, target, words, tmp_path):
    moeq.quantize(made["dynamic"][0], tmp_path / "out", dense="fp8-channel", **OPTIONS | flags)
    operands = choose_arithmetic(Checkpoint.open(tmp_path / "out"), engine, target).operands
    assert operands.endswith(f"other linears in {words}")


def test_linears_are_rounded_again_where_the_engine_does_that(tmp_path):
    """On Blackwell, DeepGEMM takes only scales that are powers of two."""
    source = tmp_path / "source"
    tiny_model("qwen3_moe", source, hidden=128, intermediate=128, experts=2, layers=1, head_dim=64)
    moeq.quantize(source, tmp_path / "out", scheme="fp8-block", dense="fp8-block", format="fp8")
    checkpoint, name = Checkpoint.open(tmp_path / "out"), "model.layers.0.self_attn.o_proj.weight"
    tensors = load_all(tmp_path / "out")
    stored = tensors[name].float() * tensors[f"{name}_scale_inv"]
    for target, expected in {
        "hopper": stored,
        "blackwell": to_fp8(stored, 2 ** (stored.abs().max() / 448).log2().ceil()),
    }.items():
        served = choose_arithmetic(checkpoint, "vllm", target).dense.schemes
        assert torch.equal(load_served_tensor(checkpoint, served, name), expected)


def test_the_report_says_what_is_quantized(made):
    page = render_report(verify(made["dynamic"][1], quick=True))
    assert "other linears in fp8-channel with FP8 activations, and an FP8 KV cache" in page
