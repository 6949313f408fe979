"""Reading from the Hub, with the real client and a stand-in server."""

import math
import shutil
import socket
import subprocess
import sys
import threading

import pytest
from huggingface_hub import constants, hf_hub_download, snapshot_download

import moeq
from moeq.checkpoint.hub_cache import cached_origin
from moeq.checkpoint.location import locate
from moeq.checkpoint.reader import Checkpoint
from moeq.checkpoint.record import read_record
from moeq.errors import MoeqError, RunError
from tests.support.stand_in_hub import REPO, ROUTES, stand_in_hub
from tests.support.stand_in_uploads import XET_TOKEN
from tests.support.tiny import file_bytes, tiny_checkpoint

MODEL = "maker/tiny-moe"


@pytest.fixture
def hub(tmp_path):
    with stand_in_hub(tmp_path / "hf") as hub:
        yield hub


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    return {shards: tiny_checkpoint(folder / str(shards), shards, layers=1, seed=shards) for shards in (1, 3)}


def weights(folder):
    return {name: data for name, data in file_bytes(folder).items() if name.endswith(".safetensors")}


def quantized(model, output, **flags):
    moeq.quantize(model, output, scheme="fp8", **flags)
    return weights(output)


@pytest.mark.parametrize("shards", [1, 3])
def test_inspect_and_a_dry_run_fetch_only_headers(hub, sources, tmp_path, shards):
    commit = hub.put(MODEL, file_bytes(sources[shards]) | {"pytorch_model.bin": bytes(10_000)})
    found = moeq.inspect(MODEL)
    assert found == moeq.inspect(sources[shards]) | {"model": MODEL, "revision": commit}
    assert moeq.quantize(MODEL, tmp_path / "out", scheme="fp8", dry_run=True)["source_bytes"] == found["bytes"]
    headers = sum(8 + int.from_bytes(data[:8], "little") for data in weights(sources[shards]).values())
    assert 2 * headers <= sum(request.answered for request in hub.seen("/cdn/")) <= 2 * (headers + 32 * shards)
    assert not weights(hub.home) and not list(tmp_path.glob("out*"))


def test_a_mirror_that_ignores_ranges_gives_the_same_headers(hub, sources):
    hub.put(MODEL, sources[3])
    hub.honours_ranges = False
    assert moeq.inspect(MODEL)["layers"] == moeq.inspect(sources[3])["layers"]


@pytest.mark.parametrize("shards", [1, 3])
def test_a_hub_id_gives_the_bytes_of_the_folder(hub, sources, tmp_path, shards):
    commit = hub.put(MODEL, file_bytes(sources[shards]) | {"consolidated.safetensors": b"a second copy"})
    assert quantized(MODEL, tmp_path / "out") == quantized(sources[shards], tmp_path / "local")
    record = read_record(tmp_path / "out")
    assert (record.source, record.revision) == (MODEL, commit)
    assert not hub.seen("consolidated")
    assert not any(path.is_symlink() for path in (tmp_path / "out").iterdir())


def test_revision_picks_a_tag_or_a_commit(hub, sources, tmp_path):
    old = hub.put(MODEL, sources[1], ref="release/v1")
    hub.put(MODEL, sources[3])
    expected = quantized(sources[1], tmp_path / "local")
    assert quantized(MODEL, tmp_path / "tag", revision="release/v1") == expected
    assert quantized(MODEL, tmp_path / "commit", revision=old) == expected
    assert locate(f"hf://{MODEL}@{old}").revision == old
    assert quantized(MODEL, tmp_path / "main") != expected
    assert read_record(tmp_path / "tag").revision == old


def test_weights_come_from_the_commit_whose_headers_were_read(hub, sources):
    hub.put(MODEL, sources[1])
    found = locate(MODEL)
    hub.put(MODEL, file_bytes(sources[1]) | {"model.safetensors": b"pushed meanwhile"})
    found.fetch(["model.safetensors"])
    assert weights(found.folder) == weights(sources[1])


def test_a_folder_of_the_caches_symlinks_is_a_model_with_its_own_name(hub, sources, tmp_path, monkeypatch):
    commit = hub.put(MODEL, sources[3])
    expected, snapshot = quantized(MODEL, tmp_path / "out"), locate(MODEL).folder
    assert all(path.is_symlink() for path in snapshot.iterdir())
    assert cached_origin(str(snapshot)) == (MODEL, commit)
    monkeypatch.chdir(tmp_path)
    moeq.quantize(snapshot, scheme="fp8")
    assert weights(tmp_path / "tiny-moe-fp8-channel") == expected


