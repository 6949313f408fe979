"""What a plan recommends, what it says when nothing fits, and what it refuses."""

import json
import re
from pathlib import Path

import pytest

import moeq
from moeq.display.plan import plan_text
from moeq.engines.gpus import GPUS
from moeq.formats.schemes import SCHEMES
from moeq.planning.loss import EXTRA_KL, GPTQ_KL, NEAREST_KL
from tests.support.large_models import qwen3, write_headers
from tests.support.models import MODEL_TYPES, tiny_model
from tests.support.stand_in_hub import stand_in_hub

DOCS = Path(moeq.__file__).parents[1] / "docs"


@pytest.fixture
def small(headers_of):
    return headers_of("qwen3", layers=2, experts=8)


def best(model, **flags):
    return moeq.plan(model, **flags)["choices"][0]


@pytest.mark.parametrize(
    ("gpu", "scheme", "native"),
    [
        ("h100", "fp8-block", True),
        ("mi300x", "fp8-block", True),
        ("a100", "w8a8", True),
        ("910b", "w8a8", True),
        ("a100-40gb", "nvfp4-a16", False),
        ("l40s", "nvfp4-a16", False),
        ("b200-40gb", "nvfp4", True),
        ("mi355x-40gb", "mxfp4", True),
    ],
)
def test_eight_bits_where_they_fit_and_the_chip_s_own_arithmetic_first(headers_of, gpu, scheme, native):
    choice = best(headers_of("mixtral"), gpu=gpu) if gpu != "910b" else best(headers_of("qwen3"), gpu=gpu)
    assert (choice["scheme"], choice["native"], choice["fits"]) == (scheme, native, True)
    assert choice["calibrated"] == (choice["bits"] == 4) == ("--calibration default" in choice["command"])


def test_a_chip_without_the_arithmetic_is_said_to_emulate_it(small):
    found = {one["scheme"]: (one["native"], one["arithmetic"]) for one in moeq.plan(small, gpu="a100")["choices"]}
    assert found["fp8-block"] == found["nvfp4"] == (False, "16-bit") and "w4a8-fp8" not in found


def test_nothing_is_calibrated_without_a_tokenizer(tiny):
    choices = moeq.plan(tiny, gpu="b200")["choices"]
    assert not any(choice["calibrated"] or choice["scheme"] == "nvfp4" for choice in choices)


def test_when_nothing_fits_it_says_the_fewest_gpus_that_would(headers_of):
    result = moeq.plan(headers_of("mixtral"), gpu="rtx4080-12gb")
    assert not any(choice["fits"] for choice in result["choices"]) and result["gpus_needed"] == 4
    assert "Nothing fits. It takes 4 GPUs" in plan_text(result) and "moeq quantize" not in plan_text(result)
    assert [best(headers_of("mixtral"), gpu="rtx4080-12gb", gpus=gpus)["fits"] for gpus in (3, 4)] == [False, True]
    assert "No number" in plan_text(moeq.plan(headers_of("mixtral"), gpu="l4-1gb"))


def test_gpus_that_the_heads_do_not_divide_among_are_left_over(small):
    result = moeq.plan(small, gpu="h100", gpus=6)
    assert {choice["tp"] for choice in result["choices"]} <= {1, 2, 4}
    assert "takes 4 of the 6 GPUs" in plan_text(result)


def test_groups_shrink_to_divide_a_rank_s_share(small):
    choices = {one["scheme"]: one for one in moeq.plan(small, gpu="h100", gpus=4)["choices"]}
    assert choices["w4a16"]["tp"] == 4 and "--group-size 64" in choices["w4a16"]["command"]


def test_two_gpus_get_one_checkpoint_and_a_command_each(small):
    for choice in moeq.plan(small, gpu=["a100", "mi300x"])["choices"]:
        on_a100, on_mi300 = choice["servings"]
        assert choice["bytes_per_gpu"] == on_a100["bytes_per_gpu"]
        if choice["format"] != "moeq":
            assert on_mi300["serve_command"] == f"VLLM_ROCM_USE_AITER=1 {on_a100['serve_command']}"
    choice = best(small, gpu=["h100", "910b"])
    assert (choice["scheme"], choice["format"]) == ("w8a8", "compressed-tensors")
    assert [serving["engine"] for serving in choice["servings"]] == ["vllm", "vllm-ascend"]


def test_a_quantized_source_is_served_as_it_is_or_converted_and_never_widened(tiny, tmp_path):
    moeq.quantize(tiny, source := tmp_path / "ready", scheme="fp8-channel", target="rocm")
    result = moeq.plan(source, gpu="h100")
    as_it_is, *others = result["choices"]
    assert (as_it_is["command"], as_it_is["kl"], as_it_is["disk_bytes"], result["unquantized"]) == (None, 0, 0, None)
    assert as_it_is["serve_command"].startswith(f"vllm serve {source} ") and {one["bits"] for one in others} == {4}
    assert best(source, gpu="h100", engine="sglang")["command"].startswith(f"moeq convert {source} --engine sglang")


