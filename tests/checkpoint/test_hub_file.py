"""Byte ranges of a file on the Hub, from a storage host that fails in every way that it can."""

import math
from concurrent.futures import CancelledError
from threading import Event

import numpy as np
import pytest

from moeq.checkpoint.hub_file import HubFile, _pause
from moeq.checkpoint.hub_retries import ATTEMPTS
from moeq.errors import RunError
from tests.support.stand_in_hub import TOKEN, stand_in_hub
from tests.support.stand_in_storage import stand_in_storage

MODEL, NAME = "maker/tiny-moe", "model.safetensors"
DATA = np.random.default_rng(0).bytes(1000)
FAULTS = {
    "no answer": lambda status, body, headers: None,
    "dropped in the body": lambda status, body, headers: (status, body[:50], headers | {"Content-Length": len(body)}),
    "a short body": lambda status, body, headers: (status, body[:-1], headers),
    "a long body": lambda status, body, headers: (status, b"?" + body, headers),
    "the whole file": lambda status, body, headers: (200, DATA, {}),
    "a page as long as the range": lambda status, body, headers: (200, bytes(len(body)), {}),
    "another range": lambda status, body, headers: (status, DATA[:100], {"Content-Range": "bytes 0-99/1000"}),
    "another file": lambda status, body, headers: (status, bytes(100), {"Content-Range": "bytes 300-399/2000"}),
    "an unnamed range": lambda status, body, headers: (status, DATA[:100], {}),
    "busy": lambda status, body, headers: (503, b"", {}),
    "forbidden": lambda status, body, headers: (403, b"", {}),
}


@pytest.fixture
def hub(tmp_path):
    with stand_in_hub(tmp_path / "hf") as hub:
        yield hub


@pytest.fixture
def storage(hub):
    with stand_in_storage(hub) as storage:
        yield storage


@pytest.fixture
def file(hub):
    return HubFile(MODEL, hub.put(MODEL, {NAME: DATA}, private=True), NAME, len(DATA))


def read(file, start=300, stop=400):
    data = memoryview(bytearray(stop - start))
    file.read_into(start, data, Event())
    return bytes(data)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_answer_is_asked_for_again_and_never_taken(hub, storage, file, fault):
    storage.spoil(FAULTS[fault], times=2)
    assert read(file) == DATA[300:400] and hub.waits == [1, 2]
    storage.spoil(FAULTS[fault], times=ATTEMPTS)
    with pytest.raises(RunError, match=f"{NAME} of {MODEL} could not be streamed: .*resumes") as failure:
        read(file)
    assert "signature" not in str(failure.value)


def test_a_page_is_not_taken_for_the_start_of_the_file(storage, file):
    storage.spoil(FAULTS["a page as long as the range"])
    assert read(file, 0, 100) == DATA[:100]


def test_a_429_is_waited_out_for_as_long_as_it_asks(hub, storage, file):
    storage.spoil(lambda *_: (429, b"", {"Retry-After": "42"}))
    assert read(file) == DATA[300:400] and hub.waits == [42]


def test_the_hub_is_asked_for_a_link_once_and_again_when_it_has_expired(hub, storage, file):
    assert read(file, 0, 500) + read(file, 500, 1000) == DATA and len(hub.requests) == 1
    storage.expire_links()
    assert read(file) == DATA[300:400] and len(hub.requests) == 2


def test_a_link_on_the_hubs_own_host_expires_too(hub, file):
    hub.fail("GET /cdn/", 403, "Request has expired")
    assert read(file) == DATA[300:400] and len(hub.seen("HEAD")) == 2


def test_the_token_goes_to_the_hub_alone(hub, storage, file):
    read(file)
    assert hub.requests[0].headers["authorization"] == f"Bearer {TOKEN}"
    assert TOKEN not in str(storage.requests)


def test_nor_does_the_token_follow_a_second_redirect(hub, storage, file):
    elsewhere, hub.storage_url = hub.storage_url, hub.url
    read(file)
    hub.fail("GET /cdn/", 302, headers={"Location": elsewhere + hub.requests[-1].path})
    assert read(file) == DATA[300:400]
    assert TOKEN in str(hub.requests[-1]) and storage.requests and TOKEN not in str(storage.requests)


def test_a_refusal_by_the_hub_is_not_tried_again(hub, file):
    hub.fail("/resolve/", 403, "Access was revoked", times=math.inf)
    with pytest.raises(RunError, match="Access was revoked"):
        read(file)
    assert not hub.waits


def test_a_stopped_read_neither_goes_on_nor_waits(file):
    (stop := Event()).set()
    with pytest.raises(CancelledError):
        file.read_into(0, memoryview(bytearray(10)), stop)
    with pytest.raises(CancelledError):
        _pause(stop, 600)
