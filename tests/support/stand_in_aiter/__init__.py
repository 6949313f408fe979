"""A stand-in for AMD's `aiter` package, on the CPU. It holds each call to AITER's contract, and then computes.

The contract was read from ROCm/aiter at commit e4048607a5. Nothing in this folder uses moeq's layouts or quantizers.

    with stand_in_aiter("gfx950") as chip:  # or, in a test: chip = aiter_on("gfx950")
        moe = FusedMoE.from_checkpoint(path, 0, "cpu")  # the CPU now passes for that chip
    chip.calls[-1]["w1"]
"""

import sys
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from unittest.mock import patch

import torch

from moeq.runtime import device_caps
from moeq.runtime.backends import choice
from moeq.runtime.backends.aiter import backend
from tests.support.stand_in_aiter import fused_moe, moe_gemm


@dataclass
class Chip:
    arch: str
    calls: list = field(default_factory=list)
    """The arguments of each call of a kernel, by name."""
    fault: object = None
    """A function that may change a call's arguments in place, or raise, as a faulty AITER would."""

    @property
    def fp8(self):
        return torch.float8_e4m3fnuz if self.arch == "gfx942" else torch.float8_e4m3fn

    def kernel(self, function, *positional):
        """`function` as AITER has it: bound to this chip, and recording its calls."""

        def call(*values, **named):
            arguments = dict(zip(positional, values, strict=False)) | named
            self.calls.append(dict(arguments))
            if self.fault is not None:
                self.fault(arguments)
            with torch._C._DisableTorchDispatch():  # a test that watches moeq's operations must not see these
                return function(self, **arguments)

        return call


def modules_for(chip):
    dtypes = SimpleNamespace(
        fp8=chip.fp8, i8=torch.int8, u32=torch.uint32, i4x2=torch.int4, fp4x2=torch.float4_e2m1fn_x2
    )
    enums = {"ActivationType": fused_moe.ActivationType, "QuantType": fused_moe.QuantType}
    moe, operands = "aiter.ops.triton.moe", ("x", "w", "x_scales", "w_scales")
    first = "hidden_states", "w1", "w2", "topk_weight", "topk_ids"
    contents = {
        "flydsl": {},
        "aiter": {"dtypes": dtypes, **enums},
        "aiter.fused_moe": {"fused_moe": chip.kernel(fused_moe.fused_moe, *first)},
        "aiter.fused_moe_bf16_asm": {"asm_moe": chip.kernel(fused_moe.asm_moe, *first)},
        f"{moe}.moe_routing.routing": {"ExptData": moe_gemm.ExptData, "RoutingData": moe_gemm.RoutingData},
        f"{moe}.quant_moe": {"downcast_to_static_fp8": partial(moe_gemm.downcast_to_static_fp8, chip)},
        f"{moe}.moe_op_gemm_a16w4": {"moe_gemm_a16w4": chip.kernel(moe_gemm.moe_gemm_a16w4, *operands)},
        f"{moe}.moe_op_gemm_a8w4": {"moe_gemm_a8w4": chip.kernel(moe_gemm.moe_gemm_a8w4, *operands)},
        f"{moe}.moe_op_gemm_a4w4": {
            "moe_gemm_a4w4": chip.kernel(moe_gemm.moe_gemm_a4w4, *operands),
            "mxfp4_quant": moe_gemm.mxfp4_quant,
        },
    }
    modules = {name: ModuleType(name) for name in contents}
    for name, module in modules.items():
        vars(module).update(contents[name], __spec__=ModuleSpec(name, None))
    return modules


def forget_self_checks():
    choice.OUTCOMES.clear()
    choice.say_once.cache_clear()


@contextmanager
def stand_in_aiter(arch="gfx950", self_check_tokens=(16, 256)):
    """Install the stand-in, and let every device pass for an AMD GPU of `arch`. It works in any process.

    To save time, the self-check keeps one number of tokens on each side of the bound between bf16 and FP8.
    """
    chip = Chip(arch)
    modules = modules_for(chip)
    real = {name: sys.modules[name] for name in modules if name in sys.modules}
    sys.modules.update(modules)
    forget_self_checks()
    try:
        with (
            patch.object(device_caps, "amd_arch", lambda device: arch),
            patch.object(backend, "SELF_CHECK_TOKENS", self_check_tokens),
        ):
            yield chip
    finally:
        forget_self_checks()
        for name in modules:
            del sys.modules[name]
        sys.modules.update(real)
