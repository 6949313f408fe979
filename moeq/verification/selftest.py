"""`moeq selftest`: the self-check of each backend that has kernels for this machine's GPU, as a report to share."""

import logging
import platform
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from importlib import metadata
from typing import Any, NamedTuple

import torch

from moeq.checkpoint.reader import Checkpoint
from moeq.device import choose_device
from moeq.errors import MoeqError
from moeq.families import activation_of
from moeq.formats.moe import Activation, ExpertShape
from moeq.formats.schemes import SCHEMES, Scheme
from moeq.formats.targets import TARGETS
from moeq.loading.block import routed_only_parts
from moeq.loading.from_floats import build_experts
from moeq.loading.routed import load_for_backend
from moeq.runtime import device_caps
from moeq.runtime.backends.aiter.fused_moe import SWIGLU, activation_name
from moeq.runtime.backends.aiter.kernels import KERNELS, TARGET_OF_ARCH, FusedMoeKernel
from moeq.runtime.backends.base import Backend
from moeq.runtime.backends.choice import pack_for
from moeq.runtime.backends.registry import get_backend, is_installed
from moeq.runtime.backends.self_check import Call, Outcome, self_check
from moeq.runtime.layer import USUAL_TOP_K
from moeq.runtime.parallel.dispatch import ParallelContext, PartialSum
from moeq.runtime.parallel.partition import Partition
from moeq.runtime.stored_stack import AnyStack, StoredStack
from moeq.version import __version__

log = logging.getLogger("moeq")

SHAPE, TOP_K = ExpertShape(16, hidden=2048, intermediate=768), 8
"""The layer of random weights on which each scheme is checked: a Qwen3-30B layer with fewer experts."""
INPUT_SCALES = (2.0**-5, 2.0**-3)
"""Static scales under which FP8 holds the self-check's tokens, and nearly all of their intermediate values."""
ACTIVATIONS = (
    Activation(),
    Activation("gelu"),
    Activation(limit=7.0),
    SWIGLU,
    Activation("situ", 4.0, up_softcap=25.0),
)
"""One activation of each kind that AITER has."""
PACKAGES = ("amd-aiter", "aiter", "flydsl", "triton", "vllm")
FOLDERS = re.compile(r"(?<![\w/])~?/(?:[^/\n'\":]+/)+")
"""The folders of a path in an error's text. They can hold the name of a user or a project."""


class Kind(NamedTuple):
    """What a layer of random weights is built with."""

    scheme: Scheme
    activation: Activation = Activation()
    biased: bool = False


class Case(NamedTuple):
    """A stack of experts to check, and how it is called."""

    label: str
    experts: AnyStack
    call: Call


def selftest(checkpoint: Checkpoint | None) -> dict[str, Any]:
    """Check each kind of layer in a checkpoint, or else each scheme on random weights, in each backend of the GPU."""
    device = torch.device(choose_device("auto"))
    backends = _backends_for(device)
    machine = _describe_machine(device)
    log.info("Checking %s. Each kernel is compiled when it is first called, which can take minutes.", machine["chip"])
    checks = []
    for backend in backends:
        cases = _random_cases(backend, device) if checkpoint is None else _checkpoint_cases(checkpoint, backend, device)
        checks += [row for case in cases for row in _run(backend, case)]
    return {
        **machine,
        "model_type": None if checkpoint is None else checkpoint.model_type,
        "checks": checks,
        "passed": all(row["failure"] is None for row in checks),
    }


def _backends_for(device: torch.device) -> list[Backend]:
    """Return the installed backends that have kernels for a device, each set to check itself there."""
    backends = []
    aiter = get_backend("aiter")
    if aiter.target(device) and is_installed("aiter"):
        backends.append(aiter)
    elif aiter.target(device):
        log.warning("AITER is not installed. Install it from github.com/ROCm/aiter, or use vLLM's ROCm image.")
    if device_caps.device_caps(device) and is_installed("triton"):
        from moeq.runtime.backends.triton.support import SELF_CHECK_TOKENS

        backends.append(replace(get_backend("triton"), self_check_tokens=lambda device: SELF_CHECK_TOKENS))
    if not backends:
        gpus = f"an NVIDIA GPU, or an AMD GPU of {' or '.join(TARGET_OF_ARCH)}"
        raise MoeqError(f"selftest needs Triton or AITER, and {gpus}. torch sees {_arch(device) or 'no GPU'}.")
    return backends


def _arch(device: torch.device) -> str | None:
    """Return the architecture of a GPU, such as gfx942 or sm_120."""
    caps = device_caps.device_caps(device)
    return caps.arch if caps else device_caps.amd_arch(device)


