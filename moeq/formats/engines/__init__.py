"""Which dialect the flags ask for, and which engines load what is written."""

from moeq.formats.engines.choice import Choice, Request, choose, edit_config, serving_flags
from moeq.formats.engines.report import Loader, cautions, loaders, support_rows
from moeq.formats.engines.table import ENGINES

__all__ = [
    "ENGINES",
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
