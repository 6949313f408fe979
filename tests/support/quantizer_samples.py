"""Weights and inputs for the calibrated quantizers' tests."""

import torch

from moeq.formats.casts import dequantize
from moeq.formats.schemes import SCHEMES
from moeq.quantizers.calibrated import MatrixGroup, quantize_groups
from moeq.quantizers.hessian import HessianStats, SplitStats
from tests.support.quantizer_cases import E2M3

NAMES = {scheme.weights: scheme.name for scheme in SCHEMES.values() if scheme.quantized}
SPECS = {name: spec for spec, name in NAMES.items()}
ELEMENTS = list(dict.fromkeys([*(spec.element for spec in SPECS.values()), E2M3]))
DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def activations(tokens, columns, seed=0):
    """Correlated columns of very unequal energy. Every seed draws from the same distribution."""
    mixing = random(columns // 8, columns, seed=100)
    shared = random(tokens, columns // 8, seed=seed) @ mixing
    return (shared + random(tokens, columns, seed=seed + 50)) * random(columns, seed=101).mul(0.7).exp()


def stats_of(rows):
    return HessianStats.of(rows, rows.new_ones(len(rows)))


def split_of(fitted, held_out):
    return SplitStats(stats_of(fitted), stats_of(held_out))


def rounded(weight, rows, spec, method):
    return quantize_groups([MatrixGroup({"down": weight}, split_of(rows, rows[:0]))], spec, method)[0]["down"]


def output_error(matrix, weight, rows):
    return float((rows @ (dequantize(matrix) - weight).T).square().sum())