@pytest.mark.parametrize("offline", [False, True])
def test_a_cached_model_needs_no_hub(hub, sources, tmp_path, caplog, offline):
    hub.put(MODEL, sources[3])
    expected = quantized(MODEL, tmp_path / "out")
    hub.aim_client(hub.refusing_url)
    hub.patch.setattr(constants, "HF_HUB_OFFLINE", offline)
    assert quantized(MODEL, tmp_path / "again") == expected
    assert ("Using the cached copy" in caplog.text) != offline
    assert not hub.waits


@pytest.mark.parametrize("typed", [f" {MODEL}/", f"hf://{MODEL}", f"https://huggingface.co/{MODEL}/tree/main"])
def test_ids_as_people_paste_them(hub, sources, typed):
    hub.put(MODEL, sources[1], private=True)
    assert locate(typed).model == MODEL


@pytest.mark.parametrize(
    ("route", "wait"),  # the client adds a second to what it is asked for
    [(f"GET /api/models/{MODEL}$", 8), ("/tree/", 8), ("HEAD .*safetensors", 7), ("GET /cdn/", 7)],
)
def test_a_busy_hub_is_waited_for(hub, sources, route, wait):
    hub.put(MODEL, sources[1])
    hub.fail(route, 429, headers={"Retry-After": "7"})
    hub.fail(route, 503)
    assert moeq.inspect(MODEL)["shards"] == 1
    assert hub.waits == [wait, 2]


def test_a_failed_download_is_a_failed_run_that_resumes(hub, sources, tmp_path):
    hub.put(MODEL, sources[3])
    hub.fail("HEAD .*resolve.*00002-of", 500, "disk on fire", times=math.inf, skip=1)  # the first is for its header
    with pytest.raises(RunError, match=f"weights of {MODEL} could not be downloaded.*disk on fire"):
        quantized(MODEL, tmp_path / "out")
    hub.faults.clear()
    hub.requests.clear()
    assert quantized(MODEL, tmp_path / "out") == quantized(sources[3], tmp_path / "local")
    assert not hub.seen("00001-of")


def refused(hub, tmp_path, message, model=MODEL, **flags):
    with pytest.raises(MoeqError, match=message) as caught:
        moeq.quantize(model, tmp_path / "out", scheme="fp8", **flags)
    assert caught.value.exit_code == 2
    assert not hub.waits and not list(tmp_path.glob("out*"))


def test_a_wrong_id_or_revision(hub, sources, tmp_path):
    hub.put(MODEL, sources[1])
    refused(hub, tmp_path, "maker/typo is not a folder.*Repository not found.*spelling", "maker/typo")
    refused(hub, tmp_path, "neither a folder nor a Hub id", "maker/bad--name")
    refused(hub, tmp_path, "Invalid rev id: v9. Give a branch", revision="v9")
    for typed in ("tiny-moe", f"/{MODEL}", f"./{MODEL}", f"{MODEL}/fp8", f"hf://datasets/{MODEL}"):
        refused(hub, tmp_path, "neither a folder nor a Hub id", typed)
    refused(hub, tmp_path, "name is empty", "")


def test_a_gated_or_private_id(hub, sources, tmp_path):
    hub.put(MODEL, sources[1], gated=True)
    refused(hub, tmp_path, f"{MODEL} is gated")
    hub.put("maker/secret", sources[1], private=True)
    hub.patch.delenv("HF_TOKEN")
    refused(hub, tmp_path, "for a private model, run `hf auth login`", "maker/secret")


def test_an_unreachable_hub(hub, tmp_path):
    hub.aim_client(hub.refusing_url)
    refused(hub, tmp_path, f"{MODEL} is not a folder, and it could not be fetched.*refused")
    hub.patch.setattr(constants, "HF_HUB_OFFLINE", True)
    refused(hub, tmp_path, "offline mode is enabled")


