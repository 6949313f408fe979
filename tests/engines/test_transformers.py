"""Stock transformers, with no help from `moeq.hf`: right where the support table says so, and wrong where it warns."""

import pytest
import torch
import transformers
from safetensors.torch import save_file

import moeq
from moeq.formats.engines import ENGINES
from tests.engines.helpers import our_weights, relative_error, rows_on, write
from tests.models import MODEL_TYPES, tiny_model
from tests.tiny import load_all

pytest.importorskip("compressed_tensors")
pytest.importorskip("accelerate")

SIZES = {"hidden": 128, "intermediate": 256, "experts": 4, "layers": 1}
BF16_STEPS = 2.0**-7
"""It rounds the scale to bf16, and then the product."""
SAME_LOGITS = 2.0**-5
"""Of a layer or two, from weights that far apart."""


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
    """gpt-oss's matrices are transposed, and its gate and up alternate. DeepSeek-V4 has other names on disk."""
    experts, ours = model.model.layers[0].mlp.experts, our_weights(folder)
    if model.config.model_type == "gpt_oss":
        stacks = experts.gate_up_proj.mT[:, ::2], experts.gate_up_proj.mT[:, 1::2], experts.down_proj.mT
    else:
        stacks = *experts.gate_up_proj.chunk(2, 1), experts.down_proj
    prefix, names = "model.layers.0.mlp", ("gate_proj", "up_proj", "down_proj")
    if model.config.model_type == "deepseek_v4":
        prefix, names = "layers.0.ffn", ("w1", "w3", "w2")
    theirs = {
        f"{prefix}.experts.{index}.{name}": matrix.float()
        for name, stack in zip(names, stacks, strict=True)
        for index, matrix in enumerate(stack)
    }
    torch.testing.assert_close(theirs, ours, rtol=BF16_STEPS, atol=0)


@torch.inference_mode()
def error_of_logits(folder):
    """Against the same weights, dequantized by moeq."""
    moeq.quantize(folder, widened := folder.with_name("widened"), scheme="bf16")
    models = (torch.nn.Module.float(stock(one)) for one in (folder, widened))  # bf16's noise would change the routing
    found, wanted = (model(input_ids=torch.arange(32)[None], use_cache=False).logits for model in models)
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
    source = sources({"mxfp4": "gpt_oss", "deepseek-v4": "deepseek_v4"}.get(row.dialect, "qwen3_moe"))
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
        ("qwen3_moe", "nvfp4-a16", "compressed-tensors", "wrong"),
        ("qwen3_moe", "fp8-channel", "modelopt", "wrong"),
        ("qwen3_moe", "w8a8", "compressed-tensors", "refused"),
    ],
)
def test_the_summary_foretells_what_it_does(sources, tmp_path, model_type, scheme, dialect, expected):
    summary = moeq.quantize(sources(model_type), tmp_path / "out", scheme=scheme, format=dialect)
    assert verdict(summary) == outcome(tmp_path / "out") == expected


@pytest.mark.skipif(transformers.__version__ != ENGINES["transformers"].version, reason="the table is of one release")
@pytest.mark.parametrize(("scheme", "dialect"), [("w4a16", "compressed-tensors"), ("fp8-block", "fp8")])
@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_the_summary_foretells_it_for_every_family(sources, tmp_path, model_type, scheme, dialect):
    source = sources(model_type, intermediate=128, layers=2, experts=8)
    assert verdict(moeq.quantize(source, tmp_path / "out", scheme=scheme, format=dialect)) == outcome(tmp_path / "out")
