"""Print how the launches of a warm-up fall into kernels, by moeq's reckoning and by Triton's, and compile none."""

import json
from dataclasses import replace
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from moeq.runtime.backends.triton import backend
from moeq.runtime.device_caps import H100
from tests.support.kernel_cases import RAGGED, experts_of

SHAPE = replace(RAGGED, experts=16, top_k=8, hidden=256, inner=128)


def main():
    absent_gpu = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", 90, warp_size=32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(absent_gpu)
    launches, keys = [], []
    triton.knobs.runtime.jit_cache_hook = lambda key, fn, **details: keys.append((fn.name, key)) or True
    backend.kernel_caps = lambda device, portable: H100
    backend.compile_in_parallel = lambda recorded, device: launches.extend(recorded)

    x = torch.empty(140, SHAPE.hidden, dtype=torch.bfloat16)
    topk_ids = torch.empty(len(x), SHAPE.top_k, dtype=torch.int32)
    backend.precompile(x, backend.pack(experts_of(SHAPE, "fp8-block")), topk_ids, topk_ids.float(), None, False)
    for launch in launches:
        launch.compile()
    ours = [launch.specialization for launch in launches]
    pairs = zip(ours, keys, strict=True)
    print(json.dumps({"ours": len(set(ours)), "tritons": len(set(keys)), "pairs": len(set(pairs))}))


if __name__ == "__main__":
    main()