def test_a_hub_that_never_answers(hub, tmp_path, monkeypatch):
    monkeypatch.setattr("moeq.checkpoint.hub.FIRST_CONTACT_SECONDS", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        hub.aim_client(f"http://127.0.0.1:{silent.getsockname()[1]}")
        refused(hub, tmp_path, "timed out")


def test_broken_repositories_are_refused_from_their_headers(hub, sources, tmp_path):
    files, shard = file_bytes(sources[3]), "model-00002-of-00003.safetensors"
    cases = {
        "only model.gguf": {"model.gguf": b"GGUF", "config.json": files["config.json"]},
        f"lacks {shard}": {name: data for name, data in files.items() if name != shard},
        f"{shard} is truncated: [0-9,]+ bytes": files | {shard: files[shard][:-1]},
        f"{shard} is truncated: it ends inside": files | {shard: b""},
        f"{shard} is a Git LFS pointer": files | {shard: b"version https://git-lfs.github.com/spec/v1\n"},
    }
    for message, broken in cases.items():
        hub.put(MODEL, broken)
        refused(hub, tmp_path, message)
        assert not weights(hub.home)
        shutil.rmtree(hub.home, ignore_errors=True)


def test_the_command_exits_with_2_and_no_traceback(hub, tmp_path):
    command = [sys.executable, "-m", "moeq", "quantize", MODEL, "--scheme", "fp8", "-o", tmp_path / "out"]
    environment = hub.environment() | {"HF_ENDPOINT": hub.refusing_url}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert MODEL in done.stderr and not list(tmp_path.glob("out*"))


SMALL_FILES = {"tokenizer.json": b"{}", "tokenizer_config.json": b"{ }", "LICENSE": b"Apache", "README.md": b"# Tiny"}


def cache_only(hub, source, names, listed):
    """Fills the cache as a user would, and goes offline. Only `snapshot_download` keeps the list of files."""
    hub.put(MODEL, file_bytes(source) | SMALL_FILES)
    if listed:
        snapshot_download(MODEL, allow_patterns=names)
    else:
        for name in names:
            hf_hub_download(MODEL, name)
    hub.patch.setattr(constants, "HF_HUB_OFFLINE", True)


@pytest.mark.parametrize("listed", [False, True])
def test_a_cache_without_the_tokenizer_gives_layers_but_no_output(hub, sources, tmp_path, listed):
    cache_only(hub, sources[3], list(file_bytes(sources[3])), listed)
    refused(hub, tmp_path, f"cached copy of {MODEL} lacks .*tokenizer.*access to the Hub")
    assert Checkpoint.open(MODEL).tensors == Checkpoint.open(sources[3]).tensors


@pytest.mark.parametrize(("listed", "warning"), [(False, "may lack files"), (True, "lacks LICENSE, README.md")])
def test_a_cache_with_the_weights_and_the_tokenizer_is_used(hub, sources, tmp_path, caplog, listed, warning):
    cache_only(hub, sources[3], [*file_bytes(sources[3]), "tokenizer.json", "tokenizer_config.json"], listed)
    assert quantized(MODEL, tmp_path / "out") == quantized(sources[3], tmp_path / "local")
    assert (tmp_path / "out" / "tokenizer.json").exists() and warning in caplog.text


@pytest.mark.parametrize("listed", [False, True])
def test_a_cache_that_lacks_a_shard_is_refused(hub, sources, tmp_path, listed):
    shard = "model-00002-of-00003.safetensors"
    cache_only(hub, sources[3], [name for name in file_bytes(sources[3]) | SMALL_FILES if name != shard], listed)
    refused(hub, tmp_path, f"cached copy of {MODEL} lacks {shard}")


def test_a_listing_that_stalls_is_given_up(hub, sources, tmp_path, monkeypatch):
    hub.put(MODEL, sources[1])
    monkeypatch.setattr("moeq.checkpoint.hub.SILENCE_SECONDS", 0.1)
    over = threading.Event()
    hub.on_request = lambda request: "/tree/" in request.path and over.wait(5)
    try:
        with pytest.raises(MoeqError, match="timed out"):
            locate(MODEL)
    finally:
        over.set()


@pytest.mark.parametrize(("file", "status", "code"), [("model.safetensors", 403, 1), ("tokenizer.json", 404, 2)])
def test_a_refused_xet_download_is_a_message(hub, sources, tmp_path, monkeypatch, file, status, code):
    def resolve(hub, request, repo_id, revision, path):
        answer = hub.resolve(request, repo_id, revision, path)
        if path == file and request.method == "HEAD":
            route = f"{hub.url}/api/models/{repo_id}/xet-read-token/{revision}"
            size = str(len(hub.repos[repo_id].files[path]))
            xet = {"X-Xet-Hash": "ab" * 32, "X-Xet-Refresh-Route": route, "X-Linked-Size": size}
            return 200, b"", answer[2] | xet
        return answer

    def read_token(hub, request, repo_id):
        headers = {"X-Xet-Cas-Url": hub.url, "X-Xet-Access-Token": XET_TOKEN, "X-Xet-Token-Expiration": str(2**32)}
        return 200, {"casUrl": hub.url, "accessToken": XET_TOKEN, "exp": 2**32}, headers

    monkeypatch.setitem(ROUTES, next(pattern for pattern in ROUTES if "/resolve/" in pattern), resolve)
    monkeypatch.setitem(ROUTES, rf"GET /api/models/{REPO}/xet-read-token/.+", read_token)
    hub.put(MODEL, file_bytes(sources[1]) | SMALL_FILES)
    hub.fail("/reconstructions?/", status, times=math.inf)
    command = [sys.executable, "-m", "moeq", "quantize", MODEL, "--scheme", "fp8", "-o", tmp_path / "out"]
    done = subprocess.run(command, env=hub.environment(xet=True), capture_output=True, text=True, timeout=60)
    assert hub.seen("/reconstructions?/") and "Traceback" not in done.stderr, done.stderr
    assert done.returncode == code and str(status) in done.stderr.rpartition("Error: ")[2]