def _describe_machine(device: torch.device) -> dict[str, Any]:
    """Return the chip, and the versions of the software that is installed."""
    versions = {"moeq": __version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    if torch.version.hip:
        versions["hip"] = torch.version.hip
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    return {"chip": f"{name} ({_arch(device)})", "versions": versions}


def _random_cases(backend: Backend, device: torch.device) -> Iterator[Case]:
    """Yield a layer of random weights for each of the backend's kinds of kernel."""
    random = torch.Generator().manual_seed(0)
    weights = [torch.randn(SHAPE.count, *size, generator=random) * size[1] ** -0.5 for size in SHAPE.matrices]
    weights = [weight.to(device, torch.bfloat16) for weight in weights]
    biases = [torch.randn(SHAPE.count, rows, generator=random) for rows, _ in SHAPE.matrices]

    target = backend.target(device)
    for scheme, activation, biased in _aiter_kinds(target) if target else _triton_kinds():
        input_scales = INPUT_SCALES if scheme.static else None
        experts = build_experts(weights, biases if biased else None, scheme, activation, input_scales)
        if target or backend.supports(experts)[0]:  # Triton's list is the same on a GPU without FP8
            yield Case(f"{scheme}, {activation_name(activation)}{', biases' if biased else ''}", experts, Call(TOP_K))


def _triton_kinds() -> Iterator[Kind]:
    """Yield every scheme, static scales, and each other activation once, since it does not depend on the scheme."""
    yield from (Kind(scheme) for scheme in SCHEMES.values())
    yield Kind(SCHEMES["fp8-tensor"].with_static_activations())
    for activation in ACTIVATIONS[1:]:
        yield Kind(SCHEMES["mxfp4"], activation, biased=activation == SWIGLU)


def _aiter_kinds(target: str) -> Iterator[Kind]:
    """Yield each scheme with each activation that its kernel has, and with static scales if it takes them."""
    for name, kernel in KERNELS[target].items():
        scheme = TARGETS[target].adapt(SCHEMES[name], SHAPE, 1)
        functions = kernel.functions if isinstance(kernel, FusedMoeKernel) else ("silu", "swiglu")
        for activation in ACTIVATIONS:
            if activation_name(activation) in functions:
                yield Kind(scheme, activation, biased=activation == SWIGLU and kernel.takes_bias)
        if kernel.takes_static_scales:
            yield Kind(scheme.with_static_activations())


def _checkpoint_cases(checkpoint: Checkpoint, backend: Backend, device: torch.device) -> Iterator[Case]:
    """Yield the first layer of each kind, as the first tensor-parallel rank loads it."""
    kinds = {(layer.codec, activation_of(checkpoint.config, layer.index)): layer for layer in checkpoint.layers[::-1]}
    for layer in sorted(kinds.values(), key=lambda layer: layer.index):
        first_rank = ParallelContext(Partition.of(layer.shape, layer.scheme, layer.codec.tp, 1), 0, PartialSum)
        experts = load_for_backend(checkpoint, layer.index, device, backend.name, first_rank)
        router = routed_only_parts(checkpoint, layer.index).router
        call = Call(USUAL_TOP_K)
        if router is not None:
            call = Call(router.routing.top_k, weight_on_input=router.routing.weight_on_input)
        how = "as stored" if isinstance(experts, StoredStack) else "laid out anew"
        yield Case(f"layer {layer.index}, {layer.scheme}, {how}", experts, call)


def _run(backend: Backend, case: Case) -> Iterator[dict[str, Any]]:
    """Yield the report's row for a case on one rank, and its row under expert parallelism."""
    outline = case.experts.outline
    supported, reason = backend.supports(outline)
    packed = pack_for(backend, case.experts) if supported else None
    for expert_parallel in (False, True):
        how = ", expert-parallel" if expert_parallel else ""
        log.info("Running %s in %s%s", case.label, backend.name, how)  # a GPU fault ends the log
        call = case.call._replace(has_absent_experts=expert_parallel)
        outcome = Outcome(reason) if packed is None else self_check(backend, case.experts, packed, call)
        yield {
            "backend": backend.name,
            "case": case.label,
            "shape": [outline.num_experts, outline.hidden_size, outline.intermediate_size],
            "top_k": call.top_k,
            "expert_parallel": expert_parallel,
            "error": outcome.error,
            "bound": outcome.bound,
            "failure": outcome.failure and FOLDERS.sub(".../", outcome.failure),
        }
