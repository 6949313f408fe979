"""The report of `moeq tune`, as text."""

from moeq.display.text import Result, labelled_lines, table


def tuning_text(result: Result) -> str:
    """Return a table for each kind of layer, and whether the search had time to finish."""
    ending = f"Searched for {result['seconds']:.0f} s on {result['gpu']}."
    if any(batch["stored_for"] for layer in result["layers"] for batch in layer["batches"]):
        ending += " FusedMoE and the vLLM plug-in take the stored tiles from their next start."
    if not result["finished"]:
        ending += " The time ran out: the same command goes on from what is stored."
    return "\n\n".join([*map(_layer_text, result["layers"]), ending])


def _layer_text(layer: Result) -> str:
    experts, hidden, intermediate = layer["shape"]
    description = f"{layer['scheme']}, {experts} experts of {hidden} x {intermediate}, top-{layer['top_k']}"
    if not layer["batches"]:
        return labelled_lines({f"Layer {layer['layer']}": f"{description}: not reached"})
    heading = labelled_lines({f"Layer {layer['layer']}": description, "File": layer["file"]})
    return f"{heading}\n\n{table([_row(batch) for batch in layer['batches']])}"


def _row(batch: Result) -> Result:
    stored_for = batch["stored_for"]
    return {
        "tokens": batch["tokens"],
        "default us": f"{batch['default_microseconds']:.1f}",
        "tuned us": f"{batch['microseconds']:.1f}" if stored_for else "-",
        "stored for": f"{stored_for[0]} to {stored_for[1]} tokens" if stored_for else "-",
        "tried": batch["tried"],
        "failed": batch["failed"],
    }
