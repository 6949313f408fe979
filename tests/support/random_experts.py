"""Experts of random codes and scales, written to and read from a checkpoint in memory."""

import json

import ml_dtypes
import numpy as np

from moeq.formats.checkpoints.metadata import CheckpointMetadata
from moeq.formats.checkpoints.native import Native
from moeq.formats.checkpoints.output_manifest import OutputManifest, WriteOptions
from moeq.formats.elements import BF16, E4M3, E8M0, FP32, INT4_BALANCED
from moeq.formats.naming import NAMINGS
from moeq.formats.targets import TARGETS
from moeq.formats.tensor import Expert, QuantizedTensor

BLOCK = "model.layers.0.mlp"
TYPES = {FP32: np.float32, BF16: ml_dtypes.bfloat16, E4M3: ml_dtypes.float8_e4m3fn, E8M0: ml_dtypes.float8_e8m0fnu}
PAIRS = [(target.name, scheme) for target in TARGETS.values() for scheme in target.kernels]


def random_expert(scheme, shape, seed=0):
    random, spec = np.random.default_rng(seed), scheme.weights

    def floats(size, element=FP32):
        return (2 ** random.uniform(-5, 5, size)).astype(TYPES[element]).astype(np.float32)

    def matrix(rows, columns, shared):
        codes = random.integers(256, size=(rows, columns * spec.element.bits // 8), dtype=np.uint8)
        if spec.element == E4M3:  # no quantizer writes negative zero
            codes[codes == 0x80] = 0
        if spec.element == INT4_BALANCED:
            codes[(codes & 15 == 8) | (codes >> 4 == 8)] = 0
        scales = spec.scale and (shared[0] if spec.per_tensor else floats(spec.scales_shape(rows, columns), spec.scale))
        global_scale, inputs = shared[1] if spec.has_global_scale else None, shared[2] if scheme.static else None
        return QuantizedTensor(spec, codes, scales, global_scale, inputs, shape.bias and floats((rows, 1), shape.bias))

    first, second = floats((2, 3, 1, 1))
    gate, up = (matrix(shape.intermediate, shape.hidden, first) for _ in range(2))
    return Expert(gate if shape.gated else None, up, matrix(shape.hidden, shape.intermediate, second))


def write(target, scheme, shape, tp=1):
    """The experts, the checkpoint's metadata, and the bytes of each tensor."""
    format = Native(TARGETS[target], tp)
    scheme = format.adapt(scheme, shape)
    codec = format.codec(scheme, shape, NAMINGS["per-expert" if shape.gated else "per-expert-gateless"])
    experts = [random_expert(scheme, shape, seed) for seed in range(shape.count)]
    types = codec.tensors(BLOCK)
    data = {name: np.full(stored.nbytes, 0xAA, np.uint8) for name, stored in types.items()}
    for index, expert in enumerate(experts):
        for name, offset, piece in codec.encode(BLOCK, index, expert):
            data[name][offset : offset + len(piece)] = piece
    config = json.loads(json.dumps(format.build_config(OutputManifest({BLOCK: codec}), WriteOptions())))
    return experts, CheckpointMetadata({"config.json": config}, types), data


def codec_of(stored):
    return Native().read_layer(stored, BLOCK, NAMINGS["per-expert"], None)


def read(stored, data, index):
    return codec_of(stored).decode(BLOCK, index, lambda name, offset, size: data[name][offset : offset + size])


def manifest(expert):
    return {
        (name, key): (part.shape, part.dtype, part.tobytes())
        for name, matrix in expert.projections.items()
        for key, part in matrix.parts.items()
    }
