"""What happens when a shard is no longer the file whose header was read."""

import os
import shutil

import pytest
from safetensors.torch import load_file, save

import moeq
from moeq.checkpoint.index import SINGLE_FILE
from moeq.checkpoint.reader import Checkpoint
from moeq.errors import RunError
from tests.support.stand_in_hub import stand_in_hub
from tests.support.tiny import tiny_checkpoint

NORM = "model.norm.weight"


def with_a_longer_header(path):
    path.write_bytes(save(load_file(path), {"note": "saved again"}))


def with_other_values(path):
    return save({name: -tensor for name, tensor in load_file(path).items()})


def in_place(path):
    path.write_bytes(with_other_values(path))


def by_rename_with_the_old_times(path):
    (new := path.with_suffix(".new")).write_bytes(with_other_values(path))
    shutil.copystat(path, new)
    new.replace(path)


CHANGES = [with_a_longer_header, in_place, by_rename_with_the_old_times, lambda path: os.truncate(path, 999), os.remove]


@pytest.mark.parametrize("change", CHANGES)
def test_a_shard_that_is_saved_again_stops_the_run(change, tmp_path, monkeypatch):
    source, reads, preadv = tiny_checkpoint(tmp_path / "source"), [], os.preadv

    def change_at_the_third_read(*arguments):
        reads.append(token := object())
        if reads.index(token) == 2:
            change(source / SINGLE_FILE)
        return preadv(*arguments)

    monkeypatch.setattr(os, "preadv", change_at_the_third_read)
    with pytest.raises(RunError, match=SINGLE_FILE):
        moeq.quantize(source, tmp_path / "out", scheme="fp8")
    assert not (tmp_path / "out").exists()


def test_a_download_that_differs_from_its_header_on_the_hub_is_not_read(tmp_path):
    with stand_in_hub(tmp_path / "hf") as hub:
        hub.put("maker/tiny", tiny_checkpoint(tmp_path / "source", layers=1))
        checkpoint = Checkpoint.open("maker/tiny")
    with_a_longer_header(checkpoint.folder / SINGLE_FILE)
    with pytest.raises(RunError, match="not the file that the Hub described"):
        checkpoint.read(NORM)
