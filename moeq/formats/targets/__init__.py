"""Targets: for each chip, a table from scheme to the padding and the layouts that its kernel reads.

The tables serve writing alone. A checkpoint is read through the layout names that it records, so a row may change.
"""

from moeq.formats.targets.ascend import ASCEND
from moeq.formats.targets.base import MatrixInfo, Target
from moeq.formats.targets.nvidia import ADA, AMPERE, BLACKWELL, BLACKWELL_TRTLLM, HOPPER, SM120
from moeq.formats.targets.paddle import PADDLE
from moeq.formats.targets.rocm import MI300, MI355, MI355_TRITON

__all__ = ["ALIASES", "TARGETS", "MatrixInfo", "Target"]

TARGETS = {
    target.name: target
    for target in (MI355, MI300, MI355_TRITON, HOPPER, BLACKWELL, BLACKWELL_TRTLLM, ASCEND, PADDLE, AMPERE, ADA, SM120)
}
ALIASES = {"mi355": "rocm", "mi300": "rocm-mi300", "cuda": "hopper", "h100": "hopper"}
"""Other names of targets. `engines/chips.py` leads from the name of any GPU to its target."""
