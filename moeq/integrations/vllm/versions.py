"""The releases of vLLM that the plug-in is tested with, and what is said of the others."""

import os

import vllm
from vllm.logger import init_logger

from moeq.errors import MoeqError

TESTED = "0.35"
"""The minor release that the tests run. vLLM's interfaces for MoE layers change with nearly every one."""
ALLOW_UNTESTED = "MOEQ_ALLOW_UNTESTED_VLLM"

log = init_logger("vllm.moeq")
"""A child of vLLM's logger, so that its lines appear in the server's log."""


def untested_message() -> str:
    """Return what to tell a user whose vLLM is not the tested one."""
    return (
        f"moeq's plug-in is tested with vLLM {TESTED}, and this is {vllm.__version__}. Install `vllm=={TESTED}.*`, "
        "upgrade moeq, or write a standard checkpoint with `moeq convert --engine vllm`."
    )


def check_version() -> None:
    """Refuse a release of vLLM that is not the tested one, unless the user has allowed it."""
    if vllm.__version__.startswith(f"{TESTED}."):
        return
    if os.environ.get(ALLOW_UNTESTED) != "1":
        raise MoeqError(f"{untested_message()} To try this release all the same, set {ALLOW_UNTESTED}=1.")
    log.warning("%s Going on, since %s is set.", untested_message(), ALLOW_UNTESTED)
