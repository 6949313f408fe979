"""Stock transformers, with no help from `moeq.hf`, gives the right logits for an output or raises."""

import json
from itertools import product

import pytest
import torch
import transformers
from safetensors.torch import save_file

import moeq
import moeq.hf
from moeq.engines import ENGINES, TRANSFORMERS_GUARD
from moeq.formats.checkpoints.registry import FORMATS
from moeq.formats.schemes import SCHEMES
from moeq.formats.targets import TARGETS
from tests.support.interop import compared_rows, our_weights, relative_error, with_fp8_attention, write
from tests.support.models import MODEL_TYPES, tiny_model
from tests.support.tiny import load_all

pytest.importorskip("compressed_tensors")
pytest.importorskip("accelerate")
pytestmark = [pytest.mark.interop, pytest.mark.usefixtures("without_moeq_hf")]

CT = "compressed-tensors"
OUTPUTS = [{"format": name} for name in FORMATS if name != "moeq"] + [{"target": name} for name in TARGETS]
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
def logits(folder):
    model = torch.nn.Module.float(stock(folder))  # bf16's noise would change the routing
    return model(input_ids=torch.arange(32)[None], use_cache=False).logits


def outcome(folder):
    """Returns "raises", or "right" or "wrong" by the logits of the same weights, dequantized by moeq."""
    try:
        found = logits(folder)
    except (ImportError, RuntimeError, ValueError):
        return "raises"
    moeq.quantize(folder, widened := folder.with_name(f"{folder.name}-widened"), scheme="bf16")
    return "right" if relative_error(found, logits(widened)) < SAME_LOGITS else "wrong"


def assert_right_or_raises(folder):
    """What the summary lists must also load, in the release of transformers that the table describes."""
    summary, found = moeq.inspect(folder), outcome(folder)
    assert found != "wrong" and summary["cautions"] == [], folder.name
    listed = any(loader["engine"] == "transformers" for loader in summary["loads_in"])
    if transformers.__version__ == ENGINES["transformers"].version and summary["format"] != "plain":
        assert found == ("right" if listed else "raises"), folder.name


def remove_guard(folder):
    config = json.loads((folder / "config.json").read_text())
    del config[TRANSFORMERS_GUARD]
    (folder / "config.json").write_text(json.dumps(config))


def from_recipe(source, folder, text):
    (recipe := folder.with_name("recipe.yaml")).write_text(text)
    moeq.quantize(source, folder, recipe=recipe)
    return folder


@pytest.mark.parametrize(("row", "static", "group"), compared_rows("transformers"))
def test_rows_of_the_table(sources, tmp_path, row, static, group):
    model_type = {"mxfp4": "gpt_oss", "deepseek-v4": "deepseek_v4"}.get(row.format, "qwen3_moe")
    source = sources(model_type, hidden=max(SIZES["hidden"], group or 0))
    folder = write(source, tmp_path / "out", row.scheme, static, group, format=row.format)
    assert_same_experts(stock(folder), folder)


@pytest.mark.parametrize(
    "dense", sorted({row.scheme for row in ENGINES["transformers"].rows if row.format == CT} | {"fp8-block"})
)
def test_its_attention_has_our_values_beside_experts_of_another_scheme(sources, tmp_path, dense):
    folder = write(sources("qwen3_moe"), tmp_path / "out", "w8a16" if dense == "w4a16" else "w4a16", dense=dense)
    model, ours = stock(folder), our_weights(folder)
    model(input_ids=torch.arange(4)[None], use_cache=False)  # it decodes the weights on the first call
    for module in (f"model.layers.0.self_attn.{name}_proj" for name in "qkvo"):
        torch.testing.assert_close(model.get_submodule(module).weight.float(), ours[module], rtol=BF16_STEPS, atol=0)


def test_a_planted_fault_loads_and_is_seen(sources, tmp_path):
    good, bad = (write(sources("qwen3_moe"), tmp_path / name, "w4a16") for name in ("good", "bad"))
    tensors, name = load_all(bad), "model.layers.0.mlp.experts.3.down_proj.weight_scale"
    save_file(tensors | {name: tensors[name].flip(1)}, bad / "model.safetensors")
    model = stock(bad)
    with pytest.raises(AssertionError):
        assert_same_experts(model, good)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("model_type", ["qwen3_moe", "granitemoe", "gpt_oss", "deepseek_v4"])
def test_every_scheme_format_and_target_is_right_or_raises(sources, tmp_path, model_type, scheme):
    """A target's output is alike in all families, so two take the targets, and two are here for their own formats."""
    outputs = [flags for flags in OUTPUTS if "format" in flags or model_type in ("qwen3_moe", "granitemoe")]
    can_be_static = scheme in ("fp8-tensor", "mxfp4-a8", "w8a8", "w4a8-fp8") and model_type == "qwen3_moe"
    written = 0
    for flags, static in product(outputs, {False, can_be_static}):
        folder = tmp_path / "-".join([*flags.values(), str(static)])
        try:
            write(sources(model_type), folder, scheme, static, **flags)
        except moeq.MoeqError:
            continue  # that format or target does not hold the scheme
        assert_right_or_raises(folder)
        written += 1
    assert written


