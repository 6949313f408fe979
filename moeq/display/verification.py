"""The result of `verify`."""

from moeq.display.text import Result, counted, fields, table

PROBLEMS_SHOWN = 20


def figure(value: float | None, style: str = ".4f") -> str:
    return "not finite" if value is None else format(value, style)


def verification(result: Result) -> str:
    rows = []
    for layer in result["layers"]:
        worst = layer["worst_expert"]
        row = {"layer": layer["name"], "error": figure(layer["relative_error"]), "worst expert": worst}
        row |= {"its error": figure(layer["experts"][worst]), "its bound": figure(layer["bound"])}
        if "real_error" in layer:
            row |= {"error on text": figure(layer["real_error"]), "rerouted": figure(layer["routing_changed"], ".1%")}
        rows.append(row)
    lines = [table(rows)] if rows else []
    lines.append(fields(source=result["source"], scheme=result["scheme"], backend=result["backend"]))
    if result.get("kl") is not None:
        error, tail = figure(result["kl_standard_error"]), figure(result["kl_p99"], ".3f")
        ours, theirs = (figure(result[key], ".2f") for key in ("perplexity", "source_perplexity"))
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
    verdict = f"FAILED: {counted(len(problems), 'problem')}" if problems else "PASSED"
    return "\n".join([*filter(None, lines), verdict if problems or result["source"] else "PASSED, without a source"])
