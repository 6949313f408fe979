"""Which format the flags ask for, and which engines load what is written."""

from moeq.engines.advice import choose_format, serving_flags
from moeq.engines.config_edits import TRANSFORMERS_GUARD, edit_config
from moeq.engines.loaders import Loader, cautions, loaders
from moeq.engines.request import FormatChoice, FormatRequest
from moeq.engines.served import Served, as_made_for, as_served
from moeq.engines.support import ENGINES
from moeq.engines.support_text import support_rows
from moeq.engines.traits import CheckpointTraits

__all__ = [
    "ENGINES",
    "TRANSFORMERS_GUARD",
    "CheckpointTraits",
    "FormatChoice",
    "FormatRequest",
    "Loader",
    "Served",
    "as_made_for",
    "as_served",
    "cautions",
    "choose_format",
    "edit_config",
    "loaders",
    "serving_flags",
    "support_rows",
]
