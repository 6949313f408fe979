"""The result of `compare`, as text."""

from moeq.display.text import Result, size_text, table
from moeq.display.verification import arithmetic_text, difference_text, figure, messages_text, one_line

LAYERS_SHOWN = 5


def comparison_text(result: Result) -> str:
    """Return what `moeq compare` prints: what was computed, then for each text the ranking and the layers."""
    checkpoints = [
        {
            "checkpoint": one_line(one["name"]),
            "source": one_line(one["source"]),
            "computed": arithmetic_text(one["arithmetic"], one["engine"], one["hardware"]),
        }
        for one in result["checkpoints"]
    ]
    parts = [table(checkpoints)]
    for text in result["texts"]:
        heading = f"On {text['ranking'][0]['tokens']:,} tokens of {one_line(text['text'])}, the lowest KL first:"
        parts.append(f"{heading}\n{table(ranking_rows(result, text))}")
        parts.append(f"The layers whose errors differ most:\n{table(layer_rows(text))}")
    return "\n\n".join(filter(None, [*parts, "\n".join(messages_text("Note", result["notes"]))]))


def ranking_rows(result: Result, text: Result) -> list[Result]:
    """Return the table of the checkpoints' figures on one text."""
    checkpoints = {one["name"]: one for one in result["checkpoints"]}
    return [
        {
            "checkpoint": one_line(row["name"]),
            "size": size_text(checkpoints[row["name"]]["bytes"]),
            "KL": f"{figure(row['kl'])} +/- {figure(row['kl_standard_error'])}",
            "p99": figure(row["kl_p99"], ".3f"),
            "worst window": figure(row["kl_worst_window"]),
            "top-1": figure(row["top1_agreement"], ".1%"),
            "perplexity": f"{figure(row['perplexity'], '.2f')} (source {figure(row['source_perplexity'], '.2f')})",
            "sinks lost": _sinks_lost(checkpoints[row["name"]]["first_tokens"]),
            "against the one above": difference_text(row["against_previous"]) if row["against_previous"] else "",
        }
        for row in text["ranking"]
    ]


def _sinks_lost(first_tokens: Result) -> str:
    return f"{len(first_tokens['lost'])} of {first_tokens['sinks']}"


def layer_rows(text: Result) -> list[Result]:
    """Return the table of each checkpoint's error in the layers where those differ most."""
    names = [row["name"] for row in text["ranking"]]
    return [
        {"MoE layer": layer["index"]}
        | {one_line(name): figure(layer["errors"][name]) if name in layer["errors"] else "" for name in names}
        for layer in text["layers"][:LAYERS_SHOWN]
    ]
