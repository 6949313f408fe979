"""Smoothing changes no family's logits, as transformers' own forward on the source gives them."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from moeq.calibration import norm_folds
from moeq.calibration.calibration_pass import CalibrationPass
from moeq.calibration.layer_smoothing import smooth_layer, smoothing_helps
from moeq.calibration.norm_folds import find_norm_folds
from moeq.checkpoint.reader import Checkpoint
from moeq.checkpoint.smoothed import SmoothedCheckpoint
from moeq.checkpoint.to_torch import load_tensor
from moeq.formats.schemes import SCHEMES
from moeq.modeling.source_experts import run_source_experts
from moeq.modeling.text.calibration_set import CalibrationSet
from tests.support.models import MODEL_TYPES, tiny_model
from tests.support.smoothing import with_outlier_channels

WINDOWS = torch.randint(3, 250, (2, 12), generator=torch.Generator().manual_seed(0))
FLOAT32 = {"rtol": 1e-4, "atol": 1e-4}  # logits of unit size, from sums of a few hundred products in another order
A4 = SCHEMES["mxfp4-a4"]
WITHOUT_A_FOLD = {
    "flex_olmo",  # its norms follow the blocks
    "longcat_flash",  # some of its experts return their input
    "inkling_mm_model",  # its shared experts are stacked in one tensor
    "qwen4_exp",  # its experts read a gated mix of several streams
    "qwen4_moe",
}


def saved_model(model_type, folder):
    """Norms have uneven weights, or one that adds 1 could not be told from one that does not."""
    model = tiny_model(model_type, folder, experts=4, dtype=torch.float32, tokenizer=True, uneven_norms=True)
    return model, CalibrationPass(Checkpoint.open(folder), CalibrationSet(tokens=64), "cpu")


def smoothed_logits(calibration, folds, change=lambda smoothing: smoothing):
    source, model = calibration.model.checkpoint, calibration.model
    with calibration.observe({layer.name: A4 for layer in source.layers}, hessians=False) as observers:
        smoothings = {one.layer.name: smooth_layer(source, one, folds.get(one.layer.name)) for one in observers}
    smoothed = SmoothedCheckpoint(source, {name: change(one) for name, one in smoothings.items()})
    with model.reading(partial(load_tensor, smoothed)), model.start(WINDOWS) as run:
        for activations in run:
            activations.output = run_source_experts(smoothed, activations)
        (chunk,) = run.logits()
    return chunk.values.unflatten(0, WINDOWS.shape), list(smoothings.values())


@pytest.mark.parametrize("model_type", MODEL_TYPES)
@torch.no_grad()
def test_the_smoothed_model_gives_the_sources_logits(model_type, tmp_path):
    model, calibration = saved_model(model_type, tmp_path)
    found, smoothings = smoothed_logits(calibration, find_norm_folds(calibration.model, calibration.windows))
    torch.testing.assert_close(found, model(input_ids=WINDOWS, use_cache=False).logits, **FLOAT32)
    for smoothing in smoothings:
        assert (smoothing.input_scales.std() > 0.02) == (model_type not in WITHOUT_A_FOLD)
        assert (smoothing.order != sorted(smoothing.order[0])).any()


@pytest.mark.parametrize(
    ("model_type", "fault"),
    [
        ("qwen2_moe", lambda fold: replace(fold, readers=fold.readers[1:])),  # the router
        ("qwen2_moe", lambda fold: replace(fold, readers=fold.readers[:-1])),  # the shared expert's gate
        ("qwen3_next", lambda fold: replace(fold, offset=0)),
        ("phimoe", lambda fold: replace(fold, bias=None)),
    ],
)
@torch.no_grad()
def test_a_wrong_fold_changes_the_logits_and_is_never_used(model_type, fault, tmp_path, monkeypatch):
    model, calibration = saved_model(model_type, tmp_path)
    folds = find_norm_folds(calibration.model, calibration.windows)
    found, _ = smoothed_logits(calibration, folds, lambda smoothing: smoothing._replace(fold=fault(smoothing.fold)))
    assert not torch.allclose(found, model(input_ids=WINDOWS, use_cache=False).logits, **FLOAT32)
    monkeypatch.setattr(norm_folds, "_fold", lambda *arguments, fold=norm_folds._fold: fault(fold(*arguments)))
    assert find_norm_folds(calibration.model, calibration.windows) == {}


@pytest.mark.parametrize(("model_type", "scaled"), [("mixtral", True), ("gpt_oss", False), ("nemotron_h", False)])
def test_no_scale_passes_through_a_clamp_or_a_square(model_type, scaled, tmp_path):
    _, smoothings = smoothed_logits(saved_model(model_type, tmp_path)[1], {})
    assert all((smoothing.channel_scales != 1).any() == scaled for smoothing in smoothings)


def test_smoothing_is_found_to_help_and_its_inverse_to_harm(tmp_path):
    source = Checkpoint.open(with_outlier_channels(tmp_path))
    calibration = CalibrationPass(source, CalibrationSet(tokens=1024), "cpu")
    folds = find_norm_folds(calibration.model, calibration.windows)
    with calibration.observe({layer.name: A4 for layer in source.layers}, hessians=False) as observers:
        for observer in observers:
            smoothing = smooth_layer(source, observer, folds[observer.layer.name])
            assert smoothing_helps(source, observer, smoothing, A4)
            inverse = smoothing._replace(input_scales=1 / smoothing.input_scales)
            assert not smoothing_helps(source, observer, inverse, A4)
