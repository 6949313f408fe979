"""Uploads to a branch, with a tag, and in a pull request."""

import json
import math
import subprocess
import sys

import pytest

import moeq
from moeq.display.upload import upload_text
from moeq.errors import MoeqError, RunError
from moeq.publish import transfer
from tests.support.tiny import file_bytes
from tests.support.uploads import REPO, WRITES, weights

BRANCH = "release/fp8"
THEIR_MODEL = {"model.safetensors": b"bf16", "config.json": b"{}", "README.md": b"theirs", "notes.md": b"notes"}


@pytest.fixture(scope="module")
def earlier(source, tmp_path_factory):
    moeq.quantize(source, out := tmp_path_factory.mktemp("earlier") / "out", scheme="w8a8")
    return out


def holds(hub, ref, checkpoint, repo=REPO):
    return weights(hub.repos[repo].at(ref)[1]) == weights(file_bytes(checkpoint))


def refused(hub, message, *arguments, **flags):
    """The upload and its dry run are both refused, before anything is sent."""
    hub.requests.clear()
    for dry_run in (True, False):
        with pytest.raises(MoeqError, match=message):
            moeq.upload(*arguments, dry_run=dry_run, **flags)
    assert not hub.seen(f"{WRITES}|/branch/|/tag/")


def test_a_branch_of_a_new_repository_verifies_and_its_card_never_serves_main(hub, checkpoint, source):
    result = moeq.upload(checkpoint, REPO, revision=BRANCH)
    assert list(hub.repos[REPO].files) == [".gitattributes"] and result["commit"] == hub.repos[REPO].refs[BRANCH]
    assert result["url"] == f"{hub.url}/{REPO}/tree/release%2Ffp8"
    assert moeq.verify(REPO, revision=BRANCH, against=source, quick=True)["passed"]
    folder = "./tiny-fp8-release-fp8"
    assert [line for line in result["card"].splitlines() if REPO in line] == [
        f"hf download {REPO} --revision {BRANCH} --local-dir {folder}"
    ]
    assert f"vllm serve {folder}" in result["card"] and f'from_pretrained("{folder}")' in result["card"]
    assert moeq.upload(checkpoint, f"{REPO}@release%2Ffp8")["commit"] == result["commit"]


@pytest.mark.parametrize("interrupted", [False, True])
def test_a_branch_may_replace_what_main_keeps(hub, checkpoint, interrupted):
    hub.put(REPO, THEIR_MODEL, private=True)
    if interrupted:
        hub.fail("/commit/", 400)
        with pytest.raises(RunError, match="same command"):
            moeq.upload(checkpoint, REPO, revision=BRANCH)
    result = moeq.upload(checkpoint, REPO, revision=BRANCH)
    assert holds(hub, BRANCH, checkpoint) and hub.repos[REPO].files == THEIR_MODEL
    assert (result["deleted"], result["overwritten"]) == (["model.safetensors"], [])


def test_what_only_the_branch_holds_is_kept(hub, checkpoint):
    hub.put(REPO, THEIR_MODEL, private=True)
    hub.put(REPO, THEIR_MODEL | {"README.md": b"edited here"}, ref=BRANCH)
    refused(hub, f"{REPO}@{BRANCH} would lose README.md, which", checkpoint, REPO, revision=BRANCH)
    assert moeq.upload(checkpoint, REPO, revision=BRANCH, overwrite=True)["overwritten"] == ["README.md"]


def test_a_branch_gets_the_files_that_main_has_already(hub, checkpoint, earlier):
    moeq.upload(earlier, REPO, revision=BRANCH)
    moeq.upload(checkpoint, REPO)
    assert moeq.upload(checkpoint, REPO, revision=BRANCH)["deleted"] == ["model.safetensors"]
    assert holds(hub, BRANCH, checkpoint)


def test_no_branch_appears_before_the_shards_are_there(hub, checkpoint, earlier):
    moeq.upload(earlier, REPO)
    hub.fail("PUT /lfs/", 400, times=math.inf)
    with pytest.raises(RunError):
        moeq.upload(checkpoint, REPO, revision=BRANCH, tag="v1")
    assert list(hub.repos[REPO].refs) == ["main"] and not hub.repos[REPO].tags


def test_a_branch_that_someone_makes_meanwhile_is_not_written_over(hub, checkpoint):
    hub.put(REPO, {}, private=True)
    hub.on_request = lambda request: "/branch/" in request.path and hub.put(REPO, THEIR_MODEL, ref=BRANCH)
    with pytest.raises(MoeqError):
        moeq.upload(checkpoint, REPO, revision=BRANCH)
    assert hub.repos[REPO].at(BRANCH)[1] == THEIR_MODEL


@pytest.mark.parametrize("flags", [{"revision": BRANCH}, {"create_pr": True}])
def test_a_branch_or_a_pull_request_of_a_public_repository_is_public_too(hub, checkpoint, flags):
    hub.put(REPO, {})
    refused(hub, "add --public", checkpoint, REPO, **flags)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        *(({"revision": name}, "plain name") for name in ("", "a b", "a..b", "-a", "refs/pr/1", "a" * 40, "a/")),
        ({"tag": ""}, "--tag is ''"),
        ({"tag": "main"}, "both a branch and a tag"),
        ({"tag": "v2", "create_pr": True}, "after the merge"),
        ({"revision": "v1"}, "v1 is a tag"),
        ({"tag": "dev"}, "dev is a branch"),
        ({"revision": "new", "create_pr": True}, "no branch new"),
    ],
)
def test_a_name_that_cannot_serve_is_refused(hub, checkpoint, flags, message):
    hub.put(REPO, {}, private=True)
    hub.repos[REPO].tags["v1"] = hub.put(REPO, {}, ref="dev")
    refused(hub, message, checkpoint, REPO, **flags)


