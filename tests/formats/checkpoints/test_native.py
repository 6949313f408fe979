"""The data file holds a config of format version 1 for each target and scheme. Add lines to it; never change one."""

import json
from pathlib import Path

from moeq.formats.checkpoints.metadata import CheckpointMetadata
from moeq.formats.dtypes import TensorType
from tests.support.random_experts import BLOCK, codec_of

RELEASED = (Path(__file__).parents[2] / "data" / "native-v1.jsonl").read_text().splitlines()


def test_released_configs_still_open():
    tensors = {f"{BLOCK}.experts.w13_weight": TensorType("U8", (2**30,))}
    for config in map(json.loads, RELEASED):
        codec = codec_of(CheckpointMetadata({"config.json": {"quantization_config": config}}, tensors))
        assert codec.padded == tuple(config["experts"][0]["padded_shape"].values())
