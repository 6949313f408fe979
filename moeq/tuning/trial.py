"""A layer on trial: its kernels run with any config, each run timed and checked against the torch backend."""

import math
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from triton.runtime.errors import OutOfResources

from moeq.errors import MoeqError, RunError, is_out_of_memory
from moeq.runtime.backends.triton.backend import pack, read_packed
from moeq.runtime.backends.triton.kernel_config import local_share
from moeq.runtime.backends.triton.launch import FusedExpertsCall
from moeq.runtime.backends.triton.support import kernel_caps, supports
from moeq.runtime.backends.triton.tiles import KernelConfig
from moeq.runtime.expert_stack import ExpertStack
from moeq.tuning.sample import Sample, Traffic
from moeq.tuning.timing import Timer


class Reading(NamedTuple):
    """What one config did at one number of tokens."""

    microseconds: float
    """The time of a call, or infinity if the config failed."""
    error: float | None = None
    """The relative error of the worst token, or None if the config did not run."""
    failure: str | None = None


class Trial:
    """A stack of experts that is packed for the Triton kernels, with a sample of tokens to run through it."""

    def __init__(self, experts: ExpertStack, traffic: Traffic, max_tokens: int, timer: Timer) -> None:
        supported, reason = supports(experts)
        if not supported:
            raise MoeqError(f"The triton backend cannot run these experts, so there is nothing to tune: {reason}.")
        self.traffic, self.timer = traffic, timer
        self.sample = Sample(experts, traffic, max_tokens)
        self.info, self.tensors = read_packed(pack(experts))
        caps = kernel_caps(experts.device, self.info.portable)
        assert caps is not None
        self.caps = caps
        self.local_share = local_share(traffic.top_k, experts.num_experts, traffic.num_global_experts)

    def num_slots(self, tokens: int) -> int:
        return tokens * self.traffic.top_k

    def mean_rows(self, tokens: int) -> float:
        """Return the mean number of tokens that an expert gets."""
        return self.num_slots(tokens) / self.traffic.num_global_experts

    def measure(self, config: KernelConfig, tokens: int) -> Reading:
        """Time a call, and check every token of its result."""
        weights = self.info.w13.N * self.info.w13.K + self.info.w2.N * self.info.w2.K
        operations = int(2 * self.mean_rows(tokens) * self.info.num_experts * weights)
        try:
            microseconds, result = self.timer(partial(self._run, config, tokens), operations)
        except OutOfResources as error:
            return Reading(math.inf, failure=f"it needs more {error.name} than the GPU has")
        except RuntimeError as error:  # after a fault on the GPU, this process can run nothing more there
            if is_out_of_memory(error):
                raise
            raise RunError(f"The GPU failed at {tokens} tokens with {config}: {error}") from error
        found, bound = self.sample.error_of(result), self.sample.bound
        if found > bound:
            return Reading(math.inf, found, f"its error is {found:.3g}, and rounding explains {bound:.3g}")
        return Reading(microseconds, found)

    def outline(self, config: KernelConfig, tokens: int) -> FusedExpertsCall:
        """Return a call with its tensors on the meta device, from which another process can compile its kernels."""
        arguments = tree_map_only(Tensor, partial(torch.empty_like, device="meta"), self._tensors(tokens))
        return self._call(config, arguments)

    def _run(self, config: KernelConfig, tokens: int) -> Tensor:
        return self._call(config, self._tensors(tokens)).run()

    def _tensors(self, tokens: int) -> tuple[Any, ...]:
        return self.tensors, *self.sample.inputs(tokens), self.sample.expert_map

    def _call(self, config: KernelConfig, tensors: tuple[Any, ...]) -> FusedExpertsCall:
        weights, x, topk_ids, topk_weights, expert_map = tensors
        return FusedExpertsCall(
            self.info, config, self.caps, weights, x, topk_ids, topk_weights, expert_map, self.traffic.weight_on_input
        )
