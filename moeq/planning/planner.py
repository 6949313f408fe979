"""The plan for a model on some GPUs: its choices in order, and how many GPUs it takes if none fits."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from operator import itemgetter
from pathlib import Path

from moeq.checkpoint.reader import Checkpoint
from moeq.engines.chips import gpu_named
from moeq.errors import InvalidArgument, MoeqError
from moeq.formats.checkpoints.native import Native
from moeq.formats.schemes import SCHEMES
from moeq.planning.loss import MEASURED_ON
from moeq.planning.result import Choice, GpuRoom, PlanResult
from moeq.planning.search import find_choices
from moeq.planning.server import choose_server
from moeq.planning.situation import MOST_CONTEXT, Situation

KL_CLASSES = (0.015, 0.06)
"""The upper ends of the classes of loss. Within a class, speed comes before KL."""
FEWEST_BITS = min(scheme.weights.element.bits for scheme in SCHEMES.values())
GPUS_IN_A_MACHINE = 8


def plan_serving(
    model: str | Path, revision: str | None, names: Sequence[str], gpus: int, engine: str | None, context: int | None
) -> PlanResult:
    """Return the choices of one checkpoint for `gpus` GPUs of each of the kinds that `names` give."""
    if not names:
        raise InvalidArgument("Give --gpu, with a name such as h100 or mi300x.")
    for flag, value in (("--gpus", gpus), ("--context", context)):
        if value is not None and not 1 <= value < MOST_CONTEXT:
            raise InvalidArgument(f"{flag} is {value}, but must be from 1 to {MOST_CONTEXT - 1:,}.")
    kinds = dict.fromkeys(map(gpu_named, names))
    source = Checkpoint.open(model, revision, weights=False)
    source.check_loadable()
    servers = [choose_server(gpu, engine, source.model_type.removesuffix("_text")) for gpu in kinds]
    situation = Situation(source, *_address(source, model, revision), servers, context)

    choices = _ranked(find_choices(situation, gpus))
    if not choices:
        where = " and ".join(f"{server.engine.name} on the {server.gpu.label}" for server in servers)
        raise MoeqError(f"No checkpoint of {model} is known to load in {where}. Try another --engine, or one --gpu.")
    unquantized = next((choice for choice in choices if choice["command"] is None and choice["bits"] > 8), None)
    return PlanResult(
        model=source.location.model,
        revision=source.location.revision,
        model_type=source.model_type,
        source_bytes=source.nbytes,
        hardware=[GpuRoom(gpu=str(one.gpu), engine=one.engine.name, room_bytes=one.room) for one in servers],
        gpus=gpus,
        context=situation.context,
        choices=[choice for choice in choices if choice is not unquantized],
        unquantized=unquantized,
        gpus_needed=None if choices[0]["fits"] else _gpus_needed(situation, gpus),
        kl_measured_on=MEASURED_ON,
        notes=list(_notes(situation, choices, gpus)),
    )


def _address(source: Checkpoint, typed: str | Path, revision: str | None) -> tuple[str, str | None]:
    """Return the model and the revision as a command is to give them. A revision that was asked for is pinned."""
    location = source.location
    if location.hub_id:
        is_latest = revision is None and str(typed).rstrip("/").endswith(location.hub_id)
        return location.hub_id, None if is_latest else location.revision
    return str(Path(typed).expanduser()), None


def _ranked(choices: list[Choice]) -> list[Choice]:
    """Return the best choice for each scheme, best first. Those that do not fit come last, the smallest first."""
    fitting = sorted((choice for choice in choices if choice["fits"]), key=_drawbacks)
    too_large = sorted((choice for choice in choices if not choice["fits"]), key=itemgetter("bytes_per_gpu"))
    best: dict[str, Choice] = {}
    for choice in fitting + too_large:
        best.setdefault(choice["scheme"], choice)
    return list(best.values())


def _drawbacks(choice: Choice) -> tuple[float, ...]:
    """Return what speaks against a choice that fits, the weightiest first."""
    kl = max(serving["kl"] for serving in choice["servings"])
    preset = SCHEMES.get(choice["scheme"])
    return (
        bisect_left(KL_CLASSES, kl),
        choice["bits"] > 8,
        choice["format"] == Native.name,  # it needs the plug-in
        -choice["tp"],
        sum(not serving["native"] for serving in choice["servings"]),
        preset is not None and preset.weights.per_tensor,  # one outlier sets the scale of a whole batch
        kl,
    )


def _gpus_needed(situation: Situation, too_few: int) -> int | None:
    """Return the fewest GPUs on which a choice fits."""
    counts = (tp for tp in situation.tp_sizes if tp > too_few and situation.could_fit(FEWEST_BITS, tp))
    return next((tp for tp in counts if any(choice["fits"] for choice in find_choices(situation, tp))), None)


def _notes(situation: Situation, choices: list[Choice], gpus: int) -> Iterator[str]:
    best, longest, tp = choices[0], situation.cache.longest, choices[0]["tp"]
    if situation.as_it_is.scheme.quantized and not situation.loads_as_it_is:
        yield f"The source, {situation.as_it_is.scheme} as {situation.source.format.name}, is not known to load there."
    if not situation.cache.layers and not situation.cache.state_values:
        yield "No KV cache is counted, since moeq finds no attention that it knows in this model."
    if longest and situation.context > longest:
        yield f"A request has {longest:,} tokens at most, so the cache is counted for several."
    if tp < gpus and best["fits"]:
        more = f" Run {gpus // tp} servers to use more." if gpus // tp > 1 else ""
        yield f"The first choice takes {tp} of the {gpus} GPUs: the model's heads and widths allow it no more.{more}"
    if tp > GPUS_IN_A_MACHINE:
        yield "If the GPUs are in several machines, add the engine's options for that."
    if situation.revision and any(choice["command"] is None for choice in choices):
        yield f"To serve the source as it is, give the engine the revision {situation.revision}."
