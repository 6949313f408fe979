"""Which files are sent, and what is in them."""

import json
import os
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save

import moeq
from moeq.checkpoint.record import RECIPE, RECORD, crc32_of, read_record
from moeq.errors import MoeqError
from tests.support.command import run_moeq
from tests.support.stand_in_hub import TOKEN
from tests.support.tiny import file_bytes
from tests.support.uploads import REPO, SOURCE, WRITES, edit, everything_sent, write

CODEC = save({"codebook": torch.ones(4)})
LOADED = {
    "tokenizer.json": '{"model": {"vocab": {"a": 0}}}',
    "merges.txt": "a b",
    "chat_template.jinja": "{{ messages }}",
    "additional_chat_templates/tools.jinja": "{{ tools }}",
    "preprocessor_config.json": '{"auto_map": {"AutoProcessor": "vision.Processor"}}',
    "vision.py": "from .parts import resize\nfrom . import helpers",
    "parts/__init__.py": "",
    "parts/resize.py": "from ..constants import SIZE",
    "helpers.py": "",
    "constants.py": "SIZE = 1",
    "modeling_tiny.py": "import train",
    "speech_tokenizer/config.json": "{}",
    "speech_tokenizer/model.safetensors": CODEC,
    "NOTICE.txt": "A notice",
}
PERSONAL = [
    *("args.json", "train.sh", "train.py", "data_preprocessing.py", "eval_predictions.jsonl", "chats.jsonl"),
    *("ds_config.json", "params.json", "prompt.jinja", "license_keys.csv", "speech_tokenizer/samples.wav"),
    *("wandb/config.json", "wandb/run/files/config.yaml", "runs/tokenizer.json"),
]


@pytest.fixture
def own_source(source, tmp_path):
    return shutil.copytree(source, tmp_path / "fine-tune")


def quantized(source):
    moeq.quantize(source, source.with_name("out"), scheme="fp8")
    return source.with_name("out")


def with_calibration(checkpoint, text):
    record = read_record(checkpoint)
    (checkpoint / RECORD).write_bytes(replace(record, recipe=record.recipe | {"calibration": text}).to_bytes())


def test_a_fine_tunes_own_files_are_held_back(hub, own_source):
    write(own_source, LOADED | dict.fromkeys(PERSONAL, "alice@example.org"))
    out = quantized(own_source)
    result = moeq.upload(out, REPO)
    sent = hub.repos[REPO].files
    assert result["held_back"] == sorted(PERSONAL) and b"alice" not in everything_sent(hub)
    assert all(sent[name] == (out / name).read_bytes() for name in LOADED)
    assert not any(name.encode() in sent[RECORD] for name in PERSONAL)


def test_the_published_record_has_the_checksums_of_what_was_sent(hub, checkpoint, tmp_path):
    edit(checkpoint / "config.json", _name_or_path="runs/final")
    moeq.upload(checkpoint, REPO)
    write(tmp_path / "copy", hub.repos[REPO].files)
    files = read_record(tmp_path / "copy").files
    assert {"config.json", "README.md"} < files.keys()
    assert files == {name: crc32_of(tmp_path / "copy" / name) for name in files}


def test_include_adds_what_a_shell_would_find(hub, checkpoint):
    wanted = ["a.png", "docs/b.md", "docs/deep/c.md", "odd[1].txt", "plots/x/d.svg"]
    others = [".git/config", ".secret.png", "docs/.env", "wandb/e.png"]
    write(checkpoint, dict.fromkeys([*wanted, *others], "text"))
    result = moeq.upload(checkpoint, REPO, include=["*.png", "./docs/", "odd[1].txt", "**/*.svg"])
    assert set(wanted) < hub.repos[REPO].files.keys() and result["held_back"] == [".git", *others[1:]]


@pytest.mark.parametrize("pattern", ["nothing*", "../*", "/", "", ".git"])
def test_an_include_that_sends_nothing_is_refused(hub, checkpoint, pattern):
    write(checkpoint, {".git/config": "text"})
    with pytest.raises(MoeqError, match="--include"):
        moeq.upload(checkpoint, REPO, include=[pattern])


def test_a_dry_run_shows_both_lists_and_the_visibility(hub, checkpoint, capsys):
    write(checkpoint, dict.fromkeys(["args.json", "plot.png", "wandb/a", "wandb/b", "odd\nname"], "text"))
    status, out, _ = run_moeq(capsys, "upload", checkpoint, REPO, "--dry-run", "--include", "*.png")
    sent, held = out.rpartition("\n\n")[2].split("Held back")
    assert status == 0 and "Visibility: private, since the source is a local folder" in sent and "  plot.png" in sent
    assert held.splitlines()[1:] == ["  args.json", r"  'odd\nname'", "  wandb/ (2 files)"]


