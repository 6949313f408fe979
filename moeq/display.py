"""The commands' results as text for people."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from moeq.progress import size_text

Result = Mapping[str, Any]

PROBLEMS_SHOWN = 20


def table(rows: Sequence[Result]) -> str:
    def cell(value: Any) -> str:
        return ", ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)

    lines = [list(rows[0]), *([cell(value) for value in row.values()] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _fields(**values: str | None) -> str:
    return "\n".join(f"{name.capitalize():<9} {value}" for name, value in values.items() if value)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _figure(value: float | None, style: str = ".4f") -> str:
    return "not finite" if value is None else format(value, style)


def experts_text(result: Result) -> str:
    schemes = ", ".join(f"{scheme} in {_count(count, 'layer')}" for scheme, count in result["schemes"].items())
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
        f"{one['experts']} of {one['hidden_size']} x {one['intermediate_size']} a layer, stored {one['storage']}"
        for one in result["layers"]
    ]
    by_size: dict[str, list[str]] = {}
    for scheme, size in sorted(result["estimated_bytes"].items(), key=lambda item: item[1]):
        by_size.setdefault(size_text(size), []).append(scheme)
    share, record = result["expert_bytes"] / result["bytes"], result["record"]
    head = _fields(
        model=result["model"],
        family=f"{result['family'] or 'not listed'} (model_type {result['model_type']})",
        size=f"{size_text(result['bytes'])} in {_count(result['shards'], 'shard')}; experts are {share:.0%} of it",
        experts="; ".join(dict.fromkeys(shapes)),
        scheme=experts_text(result),
        format=format_text(result),
        others=result["other_quantized_modules"] and _count(result["other_quantized_modules"], "quantized module"),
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
    head = _fields(
        experts=experts_text(result) + (f"; by {result['method']}" if result["method"] else ""),
        format=format_text(result),
        size=f"{size_text(before)} to {size_text(after)} ({after / before:.0%}) in {_count(result['shards'], 'shard')}",
        widened=result["widened_modules"] and f"{_count(result['widened_modules'], 'quantized module')}, to bf16",
        coverage=coverage and ", ".join(f"{key.replace('_', ' ')} {value}" for key, value in coverage.items()),
        time=seconds and f"{seconds:.1f} s ({size_text(before / seconds)}/s) on {result['device']}",
    )
    if result["dry_run"]:
        return f"Would write {result['output']}\n{head}\n{loaders_text(result, result['output'])}"
    check = shlex.join(["moeq", "verify", result["output"]])
    return f"Wrote {result['output']}\n{head}\n{loaders_text(result, result['output'])}\nCheck it with: {check}"


def verification(result: Result) -> str:
    rows = []
    for layer in result["layers"]:
        worst = layer["worst_expert"]
        row = {"layer": layer["name"], "error": _figure(layer["relative_error"]), "worst expert": worst}
        row |= {"its error": _figure(layer["experts"][worst]), "its bound": _figure(layer["bound"])}
        if "real_error" in layer:
            row |= {"error on text": _figure(layer["real_error"]), "rerouted": _figure(layer["routing_changed"], ".1%")}
        rows.append(row)
    lines = [table(rows)] if rows else []
    lines.append(_fields(source=result["source"], scheme=result["scheme"], backend=result["backend"]))
    if result.get("kl") is not None:
        error, tail = _figure(result["kl_standard_error"]), _figure(result["kl_p99"], ".3f")
        ours, theirs = (_figure(result[key], ".2f") for key in ("perplexity", "source_perplexity"))
        lines += [
            f"KL        {result['kl']:.4f} +/- {error} nats a token over {result['tokens']:,}; 99th percentile {tail}",
            f"Top-1     {result['top1_agreement']:.1%} agree; {result['routing_changed']:.1%} of routings changed",
            f"PPL       {ours}; the source's is {theirs}",
        ]
    lines += [f"Note: {note}" for note in result["notes"]]
    problems = result["problems"]
    lines += [f"Problem: {problem}" for problem in problems[:PROBLEMS_SHOWN]]
    if len(problems) > PROBLEMS_SHOWN:
        lines.append(f"... and {len(problems) - PROBLEMS_SHOWN:,} more; --json lists them all.")
    verdict = f"FAILED: {_count(len(problems), 'problem')}" if problems else "PASSED"
    return "\n".join([*filter(None, lines), verdict if problems or result["source"] else "PASSED, without a source"])


def uploaded(result: Result) -> str:
    verb, deleted = "Would upload" if result["dry_run"] else "Uploaded", result["deleted"]
    lines = [f"{verb} {_count(len(result['files']), 'file')}, {size_text(result['bytes'])}, to {result['url']}"]
    lines += [f"Stale files {'to remove' if result['dry_run'] else 'removed'}: {', '.join(deleted)}"] * bool(deleted)
    return "\n".join([*lines, "", result["card"]] if result["dry_run"] else lines)
