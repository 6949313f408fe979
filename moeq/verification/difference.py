"""Whether one checkpoint's KL differs from another's by more than the choice of text explains."""

import hashlib
import math

import numpy as np
from torch import Tensor

from moeq.checkpoint.accuracy import KlSeries
from moeq.verification.result import KlDifference

LEAST_PIECES = 8
"""The fewest samples that a text is cut into. Each is a window, unless there are fewer windows than this."""
STANDARD_ERRORS = 2.365
"""The size of a difference that is beyond the noise: Student's t at 95%, for the fewest samples."""
SAME_KL = 1e-4
"""The relative difference between two KLs that float32 sums in another order can make."""


def kl_series(kl: Tensor, windows: Tensor) -> KlSeries:
    """Return the samples of the KLs of a text's tokens, which have the shape of `windows`."""
    cuts = min(math.ceil(LEAST_PIECES / len(windows)), windows.shape[1])
    means = np.stack([piece.mean(1).cpu().numpy() for piece in kl.tensor_split(cuts, dim=1)], axis=1)
    return KlSeries(
        tokens_sha256=hashlib.sha256(windows.cpu().numpy().tobytes()).hexdigest(), kl=means.ravel().tolist()
    )


def kl_difference(ours: KlSeries, theirs: KlSeries) -> KlDifference:
    """Return how far our KL is above theirs. On the same tokens the samples are paired, which cancels most noise."""
    own, other = np.array(ours.kl), np.array(theirs.kl)
    paired = ours.tokens_sha256 == theirs.tokens_sha256
    if not np.isfinite(own).all():
        return {"kl": math.inf, "standard_error": math.inf, "paired": paired, "outcome": "worse"}
    if not np.isfinite(other).all():
        return {"kl": -math.inf, "standard_error": math.inf, "paired": paired, "outcome": "better"}
    excess = float(own.mean() - other.mean())
    error = _standard_error(own - other) if paired else math.hypot(_standard_error(own), _standard_error(other))
    difference: KlDifference = {"kl": excess, "standard_error": error, "paired": paired, "outcome": "within the noise"}
    if paired and np.allclose(own, other, rtol=SAME_KL, atol=0):
        difference["outcome"] = "equal"
    elif abs(excess) > STANDARD_ERRORS * error:
        difference["outcome"] = "worse" if excess > 0 else "better"
    return difference


def _standard_error(samples: np.ndarray) -> float:
    return float(samples.std(ddof=1)) / math.sqrt(len(samples))
