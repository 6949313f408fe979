"""Commands for users to paste, in which a path or a Hub id stays one word."""

import json
import shlex
from collections.abc import Mapping


def verify_command(checkpoint: str) -> str:
    """Return the shell command that verifies a checkpoint."""
    return shlex.join(["moeq", "verify", _not_an_option(checkpoint)])


def convert_command(checkpoint: str, name: str, flags: Mapping[str, str]) -> str:
    """Return the shell command that converts a kernel-ready checkpoint for an engine, into `<name>-<engine>`."""
    output = _not_an_option(f"{name}-{flags['engine']}")
    options = (word for flag, value in flags.items() for word in (f"--{flag}", value))
    return shlex.join(["moeq", "convert", _not_an_option(checkpoint), "-o", output, *options])


def command_for(command: str, checkpoint: str) -> str:
    """Return an engine's command with a checkpoint's path or id for `{model}`, quoted for Python or for the shell."""
    if '"{model}"' in command:
        return command.replace('"{model}"', json.dumps(checkpoint, ensure_ascii=False))
    return command.replace("{model}", shlex.quote(_not_an_option(checkpoint)))


def _not_an_option(path: str) -> str:
    return f"./{path}" if path.startswith("-") else path
