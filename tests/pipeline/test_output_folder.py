"""moeq removes or replaces only what it wrote."""

import errno
import json
import os
import shutil
import stat
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import moeq
from moeq.errors import MoeqError
from tests.support.tiny import file_bytes, tiny_checkpoint

V1 = Path(__file__).parents[1] / "data" / "v1"
USERS_FILES = {".git/HEAD": b"ref", "mmlu.json": b"{}", "docs/notes.txt": b"mine", "adapter_model.safetensors": b"lora"}


def put(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


@pytest.fixture(scope="module")
def source(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("documented") / "source")
    return put(folder, {"README.md": b"card", "docs/usage.md": b"usage"})


@pytest.fixture(scope="module")
def fresh(source, tmp_path_factory):
    """The files of a w8a8 run into a new folder."""
    moeq.quantize(source, out := tmp_path_factory.mktemp("fresh") / "out", scheme="w8a8")
    return file_bytes(out)


def refused(match, root, *paths, **flags):
    """The run and its dry run are both refused, and nothing under `root` changes."""
    before = file_bytes(root), set(root.rglob("*"))
    for dry_run in (True, False):
        with pytest.raises(MoeqError, match=match):
            moeq.quantize(*paths, scheme="w8a8", dry_run=dry_run, **flags)
        assert (file_bytes(root), set(root.rglob("*"))) == before


def test_the_record_lists_every_file(fresh):
    record = json.loads(fresh["moeq.json"])
    assert {*record["files"], *record["crc32"], "moeq.json"} == fresh.keys()


def test_overwrite_replaces_moeqs_files_and_keeps_the_rest(source, fresh, tmp_path):
    older = put(shutil.copytree(source, tmp_path / "older"), {"assets/old.png": b"old"})
    moeq.quantize(older, out := tmp_path / "out", scheme="fp8-channel", format="modelopt", max_shard_size="200kB")
    moeq.quantize(source, out / "second", scheme="mxfp4")
    (out / "empty").mkdir()
    put(out, USERS_FILES | {"moeq-accuracy.json": b"{}"})
    second = {f"second/{name}": data for name, data in file_bytes(out / "second").items()}
    refused("--overwrite", tmp_path, source, out)

    moeq.quantize(source, out, scheme="w8a8", overwrite=True)
    assert file_bytes(out) == fresh | USERS_FILES | second
    assert (out / "empty").is_dir() and not (out / "assets").exists() and not (out / ".moeq-partial").exists()


@pytest.mark.parametrize("name", ["README.md", "config.json", "model.safetensors"])
def test_a_file_that_the_user_edited_is_kept_under_another_name(name, source, fresh, tmp_path, caplog):
    moeq.quantize(source, out := tmp_path / "out", scheme="fp8")
    put(out, {name: b"edited", f"{name}.bak": b"older"})
    moeq.quantize(source, out, scheme="w8a8", overwrite=True)
    assert file_bytes(out) == fresh | {f"{name}.bak": b"older", f"{name}.bak1": b"edited"}
    assert f"{name}.bak1" in caplog.text


def test_a_released_output_loses_its_shards_and_what_is_written_again(source, fresh, tmp_path):
    out = put(shutil.copytree(V1 / "kernel-ready", tmp_path / "out"), USERS_FILES | {"README.md": b"the old source's"})
    moeq.quantize(source, out, scheme="w8a8", overwrite=True)
    assert file_bytes(out) == fresh | USERS_FILES


@pytest.mark.parametrize("name", ["README.md", "docs", "model.safetensors.index.json", "hf_quant_config.json"])
def test_a_users_file_in_the_way_is_refused(name, tiny, source, tmp_path):
    moeq.quantize(tiny, out := tmp_path / "out", scheme="fp8")
    refused(f"{name} is in the way", tmp_path, source, put(out, {name: b"mine"}), overwrite=True)


def test_nothing_is_written_or_removed_through_a_link(source, tmp_path):
    moeq.quantize(source, out := tmp_path / "out", scheme="fp8")
    (out / "docs").rename(tmp_path / "elsewhere")
    (out / "docs").symlink_to(tmp_path / "elsewhere")
    refused("docs is in the way", tmp_path, source, out, overwrite=True)


def test_a_record_cannot_name_a_file_outside_its_folder(source, tmp_path):
    moeq.quantize(source, out := tmp_path / "out", scheme="fp8")
    record = json.loads((out / "moeq.json").read_text())
    shutil.copy(out / "README.md", tmp_path / "mine")
    record["files"] |= dict.fromkeys(["../mine", str(tmp_path / "mine")], record["files"]["README.md"])
    (out / "moeq.json").write_text(json.dumps(record))
    moeq.quantize(source, out, scheme="w8a8", overwrite=True)
    assert (tmp_path / "mine").read_bytes() == b"card"


@pytest.mark.parametrize("files", [{}, {"moeq.json": b'{"scheme": "fp8"}'}, {"moeq.json": b'{"format_version": 1}'}])
def test_a_folder_that_is_no_output_is_refused(files, tiny, tmp_path):
    refused("moeq did not write it", tmp_path, tiny, put(tmp_path / "out", USERS_FILES | files), overwrite=True)


@pytest.mark.parametrize("work", ["out.moeq-partial", "out/.moeq-partial"])
@pytest.mark.parametrize("overwrite", [False, True])
def test_a_work_folder_that_moeq_did_not_make_is_refused(work, overwrite, tiny, tmp_path):
    out, work = tmp_path / "out", tmp_path / work
    work.parent.mkdir(exist_ok=True)
    work.symlink_to(put(tmp_path / "data", USERS_FILES))
    refused("did not make", tmp_path, tiny, out, overwrite=overwrite)
    work.unlink()
    put(work, {"out/model.safetensors": b"mine"})
    refused(r"holds out/model\.safetensors", tmp_path, tiny, out, overwrite=overwrite)
    refused("overlaps the source", tmp_path, shutil.copytree(tiny, work / "source"), out, overwrite=overwrite)


@pytest.mark.parametrize("place", [".", "inside", ".."])
def test_the_source_is_never_written_to(place, tiny):
    refused("overlaps the source", tiny, tiny, tiny / place, overwrite=True)


def test_an_output_that_the_source_links_to_is_not_replaced(tiny, tmp_path):
    moeq.quantize(tiny, out := tmp_path / "out", scheme="fp8")
    (links := tmp_path / "links").mkdir()
    for path in out.iterdir():
        (links / path.name).symlink_to(path)
    refused("overlaps the source", tmp_path, links, out, overwrite=True)


def test_an_existing_folder_stays_the_same_folder(source, fresh, tmp_path, monkeypatch):
    (out := tmp_path / "out").mkdir(0o700)
    monkeypatch.chdir(out)
    for overwrite in (False, True):
        moeq.quantize(source, ".", scheme="w8a8", overwrite=overwrite)
        assert file_bytes(Path()) == fresh and Path.cwd() == out and stat.S_IMODE(out.stat().st_mode) == 0o700


def test_a_mount_point_is_filled_and_overwritten(source, fresh, tmp_path, monkeypatch):
    """As the kernel does, the stand-in refuses to rename the mount point, or anything across it."""
    ((volume := tmp_path / "volume") / "lost+found").mkdir(parents=True)

    def rename(old, new, real=os.rename):
        if volume in (Path(old), Path(new)) or Path(old).is_relative_to(volume) != Path(new).is_relative_to(volume):
            raise OSError(errno.EBUSY, "Device or resource busy")
        real(old, new)

    monkeypatch.setattr(os, "rename", rename)
    monkeypatch.setattr(os, "replace", rename)
    moeq.quantize(source, volume, scheme="fp8")
    moeq.quantize(source, volume, scheme="w8a8", overwrite=True)
    assert file_bytes(volume) == fresh and list(tmp_path.iterdir()) == [volume]


def test_other_models_and_linked_folders_are_copied_and_other_copies_are_named(tiny, tmp_path, caplog):
    source = shutil.copytree(tiny, tmp_path / "source")
    shutil.copytree(tiny, source / "fp32")
    put(source, {"speech_tokenizer/model.safetensors": b"a codec"})
    (source / "assets").symlink_to(put(tmp_path / "shared", {"logo.png": b"logo"}))
    result = moeq.quantize(source, out := tmp_path / "out", scheme="fp8")
    files = file_bytes(out)
    assert (files["speech_tokenizer/model.safetensors"], files["assets/logo.png"]) == (b"a codec", b"logo")
    copy = "fp32/model-00001-of-00002.safetensors"
    assert copy not in files and copy in result["left_behind"] and copy in caplog.text

    moeq.convert(out, tmp_path / "converted", target="rocm")
    for folder in (out, tmp_path / "converted"):
        assert json.loads((folder / "moeq.json").read_text())["linked_files"] == ["assets/logo.png"]


@pytest.mark.parametrize("name", ["out/config.json", "out/chat_template.jinja", "notes.html", "link.html"])
def test_a_report_replaces_no_other_file(name, tiny, tmp_path):
    moeq.quantize(tiny, out := tmp_path / "out", scheme="fp8")
    put(tmp_path, {"notes.html": b"<html>mine</html>"})
    (tmp_path / "link.html").symlink_to(out / "moeq.json")
    before = file_bytes(tmp_path)
    with pytest.raises(MoeqError, match=name):
        moeq.verify(out, quick=True, report=tmp_path / name)
    assert file_bytes(tmp_path) == before


def test_a_report_replaces_an_empty_file_and_an_earlier_report(tiny, tmp_path):
    (page := tmp_path / "report").touch()
    for scheme in ("fp8-block", "w8a16"):
        moeq.quantize(tiny, tmp_path / scheme, scheme=scheme)
        moeq.verify(tmp_path / scheme, quick=True, report=page)
        assert scheme in page.read_text()


NAMES = [
    *("config.json", "moeq.json", "README.md", "model.safetensors", "model.safetensors.index.json", "mmlu.json"),
    *(".git/HEAD", "docs/usage.md", "docs/mine.md", "out/config.json", "job.json", "lock", "report.html"),
    "model-00001-of-00002.safetensors",
]
PLACES = ["", "out/", "out/second/", "out.moeq-partial/", "out/.moeq-partial/"]
COMMANDS = {
    "quantize": lambda source, root, overwrite: moeq.quantize(source, root / "out", scheme="w8a8", overwrite=overwrite),
    "convert": lambda _, root, overwrite: moeq.convert(V1 / "kernel-ready", root / "out", overwrite=overwrite),
    "verify": lambda _, root, __: moeq.verify(V1 / "standard", quick=True, report=root / "report.html"),
}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """A source, and an output of it."""
    root = tmp_path_factory.mktemp("small")
    source = put(tiny_checkpoint(root / "source", layers=1, experts=2), {"docs/usage.md": b"usage"})
    moeq.quantize(source, root / "out", scheme="fp8", max_shard_size="200kB")
    return source, root / "out"


@settings(max_examples=120)
@given(
    earlier_output=st.booleans(),
    foreign=st.sets(st.tuples(st.sampled_from(PLACES + ["out/"] * 3), st.sampled_from(NAMES)), max_size=3),
    as_links=st.booleans(),
    commands=st.lists(st.tuples(st.sampled_from(list(COMMANDS)), st.booleans()), min_size=1, max_size=2),
)
def test_no_command_changes_or_loses_a_foreign_file(
    earlier_output, foreign, as_links, commands, small, tmp_path_factory
):
    """Only where the user wrote over one of moeq's own files may theirs get a new name."""
    root, outside = tmp_path_factory.mktemp("root"), tmp_path_factory.mktemp("outside")
    if earlier_output:
        shutil.copytree(small[1], root / "out")
    moeqs, planted = set(file_bytes(root)), {place + name: f"{place}{name}!".encode() for place, name in foreign}
    put(outside, planted)
    for name in planted:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).unlink(missing_ok=True)
        (os.symlink if as_links else shutil.copy)(outside / name, root / name)

    for command, overwrite in commands:
        with suppress(MoeqError):
            COMMANDS[command](small[0], root, overwrite)
        found = file_bytes(root)
        for name, data in planted.items():
            assert found.get(name) == data or (name in moeqs and found.get(f"{name}.bak") == data), name
        assert file_bytes(outside) == planted
