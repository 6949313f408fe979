"""A rerun of a finished job does nothing, and no other job passes for it."""

import os
import shutil

import pytest

import moeq
from moeq.checkpoint.record import RECIPE, RECORD, read_record
from moeq.display.checkpoint import summary_text
from moeq.errors import MoeqError
from moeq.pipeline.recipe import load_recipe
from tests.support.models import tiny_model
from tests.support.stand_in_hub import stand_in_hub
from tests.support.tiny import file_bytes, tiny_checkpoint
from tests.support.uploads import REPO, SOURCE

JOB = {"scheme": "w4a16", "group_size": 64, "max_shard_size": "300kB"}


@pytest.fixture
def source(tiny, tmp_path):
    (shutil.copytree(tiny, tmp_path / "source") / "notes.md").write_text("notes")
    return tmp_path / "source"


@pytest.fixture
def out(source, tmp_path):
    assert not moeq.quantize(source, tmp_path / "out", **JOB)["up_to_date"]
    return tmp_path / "out"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    tiny_model("qwen3_moe", folder := tmp_path_factory.mktemp("model") / "source", tokenizer=True)
    return folder


def stamps(folder):
    return {path: (path.stat().st_ino, path.stat().st_ctime_ns) for path in (folder.parent, folder, *folder.rglob("*"))}


def is_left_alone(command, source, out, **flags):
    before = stamps(out)
    results = [command(source, out, dry_run=dry_run, **flags) for dry_run in (True, False)]
    assert all(summary_text(result).startswith(f"{out} is up to date") for result in results)
    return stamps(out) == before


def refused(message, command, source, out, **flags):
    before = stamps(out)
    for dry_run in (True, False):
        with pytest.raises(MoeqError, match=f"{message}.*Add --overwrite") as caught:
            command(source, out, dry_run=dry_run, **flags)
    assert stamps(out) == before and caught.value.code == "output_exists"


def flip_a_bit(path):
    """No sample covers that bit, and the file's size and time stay as they were."""
    status, data = path.stat(), bytearray(path.read_bytes())
    data[len(data) // 3] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_the_same_job_touches_nothing_however_it_is_spelled(source, out):
    (out / "report.html").write_text("mine")
    assert is_left_alone(moeq.quantize, source, out, **JOB)
    assert is_left_alone(moeq.quantize, source, out, recipe=JOB)
    assert is_left_alone(moeq.quantize, source, out, recipe=out / RECIPE)
    assert not moeq.quantize(source, out, overwrite=True, **JOB)["up_to_date"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"group_size": 32}, "group_size changed from 64 to 32"),
        ({"max_shard_size": "1GB"}, "max_shard_size changed"),
        ({"target": "hopper"}, "target changed"),
        ({"recipe": {"layers": {0: "bf16"}}}, "layers changed"),
    ],
)
def test_a_changed_flag_is_named(source, out, flags, message):
    refused(message, moeq.quantize, source, out, **JOB | flags)


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("source/model-00002*", flip_a_bit, "the source's model-00002.* has been written to"),
        ("source/notes.md", flip_a_bit, "the source's notes.md changed"),
        ("source/notes.md", os.unlink, "notes.md has been added .* or dropped"),
        ("source/notes.md", lambda path: path.with_name("new.md").touch(), "new.md"),
        ("source/config.json", lambda path: path.write_text('{"a": 1,' + path.read_text()[1:]), "or config changed"),
        ("out/model-00002*", flip_a_bit, "its model-00002.* has been changed or damaged"),
        ("out/model-00002*", os.unlink, "its model-00002.* has gone"),
        ("out/config.json", flip_a_bit, "its config.json has been changed"),
        ("out/notes.md", os.unlink, "its notes.md has gone"),
        (f"out/{RECIPE}", flip_a_bit, f"its {RECIPE} has been changed"),
    ],
)
def test_a_changed_file_is_named(source, out, tmp_path, file, change, message):
    change(next(tmp_path.glob(file)))
    refused(message, moeq.quantize, source, out, **JOB)


