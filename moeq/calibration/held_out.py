"""The calibration tokens that no rounding is fitted to, on which it is then compared with nearest rounding."""

import torch
from torch import Tensor

RUN_TOKENS = 32
"""The length of a run of held-out tokens. Single ones would be too like their neighbours."""
ONE_RUN_IN = 16


def held_out_rows(count: int, device: torch.device) -> Tensor:
    """Return which of a text's rows are held out, bool [count]: the last 32 of every 512."""
    return torch.arange(count, device=device) // RUN_TOKENS % ONE_RUN_IN == ONE_RUN_IN - 1
