"""Changing keys of config.json for an engine's sake, in a way that reading takes back."""

from moeq.json_types import Json

REPLACED = "moeq_replaced_keys"
"""The key of config.json that lists each changed key, with the source's value and the written one."""


def with_keys(config: Json, keys: Json) -> Json:
    """Return `config` with `keys` set, or removed where their value is None, and with a note of each change."""
    changed = {key: value for key, value in keys.items() if config.get(key) != value}
    if not changed:
        return config
    notes = {key: {"source": config.get(key), "written": value} for key, value in changed.items()}
    return _updated(config, changed) | {REPLACED: config.get(REPLACED, {}) | notes}


def model_config(config: Json) -> Json:
    """Return a config with the changes of `with_keys` taken back. A value that was edited since stays."""
    notes = config.get(REPLACED) or {}
    restored = {key: note["source"] for key, note in notes.items() if config.get(key) == note["written"]}
    return _updated(config, restored | {REPLACED: None})


def _updated(config: Json, keys: Json) -> Json:
    return {key: value for key, value in (config | keys).items() if value is not None or key not in keys}