def test_an_older_model_that_is_moved_into_the_sources_place_is_named(tmp_path):
    source, other = (tiny_checkpoint(tmp_path / str(seed), seed=seed) for seed in (0, 1))
    moeq.quantize(source, out := tmp_path / "out", **JOB)
    shutil.rmtree(source)
    refused("the source's weights or config changed", moeq.quantize, other.rename(source), out, **JOB)


def test_a_conversion_is_finished_only_for_the_same_checkpoint_and_layout(source, out, tmp_path):
    moeq.quantize(source, other := tmp_path / "other", **JOB | {"group_size": 32})
    moeq.convert(out, converted := tmp_path / "converted", target="hopper")
    assert is_left_alone(moeq.convert, out, converted, target="hopper")
    refused("tp changed", moeq.convert, out, converted, target="hopper", tp=2)
    refused("group_size changed", moeq.convert, other, converted, target="hopper")
    flip_a_bit(next(out.glob("model-00001*")))
    refused("has been written to", moeq.convert, out, converted, target="hopper")


def test_two_uploads_that_name_no_source_are_not_taken_for_one(tmp_path):
    with stand_in_hub(tmp_path / "hf"):
        for week in (0, 1):
            moeq.quantize(tiny_checkpoint(tmp_path / f"source{week}", seed=week), tmp_path / str(week), **JOB)
            moeq.upload(tmp_path / str(week), REPO)
            if week == 0:
                moeq.convert(REPO, tmp_path / "converted", target="hopper")
        refused("the source may have changed", moeq.convert, REPO, tmp_path / "converted", target="hopper")


def test_a_source_on_the_hub_is_known_by_its_commit(tiny, tmp_path):
    with stand_in_hub(tmp_path / "hf") as hub:
        hub.put(SOURCE, tiny)
        moeq.quantize(SOURCE, out := tmp_path / "out", stream=True, **JOB)
        assert is_left_alone(moeq.quantize, SOURCE, out, **JOB)
        hub.put(SOURCE, tiny)
        refused("the source changed from", moeq.quantize, SOURCE, out, **JOB)


@pytest.mark.parametrize("cut_short", [False, True])
def test_new_gates_give_the_files_of_a_run_with_them(source, out, tmp_path, cut_short):
    gated = JOB | {"max_kl": 0.05, "min_top1": 0.9, "baseline": "me/last-week"}
    moeq.quantize(source, fresh := tmp_path / "fresh", recipe=gated)
    ungated = file_bytes(out)
    if cut_short:
        shutil.copy(fresh / RECIPE, out / RECIPE)
    assert moeq.quantize(source, out, recipe=gated)["up_to_date"]
    assert file_bytes(out) == file_bytes(fresh) and ungated[RECORD] != file_bytes(out)[RECORD]
    assert read_record(out).recipe["max_kl"] == load_recipe(out / RECIPE).max_kl == 0.05
    assert moeq.quantize(source, out, **JOB)["up_to_date"] and file_bytes(out) == ungated


def test_a_changed_text_is_named(model, tmp_path):
    (text := tmp_path / "mine.txt").write_text("Some words of my own. " * 9)
    flags = {"scheme": "mxfp4-a4", "smooth": True, "calibration": ["default", text], "calibration_tokens": 128}
    moeq.quantize(model, out := tmp_path / "out", **flags)
    assert is_left_alone(moeq.quantize, model, out, **flags)
    text.write_text("Other words. " * 9)
    refused("the calibration text changed", moeq.quantize, model, out, **flags)


def test_a_budget_of_bits_is_not_measured_again(model, tmp_path, monkeypatch):
    flags = {"scheme": "mxfp4", "bits": 7, "calibration_tokens": 32}
    first = moeq.quantize(model, out := tmp_path / "out", **flags)
    monkeypatch.delattr("moeq.pipeline.driver.mixed_recipe")
    assert is_left_alone(moeq.quantize, model, out, **flags)
    assert len(first["schemes"]) == 2 and moeq.quantize(model, out, **flags)["schemes"] == first["schemes"]
    for change in ({"bits": 7.5}, {"bits": None}, {"scheme": "w4a16", "group_size": 32}, {"calibration_tokens": 64}):
        refused("changed", moeq.quantize, model, out, **flags | change)
