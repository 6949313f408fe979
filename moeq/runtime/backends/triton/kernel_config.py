"""The choice of a call's config: one that `moeq tune` stored, else one of the package's, and else a rule's.

Nothing is tuned at run time.
"""

from functools import cache

from moeq.runtime.backends.triton.cautious_tiles import cautious_config
from moeq.runtime.backends.triton.layer_info import LayerInfo
from moeq.runtime.backends.triton.measured_configs import nearest_config, shipped_configs, tuned_configs
from moeq.runtime.backends.triton.tile_rule import rule_config
from moeq.runtime.backends.triton.tiles import KernelConfig, fit_config
from moeq.runtime.device_caps import DeviceCaps


@cache
def choose_config(info: LayerInfo, num_slots: int, caps: DeviceCaps) -> KernelConfig:
    """Return the config for a call with so many slots."""
    tuned = nearest_config(tuned_configs(info, caps), num_slots)
    return default_config(info, num_slots, caps) if tuned is None else fit_config(tuned, info, caps)


def default_config(info: LayerInfo, num_slots: int, caps: DeviceCaps) -> KernelConfig:
    """Return the config that a call has where the user has tuned nothing."""
    config = nearest_config(shipped_configs(info, caps), num_slots)
    if config is None and caps.has_ptx:
        config = rule_config(info, num_slots, caps)
    elif config is None:  # the rule was fitted to the other path
        config = KernelConfig.from_dict(cautious_config(info, num_slots))
    return fit_config(config, info, caps)
