"""Compile some layers for a GPU that is not here, and print what their machine code holds, as JSON."""

import json
import re
import subprocess
import sys
from dataclasses import replace
from functools import cache, partial
from types import SimpleNamespace

READS_REGISTERS = re.compile(r"[HQI]GMMA\S* R\d+, R(\d+),")
WRITES_REGISTER = re.compile(r"(?!ST|[HQI]GMMA)\S+ (?:P\w, )?R(\d+),")


def overwritten_operands(listing):
    """Return the instructions that, on some path, write a register which the tensor cores may still be reading."""
    code, labels = [], {}
    for label, instruction in re.findall(r"^(\.L_x_\d+):|^\s+/\*\w+\*/\s+(.*?)\s*;", listing, re.MULTILINE):
        if label:
            labels[label] = len(code)
        else:
            code.append(instruction)
    found, seen, paths = set(), set(), [(0, (), frozenset())]
    while paths:
        if (path := paths.pop()) in seen or path[0] == len(code):
            continue
        seen.add(path)
        place, in_flight, uncommitted = path
        instruction = re.sub(r"^@\S+ ", "", code[place])
        if match := READS_REGISTERS.match(instruction):
            uncommitted |= {int(match[1]) + offset for offset in range(4)}
        if instruction.startswith("WARPGROUP.DEPBAR"):
            pending = int(instruction.split()[-1], 16)
            in_flight = in_flight[-pending:] if pending else ()
        elif "gsb0" in instruction:
            in_flight, uncommitted = (*in_flight[-63:], uncommitted), frozenset()
        elif (match := WRITES_REGISTER.match(instruction)) and int(match[1]) in uncommitted.union(*in_flight):
            found.add(instruction)
        if instruction.startswith("BRA"):
            paths.append((labels[re.search(r"\.L_x_\d+", instruction)[0]], in_flight, uncommitted))
        if not code[place].startswith(("BRA `", "EXIT")):
            paths.append((place + 1, in_flight, uncommitted))
    return sorted(found)


def is_serialised(listing):
    """Return whether the warps wait for every one of Hopper's matrix products before they start the next."""
    return "GMMAGMMA" not in "".join(re.findall(r"GMMA|gsb0, 0x0", listing))


def compile_without_launching(current_target):
    """Make every launch in this process only compile its kernel, and return the list that the kernels will go to.

    `current_target` is a function that gives the `GPUTarget`. Each target is a device of its own to Triton.
    """
    import triton

    absent_gpu = SimpleNamespace(
        get_current_target=current_target,
        get_current_device=current_target,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(absent_gpu)
    run, kernels = triton.JITFunction.run, []
    triton.JITFunction.run = lambda *args, **options: kernels.append(run(*args, **options | {"warmup": True}))
    return kernels


@cache
def packed_layer(scheme):
    """Return a layer of Qwen3-30B-A3B's shape. Since nothing runs, one expert's weights stand in for all."""
    from moeq.runtime.backends.triton.backend import pack, read_packed
    from tests.support.kernel_cases import QWEN3, VARIANTS, experts_of

    info, tensors = read_packed(pack(experts_of(replace(QWEN3, experts=1), VARIANTS.get(scheme, scheme))))
    return replace(info, num_experts=QWEN3.experts), tensors


def call_layer(scheme, tokens, caps):
    """Call a `packed_layer`. After a "+", `scheme` may ask for tokens that are "codes", or for scales "by expert"."""
    import torch

    from moeq.runtime.backends.triton.kernel_config import choose_config
    from moeq.runtime.backends.triton.launch import FusedExpertsCall, InputScales
    from moeq.runtime.backends.triton.layer_info import operand_dtype
    from tests.support.kernel_cases import QWEN3

    scheme, _, feature = scheme.partition("+")
    (info, tensors), empty, options = packed_layer(scheme), partial(torch.empty, device="meta"), {}
    x = empty(tokens, QWEN3.hidden, dtype=torch.bfloat16)
    if feature == "codes":
        x = x.to(operand_dtype(info.w13.operand, caps))
        options = {"x_scale": empty(tokens, 1), "out_dtype": torch.bfloat16}
    elif feature == "by expert":
        w13, w2 = (InputScales(empty(QWEN3.experts), empty(QWEN3.experts, one.K)) for one in (info.w13, info.w2))
        tensors = tensors._replace(w13_input=w13, w2_input=w2)
    topk_ids = empty(tokens, QWEN3.top_k, dtype=torch.int32)
    config = choose_config(info, topk_ids.numel(), caps)
    FusedExpertsCall(info, config, caps, tensors, x, topk_ids, empty(topk_ids.shape), **options).run()


def main(capability, layers):
    """Compile each layer, given as a scheme, a number of tokens, and the KiB of shared memory to choose tiles for."""
    import triton
    from triton.backends.compiler import GPUTarget

    from moeq.runtime.device_caps import DeviceCaps

    kernels = compile_without_launching(lambda: GPUTarget("cuda", capability, warp_size=32))
    for scheme, tokens, kibibytes in layers:
        kernels.clear()
        call_layer(scheme, tokens, DeviceCaps.nvidia(capability, num_sms=132, shared_bytes=kibibytes << 10))
        matmuls = [kernel for kernel in kernels if kernel.name == "grouped_matmul"]
        cubins = [kernel.metadata_group["grouped_matmul.cubin"] for kernel in matmuls]
        disassembler = triton.knobs.nvidia.nvdisasm.path
        listings = [subprocess.check_output([disassembler, "-c", cubin], text=True) for cubin in cubins]
        found = {
            "multiplies": [sorted(set(re.findall(r"\b[HQI]G?MMA\b", listing))) for listing in listings],
            "serialised": [is_serialised(listing) for listing in listings if "GMMA" in listing],
            "races": [overwritten_operands(listing) for listing in listings],
            "shared_kibibytes": max(kernel.metadata.shared for kernel in matmuls) / 1024,
        }
        print(json.dumps(found))


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
