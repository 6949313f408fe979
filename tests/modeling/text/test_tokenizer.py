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


@pytest.mark.parametrize("own_class", [True, False])
def test_a_vocabulary_that_only_other_code_reads_is_not_called_damaged(folder, own_class):
    fast = (folder / "tokenizer.json").rename(folder.with_name("tokenizer.json"))
    (folder / "tekken.json").write_text("[]")
    config = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}} if own_class else {}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    with pytest.raises(UnsupportedModel, match=r"Put a tokenizer\.json"):
        load_tokenizer(folder)
    fast.rename(folder / "tokenizer.json")
    assert len(load_tokenizer(folder).encode("four")) == 4
