"""The choice of a call's config: one that `moeq tune` stored, else one of the package's, and else a rule's.

Nothing is tuned at run time.
"""

import math
from dataclasses import replace
from functools import cache

from moeq.runtime.backends.triton.cautious_tiles import cautious_config
from moeq.runtime.backends.triton.layer_info import LayerInfo
from moeq.runtime.backends.triton.measured_configs import nearest_config, shipped_configs, tuned_configs
from moeq.runtime.backends.triton.tile_rule import rule_config
from moeq.runtime.backends.triton.tiles import KernelConfig, TileConfig, fit_config
from moeq.runtime.device_caps import DeviceCaps


def local_share(top_k: int, num_experts: int, num_global_experts: int) -> float:
    """Return the share of a call's slots that are likely to have a local expert.

    It is at least one slot of each token, since after an all-to-all a rank sees only the tokens that chose it.
    """
    return min(max(num_experts / num_global_experts, 1 / top_k), 1.0)


@cache
def choose_config(info: LayerInfo, num_slots: int, caps: DeviceCaps, share: float = 1.0) -> KernelConfig:
    """Return the config for a call with so many slots, of which `share` are likely to have a local expert."""
    tuned = nearest_config(tuned_configs(info, caps), num_slots)
    return default_config(info, num_slots, caps, share) if tuned is None else fit_config(tuned, info, caps)


def default_config(info: LayerInfo, num_slots: int, caps: DeviceCaps, share: float = 1.0) -> KernelConfig:
    """Return the config that a call has where the user has tuned nothing.

    The local slots decide how tall a tile is. All slots decide the rest, since sorting and split sums cost by them.
    """
    config, local = (_all_local_config(info, slots, caps) for slots in (num_slots, math.ceil(share * num_slots)))
    return fit_config(replace(config, w13=_lower(config.w13, local.w13), w2=_lower(config.w2, local.w2)), info, caps)


def _lower(tile: TileConfig, local: TileConfig) -> TileConfig:
    return replace(local, SPLIT_K=1) if local.BLOCK_M < tile.BLOCK_M else tile


def _all_local_config(info: LayerInfo, num_slots: int, caps: DeviceCaps) -> KernelConfig:
    if config := nearest_config(shipped_configs(info, caps), num_slots):
        return config
    if caps.has_ptx:
        return rule_config(info, num_slots, caps)
    return KernelConfig.from_dict(cautious_config(info, num_slots))  # the rule was fitted to the other path
