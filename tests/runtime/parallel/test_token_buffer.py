"""Tokens that travel between ranks as rows of bytes arrive as the experts would have rounded them."""

import pytest
import torch

from moeq.formats.schemes import SCHEMES
from moeq.quantizers.rtn import round_activations
from moeq.runtime.parallel.token_buffer import TokenBuffer
from moeq.runtime.tokens import quantize_tokens
from tests.support.waits import Waits

SPECS = {scheme.activations: scheme.name for scheme in SCHEMES.values() if scheme.activations}
SPECS |= {SCHEMES[name].with_static_activations().activations: f"static {name}" for name in ("fp8-tensor", "w8a8")}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("spec", SPECS, ids=SPECS.values())
def test_sent_tokens_are_what_unsent_ones_round_to(spec, dtype):
    generator = torch.Generator().manual_seed(0)
    x = (torch.randn(200, 320, generator=generator) * torch.randn(200, 1, generator=generator).exp()).to(dtype)
    ids, weights = torch.randint(-1, 9, (200, 3), generator=generator), torch.rand(200, 3, generator=generator)
    scale = torch.tensor(0.037) if spec.static else None
    with Waits() as waits:
        buffer = TokenBuffer(quantize_tokens(x, spec, scale), ids, weights)
        arrived, *routing = buffer.unpack(buffer.rows[:-1])
    assert torch.equal(arrived.values(scale), round_activations(x, spec, scale)) and not waits.found
    assert torch.equal(routing[0], ids.int()) and torch.equal(routing[1], weights)
    assert sum(buffer.widths[2:]) <= 320 * (spec.element.bits + 0.5) / 8