def test_a_hub_sources_files_are_sent_only_as_the_hub_has_them(hub, source, tmp_path):
    extras = {"figures/a.png": b"a figure", "inference.py": b"run()", "notes.txt": b"the maker's"}
    hub.put(SOURCE, file_bytes(source) | extras)
    moeq.quantize(SOURCE, tmp_path / "first", scheme="fp8")
    write(tmp_path / "first", {"notes.txt": "my own, too", "mine.json": "{}"})
    hub.put(SOURCE, {"mine.json": b"{}"})
    moeq.convert(tmp_path / "first", tmp_path / "out", format="compressed-tensors")
    result = moeq.upload(tmp_path / "out", REPO)
    assert result["held_back"] == ["mine.json", "notes.txt"] and {"figures/a.png", "inference.py"} < {*result["files"]}


@pytest.mark.parametrize("made_in", ["source", "output"])
@pytest.mark.parametrize("name", ["NOTICE", "chat_template.jinja"])
def test_a_link_out_of_the_folder_is_sent_only_when_included(hub, own_source, tmp_path, name, made_in):
    write(tmp_path, {"diary.txt": "Dear diary"})
    if made_in == "source":
        (own_source / name).symlink_to(tmp_path / "diary.txt")
    out = quantized(own_source)
    if made_in == "output":
        (out / name).symlink_to(tmp_path / "diary.txt")
    if name == "NOTICE":
        assert moeq.upload(out, REPO)["held_back"] == [name] and b"diary" not in everything_sent(hub)
    else:
        with pytest.raises(MoeqError, match=f"needs {name}.*--include {name}"):
            moeq.upload(out, REPO)
    moeq.upload(out, REPO, include=[name])
    assert hub.repos[REPO].files[name] == b"Dear diary"


def test_a_needed_folder_that_is_a_link_is_refused(hub, own_source, tmp_path):
    write(own_source, {name: data for name, data in LOADED.items() if name.startswith("speech")})
    out = quantized(own_source)
    (out / "speech_tokenizer").symlink_to((out / "speech_tokenizer").rename(tmp_path / "elsewhere"))
    with pytest.raises(MoeqError, match="needs speech_tokenizer/"):
        moeq.upload(out, REPO)
    result = moeq.upload(out, REPO, include=["speech_tokenizer"])
    assert hub.repos[REPO].files["speech_tokenizer/model.safetensors"] == CODEC and not result["held_back"]


@pytest.mark.parametrize("secret", [TOKEN, "ghp_" + "a1" * 18, "{source}"])
@pytest.mark.parametrize("name", ["modeling_tiny.py", "train.sh", "LICENSE"])
def test_a_file_with_a_token_or_a_local_path_is_not_sent(hub, checkpoint, source, name, secret):
    secret = secret.format(source=source)
    write(checkpoint, {name: f"KEY = '{secret}'"})
    if name == "LICENSE":
        assert moeq.upload(checkpoint, REPO)["held_back"] == [name] and name not in hub.repos[REPO].files
        return
    with pytest.raises(MoeqError, match=f"{name} holds (an access token|the local path)") as caught:
        moeq.upload(checkpoint, REPO, include=[name] if name == "train.sh" else [])
    assert not hub.seen(WRITES) and TOKEN not in str(caught.value)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        *(("tokenizer.json", data) for data in ("", "{}", '{"model": {"vo')),
        *((name, "") for name in ("generation_config.json", "tokenizer.model", "chat_template.jinja")),
        ("vocab.json", "{}"),
        ("modeling_tiny.py", "def cut("),
    ],
)
def test_a_needed_file_that_is_emptied_or_cut_is_refused(hub, checkpoint, name, data):
    write(checkpoint, {name: data})
    with pytest.raises(MoeqError, match=name):
        moeq.upload(checkpoint, REPO)
    assert not hub.seen(WRITES)


def test_a_config_that_is_nested_too_deeply_to_walk_is_refused(hub, checkpoint):
    write(checkpoint, {"generation_config.json": '{"a": ' + "[" * 700 + "]" * 700 + "}"})
    with pytest.raises(MoeqError, match=r"generation_config\.json is nested more than 64 deep"):
        moeq.upload(checkpoint, REPO)


def test_values_that_the_model_reads_are_sent_unchanged(hub, checkpoint):
    write(checkpoint, {"generation_config.json": '{"stop_strings": ["/end/", "./done", "/a/b"], "top_p": NaN}'})
    edit(checkpoint / "config.json", speech_tokenizer_path="./speech_tokenizer", transformers_weights="import moeq.hf")
    edit(checkpoint / "tokenizer_config.json", pad_token="/pad/token")
    moeq.upload(checkpoint, REPO)
    for name in ("generation_config.json", "config.json", "tokenizer_config.json"):
        assert hub.repos[REPO].files[name] == (checkpoint / name).read_bytes()


