"""Compile layers on the portable path for chips that are not here, and report what the compiler made and printed."""

import json
import os
import re
import subprocess
import sys
from dataclasses import replace
from unittest.mock import patch

from moeq.runtime.device_caps import DeviceCaps
from tests.support.machine_code import call_layer, compile_without_launching

CHIPS = {
    "gfx942": DeviceCaps.amd("gfx942", num_sms=304),
    "gfx950": DeviceCaps.amd("gfx950", num_sms=256),
    "sm_100": DeviceCaps.nvidia(100, num_sms=148, shared_bytes=227 << 10),
    "sm_120": DeviceCaps.nvidia(120, num_sms=170, shared_bytes=99 << 10),
}
MULTIPLY = re.compile(r"\b(?:v_mfma|tcgen05\.mma|mma\.sync)\S+")
REPORT = "REPORT "


def compiled(jobs, root, cache):
    """Run `compile_layer` on each job's keywords in a new process. Each report gains the lines `printed` before it.

    `cache` must be an empty folder, because a kernel that Triton finds there prints nothing.
    """
    settings = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(cache), "TRITON_DISABLE_LINE_INFO": "1"}
    settings["TRITON_DEFAULT_FP_FUSION"] = "1"  # the default, of whose coming change Triton 3.9 warns every program
    command = [sys.executable, "-u", "-m", "tests.support.portable_code", json.dumps(jobs)]
    ran = subprocess.run(
        command, cwd=root, env=os.environ | settings, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    assert ran.returncode == 0, ran.stdout
    reports, printed = [], []
    for line in ran.stdout.splitlines():
        if line.startswith(REPORT):
            reports.append(json.loads(line.removeprefix(REPORT)) | {"printed": printed})
            printed = []
        else:
            printed.append(line)
    return reports


def target_of(chip):
    from triton.backends.compiler import GPUTarget

    if chip.startswith("gfx"):
        return GPUTarget("hip", chip, warp_size=64)
    return GPUTarget("cuda", int(chip.removeprefix("sm_")), warp_size=32)


def compile_layer(kernels, chip, scheme, tokens=1, whole=False, wrong_caps=None, wrong_tile=None):
    """Compile a layer's first matmul, or the `whole` of it with its router. The last two arguments plant faults."""
    import torch
    import triton

    from moeq.runtime.backends.triton import kernel_config
    from moeq.runtime.backends.triton.cautious_tiles import cautious_config
    from moeq.runtime.backends.triton.kernels.topk_routing import select_experts

    def config_with_fault(*arguments):
        return {matmul: tile | (wrong_tile or {}) for matmul, tile in cautious_config(*arguments).items()}

    def run_if_wanted(kernel, *arguments, run=triton.JITFunction.run, **options):
        if whole or ("MAINLOOP" in options and options["MAINLOOP"].gather_tokens):
            run(kernel, *arguments, **options)

    kernels.clear()
    with (
        patch.object(kernel_config, "cautious_config", config_with_fault),
        patch.object(triton.JITFunction, "run", run_if_wanted),
    ):
        call_layer(scheme, tokens, replace(CHIPS[chip], **wrong_caps or {}))
    if whole:
        select_experts(torch.zeros(1, 128), None, torch.zeros(128), 8, "sigmoid", True, 2.5, 8, 4, 2)
    code = "".join(kernel.asm.get("amdgcn") or kernel.asm["ptx"] for kernel in kernels)
    return {
        "kernels": sorted({kernel.name for kernel in kernels}),
        "multiplies": sorted(set(MULTIPLY.findall(code))),
        "shared_bytes": max(kernel.metadata.shared for kernel in kernels),
        "has_assembly": any("inline_asm" in kernel.asm["ttir"] for kernel in kernels),
    }


def main(jobs):
    """Print a report for each job. The kernels are compiled under a hook, for which Triton writes them as JSON."""
    import triton

    hooked = []
    triton.knobs.runtime.jit_post_compile_hook = lambda fn, **_: hooked.append(fn.name)
    kernels = compile_without_launching(lambda: target)
    for job in jobs:
        target = target_of(job["chip"])
        print(REPORT + json.dumps(compile_layer(kernels, **job) | {"hooked": sorted(set(hooked))}))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
