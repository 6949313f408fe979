"""The result of `compare`, as text."""

from moeq.display.text import Result, labelled_lines, size_text, table
from moeq.display.verification import arithmetic_text, difference_text, figure, messages_text, one_line

LAYERS_SHOWN = 3
ONLY_IN_THE_REPORT = ("p99", "worst window", "perplexity", "sinks lost")
"""The columns of a ranking for which a terminal has no room."""


def comparison_text(result: Result) -> str:
    """Return what `moeq compare` prints: what was computed, then for each text the ranking and the layers."""
    checkpoints = result["checkpoints"]
    computed = {one["name"]: arithmetic_text(one["arithmetic"], one["engine"], one["hardware"]) for one in checkpoints}
    facts = {
        "Source": _by_checkpoint({one["name"]: one["source"] for one in checkpoints}),
        "Computed": _by_checkpoint(computed),
        "Sinks": "\n".join(
            f"{one_line(one['name'])} loses {_sinks_lost(one['first_tokens'])}"
            for one in checkpoints
            if one["first_tokens"]["lost"]
        ),
    }
    lines = [labelled_lines(facts)]
    for text in result["texts"]:
        ranking = [
            {column: cell for column, cell in row.items() if column not in ONLY_IN_THE_REPORT}
            for row in ranking_rows(result, text)
        ]
        heading = f"On {text['ranking'][0]['tokens']:,} tokens of {one_line(text['text'])}, the lowest KL first:"
        lines += [heading, table(ranking), "The layers whose errors differ most:", table(layer_rows(text))]
    return "\n".join([*lines, *messages_text("Note", result["notes"])])


def _by_checkpoint(values: dict[str, str]) -> str:
    """Return the value that all checkpoints share, or else a line for each."""
    if len(set(values.values())) == 1:
        return one_line(next(iter(values.values())))
    return "\n".join(one_line(f"{name}: {value}") for name, value in values.items())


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
