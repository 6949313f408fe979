"""Which dialect the flags ask for, and which engines load what is written."""

from moeq.formats.engines.base import CheckpointSpec
from moeq.formats.engines.choice import choose, serving_flags
from moeq.formats.engines.config import TRANSFORMERS_GUARD, edit_config
from moeq.formats.engines.report import Loader, cautions, loaders, support_rows
from moeq.formats.engines.resolve import Choice, Request
from moeq.formats.engines.table import ENGINES

__all__ = [
    "ENGINES",
    "TRANSFORMERS_GUARD",
    "CheckpointSpec",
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
