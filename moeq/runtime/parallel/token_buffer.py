"""Tokens and their routing as rows of bytes, so that one collective carries them all."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from moeq.runtime.tokens import QuantizedTokens, Tokens


class TokenBuffer:
    """One rank's tokens, each packed with its top-k ids and weights into a row of bytes.

    `rows` is uint8 [T + 1, bytes]. The last row is a filler, which is padding: its ids are all -1.
    """

    def __init__(self, x: Tokens, topk_ids: Tensor, topk_weights: Tensor) -> None:
        payload = [x.codes, x.scales] if isinstance(x, QuantizedTokens) else [x]
        columns = [pad(topk_ids.int(), (0, 0, 0, 1), value=-1)]
        columns += [pad(column, (0, 0, 0, 1)) for column in (topk_weights.float(), *payload)]
        self.x, self.dtypes = x, [column.dtype for column in columns]
        self.widths = [column.shape[1] * column.element_size() for column in columns]
        self.rows = torch.cat([column.contiguous().view(torch.uint8) for column in columns], 1)

    def unpack(self, rows: Tensor) -> tuple[Tokens, Tensor, Tensor]:
        """Return the tokens, top-k ids and top-k weights in rows of this buffer, or of any other rank's."""
        topk_ids, topk_weights, *payload = map(_typed_copy, rows.split(self.widths, 1), self.dtypes)
        if isinstance(self.x, QuantizedTokens):
            return replace(self.x, codes=payload[0], scales=payload[1]), topk_ids, topk_weights
        return payload[0], topk_ids, topk_weights


def _typed_copy(column: Tensor, dtype: torch.dtype) -> Tensor:
    """Return some bytes of each row as `dtype`, in new memory: `contiguous` would leave one row at its odd offset."""
    return column.new_empty(column.shape).copy_(column).view(dtype)
