"""The measures of how two models' outputs differ: KL divergence, perplexity, top-1 agreement and changed routing."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn.functional import nll_loss

from moeq.errors import MoeqError
from moeq.modeling.layerwise import Logits
from moeq.verification.bounds import nan_as_inf
from moeq.verification.result import Figures

STANDARD_ERROR_RUNS = 32
"""The number of runs of neighbouring tokens whose mean KLs give the standard error."""
LOG_OF_ZERO = torch.finfo(torch.float32).min
"""A finite stand-in for log(0), so that a token which both models rule out adds nothing to the KL."""
CPU_ROWS = 8
"""The number of tokens whose logits a CPU compares at a time, so that they stay in its cache."""


def token_kl(log_probs: Tensor, source_log_probs: Tensor) -> Tensor:
    """Return KL(source || model) for each token [N], given both models' log-probabilities [N, vocabulary]."""
    log_ratios = source_log_probs.clamp(min=LOG_OF_ZERO) - log_probs.clamp(min=LOG_OF_ZERO)
    return (source_log_probs.exp() * log_ratios).sum(1).double().clamp(min=0)  # rounding can leave it just below 0


def standard_error(kl: Tensor) -> float:
    """Return the standard error of the mean of the tokens' KLs [N].

    Neighbouring tokens are not independent, so it is taken over the means of runs of them.
    """
    means = torch.stack([run.mean() for run in kl.tensor_split(min(STANDARD_ERROR_RUNS, len(kl)))])
    return nan_as_inf(means.std() / math.sqrt(len(means)))


def routing_changed(topk_ids: Tensor, source_topk_ids: Tensor) -> float:
    """Return the share of the source's top-k choices [T, k] that the other model did not make, in any order."""
    chosen_again = (source_topk_ids[:, :, None] == topk_ids[:, None, :]).any(2)
    return 1 - chosen_again.double().mean().item()


def logit_figures(chunks: Iterable[tuple[Logits, Logits]], windows: Tensor) -> Figures:
    """Return the KL, top-1 agreement and perplexities, given each chunk of logits from a model and from its source."""
    kl = windows.new_empty(windows.numel(), dtype=torch.float64)
    loss, source_loss = kl.new_zeros(()), kl.new_zeros(())
    agreed = 0
    for chunk, source_chunk in chunks:
        if chunk.values.shape != source_chunk.values.shape:
            raise MoeqError("The checkpoint and its source differ in vocabulary. Give the right model as --against.")
        step = CPU_ROWS if kl.is_cpu else len(chunk.values)
        for start in range(0, len(chunk.values), step):
            rows = slice(start, start + step)
            logits, source_logits, targets = chunk.values[rows], source_chunk.values[rows], chunk.targets[rows]
            log_probs, source_log_probs = logits.log_softmax(1), source_logits.log_softmax(1)
            kl[chunk.tokens[rows]] = token_kl(log_probs, source_log_probs)
            loss += nll_loss(log_probs, targets, reduction="sum")
            source_loss += nll_loss(source_log_probs, targets, reduction="sum")
            agreed += int((logits.max(1).indices == source_logits.max(1).indices).sum())
    predictions = windows[:, 1:].numel()
    return {
        "kl": nan_as_inf(kl.mean()),
        "kl_standard_error": standard_error(kl),
        "kl_p99": nan_as_inf(kl.quantile(0.99)),
        "top1_agreement": agreed / len(kl),
        "perplexity": nan_as_inf((loss / predictions).exp()),
        "source_perplexity": nan_as_inf((source_loss / predictions).exp()),
    }
