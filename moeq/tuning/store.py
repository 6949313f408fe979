"""Writing what a search found into the user's folder, where `choose_config` reads it."""

import json
import tempfile
import uuid

from moeq.errors import MoeqError
from moeq.runtime.backends.triton.kernel_config import choose_config
from moeq.runtime.backends.triton.layer_info import LayerInfo
from moeq.runtime.backends.triton.measured_configs import (
    FOLDER_VARIABLE,
    MeasuredConfig,
    file_contents,
    tuned_configs,
    tuned_file,
    tuned_folder,
)
from moeq.runtime.device_caps import DeviceCaps


def check_folder() -> None:
    """Make the folder, and refuse before any time is spent if nothing can be written there."""
    folder = tuned_folder()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise MoeqError(f"{folder} cannot be written: {error.strerror}. Set {FOLDER_VARIABLE} to another.") from None


def store(info: LayerInfo, caps: DeviceCaps, num_slots: int, faster: MeasuredConfig | None) -> None:
    """Replace the layer's config for so many slots, or with None remove it. The layer's others stay."""
    configs = [other for other in tuned_configs(info, caps) if other.num_slots != num_slots]
    if faster is not None:
        configs.append(faster)
    configs.sort(key=lambda measured: measured.num_slots)

    path = tuned_file(info, caps)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        draft.write_text(json.dumps(file_contents(info, configs), indent=1) + "\n", "utf-8")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    forget_configs()


def forget_configs() -> None:
    """Make this process read the folder again."""
    tuned_configs.cache_clear()
    choose_config.cache_clear()
