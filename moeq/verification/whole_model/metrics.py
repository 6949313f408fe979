"""The measures of how two models' outputs differ: KL divergence, perplexity, top-1 agreement and changed routing."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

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


@dataclass(frozen=True)
class TokenScores:
    """How one model did on each token of a text, as tensors [windows, length]."""

    loss: Tensor
    """The cross-entropy of the next token, which is 0 at the end of a window."""
    likeliest: Tensor
    kl: Tensor

    @property
    def perplexity(self) -> float:
        return nan_as_inf(self.loss[:, :-1].mean().exp())

    def figures(self, source: "TokenScores") -> Figures:
        """Return the KL, the top-1 agreement and both perplexities."""
        kl = self.kl.flatten()
        return {
            "kl": nan_as_inf(kl.mean()),
            "kl_standard_error": standard_error(kl),
            "kl_p99": nan_as_inf(kl.quantile(0.99)),
            "kl_worst_window": nan_as_inf(self.kl.mean(1).max()),
            "top1_agreement": float((self.likeliest == source.likeliest).double().mean()),
            "perplexity": self.perplexity,
            "source_perplexity": source.perplexity,
        }


def score_tokens(chunks: Iterable[Sequence[Logits]], windows: Tensor, models: int) -> list[TokenScores]:
    """Return each model's scores, given each chunk of logits from them all. KL is from the first model."""
    loss, kl = windows.new_zeros(2, models, windows.numel(), dtype=torch.float64)
    likeliest = windows.new_zeros(models, windows.numel())
    for of_each in chunks:
        first = of_each[0]
        if any(chunk.values.shape != first.values.shape for chunk in of_each):
            raise MoeqError("The checkpoint and its source differ in vocabulary. Give the right model as --against.")
        step = CPU_ROWS if kl.is_cpu else len(first.values)
        for start in range(0, len(first.values), step):
            rows = slice(start, start + step)
            tokens, log_probs = first.tokens[rows], [chunk.values[rows].log_softmax(1) for chunk in of_each]
            for model, chunk in enumerate(of_each):
                loss[model, tokens] = nll_loss(log_probs[model], first.targets[rows], reduction="none").double()
                likeliest[model, tokens] = chunk.values[rows].max(1).indices
                if model:
                    kl[model, tokens] = token_kl(log_probs[model], log_probs[0])
    return [TokenScores(*(one.view_as(windows) for one in own)) for own in zip(loss, likeliest, kl, strict=True)]
