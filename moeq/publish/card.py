"""The model card: where the checkpoint came from, how it was made, how accurate it is and how to run it."""

import math
import re
import shlex
from collections import Counter

import jinja2
from huggingface_hub import ModelCardData

from moeq.checkpoint.accuracy import Accuracy, Measurement
from moeq.checkpoint.module_groups import module_groups
from moeq.checkpoint.reader import Checkpoint
from moeq.checkpoint.record import RECIPE, Record
from moeq.display.checkpoint import experts_text, format_text, kv_cache_text
from moeq.display.shell import command_for, convert_command
from moeq.display.text import counted
from moeq.display.verification import arithmetic_text
from moeq.families.roles import Role
from moeq.formats.schemes import SCHEMES
from moeq.inspection import describe_stored_experts
from moeq.json_types import Json
from moeq.pipeline.recipe import recipe_yaml, saved_recipe
from moeq.publish.own_card import OwnCard
from moeq.publish.refs import Address
from moeq.publish.repository import MAIN

LOCAL_TEXT = "unpublished-text"
"""The name that a published recipe gives a calibration text which readers cannot fetch."""
ACCURACY_ROWS = {
    "kl": ("KL divergence from the source, mean per token", ".4g"),
    "kl_standard_error": ("its standard error", ".2g"),
    "kl_p99": ("its 99th percentile", ".4g"),
    "top1_agreement": ("Same most likely token", ".2%"),
    "perplexity": ("Perplexity", ".3f"),
    "source_perplexity": ("Perplexity of the source", ".3f"),
    "routing_changed": ("Routing changed", ".2%"),
}
"""The label and number format of each row of the card's accuracy table."""
ROLE_LABELS = {
    Role.ATTENTION: "Attention",
    Role.DENSE: "Dense MLPs",
    Role.SHARED: "Shared experts",
    Role.HEAD: "Head",
    Role.ROUTER: "Routers",
    Role.OTHER: "Other modules",
}


def model_card(
    address: Address, record: Record, checkpoint: Checkpoint, inherited: Json, accuracy: Accuracy, own: OwnCard | None
) -> str:
    """Return the README.md of an upload, from a checkpoint, its published record and any card of the team's own."""
    metadata = _metadata(record, inherited, own.metadata if own else {})
    sections = _sections(address, record, checkpoint, inherited, accuracy)
    text = own.around(sections) if own else f"# {_text(address.repo.partition('/')[2])}\n\n{sections}"
    return f"---\n{metadata.to_yaml()}\n---\n\n{text}"


def _metadata(record: Record, inherited: Json, own: Json) -> ModelCardData:
    """Return the card's fields. A team's own replace the source's, but not what moeq knows of the checkpoint."""
    own_tags = [own["tags"]] if isinstance(own.get("tags"), str) else own.get("tags") or []
    known = {
        "base_model": record.source or own.get("base_model"),
        "base_model_relation": "quantized",
        "tags": ["moeq", "moe", record.scheme, *(tag for tag in own_tags if tag not in SCHEMES)],
    }
    if own.get("license", inherited.get("license")) != inherited.get("license"):
        inherited = {key: value for key, value in inherited.items() if not key.startswith("license")}
    fields: Json = {"library_name": "transformers", **inherited, **own, **known}
    return ModelCardData(**fields)


def _sections(address: Address, record: Record, checkpoint: Checkpoint, inherited: Json, accuracy: Accuracy) -> str:
    """Return all that moeq says of a checkpoint.

    A bare Hub id means main, and engines differ in how they take a revision. So another branch is downloaded first.
    """
    description = describe_stored_experts(checkpoint)
    model, name, download = address.repo, address.repo.partition("/")[2], None
    if address.branch != MAIN:
        name += f"-{address.branch.replace('/', '-')}"
        model = f"./{name}"
        download = shlex.join(["hf", "download", address.repo, "--revision", address.branch, "--local-dir", model])
    flags = description["convert_with"]
    licence = inherited.get("license_name") or inherited.get("license") or []
    template = _environment().get_template("card.md.jinja")
    return template.render(
        model=model,
        download=download,
        record=record,
        experts=experts_text(description),
        linears=_linears_by_role(checkpoint),
        kv_cache=kv_cache_text(description["kv_cache"]) if description["kv_cache"] else None,
        layout=format_text(description),
        commands=_loaders_by_command(model, description["loads_in"]),
        kernel_ready=bool(description["target"]),
        served=description["served"],
        cautions=description["cautions"],
        convert=convert_command(model, name, flags) if flags else None,
        failures=accuracy.failures,
        measurement=accuracy.measurement,
        figures=_figures(accuracy),
        texts=len(accuracy.series),
        missed_gates=_missed_gates(record, accuracy.measurement) if accuracy.measurement else [],
        verify=_verify_command(model, record, accuracy.measurement),
        recipe=recipe_yaml(record.recipe).decode().partition("\n")[2],
        recipe_file=RECIPE,
        is_text_unpublished=LOCAL_TEXT in saved_recipe(record.recipe).calibration,
        licences=licence if isinstance(licence, list) else [licence],
        licence_link=inherited.get("license_link"),
    )


