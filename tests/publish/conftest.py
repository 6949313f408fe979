import shutil

import pytest

import moeq
from tests.support.stand_in_hub import stand_in_hub
from tests.support.tiny import tiny_checkpoint


@pytest.fixture
def hub(tmp_path):
    with stand_in_hub(tmp_path / "hf") as hub:
        yield hub


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    folder = tiny_checkpoint(tmp_path_factory.mktemp("private-née") / "source", layers=1)
    (folder / "README.md").write_text("---\nlicense: apache-2.0\nbase_model: maker/older\n---\n# The source's card\n")
    (folder / "LICENSE").write_text("Some terms.\n")
    (folder / "tokenizer_config.json").write_text('{"eos_token":"</s>"}')
    return folder


@pytest.fixture(scope="session")
def sharded(source):
    moeq.quantize(source, source.with_name("sharded"), scheme="fp8", max_shard_size="300kB")
    return source.with_name("sharded")


@pytest.fixture
def checkpoint(sharded, tmp_path):
    """A copy, in three shards, that a test may change."""
    return shutil.copytree(sharded, tmp_path / "my model")
