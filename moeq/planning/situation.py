"""A model on some GPUs, and what a given checkpoint of it comes to there."""

from bisect import bisect_right
from functools import partial

from moeq.checkpoint.reader import CONFIG, Checkpoint
from moeq.checkpoint.streaming import download_need
from moeq.engines.chips import AMD, MULTIPLIED_TYPES
from moeq.engines.loaders import loader_on_chip
from moeq.engines.serve_command import serve_command
from moeq.engines.served import served_on
from moeq.formats.schemes import Scheme
from moeq.planning.heads import tp_sizes
from moeq.planning.kv_cache import ModelCache
from moeq.planning.loss import EXTRA_KL, expected_loss
from moeq.planning.outputs import Output, option
from moeq.planning.result import Choice, Serving
from moeq.planning.server import Server
from moeq.planning.weights import ModelWeights

DEFAULT_CONTEXT = 32768
MOST_CONTEXT = 10**9


class Situation:
    """A source, the servers that are to load one checkpoint of it, and the tokens that their caches must hold."""

    def __init__(
        self, source: Checkpoint, model: str, revision: str | None, servers: list[Server], context: int | None
    ) -> None:
        self.source, self.servers = source, servers
        self.model, self.revision = model, revision
        """How commands name the source."""
        self.as_it_is = Output.of_source(source)
        self.weights, self.cache, self.tp_sizes = ModelWeights(source), ModelCache.of(source), tp_sizes(source)
        self.context = context or min(DEFAULT_CONTEXT, self.cache.longest or DEFAULT_CONTEXT)
        self.download_bytes = download_need(source, "the source").nbytes

    def choice(self, output: Output, tp: int) -> Choice | None:
        """Return what an output comes to on `tp` GPUs of each kind, or None if one of them would not load it."""
        if not self._loads(output, tp):
            return None
        servings = [self._serving(server, output, tp) for server in self.servers]
        spare = [server.room - one["bytes_per_gpu"] for server, one in zip(self.servers, servings, strict=True)]
        return Choice(
            scheme=output.scheme.name,
            format=output.traits.format,
            bits=output.scheme.weights.element.bits,
            tp=tp,
            extras=[" ".join(option(key, output.flags[key])) for key in EXTRA_KL if key in output.flags],
            calibrated="calibration" in output.flags,
            command=output.command(self.source, self.model, self.revision),
            checkpoint_bytes=output.nbytes,
            disk_bytes=self.download_bytes + (output.nbytes if output.flags else 0),
            **servings[spare.index(min(spare))],
            servings=servings,
        )

    @property
    def loads_as_it_is(self) -> bool:
        """Whether all the servers load the source, at any tensor-parallel size."""
        return any(self._loads(self.as_it_is, tp) for tp in self.tp_sizes)

    def could_fit(self, bits: int, tp: int) -> bool:
        """Return whether `tp` GPUs have room for the experts' codes alone, at `bits` each."""
        return self.weights.expert_weights * bits < 8 * tp * min(server.room for server in self.servers)

    def _loads(self, output: Output, tp: int) -> bool:
        return all(self._loads_in(server, output, tp) for server in self.servers)

    def _loads_in(self, server: Server, output: Output, tp: int) -> bool:
        engine = server.engine
        if engine.edit_config and output.manifest.engine != engine.name:
            config = self.source.documents[CONFIG]
            if output.flags or engine.edit_config(config) != config:
                return False
        match = engine.match(output.traits, server.chip, tp)
        if output.kernel_ready:  # the plug-in would fall back on its slow reference
            return match.loads and all(map(server.target.kernel, output.traits.schemes))
        return match.loads and not any(row.needs_more for row in match.rows)

    def _serving(self, server: Server, output: Output, tp: int) -> Serving:
        engine, traits, stored = server.engine, output.traits, output.scheme
        served = served_on(traits, engine, server.chip).schemes
        held = self.weights.held(output, server, served, tp)
        cache_bytes = partial(
            self.cache.nbytes,
            tp=tp,
            value_bytes=1 if engine.kv_cache.quantizes(traits.kv_cache) and not engine.widens_weights else 2,
            frees_windows=engine.kv_cache.frees_windows,
        )
        kv_cache_bytes = cache_bytes(self.context)
        extras = [key for key in EXTRA_KL if key in output.flags]
        loss = expected_loss(self.as_it_is.scheme, stored, served[stored], "calibration" in output.flags, extras)
        loader = loader_on_chip(engine, traits, server.chip, tp)
        assert loader is not None
        return Serving(
            gpu=str(server.gpu),
            engine=engine.name,
            fits=held.total + kv_cache_bytes <= server.room,
            bytes_per_gpu=held.total + kv_cache_bytes,
            weight_bytes=held.total,
            kv_cache_bytes=kv_cache_bytes,
            max_context=bisect_right(range(1, MOST_CONTEXT), server.room - held.total, key=cache_bytes),
            bytes_per_token=held.per_token,
            arithmetic=_arithmetic(served[stored]),
            native=_is_native(served[stored], server.chip, output.kernel_ready),
            kl=loss.kl,
            kl_basis=loss.basis,
            kl_is_guessed=loss.is_guessed,
            serve_command=serve_command(
                output.folder(self.source) if output.flags else self.model,
                traits,
                engine.name,
                server.chip,
                tp,
                context=min(self.context, self.cache.longest or self.context),
            ),
            notes=[loader.note] if loader.note else [],
        )


def _arithmetic(served: Scheme) -> str:
    if served.activations is None:
        return "16-bit"
    element = served.activations.element
    return f"{'INT' if element.is_integer else 'FP'}{element.bits}"


def _is_native(served: Scheme, chip: str, kernel_ready: bool) -> bool:
    """Return whether a chip's matrix units take a scheme's weights and activations as they are."""
    if served.activations is None:
        return not served.quantized
    operands = {served.weights.element, served.activations.element}
    if kernel_ready and any(element.bits < 8 for element in operands) and chip not in AMD:
        return False  # moeq's own kernels decode every 4-bit code
    return operands <= set(MULTIPLIED_TYPES[chip])
