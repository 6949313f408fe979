import json
import shutil

import pytest

from moeq.errors import MoeqError
from moeq.modeling.failures import UnsupportedModel
from moeq.modeling.text.tokenizer import load_tokenizer
from tests.support.models import tiny_model


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    tiny_model("granitemoe", folder := tmp_path_factory.mktemp("saved"), tokenizer=True)
    return folder


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "model")


NO_WORDS = json.dumps({"version": "1.0", "added_tokens": [], "model": {"type": "BPE", "vocab": {}, "merges": []}})


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("tokenizer.json", None, "has no tokenizer"),
        ("tokenizer.json", "", "tokenizer.json is empty"),
        ("tokenizer.json", "{}", "damaged .tokenizer.json"),
        ("tokenizer.json", '{"version": "1.', "damaged .tokenizer.json"),
        ("tokenizer.json", NO_WORDS, "no token for plain words"),
        ("tokenizer_config.json", "{", "tokenizer_config.json"),
        ("chat_template.jinja", "", "chat_template.jinja is empty"),
    ],
)
def test_a_missing_or_damaged_tokenizer_is_an_error_of_the_files(folder, file, content, cause):
    (folder / file).unlink()
    if content is not None:
        (folder / file).write_text(content)
    with pytest.raises(MoeqError, match=cause) as error:
        load_tokenizer(folder)
    assert not isinstance(error.value, UnsupportedModel)


@pytest.mark.parametrize("file", ["chat_template.json", "processor_config.json"])
def test_the_processors_template_serves_where_the_tokenizer_has_none(folder, file):
    own = (folder / "chat_template.jinja").read_text()
    (folder / file).write_text(json.dumps({"chat_template": "the processor's"}))
    assert load_tokenizer(folder).chat_template == own
    (folder / "chat_template.jinja").unlink()
    assert load_tokenizer(folder).chat_template == "the processor's"
