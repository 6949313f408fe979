"""The text of `moeq plan`: a table of the choices that differ most, and the commands of those that fit."""

from collections.abc import Iterator

from moeq.display.text import Result, counted, size_text, table, wrapped

MOST_ROWS = 3


def plan_text(result: Result) -> str:
    """Return a plan as a heading, a table, commands and notes."""
    choices = _shown(result)
    rows = [_row(number, choice, result["gpus"]) for number, choice in enumerate(choices, start=1)]
    commands = [_commands(number, choice) for number, choice in enumerate(choices, start=1) if choice["fits"]]
    advice = "\n".join(commands) if commands else wrapped(_way_out(result, choices[0]))
    notes = [*result["notes"], *_footnotes(result, choices)]
    return "\n\n".join([_heading(result), table(rows), advice, "\n".join(map(wrapped, notes))]).rstrip()


def _shown(result: Result) -> list[Result]:
    """Return the best choice of each width and arithmetic, and the unquantized source among those that fit or last."""
    kinds: dict[tuple, Result] = {}
    for choice in result["choices"]:
        kinds.setdefault((choice["bits"], choice["bits"] < 8 and choice["native"]), choice)
    choices = [*list(kinds.values())[:MOST_ROWS], result["unquantized"]]
    return sorted(filter(None, choices), key=lambda choice: not choice["fits"])


def _heading(result: Result) -> str:
    first, *others = (f"{result['gpus']} x {one['gpu']} with {one['engine']}" for one in result["hardware"])
    room = " and ".join(size_text(one["room_bytes"]) for one in result["hardware"])
    return "\n".join(
        [
            wrapped(f"{result['model']} ({size_text(result['source_bytes'])}) on {first}"),
            *(f"  and on {other}" for other in others),
            wrapped(f"Each GPU has {room} for weights and a KV cache of {result['context']:,} tokens."),
        ]
    )


def _row(number: int, choice: Result, gpus: int) -> Result:
    servings = choice["servings"]
    arithmetic = (f"{'native' if one['native'] else 'emulated in'} {one['arithmetic']}" for one in servings)
    scheme = choice["scheme"] if choice["command"] else f"{choice['scheme']}, as it is"
    return {
        "": number,
        "scheme": scheme + "".join(f" +{flag.split()[0].removeprefix('--')}" for flag in choice["extras"]),
        "fits": "no" if not choice["fits"] else "yes" if choice["tp"] == gpus else f"on {choice['tp']}",
        "size": size_text(choice["checkpoint_bytes"]),
        "per GPU": size_text(choice["bytes_per_gpu"]),
        "read/token": size_text(choice["bytes_per_token"]),
        "arithmetic": " / ".join(dict.fromkeys(arithmetic)),
        "KL": f"{max(one['kl'] for one in servings):.3f}",
        "disk needed": size_text(choice["disk_bytes"]) if choice["disk_bytes"] else "none",
    }


def _commands(number: int, choice: Result) -> str:
    """Return a choice's commands under its number. A comment names the GPU where they differ, and gives any note."""
    servings = choice["servings"]
    differ = len({(one["serve_command"], *one["notes"]) for one in servings}) > 1
    lines = [choice["command"]] if choice["command"] else []
    for serving in servings if differ else servings[:1]:
        remarks = [serving["gpu"], *serving["notes"]] if differ else serving["notes"]
        lines.append(serving["serve_command"] + (f"  # {', '.join(remarks)}" if remarks else ""))
    return f"{number}  " + "\n   ".join(lines)


def _way_out(result: Result, smallest: Result) -> str:
    sentences = ["Nothing fits."]
    if needed := result["gpus_needed"]:
        sentences.append(f"It takes {needed} GPUs: give --gpus {needed}.")
    else:
        sentences.append("No number of these GPUs would do by tensor parallelism alone.")
    if tokens := min(one["max_context"] for one in smallest["servings"]):
        sentences.append(f"Or give --context {tokens} or less.")
    return " ".join(sentences)


def _footnotes(result: Result, choices: list[Result]) -> Iterator[str]:
    if any(choice["kl"] for choice in choices):
        yield f"KL is what {result['kl_measured_on']} lost that way on wikitext. `moeq verify` measures yours."
    for choice in choices:
        if choice["kl_is_guessed"]:
            yield f"The KL of {choice['scheme']} is a guess: {choice['kl_basis']}."
    if any(choice["calibrated"] and choice["fits"] for choice in choices):
        yield "--calibration runs the model, best on a GPU. Leaving it out is quicker, and about doubles KL."
    if hidden := sum(choice not in choices for choice in result["choices"]):
        yield f"--json has {counted(hidden, 'more choice')}."
