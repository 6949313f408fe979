"""The engines that load a checkpoint, and the command that serves it, as text."""

import re
from collections.abc import Sequence

from moeq.display.shell import command_for, convert_command
from moeq.display.text import Result, wrapped

ONLY_MOEQ = "moeq.FusedMoE, and transformers after `import moeq.hf`"
"""What loads every checkpoint that moeq reads."""
BEST_KNOWN_CARDS = {
    "Ampere": "Ampere, such as an A100",
    "Ada": "Ada, such as an RTX 4090 or L40S",
    "Hopper": "Hopper, such as an H100",
    "Blackwell": "Blackwell, such as a B200",
    "SM120": "SM120, such as an RTX 5090",
}
NEEDS = re.compile(r"needs -.*")
"""Matches the end of a loader's note, if that names the options without which the engine computes wrongly."""


def serving_lines(result: Result, checkpoint: str) -> list[str]:
    """Return a heading and the command that serves a checkpoint, or else the `convert` that must come first."""
    if loader := result["serve_with"]:
        where = BEST_KNOWN_CARDS.get(loader["hardware"], loader["hardware"])
        note = f" ({loader['note']})" if loader["note"] else ""
        return [wrapped(f"Serve it on {where}{note}:"), f"  {command_for(loader['command'], checkpoint)}"]
    if flags := result["convert_with"]:
        command = convert_command(checkpoint, checkpoint, flags)
        return [f"Convert it for {flags['engine']}, which loses nothing:", f"  {command}"]
    return []


def engines_in_brief(result: Result) -> str:
    """Return where the engine that is to serve a checkpoint loads it, and the names of the other engines that do."""
    engines = _by_engine(result)
    if not engines:
        return ONLY_MOEQ
    first = (result["serve_with"] or result["loads_in"][0])["engine"]
    text = f"{first} on {_where(engines.pop(first), result['serve_with'])}"
    return f"{text}\nalso {', '.join(engines)}: `moeq inspect` says where and how" if engines else text


def engines_in_full(result: Result) -> str:
    """Return a line for each engine that loads a checkpoint: its chips, TP sizes, and any flag that it needs."""
    lines = []
    for engine, loaders in _by_engine(result).items():
        needs = dict.fromkeys(need for loader in loaders for need in NEEDS.findall(loader["note"]))
        lines.append("; ".join([f"{engine} on {_chips(loaders, mark='*')}", f"TP {_common_tp_sizes(loaders)}", *needs]))
    if any(loader["note"] for loader in result["loads_in"]):
        lines.append("* with a limit or other arithmetic; --json has each note and command")
    elif len({loader["command"] for loader in result["loads_in"]}) > 1:
        lines.append("--json has each command")
    return "\n".join(lines) or ONLY_MOEQ


def _by_engine(result: Result) -> dict[str, list[Result]]:
    engines: dict[str, list[Result]] = {}
    for loader in result["loads_in"]:
        engines.setdefault(loader["engine"], []).append(loader)
    return engines


def _where(loaders: Sequence[Result], serving: Result | None) -> str:
    """Return the chips on which an engine takes every TP size that it does on the serving chip, and those sizes."""
    if serving:
        loaders = [loader for loader in loaders if set(serving["tp"]) <= set(loader["tp"])]
    return f"{_chips(loaders)}; TP {_common_tp_sizes(loaders)}"


def _chips(loaders: Sequence[Result], mark: str = "") -> str:
    """Return the names of the loaders' chips, with `mark` after each that has a note."""
    names = [chip + (mark if loader["note"] else "") for loader in loaders for chip in loader["hardware"].split(", ")]
    return ", ".join(sorted(names))


def _common_tp_sizes(loaders: Sequence[Result]) -> str:
    return "/".join(str(size) for size in loaders[0]["tp"] if all(size in loader["tp"] for loader in loaders))
