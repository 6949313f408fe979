"""Which format the flags ask for, and which engines load what is written."""

from moeq.engines.advice import choose, serving_flags
from moeq.engines.base import CheckpointTraits
from moeq.engines.config_edits import TRANSFORMERS_GUARD, edit_config
from moeq.engines.loaders import Loader, cautions, loaders, support_rows
from moeq.engines.resolve import Choice, Request
from moeq.engines.support import ENGINES

__all__ = [
    "ENGINES",
    "TRANSFORMERS_GUARD",
    "CheckpointTraits",
    "Choice",
    "Loader",
    "Request",
    "cautions",
    "choose",
    "edit_config",
    "loaders",
    "serving_flags",
    "support_rows",
]
