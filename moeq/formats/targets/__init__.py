"""Targets: for each chip, a table from scheme to the padding and the layouts that its kernel reads.

The tables serve writing alone. A checkpoint is read through the layout names that it records, so a row may change.
"""

from moeq.errors import look_up
from moeq.formats.targets.ascend import ASCEND
from moeq.formats.targets.base import MatrixInfo, Target
from moeq.formats.targets.nvidia import BLACKWELL, BLACKWELL_TRTLLM, HOPPER
from moeq.formats.targets.paddle import PADDLE
from moeq.formats.targets.rocm import MI300, MI355, MI355_TRITON

__all__ = ["ALIASES", "TARGETS", "MatrixInfo", "Target", "target_named"]

TARGETS = {
    target.name: target for target in (MI355, MI300, MI355_TRITON, HOPPER, BLACKWELL, BLACKWELL_TRTLLM, ASCEND, PADDLE)
}
ALIASES = {"mi355": "rocm", "mi300": "rocm-mi300", "cuda": "hopper", "h100": "hopper"}


def target_named(name: str) -> Target:
    """Return the target that a user's text names."""
    return look_up("target", name, TARGETS, ALIASES)
