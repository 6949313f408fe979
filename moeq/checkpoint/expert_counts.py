"""How many routed experts an MoE block has, by config.json and by its tensors."""

import re
from typing import Any

from moeq.errors import MoeqError
from moeq.families import expert_count
from moeq.json_types import Json

EXPERT_NUMBER = re.compile(r"\.experts\.(\d{1,9})\.")
COUNTS_EXPERTS = re.compile(r"(?!.*(shared|per_tok|top_?k)).*experts.*")
"""The pattern of the config keys under which a list may count routed experts. Pruning tools each coin their own."""


def numbered_experts(names: list[str]) -> int | None:
    """Return how many experts the numbers in these tensors' names run to, or None if they have no numbers."""
    return max((int(match[1]) + 1 for match in map(EXPERT_NUMBER.search, names) if match), default=None)


def first_bank(config: Json, stored: int) -> int | None:
    """Return the size of the first bank, if the config counts `stored` experts in banks, as for text and for images.

    It lists each bank's size, or else each bank's width beside one size for all.
    """
    size, widths = expert_count(config, 0), config.get("moe_intermediate_size")
    equal_banks: Any = [size] * len(widths) if isinstance(widths, list) else None
    for counts in (*_counts(config), equal_banks):
        is_banks = isinstance(counts, list) and all(type(count) is int and 0 < count < stored for count in counts)
        if is_banks and sum(counts) == stored:
            return counts[0]
    return None


def count_of_layer(config: Json, layer: int, stored: int | None) -> int | None:
    """Return the number of experts that a language model's config gives a layer which stores `stored`, if it says.

    A list or a table by layer overrules the one number for the model. It holds counts, or the experts that were kept.
    """
    for counts in _counts(config):
        by_layer = counts if isinstance(counts, dict) else {str(index): one for index, one in enumerate(counts)}
        own = by_layer.get(str(layer))
        if stored and (len(own) if isinstance(own, list) else own) == stored:
            return stored
    return expert_count(config, layer)


def _counts(config: Json) -> list[Any]:
    return [value for key, value in config.items() if isinstance(value, list | dict) and COUNTS_EXPERTS.fullmatch(key)]


def check_count(block: str, declared: int | None, stored: int, router_rows: int | None) -> None:
    """Refuse a block that stores another number of experts than is declared. Its router shows which is wrong."""
    if declared in (None, stored):
        return
    fault = f"config.json says {declared} experts, but {block} has {stored}"
    if router_rows == stored:
        raise MoeqError(
            f"{fault}, and so has its router, as after pruning or merging. Put the right number in config.json, or "
            "each layer's in a list such as num_experts_per_layer."
        )
    raise MoeqError(f"{fault}. Fetch both again.")
