"""The tokens that a text may start with. Each sees only itself, so its attention sink can be tested alone."""

from typing import Any

import torch
from torch import Tensor

from moeq.modeling.text.windows import added_start


def first_tokens(tokenizer: Any, count: int, vocabulary: int) -> Tensor:
    """Return up to `count` texts of one token each, [texts, 1]: the special tokens, and a sample of the vocabulary.

    Special tokens take at most half of the places. A tokenizer that puts BOS before every text gives that alone.
    Tokens past the model's `vocabulary` are left out, as a padding token that was added to the tokenizer alone is.
    """
    if start := added_start(tokenizer):
        return torch.tensor([start[:1]])
    added = [number for number, token in tokenizer.added_tokens_decoder.items() if token.special]
    special = list(dict.fromkeys([*tokenizer.all_special_ids, *sorted(added)]))[: count // 2]
    sample = torch.randperm(len(tokenizer), generator=torch.Generator().manual_seed(0))[:count].tolist()
    tokens = torch.tensor(list(dict.fromkeys([*special, *sample]))[:count])
    return tokens[tokens < vocabulary, None]
