"""The transfer, with the real client and a stand-in server."""

import json
import math
import subprocess
import sys
import threading
import traceback

import pytest

import moeq
from moeq.checkpoint.location import locate
from moeq.checkpoint.record import SMOOTHING, read_record
from moeq.errors import MoeqError, RunError
from moeq.publish import transfer
from moeq.publish import upload as upload_module
from tests.support.models import tiny_model
from tests.support.stand_in_hub import TOKEN
from tests.support.stand_in_uploads import ATTRIBUTES, XET_TOKEN
from tests.support.tiny import file_bytes
from tests.support.uploads import REPO, WRITES, weights

ROUTES = ["whoami", f"GET /api/models/{REPO}$", "validate-yaml", "/repos/create", "auth-check", "/preupload/"]
ROUTES += ["objects/batch", "PUT /lfs/", "/tree/", "/commit/"]


def arrived(hub, checkpoint):
    return weights(hub.repos[REPO].files) == weights(file_bytes(checkpoint))


@pytest.fixture
def checksummed(monkeypatch):
    """Notes each run of the long check, which reads every shard."""
    calls, check = [], upload_module.damaged_shards
    monkeypatch.setattr(upload_module, "damaged_shards", lambda *given: calls.append(given) or check(*given))
    return calls


def test_what_is_downloaded_again_verifies(hub, checkpoint, source):
    before = file_bytes(checkpoint), [path.stat().st_mtime_ns for path in (checkpoint, *checkpoint.iterdir())]
    result = moeq.upload(checkpoint, REPO)
    assert before == (file_bytes(checkpoint), [path.stat().st_mtime_ns for path in (checkpoint, *checkpoint.iterdir())])
    sent = dict(hub.repos[REPO].files)
    assert sent.pop(".gitattributes") == ATTRIBUTES
    assert arrived(hub, checkpoint) and len(weights(sent)) == 4 and sent.keys() == before[0].keys()
    assert json.loads(json.dumps(result)) == {
        "repo": REPO,
        "url": f"{hub.url}/{REPO}",
        "revision": "main",
        "tag": None,
        "create_pr": False,
        "pull_request": None,
        "private": True,
        "visibility_reason": "the source is a local folder",
        "commit": hub.repos[REPO].refs["main"],
        "files": sorted(sent),
        "bytes": sum(map(len, sent.values())),
        "held_back": [],
        "deleted": [],
        "overwritten": [],
        "dry_run": False,
        "card": sent["README.md"].decode(),
    }
    assert len(hub.seen("/commit/")) == 1

    alone = moeq.verify(REPO, quick=True)
    assert alone["passed"] and alone["source"] is None
    compared = moeq.verify(REPO, against=source, quick=True)
    assert compared["passed"] and compared["layers"]
    shard = min(weights(sent))
    hub.put(REPO, sent | {shard: sent[shard][:-1] + bytes([sent[shard][-1] ^ 1])})
    assert not moeq.verify(REPO, quick=True)["passed"]


def test_a_smoothed_checkpoint_goes_with_its_transforms_and_counts(hub, tmp_path):
    tiny_model("qwen3_moe", source := tmp_path / "source", tokenizer=True)
    moeq.quantize(
        source, out := tmp_path / "out", scheme="w8a8", smooth=True, calibration="default", calibration_tokens=256
    )
    moeq.upload(out, REPO)
    published, own = read_record(locate(REPO).folder), read_record(out)
    assert (published.smoothing, published.expert_counts) == (own.smoothing, own.expert_counts)
    assert hub.repos[REPO].files[SMOOTHING] == (out / SMOOTHING).read_bytes()
    assert moeq.verify(REPO, against=source, quick=True)["passed"]
    flip_a_bit(out / SMOOTHING)
    with pytest.raises(MoeqError, match=f"{SMOOTHING} has changed"):
        moeq.upload(out, REPO)


def test_a_second_upload_sends_nothing(hub, checkpoint):
    first = moeq.upload(checkpoint, REPO)
    hub.requests.clear()
    second = moeq.upload(checkpoint, f"https://huggingface.co/{REPO}")
    assert second == first | {"visibility_reason": "the repository already is"}
    assert not hub.seen("PUT|/commit/")


def test_a_checkpoint_on_the_hub_can_be_uploaded(hub, checkpoint):
    hub.put("maker/quantized", checkpoint)
    moeq.upload("maker/quantized", REPO)
    assert arrived(hub, checkpoint)


def test_a_file_that_the_hub_ignores_is_an_error(hub, checkpoint):
    hub.put(REPO, {".gitignore": b"tokenizer*"}, private=True)
    with pytest.raises(RunError, match=r"did not take tokenizer_config\.json"):
        moeq.upload(checkpoint, REPO)