def test_a_hub_model_is_planned_from_its_headers(tmp_path):
    tiny_model("qwen3_moe", tmp_path / "model", hidden=512, intermediate=512, layers=1)
    size = (tmp_path / "model" / "model.safetensors").stat().st_size
    with stand_in_hub(tmp_path / "hf") as hub:
        commit = hub.put("owner/model", tmp_path / "model")
        choice, pinned = best("owner/model", gpu="h100"), best("owner/model", gpu="h100", revision="main")
        assert all("range" in request.headers for request in hub.seen("GET /cdn"))
    assert not list((tmp_path / "hf").rglob("*.safetensors"))
    assert choice["command"].startswith("moeq quantize owner/model --scheme") and "--revision" not in choice["command"]
    assert f"--revision {commit}" in pinned["command"]
    assert choice["disk_bytes"] == choice["checkpoint_bytes"] + size


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_every_family_is_planned_and_all_its_weights_are_counted(tmp_path, model_type):
    tiny_model(model_type, tmp_path, hidden=128, intermediate=128, experts=4)
    assert moeq.plan(tmp_path, gpu="h100", gpus=2)["choices"]
    result = moeq.plan(tmp_path, gpu="h100", engine="transformers")
    assert result["unquantized"]["weight_bytes"] == result["source_bytes"]
    assert result["unquantized"]["kv_cache_bytes"] > 0 and json.loads(json.dumps(result)) == result


def test_the_text_is_short_and_has_the_first_choice_s_commands(small):
    result = moeq.plan(small, gpu="b200", gpus=2)
    lines, first = plan_text(result | {"model": "Qwen/Qwen3-30B-A3B"}).splitlines(), result["choices"][0]
    assert len(lines) <= 22 and lines.index(f"1  {first['command']}") + 1 == lines.index(f"   {first['serve_command']}")


def test_the_served_context_is_within_the_model_s_limit(small):
    assert best(small, gpu="h100")["serve_command"].endswith("--max-model-len 32768")
    result = moeq.plan(small, gpu="h100", context=10**6)
    assert result["choices"][0]["serve_command"].endswith("--max-model-len 40960") and "several" in result["notes"][0]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"gpu": "h1000"}, "Did you mean h100"),
        ({"gpu": []}, "Give --gpu"),
        ({"gpu": "h100", "gpus": 0}, "--gpus is 0"),
        ({"gpu": "h100", "context": -1}, "--context is -1"),
        ({"gpu": "h100", "engine": "vlm"}, "Did you mean vllm"),
        ({"gpu": "h100", "engine": "atom"}, "atom is not known to run on Hopper. For the H100, give --engine vllm or"),
    ],
)
def test_bad_flags_are_refused(small, flags, words):
    with pytest.raises(moeq.MoeqError, match=words):
        moeq.plan(small, **flags)


@pytest.mark.parametrize("top_k", ["2", 1.5, {}])
def test_a_damaged_config_is_refused(tmp_path, top_k):
    config, shapes = qwen3(layers=1, experts=8)
    with pytest.raises(moeq.MoeqError, match="num_experts_per_tok"):
        moeq.plan(write_headers(tmp_path, config | {"num_experts_per_tok": top_k}, shapes), gpu="h100")


def test_the_losses_are_those_that_were_measured():
    page = (DOCS / "accuracy.md").read_text("utf-8")
    rows = re.findall(r"^\| `([\w-]+)` \| (nearest|gptq) \|.*?(\d\.\d{4}) ±", page, re.MULTILINE)
    measured = {(scheme, method): float(kl) for scheme, method, kl in reversed(rows)}
    assert {name: measured[name, "nearest"] for name, scheme in SCHEMES.items() if scheme.quantized} == NEAREST_KL
    assert {name: measured[name, "gptq"] for name, one in SCHEMES.items() if one.weights.element.bits == 4} == GPTQ_KL
    steps = re.findall(r"^\| (?:experts|and attention|and the KV cache).*?(\d\.\d{4}) ±", page, re.MULTILINE)
    experts, dense, cache = map(float, steps)
    assert pytest.approx({"dense": dense - experts, "kv_cache": cache - dense}) == EXTRA_KL


def test_the_page_lists_every_gpu_with_its_memory():
    page = (DOCS / "plan.md").read_text("utf-8")
    assert dict(re.findall(r"`(\w+)` (\d+)[, ]", page.partition("## GPUs")[2])) == {
        name: str(gpu.gigabytes) for name, gpu in GPUS.items()
    }
