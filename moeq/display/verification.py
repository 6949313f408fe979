"""The result of `verify`, as text."""

from collections.abc import Iterator

from moeq.display.text import Result, labelled_lines, table

MESSAGES_SHOWN = 20


def verification_text(result: Result) -> str:
    """Return what `moeq verify` prints: the figures, the messages and, last, the verdict.

    A failure also gets a table of all layers.
    """
    verdict = {key: one_line(text) for key, text in result["verdict"].items()}
    facts = {"Source": one_line(result["source"] or ""), "Layers": _layers_text(result)}
    if result["arithmetic"]:
        computed = one_line(arithmetic_text(result["arithmetic"], result["engine"], result["hardware"]))
        facts["Computed"] = "" if computed in verdict["loss"] else computed
    shows_table = result["layers"] and not result["passed"]
    lines = [
        table([_layer_row(layer) for layer in result["layers"]]) if shows_table else "",
        labelled_lines(facts),
        *map(labelled_lines, _figures(result)),
        *messages_text("Note", result["notes"]),
        *messages_text("Warning", result["warnings"]),
        *messages_text("Problem", result["problems"]),
        verdict["headline"],
        labelled_lines({"Files": verdict["files"], "Loss": verdict["loss"]}),
    ]
    return "\n".join(filter(None, lines))


def arithmetic_text(operands: str, engine: str | None, hardware: str | None) -> str:
    """Return what a figure was computed with, and whose arithmetic that is."""
    whose = f"simulating {engine} on {hardware}" if engine else "the scheme's own arithmetic"
    return f"{operands}, {whose}"


def one_line(text: str) -> str:
    """Return `text` with line breaks and control characters escaped, so that a checkpoint's names forge no line."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def figure(value: float | None, style: str = ".4f") -> str:
    return "not finite" if value is None else format(value, style)


def _layer_row(layer: Result) -> Result:
    worst = layer["worst_expert"]
    row = {
        "layer": one_line(layer["name"]),
        "error": figure(layer["relative_error"]),
        "worst expert": worst,
        "its error": figure(layer["experts"][worst]),
        "its bound": figure(layer["bound"]),
    }
    if "real_error" in layer:
        row["error on text"] = figure(layer["real_error"])
        row["rerouted"] = figure(layer["routing_changed"], ".1%")
    return row


def _layers_text(result: Result) -> str:
    """Return the layers' schemes, the backend that ran them and, if all passed, their largest relative error."""
    text = result["scheme"] or ""
    if result["backend"]:
        text += f" (backend {result['backend']})"
    if result["layers"] and result["passed"]:
        worst = max(result["layers"], key=lambda layer: layer["relative_error"] or 0)
        text += f"; within bounds. The furthest off is {worst['name']}, by {figure(worst['relative_error'], '.1%')}"
    return one_line(text)


def _figures(result: Result) -> Iterator[dict[str, str]]:
    """Yield the figures of each text, and of the first tokens, by their labels."""
    texts = result.get("texts", [])
    if texts and result["weights_only"]:
        yield {"On text": "the stored weights alone, with activations left unquantized"}
    for text in texts:
        yield {"Text": one_line(text["text"]) if texts[1:] else "", **_text_figures(text)}
    if (first := result.get("first_tokens")) and first["sinks"]:
        yield {"Sinks": sinks_text(first)}


def _text_figures(text: Result) -> dict[str, str]:
    ours, theirs = figure(text["perplexity"], ".2f"), figure(text["source_perplexity"], ".2f")
    if text["kl"] is None:
        return {"PPL": f"{ours} over {text['tokens']:,} tokens" if text["perplexity"] else ""}
    error, tail = figure(text["kl_standard_error"]), figure(text["kl_p99"], ".3f")
    return {
        "KL": f"{text['kl']:.4f} +/- {error} over {text['tokens']:,} tokens; p99 {tail}; "
        f"worst window {figure(text['kl_worst_window'])}",
        "Top-1": f"{text['top1_agreement']:.1%} agree; {text['routing_changed']:.1%} of routings changed",
        "PPL": f"{ours}; the source's is {theirs}",
        "Baseline": difference_text(text["baseline"]) if text["baseline"] else "",
    }


def difference_text(difference: Result) -> str:
    """Return how one KL compares with another, such as "worse: +0.0120 +/- 0.0020"."""
    if difference["outcome"] == "equal" or difference["kl"] is None:
        return difference["outcome"]
    unpaired = "" if difference["paired"] else ", unpaired"
    return f"{difference['outcome']}: {difference['kl']:+.4f} +/- {difference['standard_error']:.4f}{unpaired}"


def sinks_text(first: Result) -> str:
    """Return how many of the source's attention sinks a checkpoint keeps."""
    kept = first["sinks"] - len(first["lost"])
    return f"{kept} of {first['sinks']} sampled first tokens still become attention sinks, as in the source"


def messages_text(label: str, messages: list[str]) -> list[str]:
    lines = [f"{label}: {one_line(message)}" for message in messages[:MESSAGES_SHOWN]]
    if len(messages) > MESSAGES_SHOWN:
        lines.append(f"... and {len(messages) - MESSAGES_SHOWN:,} more; --json lists them all.")
    return lines
