"""The results of `inspect`, `quantize` and `convert`."""

import shlex
from collections.abc import Mapping

from moeq.display.text import Result, counted, fields
from moeq.progress import size_text


def experts_text(result: Result) -> str:
    schemes = ", ".join(f"{scheme} in {counted(count, 'layer')}" for scheme, count in result["schemes"].items())
    return f"{schemes}; {result['bits_per_weight']:.2f} bits per weight"


def format_text(result: Result) -> str:
    return f"kernel-ready for {result['target']} at TP {result['tp']}" if result["target"] else result["format"]


def convert_command(checkpoint: str, name: str, flags: Mapping[str, str]) -> str:
    options = (word for flag, value in flags.items() for word in (f"--{flag}", value))
    return shlex.join(["moeq", "convert", checkpoint, "-o", f"{name}-{flags['engine']}", *options])


def loaders_text(result: Result, checkpoint: str) -> str:
    lines = ["Loads in:", "  moeq.FusedMoE, and transformers after `import moeq.hf`"]
    for loader in result["loads_in"]:
        sizes = f", TP {'/'.join(map(str, loader['tp']))}" if loader["tp"] else ""
        note = f"; {loader['note']}" if loader["note"] else ""
        lines.append(f"  {loader['engine']} on {loader['hardware']}{sizes} ({loader['evidence']}{note})")
    if flags := result["convert_with"]:
        lines.append("Serving engines refuse kernel-ready weights. For them:")
        lines.append("  " + convert_command(checkpoint, checkpoint, flags))
    elif result["target"]:
        lines.append("No serving engine loads these weights. For one, quantize the source again with --engine.")
    return "\n".join([*lines, *(f"Caution: {caution}" for caution in result["cautions"])])


def inspection(result: Result) -> str:
    shapes = [
        f"{one['experts']} of {one['hidden_size']} x {one['intermediate_size']} a layer, stored {one['naming']}"
        for one in result["layers"]
    ]
    by_size: dict[str, list[str]] = {}
    for scheme, size in sorted(result["estimated_bytes"].items(), key=lambda item: item[1]):
        by_size.setdefault(size_text(size), []).append(scheme)
    share, record = result["expert_bytes"] / result["bytes"], result["record"]
    head = fields(
        model=result["model"],
        family=f"{result['family'] or 'not listed'} (model_type {result['model_type']})",
        size=f"{size_text(result['bytes'])} in {counted(result['shards'], 'shard')}; experts are {share:.0%} of it",
        experts="; ".join(dict.fromkeys(shapes)),
        scheme=experts_text(result),
        format=format_text(result),
        others=result["other_quantized_modules"] and counted(result["other_quantized_modules"], "quantized module"),
        source=record
        and f"{record['source'] or 'a local folder'}, by {record['method']}, moeq {record['moeq_version']}",
    )
    if result["format"] != "plain":
        return f"{head}\n{loaders_text(result, result['model'])}"
    return "\n".join(
        [head, "Size by scheme:", *(f"  {size:>9}  {', '.join(names)}" for size, names in by_size.items())]
    )


def written(result: Result) -> str:
    before, after = result["source_bytes"], result["output_bytes"]
    seconds, coverage = result.get("seconds"), result.get("coverage")
    shards = counted(result["shards"], "shard")
    head = fields(
        experts=experts_text(result) + (f"; by {result['method']}" if result["method"] else ""),
        format=format_text(result),
        size=f"{size_text(before)} to {size_text(after)} ({after / before:.0%}) in {shards}",
        widened=result["widened_modules"] and f"{counted(result['widened_modules'], 'quantized module')}, to bf16",
        coverage=coverage and ", ".join(f"{key.replace('_', ' ')} {value}" for key, value in coverage.items()),
        time=seconds and f"{seconds:.1f} s ({size_text(before / seconds)}/s) on {result['device']}",
    )
    if result["dry_run"]:
        return f"Would write {result['output']}\n{head}\n{loaders_text(result, result['output'])}"
    check = shlex.join(["moeq", "verify", result["output"]])
    return f"Wrote {result['output']}\n{head}\n{loaders_text(result, result['output'])}\nCheck it with: {check}"
