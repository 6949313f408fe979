"""Stock transformers, with no help from `moeq.hf`: right where the support table says so, and wrong where it warns."""

import pytest
import torch
import transformers
from safetensors.torch import save_file

import moeq
from tests.engines.helpers import our_weights, relative_error, rows_on, write
from tests.models import tiny_model
from tests.tiny import load_all

pytest.importorskip("compressed_tensors")
pytest.importorskip("accelerate")

SIZES = {"hidden": 128, "intermediate": 256, "experts": 4, "layers": 1}
BF16_STEPS = 2.0**-7
"""It rounds the scale to bf16, and then the product."""
SAME_LOGITS = 2.0**-5
"""Of one layer in bf16, from weights that far apart."""


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    root = tmp_path_factory.mktemp("sources")

    def source(model_type, **sizes):
        folder = root / "-".join([model_type, *map(str, sizes.values())])
        if not folder.exists():
            tiny_model(model_type, folder, **SIZES | sizes)
        return folder

    return source


def stock(folder):
    """`moeq.hf`, if another test has imported it, passes on a checkpoint that has no record."""
    (folder / "moeq.json").unlink(missing_ok=True)
    config, options = transformers.AutoConfig.from_pretrained(folder), {}
    if getattr(config, "quantization_config", {}).get("quant_method") == "mxfp4":  # or it fetches a kernel from the Hub
        options["quantization_config"] = transformers.Mxfp4Config(dequantize=True)
    multimodal = hasattr(config, "text_config")
    auto = transformers.AutoModelForImageTextToText if multimodal else transformers.AutoModelForCausalLM
    return auto.from_pretrained(folder, dtype=torch.bfloat16, experts_implementation="eager", **options)


def assert_same_experts(model, folder):
    """Of a Qwen3-MoE, or of gpt-oss, whose matrices are transposed and whose gate and up alternate."""
    experts, ours = model.model.layers[0].mlp.experts, our_weights(folder)
    if model.config.model_type == "gpt_oss":
        stacks = experts.gate_up_proj.mT[:, ::2], experts.gate_up_proj.mT[:, 1::2], experts.down_proj.mT
    else:
        stacks = *experts.gate_up_proj.chunk(2, 1), experts.down_proj
    theirs = {
        f"model.layers.0.mlp.experts.{index}.{name}_proj": matrix.float()
        for name, stack in zip(("gate", "up", "down"), stacks, strict=True)
        for index, matrix in enumerate(stack)
    }
    torch.testing.assert_close(theirs, ours, rtol=BF16_STEPS, atol=0)


@torch.inference_mode()
def error_of_logits(folder):
    """Against the same weights, dequantized by moeq."""
    moeq.quantize(folder, widened := folder.with_name("widened"), scheme="bf16")
    found, wanted = (stock(one)(input_ids=torch.arange(32)[None], use_cache=False).logits for one in (folder, widened))
    return relative_error(found, wanted)


def verdict(summary):
    if any(loader["engine"] == "transformers" for loader in summary["loads_in"]):
        return "right"
    return "wrong" if any(caution.startswith("transformers") for caution in summary["cautions"]) else "refused"


def outcome(folder):
    try:
        return "right" if error_of_logits(folder) < SAME_LOGITS else "wrong"
    except (RuntimeError, ValueError):
        return "refused"


@pytest.mark.parametrize(("row", "static", "group"), rows_on("transformers", "cpu"))
def test_rows_of_the_table(sources, tmp_path, row, static, group):
    source = sources("gpt_oss" if row.dialect == "mxfp4" else "qwen3_moe")
    folder = write(source, tmp_path / "out", row.scheme, static, group, format=row.dialect)
    assert_same_experts(stock(folder), folder)


def test_a_planted_fault_loads_and_is_seen(sources, tmp_path):
    good, bad = (write(sources("qwen3_moe"), tmp_path / name, "w4a16") for name in ("good", "bad"))
    tensors, name = load_all(bad), "model.layers.0.mlp.experts.3.down_proj.weight_scale"
    save_file(tensors | {name: tensors[name].flip(1)}, bad / "model.safetensors")
    model = stock(bad)
    with pytest.raises(AssertionError):
        assert_same_experts(model, good)


@pytest.mark.parametrize(
    ("model_type", "scheme", "dialect", "expected"),
    [
        ("mixtral", "w4a16", "compressed-tensors", "right"),
        ("deepseek_v3", "fp8-block", "fp8", "right"),
        ("granitemoe", "fp8-channel", "compressed-tensors", "wrong"),
        ("qwen3_moe", "nvfp4-a16", "compressed-tensors", "wrong"),
        ("qwen3_moe", "fp8-channel", "modelopt", "wrong"),
        ("qwen3_moe", "w8a8", "compressed-tensors", "refused"),
    ],
)
def test_the_summary_foretells_what_it_does(sources, tmp_path, model_type, scheme, dialect, expected):
    summary = moeq.quantize(sources(model_type), tmp_path / "out", scheme=scheme, format=dialect)
    assert verdict(summary) == outcome(tmp_path / "out") == expected
