"""Configs that were timed on a GPU: those that come with the package, and those that `moeq tune` has stored."""

import json
import logging
import os
import re
import zlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any

import triton

from moeq.runtime.backends.triton.layer_info import LayerInfo
from moeq.runtime.backends.triton.tiles import KernelConfig
from moeq.runtime.device_caps import DeviceCaps
from moeq.version import __version__

log = logging.getLogger("moeq")

SHIPPED_FILES = {"sm_90": Path(__file__).parent / "configs" / "hopper.json"}
"""The package's file for each architecture, which benchmarks/fused_moe/tune.py writes."""
SHIPPED_FROM, SHIPPED_UP_TO = 0.7, 1.2
"""The range in which one of its configs is used, in multiples of the number of slots that it was measured at."""
FOLDER_VARIABLE = "MOEQ_TUNED_FOLDER"


@dataclass(frozen=True)
class MeasuredConfig:
    """A config that was measured at `num_slots`, and is used from `first_slots` to `last_slots`."""

    num_slots: int
    first_slots: int
    last_slots: int
    config: KernelConfig


def nearest_config(measured: Sequence[MeasuredConfig], num_slots: int) -> KernelConfig | None:
    """Return the config that was measured nearest to this number of slots, of those whose range holds it."""
    usable = [one for one in measured if one.first_slots <= num_slots <= one.last_slots]
    return min(usable, key=lambda one: abs(one.num_slots - num_slots)).config if usable else None


@cache
def shipped_configs(info: LayerInfo, caps: DeviceCaps) -> list[MeasuredConfig]:
    """Return the package's configs for this layer on this architecture."""
    key, found = layer_key(info), []
    for entry in shipped_entries(caps.arch):
        if entry["layer"] == key:
            slots, config = entry["num_slots"], KernelConfig.from_dict(entry["config"])
            found.append(MeasuredConfig(slots, int(SHIPPED_FROM * slots) + 1, int(SHIPPED_UP_TO * slots), config))
    return found


@cache
def shipped_entries(arch: str) -> list[dict[str, Any]]:
    """Return the package's entries for an architecture, each with a `layer`, its `num_slots` and a `config`."""
    return json.loads(SHIPPED_FILES[arch].read_text()) if arch in SHIPPED_FILES else []


def layer_key(info: LayerInfo) -> dict[str, Any]:
    """Return the `layer` object under which `configs/` holds this layer's measured configs."""
    return {
        "word_layout": info.w13.format.word_layout,
        "weight_bits": info.w13.weight_bits,
        "scale_type": info.w13.format.scale_type,
        "operand": info.w13.operand,
        "num_experts": info.num_experts,
        "w13_n": info.w13.N,
        "w2_n": info.w2.N,
    }


@cache
def tuned_configs(info: LayerInfo, caps: DeviceCaps) -> list[MeasuredConfig]:
    """Return the user's configs for this layer on this card. A file that cannot be trusted gets a warning."""
    path = tuned_file(info, caps)
    try:
        saved = json.loads(path.read_bytes())
        if saved["versions"] != _versions():
            problem = f"is stale: it was measured with {saved['versions']}, and this is {_versions()}"
        elif saved["crc32"] != _checksum(saved["configs"]):
            problem = "is damaged: it does not match its checksum"
        else:
            configs = saved["configs"]
            return [MeasuredConfig(**one | {"config": KernelConfig.from_dict(one["config"])}) for one in configs]
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        problem = f"cannot be read: {error.strerror}"
    except (ValueError, KeyError, TypeError, RecursionError):
        problem = "is damaged: it is not the JSON that moeq wrote"
    log.warning("%s %s. The default tiles are used. Run `moeq tune` again, or delete the file.", path, problem)
    return []


def file_contents(info: LayerInfo, measured: Sequence[MeasuredConfig]) -> dict[str, Any]:
    """Return the JSON object that `tuned_configs` reads. Its `layer` is there for people."""
    configs = [asdict(one) | {"config": one.config.to_dict()} for one in measured]
    return {"versions": _versions(), "layer": asdict(info), "configs": configs, "crc32": _checksum(configs)}


def tuned_folder() -> Path:
    """Return the folder of the user's configs."""
    cache_home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    folder = os.environ.get(FOLDER_VARIABLE) or f"{cache_home}/moeq/tuned"
    return Path(os.path.expanduser(folder))  # noqa: PTH111 - Path's own raises for a container's user who has no home


def tuned_file(info: LayerInfo, caps: DeviceCaps) -> Path:
    """Return the user's file for a layer and a card. Its name covers all that the kernels are specialised on."""
    card = re.sub(r"\W+", "-", f"{caps.name} {caps.arch} {caps.num_sms}").strip("-")
    digest = sha256(json.dumps(asdict(info)).encode()).hexdigest()[:12]
    return tuned_folder() / card / f"{info.num_experts}x{info.w2.N}x{info.w2.K}-{digest}.json"


def _versions() -> str:
    """Return the versions on which a config's time and values depend."""
    return f"moeq {__version__} and Triton {triton.__version__}"


def _checksum(configs: Any) -> int:
    return zlib.crc32(json.dumps(configs).encode())
