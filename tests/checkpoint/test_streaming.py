"""Commands on a source that is streamed from the stand-in Hub, beside the same commands on its folder."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import moeq
from moeq.checkpoint import free_space
from moeq.checkpoint.prefetch import Prefetcher
from moeq.checkpoint.reader import Checkpoint
from moeq.checkpoint.record import RECORD
from moeq.errors import MoeqError, RunError
from moeq.pipeline.journal import read_journals
from tests.pipeline.test_ranks import quantize_on, torchrun
from tests.support.command import run_moeq
from tests.support.faults import plant
from tests.support.models import tiny_model
from tests.support.stand_in_hub import stand_in_hub
from tests.support.stand_in_storage import stand_in_storage
from tests.support.tiny import file_bytes, tiny_checkpoint

MODEL = "maker/tiny-moe"
TOKENS = 256
SMALL_DISK_ON_RANK_1 = """
import os, shutil
from moeq.cli import main

if os.environ["RANK"] == "1":
    usage = shutil.disk_usage(".")._replace(free=2_000_000)
    shutil.disk_usage = lambda path: usage
main()
"""


@pytest.fixture
def hub(tmp_path):
    with stand_in_hub(tmp_path / "hf") as hub:
        yield hub


@pytest.fixture
def storage(hub):
    with stand_in_storage(hub) as storage:
        yield storage


@pytest.fixture(scope="module")
def whole_model(tmp_path_factory):
    """A model that transformers can run, with its experts fused."""
    tiny_model("granitemoe", folder := tmp_path_factory.mktemp("granite"), experts=4, tokenizer=True)
    return folder


def written(folder):
    """All files but the record, which names the source."""
    return {name: data for name, data in file_bytes(folder).items() if name != RECORD}


def shard_bytes(folder):
    return sum(path.stat().st_size for path in folder.rglob("*.safetensors"))


def headers_bytes(hub, storage):
    """What opening the model costs. The count of the storage host starts anew."""
    storage.requests.clear()
    moeq.inspect(MODEL)
    sent = storage.sent
    storage.requests.clear()
    return sent


@pytest.mark.parametrize("flags", [{"scheme": "fp8"}, {"scheme": "mxfp4", "target": "rocm", "tp": 2}])
def test_a_stream_gives_the_bytes_of_the_folder_in_few_requests_and_keeps_no_shard(hub, storage, tiny, tmp_path, flags):
    hub.put(MODEL, tiny)
    headers = headers_bytes(hub, storage)
    moeq.quantize(MODEL, tmp_path / "out", stream=True, **flags)
    moeq.quantize(tiny, tmp_path / "local", stream=True, **flags)
    assert written(tmp_path / "out") == written(tmp_path / "local")
    assert sum(map(len, file_bytes(hub.home).values())) < shard_bytes(tiny) / 50
    assert storage.sent == headers + Checkpoint.open(tiny).nbytes
    assert len(storage.requests) == 2 * 3  # each shard's header takes two, and all its tensors one


@pytest.mark.parametrize("flags", [{"target": "rocm", "tp": 2}, {"engine": "vllm"}])
def test_convert_streams(hub, storage, tiny, tmp_path, capsys, flags):
    moeq.quantize(tiny, source := tmp_path / "source", scheme="fp8", **flags)
    hub.put(MODEL, source)
    assert run_moeq(capsys, "convert", MODEL, "-o", tmp_path / "out", "--target", "hopper", "--stream")[0] == 0
    moeq.convert(source, tmp_path / "local", target="hopper")
    assert written(tmp_path / "out") == written(tmp_path / "local")
    assert not shard_bytes(hub.home) and len(storage.requests) == 3


@pytest.mark.parametrize(
    "flags",
    [{"scheme": "mxfp4", "method": "gptq", "dense": "fp8", "kv_cache": "fp8"}, {"scheme": "mxfp4", "bits": 6.5}],
)
def test_a_run_on_text_streams(hub, whole_model, tmp_path, flags):
    hub.put(MODEL, whole_model)
    flags |= {"calibration": "default", "calibration_tokens": TOKENS}
    moeq.quantize(MODEL, tmp_path / "out", stream=True, **flags)
    moeq.quantize(whole_model, tmp_path / "local", **flags)
    assert written(tmp_path / "out") == written(tmp_path / "local") and not shard_bytes(hub.home)


def test_ranks_each_stream_their_share(hub, storage, tiny, tmp_path):
    hub.put(MODEL, tiny)
    headers = headers_bytes(hub, storage)
    assert quantize_on(2, MODEL, "-o", tmp_path / "out", "--scheme", "fp8", "--stream")["ranks"] == 2
    moeq.quantize(tiny, tmp_path / "local", scheme="fp8")
    assert written(tmp_path / "out") == written(tmp_path / "local") and not shard_bytes(hub.home)
    assert storage.sent == 2 * headers + Checkpoint.open(tiny).nbytes


def test_all_ranks_stream_if_one_has_no_room(hub, tiny, tmp_path):
    (script := tmp_path / "small_disk.py").write_text(SMALL_DISK_ON_RANK_1)
    hub.put(MODEL, tiny)
    done = torchrun(2, script, "quantize", MODEL, "-o", tmp_path / "out", "--scheme", "fp8", "--distributed")
    assert done.returncode == 0 and "rank 1 has no room" in done.stderr, done.stderr
    assert not shard_bytes(hub.home)


@pytest.mark.parametrize("stream", [True, False])
def test_a_broken_stream_resumes_either_way(hub, storage, tiny, tmp_path, monkeypatch, stream):
    def until_the_last_layer(self, file, offset, data, read_into=Prefetcher.read_into):
        if (file, offset) == (last.file, last.start):
            raise RunError("The network is gone.")
        return read_into(self, file, offset, data)

    last = Checkpoint.open(tiny).tensors["model.layers.1.mlp.experts.0.up_proj.weight"]
    hub.put(MODEL, tiny)
    headers = headers_bytes(hub, storage)
    monkeypatch.setenv("MOEQ_THREADS", "1")
    with monkeypatch.context() as broken, pytest.raises(RunError, match="network is gone"):
        broken.setattr(Prefetcher, "read_into", until_the_last_layer)
        moeq.quantize(MODEL, tmp_path / "out", scheme="fp8", stream=True)
    assert read_journals(tmp_path / "out.moeq-partial")
    storage.requests.clear()
    moeq.quantize(MODEL, tmp_path / "out", scheme="fp8", stream=stream)
    moeq.quantize(tiny, tmp_path / "local", scheme="fp8")
    assert written(tmp_path / "out") == written(tmp_path / "local")
    if stream:
        assert storage.sent == headers + 4 * Checkpoint.open(tiny).layer(1).codec.expert_bytes


def test_a_run_survives_faults_and_fails_in_words_when_they_last(hub, storage, tiny, tmp_path):
    hub.put(MODEL, tiny)
    storage.spoil(lambda *_: None, skip=4)
    storage.spoil(lambda *_: (429, b"", {"Retry-After": "9"}))
    storage.spoil(lambda *_: storage.expire_links())
    moeq.quantize(MODEL, tmp_path / "out", scheme="fp8", stream=True)
    moeq.quantize(tiny, tmp_path / "local", scheme="fp8")
    assert written(tmp_path / "out") == written(tmp_path / "local") and 9 in hub.waits

    storage.spoil(lambda status, body, headers: (status, body[:-1], headers), times=100, skip=4)
    with pytest.raises(RunError, match=r"could not be streamed: the server sent [\d,]+ of"):
        moeq.quantize(MODEL, tmp_path / "short", scheme="fp8", stream=True)
    assert not (tmp_path / "short").exists()


def test_the_bytes_are_those_of_the_commit_whose_headers_were_read(hub, storage, tiny, tmp_path):
    hub.put(MODEL, tiny)
    streamed = Checkpoint.open(MODEL, weights=False)
    hub.put(MODEL, tiny_checkpoint(tmp_path / "pushed", shards=2, seed=1))
    storage.expire_links()
    assert all((streamed.read(name) == Checkpoint.open(tiny).read(name)).all() for name in streamed.others)


def test_cached_shards_are_read_from_the_disk_also_under_a_later_commit(hub, storage, tiny, tmp_path):
    hub.put(MODEL, tiny)
    Checkpoint.open(MODEL, weights=False).location.fetch(["model-00001-of-00002.safetensors"])
    hub.put(MODEL, file_bytes(tiny) | {"README.md": b"# Tiny"})
    storage.requests.clear()
    moeq.quantize(MODEL, tmp_path / "out", scheme="fp8", stream=True)
    moeq.quantize(tiny, tmp_path / "local", scheme="fp8")
    assert written(tmp_path / "out") == written(tmp_path / "local") | {"README.md": b"# Tiny"}
    assert len(storage.requests) == 3


def test_a_server_that_ignores_ranges_is_not_streamed_from(hub, tiny, tmp_path):
    hub.put(MODEL, tiny)
    hub.honours_ranges = False
    with pytest.raises(MoeqError, match=r"ignores byte ranges.*Leave out --stream"):
        moeq.quantize(MODEL, tmp_path / "out", scheme="fp8", stream=True)
    assert not list(tmp_path.glob("out*"))
    moeq.FusedMoE.from_checkpoint(MODEL, 1)
    assert shard_bytes(hub.home) == shard_bytes(tiny)


def test_verify_streams_its_source_and_finds_what_it_finds_in_a_download(hub, whole_model, tmp_path, capsys):
    hub.put(MODEL, whole_model)
    moeq.quantize(MODEL, out := tmp_path / "out", scheme="fp8", stream=True)
    status, printed, _ = run_moeq(capsys, "verify", out, "--tokens", TOKENS, "--stream", "--json")
    plant(damaged := shutil.copytree(out, tmp_path / "damaged"), lambda tensors: tensors["model.norm.weight"].mul_(2))
    assert "model.norm.weight should be a copy" in moeq.verify(damaged, quick=True, stream=True)["problems"][0]
    assert status == 0 and json.loads(printed)["kl"] > 0 and not shard_bytes(hub.home)
    assert json.loads(printed) == moeq.verify(out, tokens=TOKENS, stream=False)


@pytest.mark.parametrize("share", [{}, {"ep": 2, "rank": 1, "reduce_results": False}])
def test_a_layer_of_a_hub_model_costs_only_its_own_bytes(hub, storage, tiny, share):
    hub.put(MODEL, tiny)
    headers, x = headers_bytes(hub, storage), torch.randn(5, 256, generator=torch.Generator().manual_seed(0))
    streamed, local = (moeq.FusedMoE.from_checkpoint(model, 1, "cpu", **share) for model in (MODEL, tiny))
    assert torch.equal(streamed(x), local(x)) and not shard_bytes(hub.home)
    experts, router = 4 // share.get("ep", 1) * 3 * 256 * 128 * 2, 4 * 256 * 2
    assert storage.sent == headers + experts + router


class Disks:
    """Pretends that the Hub cache and the output have so many bytes free, on one file system or on two."""

    def __init__(self, hub, monkeypatch):
        self.hub, self.patch = hub, monkeypatch

    def leave(self, output, cache=None):
        def is_cache(path):
            return cache is not None and Path(path).is_relative_to(self.hub.home)

        usage = shutil.disk_usage(self.hub.home.parent)
        self.patch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=cache if is_cache(path) else output))
        if cache is not None:
            self.patch.setattr(free_space, "device_of", is_cache)


@pytest.fixture
def disks(hub, tiny, monkeypatch):
    """The source takes 2.13 MB, and its output in FP8 1.37 MB."""
    hub.put(MODEL, tiny)
    return Disks(hub, monkeypatch)


@pytest.mark.parametrize(
    ("output", "cache", "streams"),
    [(3_600_000, None, False), (3_400_000, None, True), (1_400_000, 2_200_000, False), (10**9, 2_100_000, True)],
)
def test_with_no_flag_a_source_is_streamed_if_it_would_not_fit(hub, disks, tmp_path, caplog, output, cache, streams):
    disks.leave(output, cache)
    moeq.quantize(MODEL, tmp_path / "out", scheme="fp8")
    assert (f"Streaming {MODEL}" in caplog.text) == streams == (not shard_bytes(hub.home))


def test_a_cached_source_needs_no_room(hub, disks, tmp_path, caplog):
    Checkpoint.open(MODEL)
    disks.leave(1_400_000)
    moeq.quantize(MODEL, tmp_path / "out", scheme="fp8", stream=False)
    moeq.quantize(MODEL, tmp_path / "auto", scheme="fp8")
    assert "Streaming" not in caplog.text


@pytest.mark.parametrize("dry_run", [False, True])
@pytest.mark.parametrize(
    ("output", "cache", "stream", "message"),
    [
        (3_400_000, None, False, r"for the output and 2\.13 MB for the download.*3\.40 MB free.*--stream"),
        (10**9, 2_100_000, False, r"needs 2\.13 MB for the download.*2\.10 MB free.*HF_HUB_CACHE.*--stream"),
        (1_300_000, 10**9, None, r"for the output, .*1\.30 MB free.*another -o"),
        (1_300_000, None, True, r"for the output, .*1\.30 MB free.*another -o"),
    ],
)
def test_a_run_that_does_not_fit_is_refused_first(hub, disks, tmp_path, output, cache, stream, message, dry_run):
    disks.leave(output, cache)
    with pytest.raises(MoeqError, match=message) as refusal:
        moeq.quantize(MODEL, tmp_path / "out", scheme="fp8", stream=stream, dry_run=dry_run)
    assert refusal.value.exit_code == 2 and not list(tmp_path.glob("out*")) and not shard_bytes(hub.home)


def test_the_room_for_all_of_a_budget_of_bits_is_checked_first(hub, disks, whole_model, tmp_path):
    flags = {"scheme": "mxfp4", "calibration_tokens": TOKENS, "bits": 16}
    moeq.quantize(whole_model, tmp_path / "local", **flags)
    size = sum(map(len, written(tmp_path / "local").values()))
    disks.leave(int(0.95 * size))
    with pytest.raises(MoeqError, match="for the output"):
        moeq.quantize(whole_model, tmp_path / "out", dry_run=True, **flags)
    disks.leave(int(1.05 * size))
    moeq.quantize(whole_model, tmp_path / "out", dry_run=True, **flags)


def test_verify_counts_the_room_for_the_checkpoint_and_its_source(hub, disks, tmp_path, caplog):
    moeq.quantize(MODEL, tmp_path / "out", scheme="fp8", stream=True)
    hub.put("maker/quantized", tmp_path / "out")
    disks.leave(3_400_000)
    with pytest.raises(MoeqError, match=r"download of the checkpoint and .* download of the source.*--stream"):
        moeq.verify("maker/quantized", quick=True, stream=False)
    assert not shard_bytes(hub.home)
    result = moeq.verify("maker/quantized", quick=True)
    assert result["passed"] and result["source"] == MODEL and f"Streaming {MODEL}" in caplog.text
    assert shard_bytes(hub.home) == shard_bytes(tmp_path / "out")
