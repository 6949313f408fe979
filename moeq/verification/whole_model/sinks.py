"""The check that tokens which become attention sinks at the start of a text in the source still do.

A sink is a token whose hidden state grows far beyond the others', so that attention has somewhere to rest. A text that
starts with a token that has lost this goes wrong throughout, and a mean over other texts does not show it.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from moeq.modeling.text.first_tokens import first_tokens
from moeq.verification.result import FirstTokens
from moeq.verification.whole_model.model_run import ModelRun

FIRST_TOKENS = 256
SINK_RATIO = 10
"""The factor by which a first token's norm must exceed that of a usual token, in the source, to count as a sink."""
KEPT_SHARE = 0.25
"""The share of its norm in the source that a sink must keep."""


def tokens_to_try(tokenizer: Any, texts: Sequence[Tensor], vocabulary: int) -> Tensor:
    """Return the special tokens, a sample of the rest, and those that the texts' windows start with [count, 1]."""
    starts = [windows[:FIRST_TOKENS, :1] for windows in texts]
    return torch.cat([first_tokens(tokenizer, FIRST_TOKENS, vocabulary), *starts]).unique()[:, None]


def compare_sinks(tokens: Tensor, tokenizer: Any, run: ModelRun, source: ModelRun) -> FirstTokens:
    """Return how many of the tokens are sinks in the source, and those that the checkpoint lost, the worst first."""
    assert run.first_norms is not None and source.first_norms is not None
    is_sink = source.first_norms > SINK_RATIO * source.usual_norm
    kept, order = (run.first_norms / source.first_norms)[is_sink].sort()
    lost = tokens[is_sink][order][kept < KEPT_SHARE]
    words = tokenizer.batch_decode(lost.tolist(), clean_up_tokenization_spaces=False) if len(lost) else []
    return {"tried": len(tokens), "sinks": int(is_sink.sum()), "lost": words}
