"""Calibrated experts in memory, made by the pipeline's own tasks, in any scheme."""

from contextlib import contextmanager

import pytest

from moeq.calibration.calibration_pass import CalibrationPass
from moeq.checkpoint.to_torch import as_tensor
from moeq.modeling.text.calibration_set import CalibrationSet
from moeq.modeling.text.tokenizer import load_tokenizer
from moeq.pipeline.calibrated_rounding import CalibratedRounding
from moeq.pipeline.tasks import ExpertTask, TaskContext, run_batch
from moeq.pipeline.writer import ShardWriter

TOKENS = 512


class TorchCodec:
    """A codec that gives back the expert, as torch tensors, in place of its bytes."""

    def encode(self, layer_name, index, expert):
        return expert.map(as_tensor)


def calibrated_experts(source, scheme, method, tokens=TOKENS, device="cpu"):
    """Return every expert by its layer's index and its own, and the text's coverage. A layer is one batch."""
    calibration, experts = CalibrationPass(source, CalibrationSet(tokens=tokens), device), {}
    with calibration.observe({layer.name: scheme for layer in source.layers}, method != "nearest") as observers:
        for observer in observers:
            layer = observer.layer
            context = TaskContext(source, device, lossless=False, calibrated=CalibratedRounding(observer, method))
            batch = {
                index: ExpertTask(layer.scheme, scheme, 0, layer, index, TorchCodec())
                for index in range(layer.shape.count)
            }
            experts |= {(layer.index, index): expert for index, expert in run_batch(batch, context)}
    return experts, calibration.coverage()


def parts_of(expert):
    """Return an expert's codes, scales and other parts as lists, which compare exactly."""
    return {(name, key): part.tolist() for name, one in expert.projections.items() for key, part in one.parts.items()}


def windows_of(source, tokens=TOKENS):
    return CalibrationSet(tokens=tokens).windows(load_tokenizer(source))


@contextmanager
def interrupted_at(prefix):
    """Expect a run to be stopped by Ctrl-C as it comes to write a tensor whose name starts with `prefix`."""

    def write(self, number, pieces, original=ShardWriter.write):
        pieces = list(pieces)
        if pieces[0][0].startswith(prefix):
            raise KeyboardInterrupt
        original(self, number, pieces)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ShardWriter, "write", write)
        yield
