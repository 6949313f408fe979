"""Compile some layers for a GPU that is not here, and print what their machine code holds, as JSON."""

import json
import re
import subprocess
import sys
import tempfile

READS_REGISTERS = re.compile(r"[HQI]GMMA\S* R\d+, R(\d+),")
WRITES_REGISTER = re.compile(r"(?!ST|[HQI]GMMA)\S+ (?:P\w, )?R(\d+),")


def overwritten_operands(listing):
    """The instructions that, on some path, write a register which Hopper's tensor cores may still be reading."""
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


def main(scratch, capability, layers):
    """Each layer is a scheme, a number of tokens, and the KiB of shared memory that its plan is made for."""
    import triton

    from benchmarks.fused_moe.cells import SHAPES
    from benchmarks.fused_moe.precompile import precompile, stand_in, stop_launching
    from moeq.runtime.backends.triton.tiles import plan_for
    from moeq.runtime.device_caps import DeviceCaps

    stop_launching(scratch, capability)
    shape = SHAPES["Qwen3-30B-A3B"]
    for scheme, tokens, kibibytes in layers:
        info, caps = stand_in(shape, scheme)[0], DeviceCaps.nvidia(capability, 132, kibibytes << 10)
        plan = plan_for(info.first, info.second, info.experts, tokens * shape.top_k, caps)
        precompile(shape, scheme, tokens, plan, launchers=False)
        matmuls = [kernel for kernel in triton.runtime.driver.active.compiled if kernel.name == "grouped_matmul"]
        cubins = [kernel.metadata_group["grouped_matmul.cubin"] for kernel in matmuls]
        disassembler = triton.knobs.nvidia.nvdisasm.path
        listings = [subprocess.check_output([disassembler, "-c", cubin], text=True) for cubin in cubins]
        found = {
            "multiplies": [sorted(set(re.findall(r"\b[HQI]G?MMA\b", listing))) for listing in listings],
            "races": [overwritten_operands(listing) for listing in listings],
            "shared_kibibytes": max(kernel.metadata.shared for kernel in matmuls) / 1024,
        }
        print(json.dumps(found))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder, *json.loads(sys.argv[1]))
