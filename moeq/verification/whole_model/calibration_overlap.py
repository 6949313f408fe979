"""The test of whether verify's text mostly repeats the calibration text, though the two files differ."""

from pathlib import Path

from torch import Tensor

from moeq.checkpoint.reader import Checkpoint
from moeq.checkpoint.record import Record
from moeq.errors import MoeqError
from moeq.modeling.text.calibration_set import CALIBRATION_TOKENS
from moeq.modeling.text.digest import text_digest
from moeq.modeling.text.files import CALIBRATION_TEXT, VERIFY_TEXT
from moeq.modeling.text.sources import DEFAULT_TEXT
from moeq.modeling.text.tokenizer import load_tokenizer
from moeq.modeling.text.windows import read_excerpt
from moeq.verification.options import VerifyOptions

NGRAM = 32
"""The length of a run of tokens that two texts share only where one copies the other."""


def repeats_calibration(record: Record, source: Checkpoint, options: VerifyOptions) -> bool:
    """Return whether calibration read most of verify's tokens. That can be told only while its file is at hand."""
    named = record.recipe.get("calibration") or DEFAULT_TEXT
    path = CALIBRATION_TEXT if named == DEFAULT_TEXT else Path(str(named))
    try:
        if record.calibration_sha256 is None or not path.is_file() or text_digest(path) != record.calibration_sha256:
            return False
    except (MoeqError, OSError):
        return False
    tokenizer = load_tokenizer(source)
    tokens = record.recipe.get("calibration_tokens") or CALIBRATION_TOKENS
    seen = _ngrams(read_excerpt(path, tokenizer, tokens).windows)
    measured = _ngrams(read_excerpt(options.text or VERIFY_TEXT, tokenizer, options.tokens).windows)
    return len(measured & seen) > len(measured) / 2


def _ngrams(windows: Tensor) -> set[tuple[int, ...]]:
    ids = windows.flatten().tolist()
    return {tuple(ids[start : start + NGRAM]) for start in range(len(ids) - NGRAM + 1)}