def _linears_by_role(checkpoint: Checkpoint) -> dict[str, str]:
    """Return the schemes of the quantized modules outside the routed experts, in words, by their role's label."""
    counts: dict[Role, Counter[str]] = {role: Counter() for role in ROLE_LABELS}
    for group in module_groups(checkpoint):
        linears = filter(None, map(checkpoint.linears.get, group.modules))
        counts[group.role].update(str(linear.scheme) for linear in linears)
    return {
        ROLE_LABELS[role]: ", ".join(f"{scheme} in {counted(count, 'module')}" for scheme, count in schemes.items())
        for role, schemes in counts.items()
        if schemes
    }


def _loaders_by_command(model: str, loaders: list[Json]) -> dict[str, list[Json]]:
    commands: dict[str, list[Json]] = {}
    for loader in loaders:
        commands.setdefault(command_for(loader["command"], model), []).append(loader)
    return commands


def _figures(accuracy: Accuracy) -> dict[str, str]:
    if accuracy.measurement is None:
        return {}
    values = accuracy.measurement.model_dump()
    figures = {
        label: "not finite" if values[key] is None else format(values[key], style)
        for key, (label, style) in ACCURACY_ROWS.items()
    }
    if stretches := [kl for series in accuracy.series.values() for kl in series.kl]:
        figures[f"Mean KL on the worst of {len(stretches)} stretches of text"] = format(max(stretches), ".4g")
    return figures


def _missed_gates(record: Record, measured: Measurement) -> list[str]:
    """Return the recipe's gates that the figures miss. A verify may have had looser ones."""
    recipe, kl_p99 = saved_recipe(record.recipe), math.inf if measured.kl_p99 is None else measured.kl_p99
    missed = {
        "max_kl": recipe.max_kl is not None and measured.kl > recipe.max_kl,
        "max_kl_p99": recipe.max_kl_p99 is not None and kl_p99 > recipe.max_kl_p99,
        "min_top1": (measured.top1_agreement or 0) < (recipe.min_top1 or 0),
    }
    return [f"{gate}: {record.recipe[gate]}" for gate, is_missed in missed.items() if is_missed]


def _verify_command(model: str, record: Record, measurement: Measurement | None) -> str:
    """Return the command that measures the checkpoint, in the arithmetic of the card's figures if it has any."""
    words = ["moeq", "verify", model]
    if not record.source:
        words += ["--against", "SOURCE"]
    if measurement and measurement.engine:
        words += ["--engine", measurement.engine, "--target", str(measurement.hardware)]
    if measurement and measurement.weights_only:
        words.append("--weights-only")
    return shlex.join(words)


def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("moeq.publish", "."),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"text": _text, "code": _code, "fenced": _fenced, "quoted": shlex.quote}
    environment.globals["arithmetic_text"] = arithmetic_text
    return environment


def _text(text: str) -> str:
    """Return `text` on one line, with nothing left that Markdown or the Hub would turn into markup."""
    return re.sub(r"([\\`*_\[\]<>&|~#$:@])", r"\\\1", " ".join(text.split()))


def _code(text: str) -> str:
    """Return `text` as inline code."""
    text = " ".join(str(text).split())
    if "`" not in text:
        return f"`{text}`"
    return f"{_ticks(text, 1)} {text} {_ticks(text, 1)}"


def _fenced(text: str, language: str) -> str:
    """Return `text` as a code block."""
    return f"{_ticks(text, 3)}{language}\n{text.strip()}\n{_ticks(text, 3)}\n"


def _ticks(text: str, fewest: int) -> str:
    """Return a run of backticks that is longer than any in `text`."""
    return "`" * max([fewest, *(len(run) + 1 for run in re.findall("`+", text))])