@pytest.mark.parametrize(("scheme", "format"), [("w4a16", CT), ("fp8-block", "fp8")])
@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_every_family_is_right_or_raises(sources, tmp_path, model_type, scheme, format):
    source = sources(model_type, intermediate=128, layers=2, experts=8)
    assert_right_or_raises(write(source, tmp_path / "out", scheme, format=format))


@torch.inference_mode()
@pytest.mark.parametrize(("scheme", "format"), [("w4a16", CT), ("fp8-block", "fp8")])
def test_qwen3_omni_s_thinker_gets_its_experts(sources, tmp_path, scheme, format):
    """The whole model has no forward."""
    folder = write(sources("qwen3_omni_moe"), tmp_path / "out", scheme, format=format)
    model = transformers.AutoModelForMultimodalLM.from_pretrained(folder, dtype=torch.bfloat16)
    (wanted,) = (weight for name, weight in our_weights(folder).items() if name.endswith(".experts.3.down_proj"))
    (found,) = (stack[3] for name, stack in model.named_parameters() if name.endswith(".experts.down_proj"))
    torch.testing.assert_close(found.float(), wanted, rtol=BF16_STEPS, atol=0)


@pytest.mark.parametrize(
    ("recipe", "expected"),
    [
        ("scheme: fp8-channel\nlayers: {0: bf16}", "right"),
        ("scheme: fp8-block\nlayers: {1: bf16}", "right"),
        ("scheme: fp8-channel\nlayers: {1: fp8-tensor}", "right"),
        ("scheme: mxfp4\nlayers: {1: mxfp4-a4}", "right"),
        ("scheme: w4a16\nshared_experts: true", "right"),
        ("scheme: w4a16\nlayers: {1: bf16}", "raises"),
        ("scheme: w4a16\nlayers: {1: w8a16}", "raises"),
        ("scheme: fp8-channel\nlayers: {1: mxfp4}", "raises"),
    ],
)
def test_layers_that_differ(sources, tmp_path, recipe, expected):
    folder = from_recipe(sources("qwen2_moe", layers=2), tmp_path / "out", recipe)
    assert (TRANSFORMERS_GUARD in json.loads((folder / "config.json").read_text())) == (expected == "raises")
    assert_right_or_raises(folder)


def test_fp8_attention_beside_other_experts_loads(sources, tmp_path):
    """Its inputs are rounded as declared, so the logits are not those of the dequantized model."""
    source = with_fp8_attention(write(sources("qwen3_moe", hidden=256), tmp_path / "fp8", "fp8-block"))
    folder, name = write(source, tmp_path / "out", "w4a16"), "model.layers.0.self_attn.o_proj"
    model, x = stock(folder), torch.randn(1, 8, 256, generator=torch.Generator().manual_seed(0)).bfloat16()
    model(input_ids=torch.arange(8)[None])  # the first call decompresses
    wanted = x.float() @ our_weights(folder)[name].T
    assert relative_error(model.get_submodule(name)(x).detach(), wanted) < 2.0**-4  # half a step of E4M3


@pytest.mark.parametrize(
    ("model_type", "sizes", "flags"),
    [
        ("granitemoe", {}, {"scheme": "fp8-channel"}),
        ("qwen3_moe", {}, {"scheme": "nvfp4-a16"}),
        ("qwen3_moe", {}, {"scheme": "mxfp4", "target": "rocm"}),
        ("qwen3_moe", {}, {"scheme": "fp8-tensor", "format": "fp8"}),
        ("qwen3_moe", {}, {"scheme": "fp8-channel", "format": "modelopt"}),
        ("qwen3_moe", {"intermediate": 192}, {"scheme": "fp8-block", "format": "fp8"}),
    ],
)
def test_the_guard_names_the_way_out_and_a_conversion_restores_it(sources, tmp_path, model_type, sizes, flags):
    """Without the guard, it is a checkpoint as version 0.1.0 wrote it."""
    folder = write(sources(model_type, **sizes), tmp_path / "out", **flags)
    with pytest.raises(ValueError, match=r"import moeq\.hf"):
        stock(folder)
    remove_guard(folder)
    assert "transformers may load this without an error" in moeq.inspect(folder)["cautions"][0]
    if transformers.__version__ == ENGINES["transformers"].version:  # a later one may mend its loader
        assert outcome(folder) == "wrong"
    moeq.convert(folder, tmp_path / "again", **{key: flags[key] for key in flags if key != "scheme"})
    assert outcome(tmp_path / "again") == "raises"


def test_a_conversion_drops_a_guard_that_its_output_does_not_need(sources, tmp_path):
    folder = write(sources("qwen3_5_moe"), tmp_path / "ready", "mxfp4", target="rocm")
    with pytest.raises(ValueError, match=r"import moeq\.hf"):  # this class takes text_config alone
        transformers.AutoModelForCausalLM.from_pretrained(folder)
    moeq.convert(folder, tmp_path / "out", format=CT)
    assert TRANSFORMERS_GUARD not in (tmp_path / "out" / "config.json").read_text()
    assert outcome(tmp_path / "out") == "right"


def test_an_unlisted_family_is_guarded_unless_it_is_plain(sources, tmp_path):
    source = write(sources("qwen3_moe"), tmp_path / "source", "bf16")
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(config | {"model_type": "unheard_of"}))
    for scheme, guarded in ("w4a16", True), ("bf16", False):
        assert (TRANSFORMERS_GUARD in (write(source, tmp_path / scheme, scheme) / "config.json").read_text()) == guarded
