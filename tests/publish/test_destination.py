"""Who can see an upload, and what it may replace."""

import shutil

import pytest
from huggingface_hub import ModelCard

import moeq
from moeq.checkpoint.accuracy import Checks
from moeq.checkpoint.record import ACCURACY
from moeq.errors import MoeqError, RunError
from tests.support.models import tiny_model
from tests.support.tiny import file_bytes
from tests.support.uploads import REPO, SOURCE, WRITES, everything_sent, verified, weights, write

GATE = "extra_gated_prompt: Agree first\nextra_gated_fields:\n  Company: text\nextra_gated_eu_disallowed: true"


@pytest.fixture
def from_the_hub(hub, source, tmp_path):
    """Quantized from SOURCE, whose card has a gate's fields."""
    hub.put(SOURCE, file_bytes(source) | {"README.md": f"---\n{GATE}\n---\n".encode(), "notes.txt": b"The maker's"})
    moeq.quantize(SOURCE, tmp_path / "out", scheme="fp8")
    hub.requests.clear()
    return tmp_path / "out"


def restrict(hub, access):
    if access == "deleted":
        del hub.repos[SOURCE]
    elif access != "public":
        setattr(hub.repos[SOURCE], access, True)


def commit_by_hand(hub, files):
    hub.put(REPO, hub.repos[REPO].files | files)


@pytest.mark.parametrize("access", ["public", "gated", "private", "deleted"])
def test_a_new_repository_is_public_only_for_a_public_source(hub, from_the_hub, access):
    restrict(hub, access)
    planned, done = moeq.upload(from_the_hub, REPO, dry_run=True), moeq.upload(from_the_hub, REPO)
    assert planned["private"] == done["private"] == hub.repos[REPO].private == (access != "public")


def test_a_local_source_is_private_unless_the_user_says_otherwise(hub, checkpoint):
    assert moeq.upload(checkpoint, REPO)["private"] and hub.repos[REPO].private
    assert not moeq.upload(checkpoint, "me/open", public=True)["private"] and not hub.repos["me/open"].private


def test_a_private_copy_of_a_public_source_stays_private(hub, from_the_hub):
    assert moeq.upload(from_the_hub, REPO, private=True)["private"] and moeq.upload(from_the_hub, REPO)["private"]
    assert moeq.upload(REPO, "team/copy")["private"] and hub.repos["team/copy"].private


def test_the_gates_fields_are_carried(hub, from_the_hub, caplog):
    restrict(hub, "gated")
    data = ModelCard(moeq.upload(from_the_hub, REPO, public=True)["card"]).data
    assert (data.extra_gated_prompt, data.extra_gated_fields) == ("Agree first", {"Company": "text"})
    assert data.extra_gated_eu_disallowed is True and data.base_model == SOURCE and "turn it on" in caplog.text


def test_a_public_upload_tells_nothing_of_a_private_source(hub, from_the_hub):
    restrict(hub, "private")
    assert "notes.txt" in moeq.upload(from_the_hub, "me/closed")["files"]
    assert moeq.upload(from_the_hub, REPO, public=True)["held_back"] == ["notes.txt"]
    assert not any(SOURCE.encode() in data for data in hub.repos[REPO].files.values())


def test_a_public_repository_takes_a_restricted_model_only_once_asked(hub, from_the_hub, checkpoint, tmp_path):
    restrict(hub, "gated")
    hub.put(REPO, {})
    with pytest.raises(MoeqError, match=r"is public and does not hold this model.*gated.*--public"):
        moeq.upload(from_the_hub, REPO)
    assert not hub.seen(WRITES)
    moeq.upload(from_the_hub, REPO, public=True)

    moeq.convert(from_the_hub, tmp_path / "converted", format="compressed-tensors")
    assert not moeq.upload(tmp_path / "converted", REPO)["private"]
    with pytest.raises(MoeqError, match="does not hold this model"):
        moeq.upload(checkpoint, REPO, overwrite=True)


def test_two_local_models_are_not_taken_for_one(hub, checkpoint, source, tmp_path):
    moeq.upload(checkpoint, REPO, public=True)
    moeq.upload(checkpoint, REPO)
    moeq.quantize(source, tmp_path / "other", scheme="w8a16")
    with pytest.raises(MoeqError, match="does not hold this model"):
        moeq.upload(tmp_path / "other", REPO)


@pytest.mark.parametrize("flags", [{}, {"private": True}])
@pytest.mark.parametrize("when", ["before", "/create", "/lfs/"])
def test_a_private_model_never_reaches_a_public_repository(hub, checkpoint, when, flags):
    def make_public(request):
        if when in request.path:
            hub.put(REPO, {})
            hub.repos[REPO].private = False

    hub.on_request = make_public
    if when == "before":
        hub.put(REPO, {})
    with pytest.raises(MoeqError, match="is public"):
        moeq.upload(checkpoint, REPO, **flags)
    assert not hub.seen("/commit/") and not hub.repos[REPO].files


def test_public_does_not_open_a_private_repository(hub, checkpoint):
    hub.put(REPO, {}, private=True)
    with pytest.raises(MoeqError, match="is private, and --public"):
        moeq.upload(checkpoint, REPO, public=True)
    with pytest.raises(MoeqError, match="contradict"):
        moeq.upload(checkpoint, REPO, public=True, private=True)
    assert not hub.seen(WRITES)


