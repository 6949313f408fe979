"""Model families, as data: where their experts are, and how they route and activate."""

from moeq.families.config import Settings, expert_count, language_config
from moeq.families.family import Family
from moeq.families.table import FAMILIES, family_of, settings_of

__all__ = ["FAMILIES", "Family", "Settings", "expert_count", "family_of", "language_config", "settings_of"]
