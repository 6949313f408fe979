"""compressed-tensors' own code reads what we write, and we read what it writes."""

import pytest
import torch

import moeq
from moeq.checkpoint.reader import Checkpoint
from moeq.formats.schemes import SCHEMES
from moeq.verification.declaration.check import declaration_problems
from tests.support.declarations import is_faulted
from tests.support.interop import assert_same_weights, our_weights, quantization_config, tensors_of, write
from tests.support.publishers import publish
from tests.support.tiny import load_all, save_checkpoint, tiny_checkpoint, tiny_tensors

pytest.importorskip("compressed_tensors")

from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.format import infer_module_format
from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from compressed_tensors.utils.match import is_match

pytestmark = pytest.mark.interop

CASES = [(name, False, None) for name, scheme in SCHEMES.items() if scheme.quantized]
CASES += [("fp8-tensor", True, None), ("w4a16", False, 32), ("w4a16", False, 0), ("w4a8", False, 0)]
CASES += [("fp8-channel", False, 32)]
BF16_STEPS = 1
"""Where scales are narrower than float32 it gives bf16."""


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("source") / "model", experts=2)


def group_of(config, module):
    linear = torch.nn.Linear(1, 1)
    groups = [one for one in config.config_groups.values() if is_match(module, linear, one.targets, config.ignore)]
    return groups[0] if groups else None


def decompressed(folder):
    """Every module that the config declares, by the config alone."""
    config, tensors = QuantizationConfig.model_validate(quantization_config(folder)), load_all(folder)
    modules = {name.rpartition(".")[0] for name, tensor in tensors.items() if tensor.dim() == 2}
    groups = {module: group for module in modules if (group := group_of(config, module))}
    return {
        module: BaseCompressor.get_value_from_registry(group.format).decompress(tensors_of(tensors, module), group)
        for module, group in groups.items()
    }


def their_weights(folder):
    return {module: tensors["weight"] for module, tensors in decompressed(folder).items()}


@pytest.mark.parametrize(("scheme", "static", "group"), CASES)
def test_its_decompressor_gives_our_values(source, tmp_path, scheme, static, group):
    folder = write(source, tmp_path / "out", scheme, static, group, format="compressed-tensors")
    assert_same_weights(their_weights(folder), folder, source, BF16_STEPS)


