"""Which rank holds which experts, and which of their channels."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from moeq.errors import MoeqError
from moeq.formats.codec import ExpertCodec
from moeq.formats.moe import rank_channels


@dataclass(frozen=True)
class Split:
    """Rank r holds the experts `held[r // tp]`, and of each the channels `channels[r % tp]`."""

    held: list[list[int]]
    channels: list[range]

    @classmethod
    def of(cls, codec: ExpertCodec, tp: int, ep: int, placement: Sequence[Sequence[int]] | None = None) -> "Split":
        count = codec.shape.count
        if not all(type(size) is int and size >= 1 for size in (tp, ep)):
            raise MoeqError(f"tp and ep are numbers of ranks, so 1 or more; not {tp!r} and {ep!r}.")
        if placement is None and ep > count:
            raise MoeqError(f"{count} experts leave a rank empty at expert-parallel size {ep}. Use at most {count}.")
        runs = torch.arange(count).tensor_split(ep) if placement is None else placement
        return cls(_checked(runs, count, ep), rank_channels(codec.shape.intermediate, codec.scheme, tp))

    @property
    def tp(self) -> int:
        return len(self.channels)

    @property
    def ranks(self) -> int:
        return self.tp * len(self.held)


def _checked(placement: Sequence[Sequence[int] | Tensor], count: int, ep: int) -> list[list[int]]:
    try:
        held = [[expert.__index__() for expert in experts] for experts in placement]
    except (TypeError, AttributeError):
        held = []
    if len(held) != ep or not all(held):
        raise MoeqError(f"placement must hold {ep} lists of expert ids, one for each expert-parallel rank, none empty.")
    if wrong := sorted({expert for experts in held for expert in experts} ^ set(range(count))):
        cause = "leaves out" if 0 <= wrong[0] < count else "names"
        raise MoeqError(f"placement {cause} expert {wrong[0]}. It must cover the experts 0 to {count - 1} exactly.")
    return held


class ExpertMap(nn.Module):
    """Logical expert ids, as the router gives them, to physical ones: places in `held`, its lists laid end to end."""

    copies: Tensor
    places: Tensor
    holders: Tensor
    local: Tensor

    def __init__(self, split: Split, rank: int) -> None:
        super().__init__()
        logical = torch.tensor([expert for experts in split.held for expert in experts])
        owners = torch.repeat_interleave(torch.tensor([len(experts) for experts in split.held]))
        copies = logical.bincount()
        places = nn.utils.rnn.pad_sequence(list(logical.argsort(stable=True).split(copies.tolist())), batch_first=True)
        holders = owners[:, None] == torch.arange(split.ranks) // split.tp
        here = nn.functional.pad(holders[:, rank], (0, 1))
        self.unheld = len(logical)
        """A physical id that no rank holds. A token that has it is not padding, though no expert runs on it."""
        self.register_buffer("copies", copies)  # [E]
        self.register_buffer("places", places.int())  # [E, most copies]
        self.register_buffer("holders", holders)  # [physical experts, ranks]
        self.register_buffer("local", torch.where(here, here.cumsum(0) - 1, -1).int())  # [physical experts + 1]

    def physical(self, ids: Tensor, first_turn: int) -> Tensor:
        """[T, k] to int32 [T, k]. Tokens take an expert's copies in turn, and -1 stays."""
        if ids.is_cpu and ((ids < -1) | (ids >= len(self.copies))).any():  # on a GPU, looking would wait for it
            raise MoeqError(f"Expert ids must be from 0 to {len(self.copies) - 1}, or -1 for none.")
        turn = torch.arange(first_turn, first_turn + len(ids), device=ids.device)[:, None]
        return self.places[ids, turn % self.copies[ids]].masked_fill(ids < 0, -1)

    def destinations(self, physical: Tensor) -> Tensor:
        """[T, k] to bool [T, ranks]: the ranks that hold any part of any of a token's experts."""
        return (self.holders[physical] & (physical >= 0)[..., None]).any(1)
