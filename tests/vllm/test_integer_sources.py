"""What vLLM's own quantizer and packers make as GPTQ and AWQ is read to the values that they give."""

import pytest
import torch
from vllm.model_executor.layers.quantization.utils.quant_utils import awq_pack, gptq_pack, pack_cols, quantize_weights
from vllm.scalar_type import scalar_types

from tests.support.interop import our_weights
from tests.support.publishers import publish

GROUP = 32


@pytest.mark.parametrize(
    ("method", "kind"),
    [("awq", "uint4"), ("gptq", "uint4"), ("gptq", "uint8"), ("gptq", "uint4b8"), ("gptq", "uint8b128")],
)
def test_its_packed_weights_are_read_to_its_own_values(tmp_path, method, kind):
    kind = getattr(scalar_types, kind)
    bits, symmetric = kind.size_bits, kind.has_bias()

    def store(weight):
        value, codes, scales, zeros = quantize_weights(weight.T.float(), kind, GROUP, zero_points=not symmetric)
        zeros = torch.full(scales.shape, kind.bias) if symmetric else zeros
        if method == "awq":
            qweight, qzeros = awq_pack(codes, bits, *codes.shape), awq_pack(zeros, bits, *zeros.shape)
        else:
            qweight, qzeros = gptq_pack(codes, bits, *codes.shape), pack_cols(zeros - 1, bits, *zeros.shape)
        return {"qweight": qweight, "qzeros": qzeros, "scales": scales}, value.T

    config = {"quant_method": method, "bits": bits, "group_size": GROUP, "sym": symmetric, "zero_point": not symmetric}
    values = publish(tmp_path / "in", store, store, config)
    torch.testing.assert_close(our_weights(tmp_path / "in"), values, rtol=0, atol=0)