def test_a_dry_run_tells_what_the_upload_does(hub, checkpoint):
    assert moeq.upload(checkpoint, "nobody/new", dry_run=True)["dry_run"]
    hub.put(REPO, {"model.safetensors": b"old"}, private=True)
    planned = moeq.upload(checkpoint, REPO, overwrite=True, dry_run=True)
    assert not hub.seen(WRITES) and planned["deleted"] == planned["overwritten"] == ["model.safetensors"]
    assert planned == moeq.upload(checkpoint, REPO, overwrite=True) | {"dry_run": True, "commit": None}


def test_without_a_token_the_hub_is_not_asked(hub, checkpoint, caplog):
    hub.patch.delenv("HF_TOKEN")
    assert moeq.upload(checkpoint, REPO, dry_run=True)["card"] and "were not checked" in caplog.text
    with pytest.raises(MoeqError, match="hf auth login"):
        moeq.upload(checkpoint, REPO)
    assert not hub.requests


def flip_a_bit(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


@pytest.mark.parametrize("dry_run", [False, True])
@pytest.mark.parametrize(
    ("file", "harm", "message"),
    [
        ("model-00002-*", flip_a_bit, "model-00002-of-00003.safetensors has changed"),
        ("model-00002-*", lambda path: path.write_bytes(path.read_bytes()[:-1]), "00003.safetensors is truncated"),
        ("model-00003-*", lambda path: path.unlink(), "00003.safetensors is missing"),
        ("*index.json", lambda path: path.unlink(), "no model.safetensors.index.json"),
        ("moeq.json", lambda path: path.unlink(), "has no moeq.json"),
    ],
)
def test_a_damaged_checkpoint_leaves_no_repository(hub, checkpoint, file, harm, message, dry_run):
    harm(next(checkpoint.glob(file)))
    with pytest.raises(MoeqError, match=message) as caught:
        moeq.upload(checkpoint, REPO, dry_run=dry_run)
    assert caught.value.exit_code == 2 and not hub.seen(WRITES)


@pytest.mark.parametrize("typed", ["runs/a", "runs/a.moeq-partial", "runs/a.moeq-partial/out"])
def test_an_unfinished_run_is_refused(hub, checkpoint, tmp_path, monkeypatch, typed):
    (tmp_path / "runs/a.moeq-partial").mkdir(parents=True)
    checkpoint.rename(tmp_path / "runs/a.moeq-partial/out")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(MoeqError, match="unfinished run"):
        moeq.upload(typed, REPO)
    assert not hub.requests


def test_shards_that_change_meanwhile_are_not_committed(hub, checkpoint):
    shard = next(checkpoint.glob("model-00001-*"))
    hub.on_request = lambda request: request.path.endswith("/create") and flip_a_bit(shard)
    with pytest.raises(RunError, match="changed during the upload"):
        moeq.upload(checkpoint, REPO)
    assert not hub.seen("/commit/")


@pytest.mark.parametrize("repo", ["tiny", "", "/home/me/model", "me/a b", "me/a--b", "a/b/c", TOKEN])
def test_a_bad_repository_name(hub, checkpoint, repo):
    with pytest.raises(MoeqError, match=r"owner/name") as caught:
        moeq.upload(checkpoint, repo)
    assert not hub.requests and TOKEN not in str(caught.value)


@pytest.mark.parametrize(
    ("token", "role", "repo", "exists", "message"),
    [
        ("hf_expired", "write", REPO, False, "401: Invalid credentials"),
        (TOKEN, "read", REPO, False, "403: You don't have the rights to create"),
        (TOKEN, "read", REPO, True, "403: You have read access but not"),
        (TOKEN, "write", "others/model", False, "403: You don't have the rights to create"),
        (TOKEN, "write", "others/model", True, "403: You have read access but not"),
    ],
    ids=["expired", "reader-new", "reader-existing", "foreign-new", "foreign-existing"],
)
def test_access_is_checked_before_any_long_work(hub, checkpoint, checksummed, token, role, repo, exists, message):
    hub.patch.setenv("HF_TOKEN", token)
    hub.role = role
    if exists:
        hub.put(repo, {})
    with pytest.raises(MoeqError, match=message) as caught:
        moeq.upload(checkpoint, repo)
    assert caught.value.exit_code == 2 and not checksummed and not hub.waits


def test_a_fine_grained_token_is_tried_before_any_long_work(hub, checkpoint, checksummed):
    hub.role = "fineGrained"
    hub.fail("/repos/create", 403, "Outside the token's scopes")
    with pytest.raises(MoeqError, match="403: Outside the token's scopes"):
        moeq.upload(checkpoint, REPO)
    assert not checksummed
    moeq.upload(checkpoint, REPO)
    assert arrived(hub, checkpoint)


def test_a_server_without_the_access_routes_still_takes_it(hub, checkpoint):
    hub.fail("whoami|auth-check", 404, times=math.inf)
    moeq.upload(checkpoint, REPO)
    assert arrived(hub, checkpoint)


def test_a_card_that_the_hub_rejects_is_found_before_any_long_work(hub, checkpoint, checksummed):
    (checkpoint / "README.md").write_text("---\nlicense: My Own\n---\n")
    with pytest.raises(MoeqError, match=r"README\.md.*license.* must be one of"):
        moeq.upload(checkpoint, REPO)
    assert not checksummed and not hub.seen(WRITES)


def test_an_unreachable_hub_is_refused_at_once(hub, checkpoint, checksummed):
    hub.aim_client(hub.refusing_url)
    with pytest.raises(MoeqError, match="refused") as caught:
        moeq.upload(checkpoint, REPO)
    assert caught.value.exit_code == 2 and not checksummed and not hub.waits


@pytest.mark.parametrize("route", ROUTES)
def test_429_and_5xx_are_retried_everywhere(hub, checkpoint, route):
    if route == "auth-check":
        hub.put(REPO, {}, private=True)
    hub.fail(route, 429, headers={"Retry-After": "40"})
    hub.fail(route, 502, b"<html>Bad gateway</html>")
    moeq.upload(checkpoint, REPO)
    assert arrived(hub, checkpoint) and not any(fault.times for fault in hub.faults) and max(hub.waits) >= 40


@pytest.mark.parametrize(("remaining", "waits"), [(0, [240]), (7, [1])])
def test_a_commit_waits_until_the_hubs_rate_limit_resets(hub, checkpoint, remaining, waits):
    hub.fail("/commit/", 429, headers={"RateLimit": f'"api";r={remaining};t=240'})
    moeq.upload(checkpoint, REPO)
    assert arrived(hub, checkpoint) and hub.waits == waits


def test_lost_connections_and_an_error_page_for_the_commits_card_check_are_retried(hub, checkpoint):
    hub.fail("validate-yaml", 503, b"<html>Down</html>", skip=1)
    for route in set(ROUTES) - {"auth-check"}:
        hub.fail(route, None)
    moeq.upload(checkpoint, REPO)
    assert arrived(hub, checkpoint) and not any(fault.times for fault in hub.faults)


def test_requests_that_took_effect_but_timed_out(hub, checkpoint):
    hub.fail("/repos/create", 504, applied=True)
    moeq.upload(checkpoint, REPO, private=True)
    hub.put(REPO, {"model.safetensors": b"old"})
    hub.fail("/commit/", 504, applied=True)
    assert moeq.upload(checkpoint, REPO, overwrite=True)["deleted"] == ["model.safetensors"]
    assert arrived(hub, checkpoint) and hub.waits == [1, 1]


@pytest.mark.parametrize("status", [401, 403])
@pytest.mark.parametrize("route", [route for route in ROUTES if "GET" not in route])
def test_401_and_403_stop_it_with_the_servers_message_and_no_token(hub, checkpoint, route, status, caplog, capfd):
    if route == "auth-check":
        hub.put(REPO, {}, private=True)
    hub.fail(route, status, f"Storage quota reached for {TOKEN}", times=math.inf)
    with pytest.raises(MoeqError, match=f"HTTP {status}: Storage quota reached") as caught:
        moeq.upload(checkpoint, REPO)
    assert not hub.waits and not any(weights(repo.files) for repo in hub.repos.values())
    shown = [*traceback.format_exception(caught.value), caplog.text, *capfd.readouterr()]
    assert not any(TOKEN in text or "stand-in-signature" in text for text in shown)


@pytest.mark.parametrize("route", ["objects/batch", "/commit/"])
def test_a_403_after_access_was_granted_points_to_the_quota_and_not_the_token(hub, checkpoint, route):
    hub.fail(route, 403, "Private repository storage limit reached")
    with pytest.raises(RunError, match=r"storage limit reached.*storage quota.*100 GB") as caught:
        moeq.upload(checkpoint, REPO)
    assert "Use a token" not in str(caught.value)


def test_a_private_upload_past_the_free_quota_is_told_beforehand(hub, checkpoint, monkeypatch, caplog):
    monkeypatch.setattr(upload_module, "FREE_PRIVATE_BYTES", 1000)
    moeq.upload(checkpoint, REPO, public=True, dry_run=True)
    assert "private storage" not in caplog.text
    moeq.upload(checkpoint, REPO, dry_run=True)
    assert "private storage" in caplog.text


@pytest.mark.parametrize("commits_that_succeed", [1, 2, 3, math.inf])
def test_many_files_go_in_small_commits_of_which_only_the_last_loads(
    hub, checkpoint, source, tmp_path, monkeypatch, commits_that_succeed
):
    moeq.quantize(source, tmp_path / "earlier", scheme="w8a8", max_shard_size="300kB")
    moeq.upload(tmp_path / "earlier", REPO)
    known = set(hub.repos[REPO].commits)
    hub.requests.clear()
    monkeypatch.setattr(transfer, "FILES_PER_COMMIT", 2)
    if commits_that_succeed < math.inf:
        hub.fail("/commit/", 400, skip=commits_that_succeed)
        with pytest.raises(RunError, match="same command"):
            moeq.upload(checkpoint, REPO)
    moeq.upload(checkpoint, REPO)

    *partial, whole = (files for commit, files in hub.repos[REPO].commits.items() if commit not in known)
    assert partial and arrived(hub, checkpoint) and whole.keys() == {".gitattributes", *file_bytes(checkpoint)}
    for files in partial:
        assert "config.json" not in files and weights(files).items() <= whole.items()
    for request in hub.seen("/commit/"):
        keys = [json.loads(line)["key"] for line in request.body.splitlines()]
        assert keys.count("file") + keys.count("lfsFile") <= 2


def test_a_token_that_is_no_valid_header_is_not_shown(hub, checkpoint):
    hub.patch.setenv("HF_TOKEN", "secret\x0bsecret\x7f")
    with pytest.raises(MoeqError) as caught:
        moeq.upload(checkpoint, REPO)
    assert "secret" not in str(caught.value)


def test_an_outage_leaves_the_repository_as_it_was_and_the_next_run_resumes(hub, checkpoint, monkeypatch):
    monkeypatch.setattr(transfer, "BATCH_BYTES", 1)
    hub.put(REPO, {"notes.md": b"old"}, private=True)
    hub.fail("PUT /lfs/", 503, "Slow down", times=math.inf, skip=2)
    with pytest.raises(RunError, match=r"model-00003-of-00003\.safetensors .* 503: Slow down.*same command"):
        moeq.upload(checkpoint, REPO)
    assert hub.repos[REPO].files == {"notes.md": b"old"}
    hub.faults.clear()
    hub.requests.clear()
    moeq.upload(checkpoint, REPO)
    assert arrived(hub, checkpoint) and len(hub.seen("PUT /lfs/")) == 1


def start(hub, checkpoint):
    """hf_xet reads its settings once, so the Xet path runs as the command."""
    command = [sys.executable, "-m", "moeq", "upload", checkpoint, REPO, "--json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    environment = hub.environment(xet=True)
    del environment["HF_XET_CLIENT_RETRY_MAX_ATTEMPTS"]  # the retries under test are the client's own
    return subprocess.Popen(command, env=environment, text=True, **pipes)


def test_xet_survives_a_kill_and_faults_and_its_result_verifies(hub, checkpoint, source):
    hub.fail("xet-write-token", 503, times=3)
    hub.fail("/v1/xorbs/", 500, times=3)
    hub.fail("POST (/v1)?/shards", 429, times=3)
    hub.fail("/commit/", None)
    committing = threading.Event()
    hub.on_request = lambda request: "/commit/" in request.path and (committing.set(), first.kill())
    first = start(hub, checkpoint)
    assert first.communicate(timeout=100) and committing.is_set()
    assert hub.xorbs and not weights(hub.repos[REPO].files) and not any(fault.times for fault in hub.faults[:3])
    assert not any(str(checkpoint.parent).encode() in repr(request).encode() for request in hub.requests)

    hub.on_request, hub.requests = lambda request: None, []
    second = start(hub, checkpoint)
    out, err = second.communicate(timeout=100)
    assert second.returncode == 0, err
    assert json.loads(out)["repo"] == REPO and arrived(hub, checkpoint) and not hub.seen("/xorbs/|/lfs/")
    assert moeq.verify(REPO, against=source, quick=True)["passed"]


@pytest.mark.parametrize("route", ["xet-write-token", "/v1/xorbs/"])
def test_xet_stops_on_403(hub, checkpoint, route):
    """Of what the server says, hf_xet passes on only the status."""
    hub.fail(route, 403, "Storage quota reached", times=math.inf)
    process = start(hub, checkpoint)
    out, err = process.communicate(timeout=100)
    assert process.returncode == 1 and "403" in err and "storage quota" in err, err
    assert json.loads(out)["error"]["code"] == "run_failed"
    assert not any(text in out + err for text in (TOKEN, XET_TOKEN, "Traceback", "Trying again")) and not hub.seen(
        "/commit/"
    )
