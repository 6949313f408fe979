"""ATOM's own list of models, argument parser, config parser and weight loader judge its rows, on the CPU."""

# ruff: noqa: E402 (the stand-ins must come before the engine)

import argparse
import enum
from importlib.util import find_spec
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from transformers.modeling_utils import local_torch_dtype

import moeq
from moeq.engines import ENGINES
from moeq.formats.targets import TARGETS
from tests.support.engine_cases import (
    Sources,
    edited,
    flags_of,
    row_cases,
    serving_command,
    starting_from_zeros,
    types_among,
    unloaded_tensors,
)
from tests.support.interop import write
from tests.support.stand_ins import stand_in_for
from tests.support.tiny import load_all

RANKS = SimpleNamespace(world_size=1, rank_in_group=0, rank=0, is_first_rank=True, is_last_rank=True)
ONE_RANK = SimpleNamespace(**vars(RANKS))
DTYPES = {"fp8": torch.float8_e4m3fn, "fp4x2": torch.float4_e2m1fn_x2, "fp8_e8m0": torch.float8_e8m0fnu}
DTYPES |= {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32, "i8": torch.int8, "i4x2": torch.int4}


def stand_in_for_aiter():
    """ATOM takes its enums, its types and its groups of ranks from AITER, whose core is compiled for AMD's chips."""
    stand_in_for("aiter")
    import aiter.dist.parallel_state as ranks
    import aiter.jit.utils.chip_info
    import aiter.jit.utils.torch_guard
    import aiter.ops.flydsl.moe_common
    import aiter.utility.dtypes

    aiter.QuantType = enum.IntEnum("QuantType", "No per_Tensor per_Token per_1x32 per_1x128 per_128x128", start=0)
    aiter.ActivationType = enum.IntEnum("ActivationType", "No Silu Gelu Swiglu Situv2")
    aiter.ops.flydsl.moe_common.GateMode = enum.StrEnum("GateMode", "SEPARATED INTERLEAVE")
    aiter.dtypes = SimpleNamespace(**DTYPES)
    aiter.utility.dtypes.d_dtypes = DTYPES
    aiter.jit.utils.chip_info.get_gfx = lambda: "gfx950"
    aiter.jit.utils.torch_guard.torch_compile_guard = lambda *arguments, **keywords: lambda function: function
    ranks.get_tp_group = lambda: RANKS
    ranks.get_dp_group = ranks.get_pp_group = lambda: ONE_RANK
    ranks.get_prefill_context_model_parallel_world_size = lambda: 1
    ranks.get_tensor_model_parallel_world_size = lambda: RANKS.world_size


stand_in_for_aiter()

from atom.config import Config, set_current_atom_config
from atom.model_engine.arg_utils import EngineArgs
from atom.model_engine.model_runner import support_model_arch_dict
from atom.model_loader import loader
from atom.model_ops.base_attention import Attention
from atom.utils import envs, resolve_obj_by_qualname

pytestmark = pytest.mark.interop

CT = "compressed-tensors"
FOR_FOUR_RANKS = {"num_attention_heads": 4, "num_key_value_heads": 4, "vocab_size": 260}


class Loaded(Exception):
    """Stops ATOM once the tensors are in, before it lays them out for AITER."""


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return Sources(tmp_path_factory.mktemp("sources"))


def load_unprocessed(folder, tp=1, rank=0):
    """The steps of ATOM's model runner."""
    RANKS.world_size, RANKS.rank_in_group = tp, rank
    config = Config(str(folder), tensor_parallel_size=tp, enforce_eager=True)
    set_current_atom_config(config)
    model_class = resolve_obj_by_qualname(support_model_arch_dict[config.hf_config.architectures[0]])
    config.quant_config.remap_layer_name(
        config.hf_config,
        packed_modules_mapping=getattr(model_class, "packed_modules_mapping", {}),
        quant_exclude_name_mapping=getattr(model_class, "quant_exclude_name_mapping", {}),
    )
    with (
        local_torch_dtype(torch.bfloat16),
        starting_from_zeros(),
        mock.patch("torch.cuda.Stream"),
        mock.patch("atom.model_ops.moe.init_aiter_topK_meta_data"),  # the router's buffers, which it puts on a GPU
        mock.patch.object(Attention, "__new__", lambda *arguments, **keywords: torch.nn.Identity()),
    ):
        model = model_class(config)
    load_weights = loader.load_weights_into_model

    def load_and_stop(**keywords):
        load_weights(**keywords)
        raise Loaded

    with mock.patch.object(loader, "load_weights_into_model", load_and_stop), pytest.raises(Loaded):
        fused = getattr(model, "load_fused_expert_weights", None)
        loader.load_model(model, str(folder), config.hf_config, load_fused_expert_weights_fn=fused)
    return model


def is_listed(folder):
    return "atom" in [one["engine"] for one in moeq.inspect(folder)["loads_in"]]


def test_the_model_types_are_those_of_its_registry():
    assert set(ENGINES["atom"].model_types) == types_among(support_model_arch_dict)


def test_it_knows_every_flag_of_its_commands(sources):
    parser, (variables, options) = EngineArgs.add_cli_args(argparse.ArgumentParser()), flags_of("atom")
    own_variables = {name for name in variables if not name.startswith("AITER_")}
    assert own_variables and own_variables <= envs.environment_variables.keys()
    _, (_, _, module, *arguments) = serving_command(sources.written("qwen3_moe", "fp8-block", tp=2), "atom")
    assert find_spec(module)
    for option in options:
        assert parser.parse_args([*arguments, *option]).tensor_parallel_size == 2


