from collections import Counter

import pytest

from moeq.modeling.text.calibration_set import CalibrationSet
from moeq.modeling.text.digest import text_digest
from moeq.modeling.text.files import CALIBRATION_TEXT, InlineText
from moeq.modeling.text.windows import read_excerpt

WINDOW = 8
MARKS = "#$%"  # the tokenizer merges none of these


def owners(tokenizer, lengths, tokens):
    """Which text each window comes from, of texts that fill `lengths` windows."""
    texts = [InlineText((mark * int(length * (WINDOW - 1)),)) for mark, length in zip(MARKS, lengths, strict=False)]
    windows = CalibrationSet(texts, tokens).windows(tokenizer, WINDOW)
    assert windows.shape[1] == min(WINDOW, tokens // len(lengths))
    return [MARKS.index(tokenizer.decode(window[1])) for window in windows]


def test_one_text_gives_its_own_windows_and_digest(tokenizer):
    alone = CalibrationSet(tokens=2000)
    assert alone.windows(tokenizer).equal(read_excerpt(CALIBRATION_TEXT, tokenizer, 2000).windows)
    assert alone.sha256() == text_digest(CALIBRATION_TEXT)


@pytest.mark.parametrize(
    ("lengths", "windows", "shares"),
    [
        ([100, 100], 64, [32, 32]),
        ([100, 4, 100], 64, [30, 4, 30]),
        ([25, 4, 100], 64, [25, 4, 35]),
        ([3, 4], 64, [3, 4]),
        ([100, 0.5], 64, [63, 1]),
        ([100, 100], 1, [1, 1]),
    ],
)
def test_texts_share_the_tokens_equally_and_a_short_one_leaves_the_rest(tokenizer, lengths, windows, shares):
    assert Counter(owners(tokenizer, lengths, windows * WINDOW)) == dict(enumerate(shares))


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("step", [2, 3, 4, 5, 6, 8])
def test_every_few_windows_are_of_all_the_texts(tokenizer, count, step):
    order = owners(tokenizer, [100] * count, 64 * WINDOW)
    for sample in (order[:8], *(order[start::step] for start in range(step))):
        assert set(sample) == set(range(count))
