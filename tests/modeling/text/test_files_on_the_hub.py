"""A text that lies in a dataset on the Hub."""

from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub.errors import DryRunError

from moeq.errors import MoeqError
from moeq.modeling.text import files
from moeq.modeling.text.files import read_documents


@pytest.fixture
def hub(tmp_path, monkeypatch):
    state = SimpleNamespace(downloads=[], size=10, dry_run_error=None)

    def download(repo_id, filename, dry_run=False, **file):
        if not dry_run:
            state.downloads.append({"repo_id": repo_id, "filename": filename, **file})
            (tmp_path / "blob").write_text('"from the Hub"')
            return str(tmp_path / "blob")
        if state.dry_run_error:
            raise state.dry_run_error
        return SimpleNamespace(file_size=state.size)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.chdir(tmp_path)
    return state


@pytest.mark.parametrize(
    ("source", "revision"),
    [
        ("hf://datasets/own/set/data/a.jsonl", None),
        (Path("hf://datasets/own/set@v1.0/data/a.jsonl"), "v1.0"),
        ("hf://datasets/own/set@refs%2Fpr%2F3/data/a.jsonl", "refs/pr/3"),
    ],
)
def test_hub_file(hub, source, revision):
    assert list(read_documents(source)) == [["from the Hub"]]
    assert hub.downloads == [
        {"repo_id": "own/set", "filename": "data/a.jsonl", "revision": revision, "repo_type": "dataset"}
    ]


def test_hub_cache_serves_when_offline(hub):
    hub.dry_run_error = DryRunError("offline")
    assert list(read_documents("hf://datasets/own/set/a.jsonl")) == [["from the Hub"]]


def test_refusals_download_nothing(hub):
    hub.size = files.MAX_TEXT_SIZE + 1
    for source, cause in [("own/set/a.arrow", "Save it"), ("own/set/a.txt", "limit"), ("a.txt", "Cannot fetch")]:
        with pytest.raises(MoeqError, match=cause):
            next(read_documents(f"hf://datasets/{source}"))
    hub.dry_run_error = OSError("404 Not Found")
    with pytest.raises(MoeqError, match=r"own/set/a.txt \(404 Not Found\)"):
        next(read_documents("hf://datasets/own/set/a.txt"))
    assert not hub.downloads