@pytest.mark.parametrize(("row", "static", "group"), row_cases("atom"))
def test_it_loads_every_tensor_of_a_row(sources, row, static, group):
    folder = sources.of_row(row, static, group)
    assert unloaded_tensors(load_unprocessed(folder), folder) == []


@pytest.mark.parametrize("model_type", ["mixtral", "deepseek_v3", "glm4_moe"])
@pytest.mark.parametrize("scheme", ["fp8-channel", "mxfp4-a4"])
def test_it_loads_every_tensor_of_other_families(sources, model_type, scheme):
    folder = sources.written(model_type, scheme, engine="atom")
    assert unloaded_tensors(load_unprocessed(folder), folder) == []


@pytest.mark.parametrize("model_type", ["mixtral", "deepseek_v3", "glm4_moe"])
@pytest.mark.parametrize("flags", [{}, {"dense": "fp8-channel"}], ids=str)
def test_it_loads_compressed_tensors_of_other_families(sources, model_type, flags):
    folder = sources.written(model_type, "fp8-channel", format=CT, **flags)
    assert is_listed(folder) and unloaded_tensors(load_unprocessed(folder), folder) == []


def test_a_layer_of_compressed_tensors_may_stay_unquantized(tmp_path):
    recipe = {"scheme": "fp8-block", "format": CT, "layers": {0: "bf16"}}
    moeq.quantize(Sources(tmp_path, layers=2)(), folder := tmp_path / "out", recipe=recipe)
    assert is_listed(folder) and unloaded_tensors(load_unprocessed(folder), folder) == []


def test_it_is_not_listed_for_a_second_scheme_in_compressed_tensors(sources):
    folder = sources.written("qwen3_moe", "fp8-channel", format=CT, dense="fp8-block")
    guess = Config(str(folder)).quant_config.get_layer_quant_config("model.layers.0.self_attn.o_proj")
    assert guess.quant_type.name == "per_Token" and not is_listed(folder)


def test_a_guard_keeps_float32_scales_in_groups_from_its_kernel_for_mxfp8(sources, tmp_path):
    guarded = sources.written("qwen3_moe", "fp8-channel", group_size=32)
    with pytest.raises(AttributeError, match="lower"):
        Config(str(guarded))
    unguarded = edited(guarded, tmp_path / "unguarded", lambda config: config.pop("activation_scheme"))
    experts = load_unprocessed(unguarded).model.layers[0].mlp.experts
    assert (experts.quant_method.quant_type.name, experts.w2_weight_scale.dtype) == ("per_1x32", torch.float32)


def test_it_is_not_listed_for_release_1_s_pattern_which_it_finds_in_the_experts_names(sources, tmp_path):
    def unanchor(config):
        config["ignore"] = [name.replace("re:^", "re:") for name in config["ignore"]]

    released = edited(sources.written("qwen3_moe", "fp8-channel", format=CT), tmp_path / "released", unanchor)
    guess = Config(str(released)).quant_config.get_layer_quant_config("model.layers.0.mlp.experts")
    assert guess.quant_type.name == "No" and not is_listed(released)
    moeq.convert(released, tmp_path / "again", format=CT)
    assert is_listed(tmp_path / "again")


@pytest.mark.parametrize("target", TARGETS)
def test_its_parser_raises_on_every_kernel_ready_config(sources, target):
    for scheme in TARGETS[target].kernels:
        with pytest.raises(AttributeError, match="'list' object has no attribute 'lower'"):
            Config(str(sources.written("qwen3_moe", scheme, target=target)))


def test_without_the_guard_it_takes_shuffled_experts_for_its_own(sources, tmp_path):
    """So it does with what release 1 wrote, of which `inspect` warns, and which `convert` guards."""
    guarded = sources.written("qwen3_moe", "fp8-channel", target="rocm")
    released = edited(guarded, tmp_path / "released", lambda config: config.pop("activation_scheme"))
    guess = Config(str(released)).quant_config.get_layer_quant_config("model.layers.0.mlp.experts")
    assert (guess.quant_dtype, guess.quant_type.name) == (torch.float8_e4m3fn, "per_1x128")
    assert moeq.inspect(released)["cautions"][0].startswith("atom may load this without an error")
    moeq.convert(released, tmp_path / "again", target="rocm")
    with pytest.raises(AttributeError, match="lower"):
        Config(str(tmp_path / "again"))


@pytest.mark.parametrize(("tp", "is_right"), [(2, True), (4, False)])
def test_it_shares_gpt_oss_rightly_only_in_whole_groups(tmp_path, tp, is_right):
    """At TP 4 the second rank's codes start at channel 720, and its scales at channel 704."""
    source = Sources(tmp_path, intermediate=2880, experts=2, **FOR_FOUR_RANKS)("gpt_oss")
    folder = write(source, tmp_path / "out", "mxfp4")
    loader_of_atom = next(one for one in moeq.inspect(folder)["loads_in"] if one["engine"] == "atom")
    assert (tp in loader_of_atom["tp"]) == is_right

    def down(codes, scales, width):
        codes, scales = codes[0, :256].view(torch.uint8).flatten(1), scales[0, :256].view(torch.uint8)
        return codes[:, : width // 2], scales.repeat_interleave(32, -1)[:, :width]

    share, tensors = 2880 // tp, load_all(folder)
    experts = load_unprocessed(folder, tp, rank=1).model.layers[0].mlp.experts
    codes, scales = down(experts.w2_weight, experts.w2_weight_scale, share)
    name = "model.layers.0.mlp.experts.down_proj"
    stored_codes, stored_scales = down(tensors[f"{name}_blocks"], tensors[f"{name}_scales"], 2880)
    assert torch.equal(codes, stored_codes[:, share // 2 : share])
    assert torch.equal(scales, stored_scales[:, share : 2 * share]) == is_right
