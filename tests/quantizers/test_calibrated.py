import pytest
import torch

from moeq.formats.casts import dequantize
from moeq.quantizers.calibrated import MatrixGroup, quantize_groups
from moeq.quantizers.rtn import quantize
from tests.support.quantizer_samples import SPECS, activations, output_error, random, rounded, split_of


@pytest.mark.parametrize("name", ["mxfp4-a4", "w4a16", "fp8-channel"])
def test_gptq_is_kept_only_where_it_beats_rtn_on_the_held_out_rows(name):
    """GPTQ moves its error into the directions that its own rows lack, and `unlike` has only those."""
    spec, weight, rows = SPECS[name], random(64, 128), activations(2000, 128)
    unlike = torch.linalg.svd(rows, full_matrices=False).Vh[-32:]
    groups = [MatrixGroup({"up": weight}, split_of(rows, other)) for other in (activations(200, 128, seed=3), unlike)]
    gptq, nearest = rounded(weight, rows, spec, "gptq"), quantize(weight, spec)
    assert output_error(gptq, weight, unlike) > output_error(nearest, weight, unlike)
    kept, dropped = (dequantize(group["up"]) for group in quantize_groups(groups, spec, "gptq"))
    assert kept.equal(dequantize(gptq)) and dropped.equal(dequantize(nearest))
