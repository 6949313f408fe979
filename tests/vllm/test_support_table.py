"""vLLM's own registry, argument parser, config parsers and weight loaders judge its rows of the support table."""

from unittest import mock

import pytest
import torch

import moeq
from moeq.engines import ENGINES
from tests.support import vllm_cpu
from tests.support.engine_cases import (
    Sources,
    edited,
    flags_of,
    row_cases,
    serving_command,
    types_among,
    unloaded_tensors,
)
from tests.support.interop import relative_error, with_fp8_attention, write
from tests.support.vllm_unprocessed import load_unprocessed

# isort: split

from vllm import envs
from vllm._aiter_ops import rocm_aiter_ops
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.oracle.int_wna16 import WNA16MoEBackend
from vllm.model_executor.models import ModelRegistry
from vllm.utils.argparse_utils import FlexibleArgumentParser

CT_MOE = "vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe.compressed_tensors_moe"
CASES = row_cases("vllm")


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return Sources(tmp_path_factory.mktemp("sources"))


@pytest.fixture(scope="module", autouse=True)
def kernels_of_other_chips():
    """These methods ask for their kernel even when told to choose none."""
    with (
        mock.patch(f"{CT_MOE}_wna16.select_wna16_moe_backend", return_value=(WNA16MoEBackend.MARLIN, None)),
        mock.patch(f"{CT_MOE}_wna16.check_moe_marlin_supports_config", return_value=True),
        mock.patch(f"{CT_MOE}_w4a8_fp8.select_w4a8_moe_backend", return_value=(None, None)),
        mock.patch("vllm.model_executor.layers.quantization.quark.quark_moe.rocm_aiter_ops", spec=rocm_aiter_ops),
    ):
        yield


def test_the_model_types_are_those_of_its_registry():
    assert set(ENGINES["vllm"].model_types) == types_among(ModelRegistry.get_supported_archs())


def test_it_knows_every_flag_of_its_commands(sources):
    parser, (variables, options) = EngineArgs.add_cli_args(FlexibleArgumentParser()), flags_of("vllm")
    assert variables and set(variables) <= envs.environment_variables.keys()
    _, (program, action, model, *arguments) = serving_command(sources.written("qwen3_moe", "w4a16", tp=2), "vllm")
    assert (program, action) == ("vllm", "serve")
    for option in options:
        assert parser.parse_args(["--model", model, *arguments, *option]).tensor_parallel_size == 2


@pytest.mark.parametrize(("row", "static", "group"), [case for case in CASES if case.values[0].format != "moeq"])
def test_it_loads_every_tensor_of_a_standard_row(sources, row, static, group):
    folder = sources.of_row(row, static, group)
    model = load_unprocessed(folder)
    for name, codes in model.named_parameters():
        if row.format == "w4afp8" and name.endswith("weight_packed"):  # its loader adds 8 to each code
            codes.data.view(torch.uint8).bitwise_xor_(0x88)
    assert unloaded_tensors(model, folder) == []


@pytest.mark.parametrize(("row", "static", "group"), [case for case in CASES if case.values[0].format == "moeq"])
def test_the_plug_in_computes_a_kernel_ready_row(sources, row, static, group):
    folder = sources.of_row(row, static, group)
    generator = torch.Generator().manual_seed(0)
    x, weights = torch.randn(8, 256, generator=generator).bfloat16(), torch.rand(8, 2, generator=generator)
    ids = torch.rand(8, 4, generator=generator).argsort()[:, :2].int()
    with vllm_cpu.loaded(folder) as model:
        experts = next(module for module in model.modules() if isinstance(module, RoutedExperts))
        found = experts.quant_method.apply(experts, x, weights, ids, shared_experts=None, shared_experts_input=None)
    wanted = moeq.FusedMoE.from_checkpoint(folder, 0, "cpu").run_experts(x, ids, weights)
    assert relative_error(found, wanted) < 2**-8  # one rounding to bf16


@pytest.mark.parametrize(
    ("format", "layers"),
    [
        ("compressed-tensors", "{0: fp8-channel, 1: bf16, 2: w8a8}"),
        ("quark", "{0: fp8-channel, 1: bf16, 2: mxfp4-a4}"),
        ("modelopt", "{0: nvfp4-a16, 1: bf16, 2: fp8-block}"),
        ("fp8", "{1: bf16}"),
    ],
)
def test_it_loads_layers_that_differ(tmp_path, format, layers):
    (tmp_path / "recipe.yaml").write_text(f"scheme: fp8-block\nformat: {format}\nlayers: {layers}")
    moeq.quantize(Sources(tmp_path, layers=3)(), tmp_path / "out", recipe=tmp_path / "recipe.yaml")
    assert unloaded_tensors(load_unprocessed(tmp_path / "out"), tmp_path / "out") == []


def test_it_passes_over_sglang_s_guard_beside_fp8_attention(sources, tmp_path):
    source = with_fp8_attention(write(sources(), tmp_path / "fp8", "fp8-block"))
    folder = write(source, tmp_path / "out", "mxfp4-a4", engine="vllm", target="rocm")
    assert "requantization_method" in (folder / "config.json").read_text()
    assert unloaded_tensors(load_unprocessed(folder), folder) == []


def test_attention_that_it_takes_for_codes_is_seen(sources, tmp_path):
    """The planted fault loads without an error."""
    folder = sources.written("qwen3_moe", "fp8-block", format="fp8")
    faulty = edited(folder, tmp_path / "out", lambda config: config.update(modules_to_not_convert=["lm_head"]))
    assert "model.layers.0.self_attn.o_proj.weight" in unloaded_tensors(load_unprocessed(faulty), faulty)


@pytest.mark.parametrize("tp", [4, 8])
@pytest.mark.parametrize(("scheme", "static"), [("mxfp4", False), ("mxfp4-a8", True)])
def test_its_ranks_share_gpt_oss_by_whole_groups(tmp_path, scheme, static, tp):
    """No share of the release's 2880 channels is whole groups of 32. Each rank's loader is run in turn."""
    source = Sources(tmp_path, hidden=64, intermediate=2880, experts=2)("gpt_oss")
    folder = write(source, tmp_path / "out", scheme, static, engine="vllm", target="rocm", tp=tp)
    whole = load_unprocessed(folder).model.layers[0].mlp.experts.routed_experts
    codes, scales = [], []
    for rank in range(tp):
        with mock.patch("vllm.model_executor.models.gpt_oss.FusedMoEParallelConfig") as parallel:
            parallel.flatten_tp_across_dp_and_pcp.return_value = tp, rank
            experts = load_unprocessed(folder).model.layers[0].mlp.experts.routed_experts
        groups = int((experts.w2_weight_scale[0, 0] > 1).sum())  # padding is 0 or 1
        codes.append(experts.w2_weight[..., : 16 * groups])
        scales.append(experts.w2_weight_scale[..., :groups])
    assert torch.equal(torch.cat(codes, -1), whole.w2_weight[..., : 2880 // 2])
    assert torch.equal(torch.cat(scales, -1), whole.w2_weight_scale[..., : 2880 // 32])