def test_two_branches_are_refused(hub, checkpoint):
    refused(hub, "--revision another", checkpoint, f"{REPO}@a", revision="b")


def test_a_tag_names_the_upload_and_is_never_moved(hub, checkpoint, earlier, tmp_path):
    first = moeq.upload(earlier, REPO, revision=BRANCH, tag="v1")
    assert moeq.upload(earlier, REPO, revision=BRANCH, tag="v1")["commit"] == first["commit"]
    refused(hub, "never moves a tag", checkpoint, REPO, revision=BRANCH, tag="v1", overwrite=True)
    (tmp_path / "card.md").write_text("Other words")
    refused(hub, "never moves a tag", earlier, REPO, revision=BRANCH, tag="v1", card=tmp_path / "card.md")
    second = moeq.upload(checkpoint, REPO, revision=BRANCH, tag="v2")
    assert hub.repos[REPO].tags == {"v1": first["commit"], "v2": second["commit"]} and "Tag: v2" in upload_text(second)


def test_a_tag_that_someone_makes_meanwhile_is_an_error(hub, checkpoint):
    empty = hub.put(REPO, {}, private=True)
    hub.on_request = lambda request: "/tag/" in request.path and hub.repos[REPO].tags.update(v1=empty)
    with pytest.raises(MoeqError, match="has the tag v1 already"):
        moeq.upload(checkpoint, REPO, tag="v1")


def test_an_incomplete_upload_is_not_tagged(hub, checkpoint):
    hub.put(REPO, {".gitignore": b"tokenizer*"}, private=True)
    with pytest.raises(RunError, match="did not take"):
        moeq.upload(checkpoint, REPO, revision=BRANCH, tag="v1")
    assert not hub.repos[REPO].tags


@pytest.mark.parametrize("route", ["/refs", "/branch/", "/commit/", "/tag/"])
def test_an_answer_that_is_lost_costs_nothing(hub, checkpoint, route):
    hub.fail(route, 504, applied=True)
    result = moeq.upload(checkpoint, REPO, revision=BRANCH, tag="v1")
    assert holds(hub, "v1", checkpoint) and hub.repos[REPO].refs[BRANCH] == result["commit"] and hub.waits


@pytest.mark.parametrize("base", ["main", BRANCH])
def test_a_pull_request_leaves_its_base_alone_and_is_opened_once(hub, checkpoint, earlier, base):
    moeq.upload(earlier, REPO, revision=base)
    hub.fail("/commit/", 504, applied=True)
    result = moeq.upload(checkpoint, REPO, revision=base, create_pr=True)
    assert holds(hub, base, earlier) and holds(hub, "refs/pr/1", checkpoint)
    assert result["pull_request"] == f"{hub.url}/{REPO}/discussions/1" and result["pull_request"] in upload_text(result)
    assert moeq.upload(checkpoint, REPO, revision=base, create_pr=True)["commit"] == result["commit"]
    assert [one["base"] for one in hub.repos[REPO].pull_requests] == [base]


@pytest.mark.parametrize("change", [{"status": "closed"}, {"author": "someone"}])
def test_only_the_users_own_open_pull_request_is_continued(hub, checkpoint, change):
    moeq.upload(checkpoint, REPO, create_pr=True)
    hub.repos[REPO].pull_requests[0] |= change
    assert moeq.upload(checkpoint, REPO, create_pr=True)["pull_request"].endswith("/2")


def test_another_checkpoint_gets_its_own_pull_request(hub, checkpoint, earlier):
    moeq.upload(earlier, REPO, create_pr=True)
    moeq.upload(checkpoint, REPO, create_pr=True)
    assert holds(hub, "refs/pr/1", earlier) and holds(hub, "refs/pr/2", checkpoint)


def test_a_pull_request_of_many_commits_resumes_without_write_access(hub, checkpoint, monkeypatch):
    monkeypatch.setattr(transfer, "FILES_PER_COMMIT", 2)
    hub.put("others/model", {})
    hub.fail("/commit/", 400, skip=2)
    with pytest.raises(RunError, match="same command"):
        moeq.upload(checkpoint, "others/model", create_pr=True, public=True)
    moeq.upload(checkpoint, "others/model", create_pr=True, public=True)
    assert holds(hub, "refs/pr/1", checkpoint, "others/model") and len(hub.repos["others/model"].pull_requests) == 1
    hub.role = "read"
    refused(hub, "403", checkpoint, "others/model", create_pr=True, public=True)


@pytest.mark.parametrize("base", ["main", BRANCH])
def test_a_pull_request_is_judged_as_if_it_were_merged(hub, checkpoint, base):
    hub.put(REPO, {}, private=True)
    hub.put(REPO, THEIR_MODEL, ref=base)
    refused(hub, "would lose", checkpoint, REPO, revision=base, create_pr=True)


def test_no_pull_request_is_opened_for_no_change(hub, checkpoint):
    moeq.upload(checkpoint, REPO)
    result = moeq.upload(checkpoint, REPO, create_pr=True)
    assert not hub.repos[REPO].pull_requests and "Opened no pull request" in upload_text(result)


@pytest.mark.parametrize(
    ("flags", "ref"), [(["--revision", BRANCH, "--tag", "v1"], "v1"), (["--create-pr"], "refs/pr/1")]
)
def test_the_command_does_the_same_by_xet(hub, checkpoint, flags, ref):
    command = [sys.executable, "-m", "moeq", "upload", checkpoint, REPO, "--json", *flags]
    done = subprocess.run(command, env=hub.environment(xet=True), capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["commit"] == hub.repos[REPO].at(ref)[0] and holds(hub, ref, checkpoint) and hub.xorbs
