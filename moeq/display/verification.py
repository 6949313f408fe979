"""The result of `verify`, as text."""

from moeq.display.text import Result, labelled_lines, table

MESSAGES_SHOWN = 20


def verification_text(result: Result) -> str:
    """Return what `moeq verify` prints: the layers' table, the figures, the messages and, last, the verdict."""
    facts = {key.capitalize(): one_line(result[key] or "") for key in ("source", "scheme", "backend")}
    if result["arithmetic"]:
        facts["Computed"] = one_line(arithmetic_text(result["arithmetic"], result["engine"], result["hardware"]))
    verdict = {key: one_line(text) for key, text in result["verdict"].items()}
    lines = [
        table([_layer_row(layer) for layer in result["layers"]]) if result["layers"] else "",
        labelled_lines(facts),
        *_figures(result),
        *_messages("Note", result["notes"]),
        *_messages("Warning", result["warnings"]),
        *_messages("Problem", result["problems"]),
        verdict["headline"],
        labelled_lines({"Files": verdict["files"], "Loss": verdict["loss"]}),
    ]
    return "\n".join(filter(None, lines))


def arithmetic_text(operands: str, engine: str | None, hardware: str | None) -> str:
    """Return what a figure was computed with, and whose arithmetic that is."""
    return f"{operands}, as {engine} serves it on {hardware}" if engine else f"{operands}, the scheme's own arithmetic"


def one_line(text: str) -> str:
    """Return `text` with line breaks and control characters escaped, so that a checkpoint's names forge no line."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def _figure(value: float | None, style: str = ".4f") -> str:
    return "not finite" if value is None else format(value, style)


def _layer_row(layer: Result) -> Result:
    worst = layer["worst_expert"]
    row = {
        "layer": one_line(layer["name"]),
        "error": _figure(layer["relative_error"]),
        "worst expert": worst,
        "its error": _figure(layer["experts"][worst]),
        "its bound": _figure(layer["bound"]),
    }
    if "real_error" in layer:
        row["error on text"] = _figure(layer["real_error"])
        row["rerouted"] = _figure(layer["routing_changed"], ".1%")
    return row


def _figures(result: Result) -> list[str]:
    if result.get("kl") is None:
        return []
    error, tail = _figure(result["kl_standard_error"]), _figure(result["kl_p99"], ".3f")
    ours, theirs = _figure(result["perplexity"], ".2f"), _figure(result["source_perplexity"], ".2f")
    return [
        "On text   the stored weights alone, with activations left unquantized" if result["weights_only"] else "",
        f"KL        {result['kl']:.4f} +/- {error} nats a token over {result['tokens']:,}; 99th percentile {tail}",
        f"Top-1     {result['top1_agreement']:.1%} agree; {result['routing_changed']:.1%} of routings changed",
        f"PPL       {ours}; the source's is {theirs}",
    ]


def _messages(label: str, messages: list[str]) -> list[str]:
    lines = [f"{label}: {one_line(message)}" for message in messages[:MESSAGES_SHOWN]]
    if len(messages) > MESSAGES_SHOWN:
        lines.append(f"... and {len(messages) - MESSAGES_SHOWN:,} more; --json lists them all.")
    return lines
