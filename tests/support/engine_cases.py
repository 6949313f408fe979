"""A tiny checkpoint for each row of the support table, and what an engine's own code must make of it."""

import json
import shlex
import shutil
from itertools import takewhile
from unittest import mock

import pytest
import torch
from transformers.models.auto import modeling_auto

import moeq
from moeq.display.shell import command_for
from moeq.engines import ENGINES
from moeq.engines.serve_command import CONTEXT_OPTIONS
from moeq.families.table import BY_MODEL_TYPE
from moeq.formats.checkpoints.registry import FORMATS
from moeq.formats.targets import TARGETS
from tests.support.interop import write
from tests.support.models import MODEL_TYPES, tiny_model
from tests.support.tiny import load_all

JUDGES = {
    "vllm": "tests/vllm/test_support_table.py",
    "sglang": "tests/interop/engines/test_sglang.py",
    "atom": "tests/interop/engines/test_atom.py",
    "vllm-ascend": "tests/interop/engines/test_vllm_ascend.py",
}
"""The file in which each engine's own code judges every case of `row_cases`."""

RELEASED_AS = {
    "deepseek_v41": {"DeepseekV41ForCausalLM"},
    "kimi_k2": {"DeepseekV3ForCausalLM"},
    "kimi_k25": {"KimiK25ForConditionalGeneration"},
    "kimi_k3": {"KimiK3ForConditionalGeneration"},
    "phimoe": {"PhiMoEForCausalLM"},
    "step3p5": {"Step3p5ForCausalLM"},
    "inkling": {"InklingForConditionalGeneration"},
    "bailing_hybrid": {"BailingMoeV3ForCausalLM"},
}
"""The architectures in the configs of releases, where transformers has no class of that name."""
NEEDS = {
    "glm4_moe": {"head_dim": 128},
    "minimax_m2": {
        "use_qk_norm": True,
        "rotary_dim": 16,
        "scoring_func": "sigmoid",
        "use_routing_bias": True,
        "attn_type_list": [1],
    },
    "qwen3_vl_moe": {"norm_topk_prob": True},
    "llama4_text": {"top_k": 1},
    "gpt_oss": {"swiglu_limit": 7.0},
    "deepseek_v3": {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
    | {"q_lora_rank": 128, "moe_layer_freq": 1, "topk_method": "noaux_tc", "scoring_func": "sigmoid"},
}
"""What serving engines ask of a model beyond what transformers does."""
NOT_KEPT = (".weight_shape", ".gate.weight", ".gate.e_score_correction_bias")
"""What an engine may drop, and the router, which it may hold in bf16 where the source has float32."""


def types_among(architectures):
    """The model types of moeq's families that have one of an engine's `architectures`."""
    auto_classes = (
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
    )
    found = set()
    for model_type in BY_MODEL_TYPE:
        names = RELEASED_AS.get(model_type) or {classes.get(model_type) for classes in auto_classes}
        if names & set(architectures):
            found.add(model_type)
    return found


def row_cases(engine):
    """Every variant of every row that an engine is said to parse. Rows that differ only in their chips are one case."""
    cases = {
        f"{row.scheme}-{row.format}-{static}-{group}": (row, static, group)
        for row in ENGINES[engine].rows
        if not row.only_read
        for static in row.static
        for group in row.group_sizes or [None]
    }
    return [pytest.param(*case, id=name) for name, case in cases.items()]


def model_type_of(row):
    """A model type that a row holds for, and that has a tiny model."""
    allowed = row.model_types or FORMATS[row.format].model_types or ["qwen3_moe"]
    return next(model_type for model_type in allowed if model_type in MODEL_TYPES)


class Sources:
    """Tiny models, and their checkpoints in each scheme and format. Each is written once, so leave it as it is."""

    def __init__(self, root, **sizes):
        self.root, self.sizes = root, {"hidden": 256, "intermediate": 256, "experts": 4, "layers": 1} | sizes

    def __call__(self, model_type="qwen3_moe"):
        if not (self.root / model_type).exists():
            tiny_model(model_type, self.root / model_type, tokenizer=True, **self.sizes | NEEDS.get(model_type, {}))
        return self.root / model_type

    def for_row(self, row):
        """Some rows hold only for DeepSeek-V4 as it is released, with shared experts in FP8."""
        if row.when is None or row.format != "deepseek-v4":
            return self(model_type_of(row))
        return self.written(model_type_of(row), "fp8-block-ue8m0", shared_experts=True)

    def written(self, model_type, scheme, **flags):
        return self._written(self(model_type), scheme, **flags)

    def of_row(self, row, static, group, **flags):
        """A kernel-ready row gets the first target that has its scheme."""
        if FORMATS[row.format].kernel_ready:
            flags["target"], target = next(item for item in TARGETS.items() if row.scheme in item[1].kernels)
            group = next(iter(target.kernels[row.scheme].groups), None)
        else:
            flags["format"] = row.format
        return self._written(self.for_row(row), row.scheme, static=static, group_size=group, **flags)

    def _written(self, source, scheme, **flags):
        output = self.root / "-".join([source.name, scheme, *(f"{key}={value}" for key, value in flags.items())])
        return output if output.exists() else write(source, output, scheme, **flags)


def starting_from_zeros():
    """A context in which new tensors are zeros, so that all that a model built in it comes to hold was loaded."""
    empty = torch.empty
    with torch.device("meta"):  # torch lists its constructors once, and would list the stand-in for good
        empty(0)

    def cleared(*arguments, **keywords):
        tensor = empty(*arguments, **keywords)
        if not tensor.is_meta:
            tensor.untyped_storage().fill_(0)  # torch has no zeros of packed FP4
        return tensor

    return mock.patch("torch.empty", cleared)


def unloaded_tensors(model, folder):
    """The stored tensors whose values a model's parameters lack, before the engine lays them out for a kernel.

    An engine may join, cut and reorder tensors. A tensor that it skips or casts, such as a bf16 matrix that it takes
    for codes, leaves too few of some value. Scalars need only be there, since gate and up may share one.
    """
    held = [_values(tensor) for tensor in model.state_dict().values() if tensor.numel()]
    values, counts = torch.cat(held).unique(return_counts=True)
    unloaded = []
    for name, tensor in load_all(folder).items():
        if name.endswith(NOT_KEPT):
            continue
        wanted, wanted_counts = _values(tensor).unique(return_counts=True)
        places = torch.searchsorted(values, wanted).clamp(max=len(values) - 1)
        if tensor.numel() == 1:
            wanted_counts.zero_()
        if torch.equal(values[places], wanted) and bool((counts[places] >= wanted_counts).all()):
            counts[places] -= wanted_counts
        else:
            unloaded.append(name)
    return unloaded


def _values(tensor):
    """The bits of a tensor's floats as float32, or else its bytes, without the zeros that padding also has."""
    tensor = tensor.detach().contiguous().view(-1)
    is_wide_float = tensor.is_floating_point() and tensor.element_size() > 1
    bits = tensor.float().view(torch.int32) if is_wide_float else tensor.view(torch.uint8).int()
    return bits[bits != 0]


def serving_command(folder, engine, hardware=""):
    """The variables and the arguments of the command that moeq prints for an engine on some hardware."""
    loaders = moeq.inspect(folder)["loads_in"]
    command = next(one["command"] for one in loaders if one["engine"] == engine and hardware in one["hardware"])
    words = shlex.split(command_for(command, str(folder)))
    variables = dict(word.split("=") for word in takewhile(lambda word: "=" in word, words))
    return variables, words[len(variables) :]


def flags_of(engine):
    """The variables, and the options each with its value, that any command of an engine can have."""
    known = ENGINES[engine]
    flags = [row.flags for row in known.rows] + [bug.flag for bug in known.known_bugs]
    flags += [flag.text for flag in known.chip_flags] + [known.shared_expert_flag, known.kv_cache.flag]
    flags.append(f"{CONTEXT_OPTIONS[engine]} 512")
    options = {flag for flag in flags if flag.startswith("-")}
    variables = {word.partition("=")[0] for flag in set(flags) - options for word in flag.split()}
    return sorted(variables), sorted(map(str.split, options))


def edited(folder, output, edit):
    """A copy of a checkpoint, whose quantization_config `edit` has changed in place."""
    shutil.copytree(folder, output)
    config = json.loads((output / "config.json").read_text())
    edit(config["quantization_config"])
    (output / "config.json").write_text(json.dumps(config))
    return output
