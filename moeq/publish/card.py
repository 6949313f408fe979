"""The model card: where the checkpoint came from, how it was made, how accurate it is and how to run it."""

import math
import re
import shlex
from pathlib import Path
from typing import Any

import yaml

from moeq.checkpoint.documents import Json, read_bytes
from moeq.checkpoint.record import RECIPE, Record
from moeq.display.checkpoint import convert_command, experts_text, format_text
from moeq.errors import MoeqError
from moeq.pipeline.recipe import recipe_yaml
from moeq.publish.scrub import LOCAL_PATH, LOCAL_TEXT

CARD = "README.md"
INHERITED = ("license", "license_name", "license_link", "pipeline_tag", "language")
LARGEST_CARD = 10_000_000
FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)\n---[ \t]*(?:\n|$)", re.DOTALL)
FIGURES = {
    "kl": ("KL divergence from the source, mean per token", ".4g"),
    "kl_standard_error": ("its standard error", ".2g"),
    "kl_p99": ("its 99th percentile", ".4g"),
    "top1_agreement": ("Same most likely token", ".2%"),
    "perplexity": ("Perplexity", ".3f"),
    "source_perplexity": ("Perplexity of the source", ".3f"),
    "routing_changed": ("Routing changed", ".2%"),
}


def inherited_fields(folder: Path) -> Json:
    """The licence and the like, from the source's card, which quantizing copied into `folder`."""
    path = next((path for path in sorted(folder.iterdir()) if path.name.lower() == CARD.lower()), None)
    if path is None:
        return {}
    data = read_bytes(path, LARGEST_CARD)
    text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", errors="replace")
    match = FRONT_MATTER.match(text.replace("\r\n", "\n"))
    try:
        found = yaml.load(match[1], yaml.BaseLoader) if match else None  # every value stays text: `no` is Norwegian
    except (yaml.YAMLError, RecursionError) as error:
        raise MoeqError(
            f"The licence cannot be read, because the top of {path} is not valid YAML: "
            f"{' '.join(str(error).split())}. Mend it."
        ) from None
    fields = {key.lower(): value for key, value in found.items()} if isinstance(found, dict) else {}
    return {key: fields[key] for key in INHERITED if _is_public_text(fields.get(key))}


def _is_public_text(value: Any) -> bool:
    members = value if isinstance(value, list) else [value]
    texts = [one for one in members if isinstance(one, str) and one not in ("", "~", "null")]
    return bool(members) and texts == members and not any(map(LOCAL_PATH.fullmatch, texts))


def model_card(repo: str, record: Record, experts: Json, inherited: Json, measured: Json) -> str:
    """`record` and `measured` are the public ones, and `experts` is from `describe_checkpoint`."""
    origin = {"base_model": record.source} if record.source else {}
    metadata = inherited | origin | {"base_model_relation": "quantized", "tags": ["moeq", "moe", record.scheme]}
    source = "a model that is not named here"
    if record.source:
        source = f"{_code(record.source)} at commit {_code(record.revision)}"
    blocks = [
        f"---\n{yaml.safe_dump(metadata, sort_keys=False, width=math.inf)}---",
        f"# {_plain(repo.partition('/')[2])}",
        f"This is {source}, with its experts rewritten by moeq {_plain(record.moeq_version)}.",
        f"- Experts: {_plain(experts_text(experts))}\n- Format: {_plain(format_text(experts))}",
        *_running(repo, experts),
        *_accuracy(repo, record, measured),
        *_recipe(record),
        *_licence(inherited),
    ]
    return "\n\n".join(blocks) + "\n"


def _running(repo: str, experts: Json) -> list[str]:
    blocks, model = ["## Run it"], shlex.quote(repo)
    by_command: dict[str, list[str]] = {}
    for loader in experts["loads_in"]:
        sizes = f", TP {'/'.join(map(str, loader['tp']))}" if loader["tp"] else ""
        note = f"; {loader['note']}" if loader["note"] else ""
        line = f"- {loader['engine']} on {loader['hardware']}{sizes} ({loader['evidence']}{note})"
        by_command.setdefault(loader["command"].replace("{model}", model), []).append(line)
    for command, lines in by_command.items():
        blocks += ["\n".join(lines), _fenced(command, "python" if command.endswith(")") else "sh")]
    blocks += [f"**Caution:** {caution}" for caution in experts["cautions"]]
    if flags := experts["convert_with"]:
        blocks += ["Serving engines refuse kernel-ready weights. For them, convert first, which loses nothing:"]
        blocks += [_fenced(convert_command(repo, repo.partition("/")[2], flags), "sh")]
    elif not by_command:
        blocks += ["No serving engine is known to load this format for this model."]
    if by_command:
        blocks += ['"Read from source" means that the engine\'s loader was read, and not run, for this format.']
    python = "import moeq.hf\nfrom transformers import AutoModelForCausalLM\n\n"
    python += f'model = AutoModelForCausalLM.from_pretrained("{repo}")'
    return [*blocks, "In transformers, with moeq's FusedMoE:", _fenced(python, "python")]


def _accuracy(repo: str, record: Record, measured: Json) -> list[str]:
    command = _fenced(f"moeq verify {shlex.quote(repo)}" + ("" if record.source else " --against SOURCE"), "sh")
    if not measured:
        return ["## Accuracy", "Accuracy has not been measured for this checkpoint. To measure it:", command]
    text = _plain(measured["text"])
    verdict = "It passed." if measured["passed"] else "**It failed that check.**"
    if measured["weights_only"]:
        verdict += " Activations were left unrounded, so these figures show the error of the weights alone."
    rows = [
        f"| {label} | {'not finite' if measured[key] is None else format(measured[key], style)} |"
        for key, (label, style) in FIGURES.items()
        if key in measured
    ]
    return [
        "## Accuracy",
        f"`moeq verify` compared these files with the source on {measured['tokens']:,} tokens of {text}. {verdict}",
        "\n".join(["| Measure | Value |", "|---|---|", *rows]),
        "These are not benchmark scores. To measure on a text of your own, add `--text FILE` to:",
        command,
    ]


def _recipe(record: Record) -> list[str]:
    source = (
        f"{shlex.quote(record.source)} --revision {shlex.quote(str(record.revision))}" if record.source else "SOURCE"
    )
    settings = recipe_yaml(record.recipe).decode().partition("\n")[2]
    blocks = ["## Recipe", _fenced(settings.rstrip(), "yaml"), f"That is `{RECIPE}`. To apply it:"]
    blocks += [_fenced(f"moeq quantize {source} --recipe {RECIPE}", "sh")]
    if record.recipe.get("calibration") == LOCAL_TEXT:
        blocks += ["The calibration text is not published, so add `--calibration FILE` with one of your own."]
    return blocks


def _licence(inherited: Json) -> list[str]:
    names = inherited.get("license_name") or inherited.get("license")
    if not names:
        return ["## Licence", "The source's card names no licence. Whatever terms bind the source bind this copy."]
    listed = ", ".join(map(_code, names if isinstance(names, list) else [names]))
    link = f" ({_code(inherited['license_link'])})" if "license_link" in inherited else ""
    return ["## Licence", f"The source's licence applies: {listed}{link}."]


def _plain(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>&|~#$:@])", r"\\\1", " ".join(text.split()))


def _ticks(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _code(value: object) -> str:
    text = " ".join(str(value).split())
    ticks, space = _ticks(text, 1), " " * ("`" in text)
    return f"{ticks}{space}{text}{space}{ticks}"


def _fenced(text: str, language: str) -> str:
    return f"{_ticks(text, 3)}{language}\n{text}\n{_ticks(text, 3)}"
