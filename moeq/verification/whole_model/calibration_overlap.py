"""The test of whether verify's text mostly repeats the calibration text, though the two files differ."""

from torch import Tensor

from moeq.checkpoint.reader import Checkpoint
from moeq.checkpoint.record import Record
from moeq.errors import MoeqError
from moeq.modeling.text.files import TextPath
from moeq.modeling.text.tokenizer import load_tokenizer
from moeq.modeling.text.windows import read_excerpt
from moeq.pipeline.provenance import calibration_at_hand
from moeq.verification.options import MeasureOptions

NGRAM = 32
"""The length of a run of tokens that two texts share only where one copies the other."""


def repeats_calibration(record: Record, source: Checkpoint, text: TextPath, options: MeasureOptions) -> bool:
    """Return whether calibration read most of verify's tokens. That can be told only while its files are at hand."""
    try:
        calibration = calibration_at_hand(record)
    except MoeqError:  # the recipe cannot be read
        return False
    if calibration is None:
        return False
    tokenizer = load_tokenizer(source)
    seen = _ngrams(calibration.windows(tokenizer, quiet=True))
    measured = _ngrams(read_excerpt(text, tokenizer, options.tokens, options.window, options.text_column).windows)
    return len(measured & seen) > len(measured) / 2


def _ngrams(windows: Tensor) -> set[tuple[int, ...]]:
    ids = windows.flatten().tolist()
    return {tuple(ids[start : start + NGRAM]) for start in range(len(ids) - NGRAM + 1)}
