"""What FastDeploy makes of its own format, from the files alone: its loader's arithmetic, and a layer on its ranks."""

import hashlib
import json

import numpy as np
import torch
from safetensors.torch import load_file

from moeq.formats.checkpoints.fastdeploy import FastDeploy
from moeq.formats.moe import ExpertShape
from moeq.formats.naming import NAMINGS
from moeq.formats.schemes import SCHEMES
from moeq.formats.tensor import Expert, QuantizedTensor

MATRICES = ("up_gate_proj", "down_proj")
KINDS = {
    "w4a8": SCHEMES["w4a8"].with_static_activations(),
    "w4afp8-static": SCHEMES["w4a8-fp8"].with_static_activations(),
    "w4afp8-dynamic": SCHEMES["w4a8-fp8"],
}
SHAPE = ExpertShape(2, 256, 384)


def fixed_experts(kind):
    """The scheme, and experts whose bytes follow from SHAKE-128, so that no library's version changes them."""
    scheme = FastDeploy().adapt(KINDS[kind], SHAPE)

    def stream(seed, *shape):
        return np.frombuffer(hashlib.shake_128(seed.encode()).digest(shape[0] * shape[1]), np.uint8).reshape(shape)

    def scales(seed, *shape):
        return (stream(seed, *shape).astype(np.float32) + 1) / 4096

    def matrix(seed, inputs, rows, columns):
        input_scale = scales(inputs, 1, 1) if scheme.static else None
        grid, codes = scheme.weights.scales_shape(rows, columns), stream(seed, rows, columns // 2) | 0x11
        return QuantizedTensor(scheme.weights, codes, scales(f"{seed} scales", *grid), input_scale=input_scale)

    inputs = "x", "x", "h"
    return scheme, [
        Expert(*(matrix(f"{e} {n}", f"{e} {inputs[n]}", *size) for n, size in enumerate(SHAPE.matrices)))
        for e in range(SHAPE.count)
    ]


def exported(scheme, experts):
    """The tensors that the format stores for experts, as arrays by their names in the layer."""
    codec = FastDeploy().codec(scheme, SHAPE, NAMINGS["per-expert"])
    types = codec.tensors("mlp")
    return {
        name: data.view(np.float32 if types[name].dtype == "F32" else np.int8).reshape(types[name].shape)
        for index, expert in enumerate(experts)
        for name, _, data in codec.encode("mlp", index, expert)
    }


def kernel_scales(kind, weight_scale, activation_scale):
    """What the loader hands the kernel for one matrix, before its reordering: the sums' scale and the inputs'."""
    if kind == "w4afp8-dynamic":
        return weight_scale / np.float32(440 * 7 / 512), None
    in_scale = np.float32(1) / activation_scale
    return weight_scale / np.float32(127 * 112 if kind == "w4a8" else 448 * 7 / 512) / in_scale, in_scale


def rank_tensors(folder):
    """Each rank's tensors, found as the engine finds them: by rank folders if there are any, and by an index."""
    ranks = []
    for home in sorted(folder.glob("rank*")) or [folder]:
        weight_map = json.loads((home / "model.safetensors.index.json").read_text())["weight_map"]
        shards = {file: load_file(home / file) for file in set(weight_map.values())}
        ranks.append({name: shards[file][name] for name, file in weight_map.items()})
    return ranks


def run_expert(kind, tensors, expert, x):
    """One rank's part of an expert's output, in the kernels' own units and with their unnormalised Hadamard matrix."""
    gate, up = _matmul(kind, tensors, f"{expert}.up_gate_proj", x).chunk(2, dim=1)
    hadamard = torch.tensor([[(-1.0) ** (i & j).bit_count() for j in range(128)] for i in range(128)])
    rotated = ((torch.nn.functional.silu(gate) * up).unflatten(1, (-1, 128)) @ hadamard).flatten(1)
    return _matmul(kind, tensors, f"{expert}.down_proj", rotated)


def _matmul(kind, tensors, module, x):
    packed, peak = tensors[f"{module}.quant_weight"], tensors.get(f"{module}.activation_scale")
    codes = torch.stack([packed << 4 >> 4, packed >> 4], dim=1).flatten(0, 1).float()
    scales, in_scale = kernel_scales(kind, tensors[f"{module}.weight_scale"].numpy(), peak and peak.numpy())
    scales = torch.from_numpy(scales)
    if kind == "w4a8":
        return (x * 127 * in_scale.item()).round().clamp(-127, 127) @ (16 * codes) * scales
    if kind == "w4afp8-static":
        return _as_fp8(x * 448 * in_scale.item()) @ (codes / 512) * scales
    peaks = x.abs().amax(1, keepdim=True)
    return _as_fp8(x * 440 / peaks) @ (codes / 512 * scales.T.repeat_interleave(128, 0)) * peaks


def _as_fp8(x):
    return x.clamp(-448, 448).to(torch.float8_e4m3fn).float()