def test_fp8_in_groups_has_float32_scales_and_keeps_its_scheme_through_convert(source, tmp_path):
    folder = write(source, tmp_path / "out", "fp8-channel", group_size=32)
    scales = load_all(folder)["model.layers.0.mlp.experts.1.up_proj.weight_scale"]
    assert (scales.dtype, scales.shape) == (torch.float32, (128, 256 // 32))
    assert moeq.verify(folder, quick=True)["problems"] == []
    moeq.quantize(source, tmp_path / "again", recipe=folder / "moeq-recipe.yaml")
    moeq.convert(tmp_path / "again", tmp_path / "converted")
    assert quantization_config(tmp_path / "converted") == quantization_config(folder)
    with pytest.raises(moeq.MoeqError, match=r"fp8-channel \(groups of 32\)"):
        moeq.convert(folder, tmp_path / "atom", engine="atom")


def test_it_finds_each_layer_s_own_scheme(tmp_path):
    source = tiny_checkpoint(tmp_path / "model", layers=12, experts=2, hidden=128)
    (tmp_path / "recipe.yaml").write_text("scheme: mxfp4\nlayers: {1: w8a16, 2: bf16, 11: fp8-block}")
    moeq.quantize(source, recipe=tmp_path / "recipe.yaml", output=tmp_path / "out")
    theirs, ours = their_weights(tmp_path / "out"), our_weights(tmp_path / "out")
    assert theirs.keys() == {module for module in ours if ".layers.2." not in module}
    for module, weight in theirs.items():
        torch.testing.assert_close(weight.float(), ours[module], rtol=2.0**-8, atol=0)


def test_the_comparison_sees_a_planted_fault(source, tmp_path):
    folder = write(source, tmp_path / "out", "w4a16")
    theirs = their_weights(folder)
    theirs["model.layers.1.mlp.experts.1.up_proj"][:, [0, 1]] = theirs["model.layers.1.mlp.experts.1.up_proj"][
        :, [1, 0]
    ]
    with pytest.raises(AssertionError):
        assert_same_weights(theirs, folder, source, BF16_STEPS)


def compress(weight, scheme):
    """By the weight's own extremes, as llm-compressor does without calibration."""
    arguments, (rows, columns) = scheme.weights, weight.shape
    height, width = arguments.block_structure or (1, arguments.group_size or columns)
    height = rows if arguments.strategy == "tensor" else height
    blocks = weight.reshape(rows // height, height, columns // width, width)
    state = {"weight": weight}
    if arguments.strategy == "tensor_group":
        state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
    low, high = blocks.amin((1, 3)), blocks.amax((1, 3))
    scale, _ = calculate_qparams(low, high, arguments, global_scale=state.get("weight_global_scale"))
    state["weight_scale"] = scale.reshape(1) if arguments.strategy == "tensor" else scale
    return BaseCompressor.get_value_from_registry(scheme.format).compress(state, scheme)


@pytest.mark.parametrize(
    ("preset", "packing", "ours"),
    [
        ("FP8_DYNAMIC", None, "fp8-channel"),
        ("FP8_BLOCK", None, "fp8-block"),
        ("W8A8", None, "w8a8"),
        ("W8A16", None, "w8a16"),
        ("W4A16", None, "w4a16"),
        ("W4A8", None, "w4a8"),
        ("W4A8", "pack-quantized", "w4a8"),
        ("W4AFP8", None, "w4a8-fp8"),
        ("W4AFP8", "pack-quantized", "w4a8-fp8"),
        ("MXFP4A16", None, "mxfp4"),
        ("MXFP4", None, "mxfp4-a4"),
        ("MXFP8", None, "mxfp8"),
        ("NVFP4A16", None, "nvfp4-a16"),
    ],
)
def test_we_read_what_it_compresses_attention_included(tmp_path, preset, packing, ours):
    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.format = packing or infer_module_format(torch.nn.Linear, scheme).value
    tensors, config = tiny_tensors(layers=1, experts=2)
    for module in [name.removesuffix(".weight") for name in tensors if name.endswith("_proj.weight")]:
        state = compress(tensors.pop(f"{module}.weight"), scheme)
        tensors |= {f"{module}.{name}": tensor.contiguous() for name, tensor in state.items()}
    ignore = ["model.embed_tokens", "re:.*gate$"]
    declared = QuantizationConfig(config_groups={"group_0": scheme}, format=scheme.format, ignore=ignore)
    folder = save_checkpoint(tmp_path / "in", tensors, config | {"quantization_config": declared.model_dump()})

    assert Checkpoint.open(folder).layers[0].scheme.name == ours
    theirs, found = their_weights(folder), our_weights(folder)
    assert theirs.keys() == found.keys() and "model.layers.0.self_attn.q_proj" in found
    for module, weight in theirs.items():
        torch.testing.assert_close(weight.float(), found[module], rtol=2.0**-7, atol=0)
    assert declaration_problems(Checkpoint.open(folder)) == []


@pytest.mark.parametrize("targets", ["Linear", "re:.*experts", r"re:.*\.0\.mlp", "re:experts", "re:.*_proj$", "*"])
def test_verify_faults_a_declaration_just_where_its_matcher_goes_wrong(source, tmp_path, targets):
    folder = write(source, tmp_path / "out", "w8a8")
    quantized = set(our_weights(folder))
    linears = quantized | {name.removesuffix(".weight") for name in load_all(folder) if "attn" in name}
    one_matrix = "model.layers.1.mlp.experts.1.up_proj"
    for ignore in [], ["re:.*attn"], ["self_attn"], ["re:.*attn", one_matrix], ["re:.*attn", "up_proj"], ["Linear"]:
        config = quantization_config(folder) | {"ignore": ignore}
        config["config_groups"]["group_0"]["targets"] = [targets]
        theirs = {module for module in linears if group_of(QuantizationConfig.model_validate(config), module)}
        assert is_faulted(folder, config, "compressed-tensors") == (theirs != quantized), ignore


@pytest.mark.parametrize(
    ("bits", "packing", "group"), [(4, "pack-quantized", 32), (8, "pack-quantized", None), (8, "int-quantized", None)]
)
def test_its_asymmetric_weights_are_widened_to_its_own_values(tmp_path, bits, packing, group):
    weights = {"num_bits": bits, "symmetric": False, "strategy": "group" if group else "channel", "group_size": group}
    groups = {"group_0": {"targets": ["re:.*_proj$"], "weights": weights, "format": packing}}
    declared = {"quant_method": "compressed-tensors", "format": packing, "config_groups": groups}
    scheme = QuantizationConfig.model_validate(declared).config_groups["group_0"]

    def store(weight):
        weight = weight.float() + 0.05
        blocks = weight.unflatten(1, (-1, group or weight.shape[1]))
        scale, zero = calculate_qparams(blocks.amin(2), blocks.amax(2), scheme.weights)
        state = {"weight": weight, "weight_scale": scale, "weight_zero_point": zero}
        return BaseCompressor.get_value_from_registry(packing).compress(state, scheme), None

    publish(tmp_path / "in", store, store, declared, intermediate=96)
    torch.testing.assert_close(our_weights(tmp_path / "in"), their_weights(tmp_path / "in"), rtol=0, atol=0)
    moeq.quantize(tmp_path / "in", tmp_path / "out", scheme="fp8")
    assert moeq.verify(tmp_path / "out", quick=True)["passed"]
