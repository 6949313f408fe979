"""Datasets on the stand-in Hub, through the real `datasets`."""

import io
import os
import random
import subprocess
import sys
from itertools import islice

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from moeq.errors import MoeqError
from moeq.modeling.text.files import read_documents
from moeq.modeling.text.hub_datasets import DatasetAddress, dataset_address
from moeq.publish.source_repo import is_listed_dataset
from tests.support.stand_in_hub import stand_in_hub

CARD = b"""---
configs:
- config_name: en
  data_files: [{split: train, path: en/train*}, {split: test, path: en/test*}]
- config_name: de
  data_files: [{split: dev, path: de/dev*}, {split: held, path: de/held*}]
---
"""


def parquet(*texts, **options):
    pq.write_table(pa.table({"text": texts}), out := io.BytesIO(), **options)
    return out.getvalue()


@pytest.fixture
def hub(tmp_path):
    with stand_in_hub(tmp_path / "hf") as hub:
        from datasets import config
        from huggingface_hub import HfFileSystem

        settings = {"HF_ENDPOINT": hub.url, "HF_UPDATE_DOWNLOAD_COUNTS": False, "HF_DATASETS_CACHE": tmp_path / "cache"}
        for name, value in settings.items():
            hub.patch.setattr(config, name, value)
        hub.patch.chdir(tmp_path)
        splits = ("en/train", "en/test", "de/dev", "de/held")
        hub.put("own/two", {f"{split}.parquet": parquet(split) for split in splits} | {"README.md": CARD})
        hub.put("own/one", {"train.jsonl": b'{"text": "old"}\n'}, ref="v1")
        hub.put("own/one", {"train.jsonl": b'{"text": "new"}\n'})
        yield hub
        HfFileSystem.clear_instance_cache()


def first(name, count=9):
    return ["".join(document) for document in islice(read_documents(name), count)]


def test_names_of_datasets_and_of_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "here").mkdir()
    assert dataset_address("own/set-2.5@refs%2Fpr%2F1:a.b:c") == DatasetAddress("own/set-2.5", "refs/pr/1", "a.b", "c")
    assert (
        dataset_address("own/set:test")
        == dataset_address("own/set::test")
        == DatasetAddress("own/set", None, None, "test")
    )
    assert dataset_address("hf://datasets/here/set.en") == DatasetAddress("here/set.en", None, None, None)
    for name in ("own/a.txt", "own/a.txtt", "here/set", "./own/set", "/own/set", "set", "hf://datasets/own/set/a.csv"):
        assert dataset_address(name) is None


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("own/one", "new"),
        ("hf://datasets/own/one@v1", "old"),
        ("own/two:en", "en/train"),
        ("own/two:de:held", "de/held"),
        ("hf://datasets/own/two/en/test.parquet", "en/test"),
    ],
)
def test_the_config_the_split_and_the_revision_are_those_named(hub, name, text):
    assert first(name) == [text] and is_listed_dataset(name)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("own/gone", "no file own/gone, and .* dataset on the Hub"),
        ("own/one@v9", "v9"),
        ("own/two", r"\['en', 'de'\]"),
        ("own/two:fr", r"\['en', 'de'\]"),
        ("own/two:de", "no split 'train'. Name one of dev, held, as in own/two:de:dev"),
        ("hf://datasets/own/two/gone.parquet", "Cannot read"),
    ],
)
def test_a_wrong_name_is_refused_with_the_choices(hub, name, message):
    with pytest.raises(MoeqError, match=message):
        first(name)


def test_a_datasets_script_is_not_run(hub, tmp_path):
    hub.put("own/code", {"code.py": f"open({str(tmp_path / 'ran')!r}, 'w')".encode()})
    with pytest.raises(MoeqError, match="script"):
        first("own/code")
    assert not (tmp_path / "ran").exists()


def test_a_private_dataset_is_read_and_not_listed(hub):
    hub.put("me/own", {"train.parquet": parquet("mine")}, private=True)
    assert first("me/own") == ["mine"] and not is_listed_dataset("me/own")


@pytest.mark.parametrize("name", ["own/big", "hf://datasets/own/big/train-0.parquet"])
def test_only_the_start_is_fetched(hub, name):
    texts = [random.Random(row).randbytes(500).hex() for row in range(60_000)]
    shard = parquet(*texts, row_group_size=1000, compression="none")
    hub.put("own/big", {"train-0.parquet": shard, "train-1.parquet": shard + b"never read"})
    assert first(name, 3) == texts[:3]
    assert sum(request.answered for request in hub.requests) < 45 * 10**6 < len(shard)  # Arrow reads 32 MiB ahead


def test_datasets_is_imported_only_for_one_and_a_process_that_stops_early_exits_cleanly(hub):
    hub.put("own/long", {"train.parquet": parquet(*map(str, range(9000)), row_group_size=10)})
    program = """
import sys
from moeq.modeling.text.files import CALIBRATION_TEXT, read_documents
import moeq.pipeline.driver
next(read_documents(CALIBRATION_TEXT))
assert not {"datasets", "pyarrow"} & sys.modules.keys()
print(next(read_documents("own/long")))
"""
    environment = hub.environment() | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True, timeout=100)
    assert (done.returncode, done.stdout) == (0, "['0']\n"), done.stderr