@pytest.mark.parametrize("dry_run", [False, True])
def test_the_source_is_not_replaced_by_its_quantized_copy(hub, source, tmp_path, dry_run):
    hub.put(REPO, source)
    moeq.quantize(REPO, tmp_path / "out", scheme="fp8", max_shard_size="300kB")
    with pytest.raises(MoeqError, match=r"would lose README\.md, config\.json, model\.safetensors, which.*--overwrite"):
        moeq.upload(tmp_path / "out", REPO, dry_run=dry_run)
    assert not hub.seen(WRITES)


@pytest.mark.parametrize("name", ["README.md", "tokenizer_config.json", "model-00001-of-00003.safetensors"])
def test_a_file_that_someone_has_changed_is_replaced_only_deliberately(hub, checkpoint, name):
    moeq.upload(checkpoint, REPO)
    uploaded = hub.repos[REPO].files
    commit_by_hand(hub, {name: uploaded[name] + b"\n"})
    with pytest.raises(MoeqError, match=f"would lose {name}, changed since"):
        moeq.upload(checkpoint, REPO, force=True)
    assert moeq.upload(checkpoint, REPO, overwrite=True)["overwritten"] == [name]
    assert hub.repos[REPO].files == uploaded


@pytest.mark.parametrize(
    ("when", "error", "message"), [("/lfs/", MoeqError, "would lose"), ("/commit/", RunError, "412")]
)
def test_a_card_that_is_edited_during_the_upload_is_kept(hub, checkpoint, when, error, message):
    hub.on_request = lambda request: when in request.path and commit_by_hand(hub, {"README.md": b"Mine"})
    with pytest.raises(error, match=message):
        moeq.upload(checkpoint, REPO)
    assert hub.repos[REPO].files["README.md"] == b"Mine"


@pytest.mark.parametrize("record", [b"", b"[]", b'{"sha256": 1}', b"\xff"])
def test_a_record_that_is_not_moeqs_vouches_for_nothing(hub, checkpoint, record):
    hub.put(REPO, {"moeq.json": record}, private=True)
    with pytest.raises(MoeqError, match=r"would lose moeq\.json"):
        moeq.upload(checkpoint, REPO)


def test_the_earlier_models_files_go_and_nothing_else(hub, source, checkpoint, tmp_path):
    others = ["notes.md", "adapter_model.safetensors", "model-extra.safetensors", "old/model.safetensors", "model.gguf"]
    others = dict.fromkeys([*others, ".gitattributes"], b"mine")
    hub.put(REPO, others, private=True)
    write(checkpoint, {".gitattributes": "the source's", "chat_template.jinja": "{{ old }}", "plot.png": "a plot"})
    verified(checkpoint)
    moeq.upload(checkpoint, REPO, include=["plot.png"])

    moeq.quantize(source, tmp_path / "single", scheme="w8a16")
    deleted = moeq.upload(tmp_path / "single", REPO)["deleted"]
    assert deleted == sorted([*weights(file_bytes(checkpoint)), "chat_template.jinja", ACCURACY])
    files = hub.repos[REPO].files
    assert files.keys() == {*others, "plot.png", *file_bytes(tmp_path / "single")} and others.items() <= files.items()
    assert moeq.verify(REPO, against=source, quick=True)["passed"]


def test_another_formats_config_is_not_left_beside_the_new_weights(hub, checkpoint):
    hub.put(REPO, {"hf_quant_config.json": b"{}"}, private=True)
    with pytest.raises(MoeqError, match=r"would lose hf_quant_config\.json"):
        moeq.upload(checkpoint, REPO)
    assert moeq.upload(checkpoint, REPO, overwrite=True)["deleted"] == ["hf_quant_config.json"]


def test_a_failed_checkpoint_replaces_a_release_only_by_force(hub, checkpoint):
    moeq.upload(checkpoint, REPO)
    verified(checkpoint, failure=Checks(whole_model=True, max_kl=0.01))
    hub.requests.clear()
    with pytest.raises(MoeqError, match=r"failed `moeq verify --max-kl 0\.01`.*--force"):
        moeq.upload(checkpoint, REPO, overwrite=True)
    assert not hub.requests
    moeq.upload(checkpoint, REPO, force=True)
    assert b"It failed" in everything_sent(hub) and b'"passed": false' in hub.repos[REPO].files[ACCURACY]


@pytest.mark.parametrize("name", ["standard", "kernel-ready"])
def test_a_released_checkpoint_is_uploaded_whole(hub, request, tmp_path, name):
    folder = shutil.copytree(request.config.rootpath / "tests/data/v1" / name, tmp_path / name)
    assert moeq.upload(folder, REPO)["files"] == sorted([*file_bytes(folder), "README.md"])
    assert moeq.verify(REPO, quick=True)["passed"]


def test_the_folders_of_an_earlier_uploads_ranks_go(hub, tmp_path):
    sizes = {"hidden": 128, "intermediate": 256, "experts": 4, "moe_k": 2, "tokenizer": True}
    tiny_model("ernie4_5_moe", source := tmp_path / "source", **sizes, tie_word_embeddings=False)
    flags = {"scheme": "w4a8-fp8"}
    for tp in (2, 1):
        moeq.quantize(source, out := tmp_path / str(tp), engine="fastdeploy", tp=tp, **flags)
        assert (out / "rank1").is_dir() == (tp == 2)
        moeq.upload(out, REPO)
        assert weights(hub.repos[REPO].files) == weights(file_bytes(out))
