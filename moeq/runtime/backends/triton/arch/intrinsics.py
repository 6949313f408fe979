"""The intrinsics that the kernels call: those of `nvidia.py` where there is PTX, and otherwise of `portable.py`."""

import torch

from moeq.runtime.backends.triton.arch import nvidia, portable
from moeq.runtime.backends.triton.arch.interpreter import INTERPRETED

HAS_PTX = not INTERPRETED and torch.version.hip is None
"""Whether the kernels are compiled for NVIDIA, and so may hold inline PTX."""

_arch = nvidia if HAS_PTX else portable

WARP_SIZE = nvidia.WARP_SIZE
"""The threads in a warp. Only the sizes of loads depend on this number, never a result."""

and_or = _arch.and_or
fma_pairs = _arch.fma_pairs
gdc_launch_dependents = _arch.gdc_launch_dependents
gdc_wait = _arch.gdc_wait
logistic_exp2 = _arch.logistic_exp2
permute_bytes = _arch.permute_bytes
prefetch_to_l2 = _arch.prefetch_to_l2
round_through = _arch.round_through
wait_for_dots = _arch.wait_for_dots
