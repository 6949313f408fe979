"""The command that serves a checkpoint. Each engine's own parser judges it in tests/vllm and tests/interop/engines."""

import shlex

import pytest

from moeq.engines import CheckpointTraits
from moeq.engines.serve_command import CONTEXT_OPTIONS, serve_command
from moeq.engines.support import SERVING_ENGINES
from moeq.errors import MoeqError
from moeq.formats.moe import ExpertShape
from moeq.formats.schemes import SCHEMES


def traits(scheme, format):
    return CheckpointTraits("qwen3_moe", format, [(SCHEMES[scheme], ExpertShape(128, 2048, 768))])


def test_a_command_has_the_chips_variables_the_ranks_and_the_context():
    command = serve_command("my $out", traits("fp8-block", "fp8"), "vllm", "mi300", 2, context=8192)
    assert shlex.split(command) == [
        *("VLLM_ROCM_USE_AITER=1", "vllm", "serve", "my $out"),
        *("--tensor-parallel-size", "2", "--max-model-len", "8192"),
    ]


def test_a_kernel_ready_checkpoint_needs_no_flag():
    assert (
        serve_command("out", traits("mxfp4", "moeq"), "vllm", "mi355", 8) == "vllm serve out --tensor-parallel-size 8"
    )


@pytest.mark.parametrize(("engine", "chip", "tp"), [("vllm", "hopper", 8), ("atom", "hopper", 1)])
def test_no_command_is_given_that_would_not_load(engine, chip, tp):
    with pytest.raises(MoeqError, match=f"{engine} is not known to load out on Hopper at TP {tp}"):
        serve_command("out", traits("w4a16", "compressed-tensors"), engine, chip, tp)


def test_every_serving_engine_has_an_option_for_the_context():
    assert CONTEXT_OPTIONS.keys() == {engine.name for engine in SERVING_ENGINES}
