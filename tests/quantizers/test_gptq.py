import pytest
import torch

from moeq.formats.casts import dequantize, round_to
from moeq.formats.elements import BF16, E2M1
from moeq.quantizers import gptq
from moeq.quantizers.calibrated import MatrixGroup, quantize_groups
from moeq.quantizers.rtn import quantize
from tests.support.quantizer_samples import (
    DEVICES,
    ELEMENTS,
    SPECS,
    activations,
    output_error,
    random,
    rounded,
    split_of,
    stats_of,
)
from tests.support.triton_interpreter import interpret_without_a_gpu


def by_the_paper(weight, hessian, steps, element):
    """Equations 2 and 3 of the GPTQ paper, on an explicit inverse in float64, from the most energetic column down."""
    weight, inverse, values = weight.double(), hessian.double().inverse(), torch.empty_like(weight)
    for column in hessian.diagonal().argsort(descending=True).tolist():
        values[:, column] = round_to((weight[:, column] / steps[:, column]).float(), element)
        error = weight[:, column] - values[:, column] * steps[:, column]
        share = inverse[column] / inverse[column, column]
        weight = weight - error[:, None] * share
        inverse = inverse - inverse[:, column, None] * share
    return values


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("element", [element for element in ELEMENTS if element.bits == 4])
def test_a_batch_gets_the_codes_of_the_papers_algorithm(element, device):
    batch, expected = [], []
    for seed in range(2):
        weight, steps = random(12, 104, seed=seed), 0.3 + random(7, 12, seed=seed + 2).abs() / 10
        rows = activations(300, 104, seed)
        hessian = stats_of(rows).hessian()
        expected.append(by_the_paper(weight, hessian, steps.repeat_interleave(16, 0).T, element))
        batch.append(gptq.GptqInput(weight.T.contiguous().to(device), steps.to(device), stats_of(rows.to(device))))
    for found, wanted in zip(gptq.solve(batch, 16, element), expected, strict=True):
        assert torch.equal(found.T.cpu(), wanted)


def run_of_columns(element, device="cpu"):
    """Eighths and powers of two keep all the arithmetic exact, and make many ties."""
    targets = (random(2, 40, 70) * min(element.max, 16) * 4).round() / 8
    steps = 2 ** random(2, 40, 70, seed=1).round().clamp(-1, 1)
    feedback = (random(2, 40, 40, seed=2) / 4).round()
    return [tensor.to(device)[:, 3:30] for tensor in (targets, targets.clone(), steps)] + [
        feedback.to(device)[:, 3:30, 3:30]
    ]


@pytest.mark.parametrize("element", ELEMENTS)
@pytest.mark.parametrize("kernel", ["numba", "triton"])
def test_the_fused_kernels_equal_their_torch_twin(kernel, element):
    fused, device = gptq.quantize_block_in_numba, "cpu"
    if kernel == "triton":
        pytest.importorskip("triton")
        interpret_without_a_gpu()
        from moeq.quantizers.gptq_triton import quantize_block as fused

        device = DEVICES[-1]
    found, expected = run_of_columns(element, device), run_of_columns(element)
    fused(*found, element)
    gptq.quantize_block(*expected, element)
    for ours, theirs in zip(found, expected, strict=True):
        assert torch.equal(ours._base.cpu(), theirs._base)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)
def test_it_beats_search_and_nearest_on_inputs_that_it_has_not_seen(spec, device):
    weight, seen, unseen = (t.to(device) for t in (random(40, 160), activations(600, 160), activations(600, 160, 1)))
    nearest = output_error(quantize(weight, spec), weight, unseen)
    search, full = (output_error(rounded(weight, seen, spec, method), weight, unseen) for method in ("search", "gptq"))
    assert full < 0.8 * min(search, nearest)


@pytest.mark.parametrize("name", ["mxfp4-a4", "nvfp4", "w4a16"])
def test_fewer_tokens_stay_closer_to_nearest_rounding(name):
    spec, weight, unseen = SPECS[name], random(64, 128), activations(500, 128, 1)
    nearest = quantize(weight, spec)
    results = [rounded(weight, activations(tokens, 128), spec, "gptq") for tokens in (0, 1, 8, 512)]
    assert all(torch.equal(part, nearest.parts[key]) for key, part in results[0].parts.items())
    changed = [float((matrix.codes != nearest.codes).float().mean()) for matrix in results]
    assert changed == sorted(changed)
    assert all(output_error(one, weight, unseen) < 1.05 * output_error(nearest, weight, unseen) for one in results)


def test_columns_that_the_text_never_reached_keep_their_weights():
    weight, rows, spec = random(32, 64), activations(200, 64), SPECS["mxfp4-a4"]
    rows[:, 32:] = 0
    error, nearest = (dequantize(one) - weight for one in (rounded(weight, rows, spec, "gptq"), quantize(weight, spec)))
    assert error[:, 32:].norm() <= nearest[:, 32:].norm()


@pytest.mark.parametrize("method", ["search", "gptq"])
@pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)
def test_zero_denormal_and_huge_weights_give_finite_results(spec, method):
    for size in (0.0, 1e-42, 1e30, BF16.max):
        weight = random(8, 160).clamp(-1, 1) * size
        values = dequantize(rounded(weight, activations(200, 160), spec, method))
        assert values.bfloat16().isfinite().all()
        assert (values.double() - weight).norm() <= 0.3 * weight.double().norm() + 1e-37


@pytest.mark.parametrize("name", ["fp8-tensor", "fp8-block", "nvfp4"])
def test_gate_and_up_share_whole_matrix_scales_and_no_block(name):
    weights, rows = {"gate": random(40, 64), "up": 8 * random(40, 64, seed=1)}, activations(200, 64)
    gate, up = quantize_groups([MatrixGroup(weights, split_of(rows, rows))], SPECS[name], "gptq")[0].values()
    assert gate.shape == up.shape == (40, 64)
    assert torch.equal(gate.scales, up.scales) == (name == "fp8-tensor")
    assert gate.global_scale == up.global_scale
    for matrix, weight in zip((gate, up), weights.values(), strict=True):
        assert (dequantize(matrix) - weight).norm() < (0.2 if matrix.spec.element == E2M1 else 0.05) * weight.norm()