def test_no_request_holds_a_local_path(hub, checkpoint, source, tmp_path):
    with_calibration(checkpoint, str(tmp_path / "texts" / "mine.txt"))
    vision = {"weights": str(source), "_name_or_path": "/cluster/alice/vit", "cache_dir": r"C:\Users\alice"}
    edit(checkpoint / "config.json", _name_or_path="runs/final", vision_config=vision)
    edit(checkpoint / "tokenizer_config.json", vocab_file=str(source / "vocab"))
    moeq.upload(checkpoint, REPO)
    for part in (str(tmp_path.parent), "runs/final", "my model", "alice", "mine.txt"):
        assert part.encode() not in everything_sent(hub)
    assert json.loads(hub.repos[REPO].files["tokenizer_config.json"]) == {"eos_token": "</s>", "vocab_file": None}


@pytest.mark.parametrize(
    ("text", "include", "published"),
    [
        ("default", [], "default"),
        ("customers/acme/tickets.txt", [], "unpublished-text"),
        ("hf://datasets/maker/open@main/a.txt", [], "hf://datasets/maker/open@main/a.txt"),
        ("hf://datasets/acme/closed/a.txt", [], "unpublished-text"),
        ("/data/src/chats.jsonl", [], "unpublished-text"),
        ("/data/src/chats.jsonl", ["chats.jsonl"], "chats.jsonl"),
    ],
)
def test_the_calibration_text_is_named_only_if_readers_can_fetch_it(hub, checkpoint, text, include, published):
    hub.put("maker/open", {})
    hub.put("acme/closed", {}, private=True)
    write(checkpoint, {"chats.jsonl": "{}"})
    with_calibration(checkpoint, text)
    card, sent = moeq.upload(checkpoint, REPO, include=include)["card"], hub.repos[REPO].files
    assert f"calibration: {published}\n" in card and f"calibration: {published}\n".encode() in sent[RECIPE]
    assert ("text is not published" in card) == (published == "unpublished-text")
    assert ("chats.jsonl" in sent) == bool(include) and b"acme" not in b"".join(sent.values())


def snapshot(folder):
    """Every entry's identity, time and content, with links not followed."""
    paths = [folder, *(Path(parent, name) for parent, *groups in os.walk(folder) for names in groups for name in names)]
    return {
        path: (path.lstat().st_ino, path.lstat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in paths
    }


words = st.sampled_from(["args", "train", "my_config", "tokenizer_notes", "model_card", "license_key", ".env", "é x"])
suffixes = st.sampled_from(["", ".json", ".jsonl", ".py", ".txt", ".sh", ".safetensors", ".bin", ".jinja", ".model"])
foreign_names = st.builds(str.__add__, words, suffixes)
model_names = st.sampled_from(
    ["config.json", "tokenizer.json", "model.safetensors", "LICENSE", "modeling_x.py", RECORD]
)
folders = st.lists(st.sampled_from(["wandb", ".git", "checkpoint-5", "silu", "second out"]), min_size=1, max_size=2)
paths = foreign_names | st.builds(lambda parts, name: "/".join([*parts, name]), folders, foreign_names | model_names)
kinds = st.sampled_from(["file", "file", "link out", "link to a folder", "dead link", "loop", "fifo"])


@settings(max_examples=30)
@given(entries=st.dictionaries(paths, kinds, max_size=10), notice=st.sampled_from([None, "../outside/a", "private"]))
def test_no_foreign_file_is_uploaded_and_the_folder_is_unchanged(hub, sharded, tmp_path, entries, notice):
    root = Path(tempfile.mkdtemp(dir=tmp_path))
    folder = shutil.copytree(sharded, root / "out")
    write(root, {"outside/a": "FOREIGN", "out/private": "FOREIGN"})
    targets = {"link out": root / "outside/a", "link to a folder": root / "outside", "dead link": "gone", "loop": "."}
    if notice:
        (folder / "NOTICE").symlink_to(notice)
    for name, kind in entries.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if kind == "file":
            write(folder, {name: "FOREIGN"})
        elif kind == "fifo":
            os.mkfifo(folder / name)
        else:
            (folder / name).symlink_to(targets[kind])
    before = snapshot(root)
    hub.repos.clear()
    hub.requests.clear()

    held_back = moeq.upload(folder, REPO)["held_back"]
    assert hub.repos[REPO].files.keys() == {".gitattributes", *file_bytes(sharded)}
    assert b"FOREIGN" not in everything_sent(hub) and snapshot(root) == before
    assert all(any(f"{name}/".startswith(f"{held}/") for held in held_back) for name in entries)


@settings(max_examples=15)
@given(names=st.sets(st.builds(str.__add__, st.sampled_from(["", "wandb/", "silu/", "runs/1/"]), foreign_names)))
def test_no_foreign_file_of_the_source_is_uploaded_though_the_output_copies_it(hub, source, tmp_path, names):
    fine_tune = shutil.copytree(source, Path(tempfile.mkdtemp(dir=tmp_path), "fine-tune"))
    write(fine_tune, dict.fromkeys(names, "FOREIGN"))
    before = snapshot(fine_tune)
    hub.repos.clear()
    hub.requests.clear()

    out = quantized(fine_tune)
    assert set(moeq.upload(out, REPO)["held_back"]) == names & file_bytes(out).keys()
    assert b"FOREIGN" not in everything_sent(hub) and snapshot(fine_tune) == before
