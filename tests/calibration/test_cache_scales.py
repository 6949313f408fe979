"""`--kv-cache fp8`: the scales are the peaks of transformers' own cache, over 448."""

import pytest
import torch
import transformers

import moeq
from moeq.checkpoint.attention import cached_attentions
from moeq.checkpoint.reader import Checkpoint
from moeq.pipeline.writer import ShardWriter
from tests.support.calibration import TOKENS, windows_of
from tests.support.kv_caches import SUFFIXES, flags_for
from tests.support.models import MODEL_TYPES, tiny_model
from tests.support.tiny import file_bytes, load_all

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")

OPTIONS = {"scheme": "fp8-block", "kv_cache": "fp8", "calibration_tokens": TOKENS, "device": "cpu"}
WITH_ATTENTION = {"glm5_next": {"layers": 4}, "nemotron_h": {"layers_block_type": ["full_attention", "moe", "moe"]}}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    tiny_model("qwen3_moe", folder, hidden=128, intermediate=128, tokenizer=True)
    return folder


@torch.no_grad()
def cached_peaks(model, folder):
    """The absmax of the keys and of the values that transformers stores, for each attention in order."""
    peaks = []

    class Recording(transformers.DynamicCache):
        def update(self, keys, values, *args, **kwargs):
            peaks.append([states.abs().numpy().max(initial=0).item() for states in (keys, values)])
            return super().update(keys, values, *args, **kwargs)

    model.float()(windows_of(Checkpoint.open(folder)), past_key_values=Recording(config=model.config), use_cache=True)
    return torch.tensor(peaks)


def stored_scales(folder, attentions, format):
    tensors = load_all(folder)
    return torch.tensor([[tensors[f"{name}.{SUFFIXES[format][one]}"].item() for one in "kv"] for name in attentions])


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_the_scales_are_the_peaks_of_transformers_own_cache(model_type, tmp_path):
    model = tiny_model(
        model_type, tmp_path / "source", dtype=torch.float32, tokenizer=True, **WITH_ATTENTION.get(model_type, {})
    )
    moeq.quantize(tmp_path / "source", tmp_path / "out", **OPTIONS | {"scheme": "mxfp4", "target": "hopper"})
    peaks = cached_peaks(model, tmp_path / "source")
    attentions = cached_attentions(Checkpoint.open(tmp_path / "source"))
    if hasattr(model.config.get_text_config(), "kv_lora_rank") or model_type == "deepseek_v4":
        peaks = peaks.amax(1, keepdim=True).expand(-1, 2)
    scales = stored_scales(tmp_path / "out", [attention.name for attention in attentions], "moeq")
    torch.testing.assert_close(448 * scales, peaks, rtol=1e-4, atol=0)


@pytest.mark.parametrize("format", SUFFIXES)
def test_each_format_holds_the_scales_and_declares_them(source, format, tmp_path):
    scheme = "nvfp4" if format == "modelopt" else "fp8-block"
    moeq.quantize(source, tmp_path / "out", **OPTIONS | {"scheme": scheme}, **flags_for(format))
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    scales = stored_scales(tmp_path / "out", [f"model.layers.{layer}.self_attn" for layer in range(2)], format)
    torch.testing.assert_close(448 * scales, cached_peaks(model, source), rtol=1e-4, atol=0)
    assert Checkpoint.open(tmp_path / "out").kv_cache.fully_declared
    assert moeq.verify(tmp_path / "out", quick=True)["passed"]


def test_the_saved_recipe_and_a_resumed_run_give_the_same_bytes(source, tmp_path, monkeypatch):
    moeq.quantize(source, tmp_path / "whole", **OPTIONS)
    moeq.quantize(source, tmp_path / "again", recipe=tmp_path / "whole" / "moeq-recipe.yaml", device="cpu")
    write = ShardWriter.write

    def stop_at_the_last_scale(self, number, pieces):
        pieces = list(pieces)
        if pieces[0][0] == "model.layers.1.self_attn.v_scale":
            raise KeyboardInterrupt
        write(self, number, pieces)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ShardWriter, "write", stop_at_the_last_scale)
        moeq.quantize(source, tmp_path / "resumed", **OPTIONS)
    moeq.quantize(source, tmp_path / "resumed", **OPTIONS)
    assert file_bytes(tmp_path / "whole") == file_bytes(tmp_path / "again") == file_bytes(tmp_path / "resumed")


def test_convert_carries_or_drops_measured_scales_and_measures_none(source, tmp_path):
    moeq.quantize(source, tmp_path / "out", **OPTIONS)
    with pytest.raises(moeq.MoeqError, match="measures none"):
        moeq.convert(tmp_path / "out", tmp_path / "refused", kv_cache="fp8")
    moeq.convert(tmp_path / "out", tmp_path / "kept", format="quark")
    moeq.convert(tmp_path / "out", tmp_path / "dropped", kv_cache="none")
    assert len(Checkpoint.open(tmp_path / "kept").kv_cache.scales) == 4
    assert Checkpoint.open(tmp_path / "dropped").kv_cache is None
    assert all(moeq.verify(tmp_path / name, quick=True)["passed"] for name in ("kept", "dropped"))


@pytest.mark.parametrize("flags", [{"scheme": "bf16"}, {"scheme": "w8a8", "format": "modelslim"}])
def test_a_format_without_an_fp8_cache_is_refused(source, flags, tmp_path):
    with pytest.raises(moeq.MoeqError, match=r"cannot hold this model's KV cache.*--kv-cache none"):
        moeq.quantize(source, tmp_path / "out", **OPTIONS | flags)
