from functools import cache

import pytest

from tests.support import large_models
from tests.support.models import save_tokenizer

SHAPES = {
    "qwen3": large_models.qwen3,
    "deepseek": large_models.deepseek_v3,
    "gpt-oss": large_models.gpt_oss,
    "mixtral": large_models.mixtral,
}


@pytest.fixture(scope="session")
def headers_of(tmp_path_factory):
    """A function that gives the folder of a large model with no weights, in the release's sizes or in others."""

    @cache
    def folder(name, **sizes):
        written = large_models.write_headers(tmp_path_factory.mktemp("large") / name, *SHAPES[name](**sizes))
        save_tokenizer(written)
        return written

    return folder
