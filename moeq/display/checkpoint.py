"""The results of `inspect`, `quantize` and `convert`, as text."""

import json
import shlex
from collections.abc import Mapping
from itertools import groupby

from moeq.display.text import Result, counted, labelled_lines, size_text


def experts_text(result: Result) -> str:
    """Return the experts' schemes, and their mean bits per weight."""
    schemes = ", ".join(f"{scheme} in {counted(count, 'layer')}" for scheme, count in result["schemes"].items())
    return f"{schemes}; {result['bits_per_weight']:.2f} bits per weight"


def format_text(result: Result) -> str:
    """Return the name of a checkpoint's format, or its target if it is kernel-ready."""
    return f"kernel-ready for {result['target']} at TP {result['tp']}" if result["target"] else result["format"]


def kv_cache_text(cache: Result) -> str:
    """Return how a KV cache is quantized, and which scales are stored for it."""
    if not cache["tensors"]:
        return f"{cache['name']}; no scales stored"
    operands = f" ({', '.join(cache['operands'])})" if cache["operands"] else ""
    return f"{cache['name']}; scales in {counted(cache['tensors'], 'tensor')}{operands}"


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


def loaders_text(result: Result, checkpoint: str) -> str:
    """Return the engines that load a checkpoint, with their commands, its cautions and any `convert` that it needs."""
    lines = ["Loads in:", "  moeq.FusedMoE, and transformers after `import moeq.hf`"]
    for command, loaders in groupby(result["loads_in"], key=lambda loader: loader["command"]):
        lines += [f"  {_loader_text(loader)}" for loader in loaders]
        lines.append(f"    {command_for(command, checkpoint)}")
    if flags := result["convert_with"]:
        lines.append("For an engine without moeq's plug-in, convert first, which loses nothing:")
        lines.append("  " + convert_command(checkpoint, checkpoint, flags))
    elif result["target"] and not result["loads_in"]:
        lines.append("No serving engine is known to load these weights.")
    if (served := result["served"]) and served["note"]:
        lines.append(f"As served: {served['note']}")
    return "\n".join([*lines, *(f"Caution: {caution}" for caution in result["cautions"])])


def _loader_text(loader: Result) -> str:
    note = f"; {loader['note']}" if loader["note"] else ""
    sizes = "/".join(map(str, loader["tp"]))
    return f"{loader['engine']} on {loader['hardware']}, TP {sizes} ({loader['evidence']}{note})"


def _serving_lines(result: Result, checkpoint: str) -> list[str]:
    """Return the line with the command of the engine that a checkpoint was made for, if there is one."""
    served = result["served"]
    return [f"Serve it with: {command_for(served['command'], checkpoint)}"] if served else []


def inspection_text(result: Result) -> str:
    """Return what `moeq inspect` prints."""
    shapes = [
        "{experts} of {hidden_size} x {intermediate_size} a layer, stored {storage}".format_map(layer)
        for layer in result["layers"]
    ]
    share = result["expert_bytes"] / result["bytes"]
    facts = {
        "Model": result["model"],
        "Family": f"{result['family'] or 'not listed'} (model_type {result['model_type']})",
        "Size": f"{size_text(result['bytes'])} in {counted(result['shards'], 'shard')}; experts are {share:.0%} of it",
        "Experts": "; ".join(dict.fromkeys(shapes)),
        "Scheme": experts_text(result),
        "Format": format_text(result),
    }
    if others := result["other_quantized_modules"]:
        facts["Others"] = counted(others, "quantized module")
    if cache := result["kv_cache"]:
        facts["KV cache"] = kv_cache_text(cache)
    if record := result["record"]:
        source = record["source"] or "a local folder"
        facts["Source"] = f"{source}, by {record['method']}, moeq {record['moeq_version']}"
    if result["format"] == "plain":
        return f"{labelled_lines(facts)}\n{_sizes_text(result['estimated_bytes'])}"
    model = result["model"]
    return "\n".join([labelled_lines(facts), loaders_text(result, model), *_serving_lines(result, model)])


def _sizes_text(estimated_bytes: Mapping[str, int]) -> str:
    """Return a line for each output size, smallest first, with the schemes that give it."""
    schemes_by_size: dict[str, list[str]] = {}
    for scheme, nbytes in sorted(estimated_bytes.items(), key=lambda item: item[1]):
        schemes_by_size.setdefault(size_text(nbytes), []).append(scheme)
    lines = [f"  {size:>9}  {', '.join(schemes)}" for size, schemes in schemes_by_size.items()]
    return "\n".join(["Size by scheme:", *lines])


def summary_text(result: Result) -> str:
    """Return what `moeq quantize` and `moeq convert` print at their end."""
    before, after, output = result["source_bytes"], result["output_bytes"], result["output"]
    shards = counted(result["shards"], "shard")
    facts = {
        "Experts": experts_text(result),
        "Format": format_text(result),
        "Size": f"{size_text(before)} to {size_text(after)} ({after / before:.0%}) in {shards}",
    }
    if method := result["method"]:
        facts["Experts"] += f"; by {method}"
    if smoothed := result.get("smoothed_layers"):
        facts["Experts"] += f"; {counted(smoothed, 'layer')} smoothed"
    if cache := result["kv_cache"]:
        facts["KV cache"] = kv_cache_text(cache)
    if widened := result["widened_modules"]:
        facts["Widened"] = f"{counted(widened, 'quantized module')}, to bf16"
    if coverage := result.get("coverage"):
        facts["Coverage"] = ", ".join(f"{key.replace('_', ' ')} {value}" for key, value in coverage.items())
    if (seconds := result.get("seconds")) and not result["up_to_date"]:
        facts["Time"] = f"{seconds:.1f} s ({size_text(before / seconds)}/s) on {result['device']}"
    body = f"{labelled_lines(facts)}\n{loaders_text(result, output)}"
    if result["dry_run"] and not result["up_to_date"]:
        return f"Would write {output}\n{body}"
    outcome = f"{output} is up to date" if result["up_to_date"] else f"Wrote {output}"
    check = f"Check it with: {shlex.join(['moeq', 'verify', _not_an_option(output)])}"
    return "\n".join([outcome, body, check, *_serving_lines(result, output)])
