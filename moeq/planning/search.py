"""The search for the flags that bring each scheme to some GPUs: the plainest that fit, and else the plainest."""

from collections.abc import Iterable, Iterator
from itertools import chain

from moeq.engines.chips import MULTIPLIED_TYPES
from moeq.engines.served import KERNEL_READY_ENGINE
from moeq.engines.support.transformers import TRANSFORMERS
from moeq.families import transformers_type
from moeq.formats.elements import E4M3
from moeq.formats.schemes import SCHEMES, WHOLE, Scheme
from moeq.json_types import Json
from moeq.modeling.text.sources import DEFAULT_TEXT
from moeq.pipeline.recipe import FP8_KV_CACHE
from moeq.planning.loss import GPTQ_KL
from moeq.planning.outputs import Output
from moeq.planning.result import Choice
from moeq.planning.server import Server
from moeq.planning.situation import Situation

SMALLER_GROUPS = (64, 32)
"""The group sizes that are tried where a rank's share of an expert is no multiple of the preset's."""


def find_choices(situation: Situation, gpus: int) -> list[Choice]:
    """Return a choice that keeps the source's codes, and one for each scheme that is worth rounding them to.

    Where the source's codes can be served, only narrower schemes are worth it.
    """
    search = Search(situation, gpus)
    kept = search.keeping_codes()
    source = situation.as_it_is.scheme
    most_bits = min(source.weights.element.bits, 16) - 1 if kept else 16
    schemes = [scheme for scheme in SCHEMES.values() if scheme.weights.element.bits <= most_bits]
    return [choice for choice in (kept, *map(search.rounding_to, schemes)) if choice]


class Search:
    """The choices for one number of GPUs. Each takes the largest tensor-parallel size at which it loads."""

    def __init__(self, situation: Situation, gpus: int) -> None:
        self.situation, self.source, self.servers = situation, situation.source, situation.servers
        self.tp_sizes = [tp for tp in reversed(situation.tp_sizes) if tp <= gpus]
        model_type = transformers_type(situation.as_it_is.traits.base_type)
        self.can_calibrate = model_type in TRANSFORMERS.model_types and self.source.location.has("tokenizer.json")

    def keeping_codes(self) -> Choice | None:
        """Return the source as it is, or else a conversion of it."""
        as_it_is = _first(self.situation.choice(self.situation.as_it_is, tp) for tp in self.tp_sizes)
        if not self.situation.as_it_is.scheme.quantized:
            return as_it_is
        ways = (way({}) for way in (self._standard, self._kernel_ready))
        return _first_that_fits(chain([as_it_is], ways))

    def rounding_to(self, scheme: Scheme) -> Choice | None:
        """Return the choice for one scheme. More than the experts is quantized only if that makes it fit."""
        is_rounded = scheme.weights != self.situation.as_it_is.scheme.weights
        flags: Json = {"scheme": scheme.name}
        if self.can_calibrate and is_rounded and scheme.name in GPTQ_KL:
            flags["calibration"] = DEFAULT_TEXT
        ways = self._standard, self._kernel_ready
        if not self.situation.could_fit(scheme.weights.element.bits, self.tp_sizes[0]):
            return _first(way(flags) for way in ways)
        plain = _first_that_fits(way(flags) for way in ways)
        if plain is None or plain["fits"] or not scheme.quantized:
            return plain
        leaner = (way(flags | extras) for extras in self._extras(scheme) for way in ways)
        return next((choice for choice in leaner if choice and choice["fits"]), plain)

    def _extras(self, scheme: Scheme) -> Iterator[Json]:
        """Yield the flags that quantize more than the experts, the least harmful first."""
        has_fp8 = all(E4M3 in MULTIPLIED_TYPES[server.chip] for server in self.servers)
        dense: Json = {}
        if not self.source.linears:
            eight_bits = "fp8-channel" if has_fp8 else "w8a8"
            dense = {"dense": scheme.name if scheme.weights.element.bits == 8 else eight_bits}
            yield dense
        if has_fp8 and self.can_calibrate and self.source.kv_cache is None:
            yield {"kv_cache": FP8_KV_CACHE}
            if dense:
                yield dense | {"kv_cache": FP8_KV_CACHE}

    def _standard(self, flags: Json) -> Choice | None:
        """Return the choice in a format that the engines load by themselves."""
        return _first(self._try(flags | more, tp) for tp in self.tp_sizes for more in self._standard_flags(flags, tp))

    def _standard_flags(self, flags: Json, tp: int) -> Iterator[Json]:
        """Yield the flags that write for each server in turn, and then those that name a format which all have."""
        first, *others = (server.formats for server in self.servers)
        shared = [name for name in first if others and all(name in formats for formats in others)]
        for format in (None, *shared):
            for server in self.servers:
                where: Json = {"engine": server.engine.name, "target": server.gpu.name, "format": format}
                where |= {"tp": tp if tp > 1 else None}
                variants = self._variants(SCHEMES[flags["scheme"]], server, tp) if "scheme" in flags else [{}]
                yield from (variant | where for variant in variants)

    def _variants(self, scheme: Scheme, server: Server, tp: int) -> Iterator[Json]:
        """Yield the flags for each variant of a scheme that the engine has a row for, at these sizes."""
        rows = [row for row in server.rows if row.scheme == scheme.name]
        has_groups = scheme.weights.element.is_integer and scheme.weights.block[1] != WHOLE
        shapes = {layer.shape for layer in self.source.layers}
        for static in (None, True) if scheme.activations and not scheme.static else (None,):
            for group_size in (None, *SMALLER_GROUPS) if has_groups else (None,):
                asked = scheme.with_group(group_size) if group_size else scheme
                asked = asked.with_static_activations() if static else asked
                taken = [(row, variant) for row in rows if (variant := row.variant(asked))]
                if any(not any(row.misaligned_reason(one, shape, tp) for shape in shapes) for row, one in taken):
                    yield {"group_size": group_size, "static_activations": static}

    def _kernel_ready(self, flags: Json) -> Choice | None:
        """Return the choice in moeq's own format, which its plug-in serves at any tensor-parallel size."""
        if any(server.engine.name != KERNEL_READY_ENGINE for server in self.servers):
            return None
        if "scheme" in flags and not all(server.target.kernel(SCHEMES[flags["scheme"]]) for server in self.servers):
            return None
        return _first(self._try(flags | {"target": server.gpu.name}, self.tp_sizes[0]) for server in self.servers)

    def _try(self, flags: Json, tp: int) -> Choice | None:
        output = Output.planned(self.source, {key: value for key, value in flags.items() if value is not None})
        if output is None or ("scheme" in flags and output.scheme.static and not self.can_calibrate):
            return None
        return self.situation.choice(output, tp)


def _first(choices: Iterable[Choice | None]) -> Choice | None:
    return next(filter(None, choices), None)


def _first_that_fits(choices: Iterable[Choice | None]) -> Choice | None:
    """Return the first choice that fits, or else the first of those on the most GPUs. No later one is made."""
    tried = []
    for choice in filter(None, choices):
        if choice["fits"]:
            return choice
        tried.append(choice)
    return max(tried, key=lambda choice: choice["tp"], default=None)
