"""What torch says of a GPU becomes its caps. Both AMD chips report the major version of Hopper."""

from types import SimpleNamespace

import pytest
import torch

from moeq.runtime.device_caps import device_caps


def caps_of(monkeypatch, hip=None, **properties):
    gpu = SimpleNamespace(name="card", multi_processor_count=100, **properties)
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: gpu)
    return device_caps.__wrapped__(torch.device("cuda"))


@pytest.mark.parametrize(("arch", "kibibytes", "fnuz"), [("gfx942", 64, True), ("gfx950", 160, False)])
def test_amd_is_not_taken_for_hopper(monkeypatch, arch, kibibytes, fnuz):
    caps = caps_of(monkeypatch, hip="7.0", major=9, minor=4, gcnArchName=f"{arch}:sramecc+:xnack-")
    assert (caps.arch, caps.warp_size, caps.shared_bytes, caps.fp8_is_fnuz) == (arch, 64, kibibytes << 10, fnuz)
    assert not (caps.has_ptx or caps.has_tma or caps.has_pdl or caps.has_wgmma or caps.is_tested)


def test_another_amd_chip_has_none(monkeypatch):
    assert caps_of(monkeypatch, hip="7.0", major=9, minor=0, gcnArchName="gfx90a") is None


@pytest.mark.parametrize(("major", "has_ptx"), [(8, True), (9, True), (10, False), (12, False)])
def test_blackwell_takes_the_portable_path(monkeypatch, major, has_ptx):
    caps = caps_of(monkeypatch, major=major, minor=0, shared_memory_per_block_optin=99 << 10)
    assert (caps.arch, caps.has_ptx, caps.is_tested) == (f"sm_{major}0", has_ptx, major == 9)
