"""The results of `inspect`, `quantize` and `convert`, as text."""

from collections.abc import Mapping
from pathlib import Path

from moeq.display.serving import engines_in_brief, engines_in_full, serving_lines
from moeq.display.shell import verify_command
from moeq.display.text import Result, counted, labelled_lines, size_text, wrapped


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


def inspection_text(result: Result) -> str:
    """Return what `moeq inspect` prints."""
    shapes = [
        "{experts} of {hidden_size} x {intermediate_size} a layer, stored {storage}".format_map(layer)
        for layer in result["layers"]
    ]
    family = result["family"] or f"model_type {result['model_type']}, which is not listed"
    size = f"{size_text(result['bytes'])} in {counted(result['shards'], 'shard')}"
    share = result["expert_bytes"] / result["bytes"]
    facts = {
        "Model": f"{result['model']} ({family})",
        "Files": f"{format_text(result)}; {size}, {share:.0%} of it experts",
        "Experts": "; ".join(dict.fromkeys(shapes)),
        "Scheme": experts_text(result),
    }
    if others := result["other_quantized_modules"]:
        facts["Scheme"] += f"; {counted(others, 'other quantized module')}"
    if cache := result["kv_cache"]:
        facts["KV cache"] = kv_cache_text(cache)
    if record := result["record"]:
        source = record["source"] or "a local folder"
        facts["Source"] = f"{source}, by {record['method']}, moeq {record['moeq_version']}"
    if result["format"] == "plain":
        return f"{labelled_lines(facts)}\n{_sizes_text(result['estimated_bytes'])}"
    facts["Loads in"] = engines_in_full(result)
    cautions = [wrapped(f"Caution: {caution}") for caution in result["cautions"]]
    return "\n".join([labelled_lines(facts), *cautions, *serving_lines(result, result["model"])])


def _sizes_text(estimated_bytes: Mapping[str, int]) -> str:
    """Return a line for each output size, smallest first, with the schemes that give it."""
    schemes_by_size: dict[str, list[str]] = {}
    for scheme, nbytes in sorted(estimated_bytes.items(), key=lambda item: item[1]):
        schemes_by_size.setdefault(size_text(nbytes), []).append(scheme)
    lines = [f"  {size:>9}  {', '.join(schemes)}" for size, schemes in schemes_by_size.items()]
    return "\n".join(["Size by scheme:", *lines])


def summary_text(result: Result) -> str:
    """Return what `moeq quantize` and `moeq convert` print at their end, the last of which is how to serve it."""
    output = _from_here(Path(result["output"]))
    check = [f"Check it: {verify_command(output)}"]
    if result["up_to_date"]:
        outcome = f"{output} is up to date"
    elif result["dry_run"]:
        outcome, check = f"Would write {output}", []
    else:
        outcome = f"Wrote {output} in {result['seconds']:.1f} s, on {result['device']}"
    return "\n".join([outcome, labelled_lines(_summary_facts(result)), *check, *serving_lines(result, output)])


def _summary_facts(result: Result) -> dict[str, str]:
    before, after = result["source_bytes"], result["output_tensor_bytes"]
    shards = counted(result["shards"], "shard")
    facts = {
        "Experts": experts_text(result),
        "Others": ", ".join(f"{scheme} in {counted(count, 'module')}" for scheme, count in result["linears"].items()),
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
        facts["Text"] = _coverage_text(coverage)
    return facts | {"Loads in": engines_in_brief(result)}


def _coverage_text(coverage: Result) -> str:
    """Return how many tokens calibration ran, and how many of them the experts saw."""
    text = counted(coverage["tokens"], "token")
    if "experts" in coverage:
        text += f"; the median expert saw {coverage['median_tokens_each']:,}, the rarest {coverage['fewest_tokens']:,}"
    return text


def _from_here(path: Path) -> str:
    """Return a path from the current folder if it lies there, and otherwise whole."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
