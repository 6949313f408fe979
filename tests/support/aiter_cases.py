"""Layers for the aiter backend, and their comparison with the torch backend."""

from dataclasses import replace

import torch

from moeq.formats.schemes import SCHEMES
from moeq.formats.targets import TARGETS
from moeq.runtime.backends import reference
from moeq.runtime.backends.aiter.kernels import KERNELS, TARGET_OF_ARCH, served_scheme
from tests.support.kernel_cases import Shape, errors, root_mean_square

PADDED = Shape("padded", 5, 2, 224, 96)
"""Sizes that most of the targets' rows pad."""
EVERY_KERNEL = [(arch, name) for arch, target in TARGET_OF_ARCH.items() for name in KERNELS[target]]


def scheme_for(arch, name):
    """The variant of a preset that `--target` writes for a chip."""
    return TARGETS[TARGET_OF_ARCH[arch]].adapt(SCHEMES[name], None, 1)


def error_and_noise(out, arch, experts, x, topk_ids, topk_weights, **options):
    """How far `out` is from the result with no rounding, and how far the table of kernels' rounding takes torch."""

    def in_torch(scheme):
        packed = reference.pack(replace(experts, scheme=scheme))
        return reference.fused_experts(x.float(), packed, topk_ids, topk_weights, **options)

    assert (out.shape, out.dtype) == (x.shape, x.dtype)
    unrounded = in_torch(replace(experts.scheme, activations=None))
    noise = root_mean_square(errors(in_torch(served_scheme(TARGET_OF_ARCH[arch], experts.scheme)), unrounded))
    return root_mean_square(errors(out.float(), unrounded)), noise


def assert_computes(out, arch, experts, *inputs, **options):
    error, noise = error_and_noise(out, arch, experts, *inputs, **options)
    assert error <= 1.25 * noise + torch.finfo(torch.bfloat16).eps
